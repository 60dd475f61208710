//! Kernels that use one rank's threads, warps, blocks and memory.

use warpwire_device::prelude::*;
use warpwire_device::{E4m3, Pod, Tile, Zeroable, fma, now_ns};

use crate::support::in_groups;

#[inline(always)]
fn global_index(block: Block) -> usize {
    block.index() * block.size() + block.thread_rank()
}

#[inline(always)]
fn position(part: impl Part) -> [u32; 4] {
    [part.index() as u32, part.count() as u32, part.thread_rank() as u32, part.size() as u32]
}

/// Each thread's index, count, rank and size as a block, a warp, a tile of 8 and a thread.
#[kernel(never_waits)]
pub fn indices(block: Block, _: DevComm, out: Span<[u32; 4]>) -> Result<()> {
    let out = out.row(global_index(block), 4);
    out.store(0, position(block));
    out.store(1, position(block.warp()));
    out.store(2, position(block.tile::<8>()));
    out.store(3, position(block.thread()));
    Ok(())
}

/// Counts the visits to each element when blocks deal out rows, and when they take shares.
#[kernel]
pub fn cover(block: Block, _: DevComm, dealt: Span<u32>, shared: Span<u32>) -> Result<()> {
    for row in block.deal(dealt.len() / 50) {
        for i in block.each(50) {
            dealt.row(row, 50).atomic(i, Scope::Gpu).add(1, Ordering::Relaxed);
        }
    }
    let share = shared.share_of(block).share_of(block.warp());
    for i in block.warp().each(share.len()) {
        share.atomic(i, Scope::Gpu).add(1, Ordering::Relaxed);
    }
    Ok(())
}

/// The block votes on whether each thread is the `odd_one`.
#[kernel]
pub fn block_votes(block: Block, _: DevComm, odd_one: usize, out: Span<[u32; 2]>) -> Result<()> {
    let odd = block.thread_rank() == odd_one;
    let (all, any) = (block.all(!odd), block.any(odd));
    out.store(global_index(block), [all.into(), any.into()]);
    Ok(())
}

/// Reverses `data` through shared memory, after a byte that tests the alignment of what follows.
#[kernel]
pub fn reverse_in_shared(block: Block, _: DevComm, data: Span<u32>) -> Result<()> {
    let data = data.row(block.index(), data.len() / block.count());
    let mut memory = block.shared_memory();
    memory.take::<u8>(1);
    let shared = memory.take::<u32>(data.len());
    for i in block.each(data.len()) {
        shared.store(i, data.load(i));
    }
    block.sync();
    for i in block.each(data.len()) {
        data.store(i, shared.load(data.len() - 1 - i));
    }
    Ok(())
}

/// Votes on, matches and shuffles each thread's value, in tiles of `size`.
#[kernel]
pub fn tiles(
    block: Block,
    _: DevComm,
    size: usize,
    values: Span<Vec16>,
    out: Span<[u32; 4]>,
) -> Result<()> {
    let (value, out) = (values.load(block.thread_rank()), out.row(block.thread_rank(), 3));
    match size {
        1 => in_tile(block.tile::<1>(), value, out),
        2 => in_tile(block.tile::<2>(), value, out),
        4 => in_tile(block.tile::<4>(), value, out),
        8 => in_tile(block.tile::<8>(), value, out),
        16 => in_tile(block.tile::<16>(), value, out),
        _ => in_tile(block.tile::<32>(), value, out),
    }
    Ok(())
}

#[inline(always)]
fn in_tile<const N: usize>(tile: Tile<N>, value: Vec16, out: Span<[u32; 4]>) {
    let Vec16([a, b, c, d]) = value;
    let (all, any) = (tile.all(b % 16 != 0), tile.any(c % 16 == 0));
    out.store(0, [tile.ballot(a % 2 == 1), tile.matching(d % 3), all.into(), any.into()]);
    let source = 3 * tile.thread_rank() + tile.index();
    let short = tile.shuffle(a as u16, source);
    let long = tile.shuffle(u64::from(c) | u64::from(d) << 32, source);
    out.store(1, [short.into(), tile.shuffle(b, source), long as u32, (long >> 32) as u32]);
    out.store(2, tile.shuffle(value, source).0);
}

/// Groups of 1, 2 and 3 warps each pass values around for as many rounds as they have threads, less
/// one. Then all six warps do so, at a barrier that one of them used.
#[kernel]
pub fn warp_groups(block: Block, _: DevComm, out: Span<[u32; 2]>) -> Result<()> {
    let (me, slots) = (block.thread_rank(), block.shared_memory().take::<u32>(block.size()));
    let (barrier, warps) = match block.warp().index() {
        0 => (0, 0..1),
        1 | 2 => (7, 1..3),
        _ => (15, 3..6),
    };
    if block.warp_group(barrier, 0..warps.start).is_some() {
        return Err(fault!("thread {} is in a group of other warps", me));
    }
    let mut state = [me as u32, 0];
    if let Some(group) = block.warp_group(barrier, warps.clone()) {
        state = pass_around(group, slots.slice(32 * warps.start..32 * warps.end), state);
    }
    out.store(me, state);
    block.sync();
    if let Some(group) = block.warp_group(7, 0..6) {
        out.store(block.size() + me, pass_around(group, slots, [me as u32, 0]));
    }
    Ok(())
}

/// Also counts the rounds that pass a vote. In every third, one thread is against.
#[inline(always)]
fn pass_around(group: impl Coop, slots: Span<u32>, [mut value, mut passed]: [u32; 2]) -> [u32; 2] {
    let me = group.thread_rank();
    for round in 1..group.size() {
        slots.store(me, value);
        group.sync();
        value = slots.load((me + 1) % group.size());
        passed += u32::from(group.all(!round.is_multiple_of(3) || me != round));
    }
    [value, passed]
}

/// Copies the elements of `size` bytes in reverse order.
#[kernel]
pub fn reverse(block: Block, _: DevComm, size: usize, to: Span<u8>, from: Span<u8>) -> Result<()> {
    match size {
        1 => reverse_as::<u8>(block, to, from),
        2 => reverse_as::<u16>(block, to, from),
        3 => reverse_as::<[u8; 3]>(block, to, from),
        4 => reverse_as::<u32>(block, to, from),
        8 => reverse_as::<u64>(block, to, from),
        12 => reverse_as::<[u32; 3]>(block, to, from),
        16 => reverse_as::<Vec16>(block, to, from),
        _ => reverse_as::<[Vec16; 2]>(block, to, from),
    }
}

#[inline(always)]
fn reverse_as<T: Pod>(block: Block, to: Span<u8>, from: Span<u8>) -> Result<()> {
    let (Some(to), Some(from)) = (to.cast::<T>(), from.cast::<T>()) else {
        return Err(fault!("the bytes are not elements of {}", size_of::<T>()));
    };
    for i in block.each(from.len()) {
        to.store(i, from.load(from.len() - 1 - i));
    }
    Ok(())
}

/// Reads the clock, and again once it has gone on by `nanoseconds`.
#[kernel]
pub fn clock(block: Block, comm: DevComm, nanoseconds: u64, out: Span<[u64; 2]>) -> Result<()> {
    let start = now_ns();
    let end = comm.wait_until("waiting for the clock", || {
        Some(now_ns()).filter(|now| now.abs_diff(start) >= nanoseconds)
    })?;
    out.store(block.thread_rank(), [start, end]);
    Ok(())
}

/// For each value: its BF16, that widened again, it packed with the next, and that pair's second.
#[kernel]
pub fn to_bf16(block: Block, _: DevComm, values: Span<f32>, out: Span<[u32; 4]>) -> Result<()> {
    for i in block.each(values.len()) {
        let (value, next) = (values.load(i), values.load((i + 1) % values.len()));
        let (single, pair) = (Bf16::from_f32(value), Bf16::pack([value, next]));
        let second = Bf16::unpack(pair)[1].to_bits();
        out.store(i, [single.to_bits().into(), single.to_f32().to_bits(), pair, second]);
    }
    Ok(())
}

/// For each four values: their FP8s in one word, and those widened again.
#[kernel]
pub fn to_fp8(
    block: Block,
    _: DevComm,
    values: Span<[f32; 4]>,
    packed: Span<u32>,
    widened: Span<[f32; 4]>,
) -> Result<()> {
    for i in block.each(values.len()) {
        let word = E4m3::pack(values.load(i));
        packed.store(i, word);
        widened.store(i, E4m3::unpack(word));
    }
    Ok(())
}

/// `a * b + c`, fused and not.
#[kernel]
pub fn multiply_add(
    block: Block,
    _: DevComm,
    abc: Span<[f32; 3]>,
    out: Span<[f32; 2]>,
) -> Result<()> {
    for i in block.each(abc.len()) {
        let [a, b, c] = abc.load(i);
        out.store(i, [fma(a, b, c), a * b + c]);
    }
    Ok(())
}

/// Plain data, as a kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Plain {
    /// Eight bytes.
    pub long: u64,
    /// Four bytes.
    pub float: f32,
    /// Two bytes, twice.
    pub shorts: [u16; 2],
}

/// Memory and a number, as a kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy, Param)]
pub struct Bundle {
    /// Leaves padding before the next field.
    pub tag: u8,
    /// Read at index 1.
    pub window: View<u64>,
    /// Takes the result.
    pub out: Span<[u64; 14]>,
}

/// Stores its parameters, whose order leaves every kind of gap between them.
#[kernel]
#[allow(clippy::too_many_arguments, reason = "that is what it tests")]
pub fn parameters(
    block: Block,
    _: DevComm,
    a: u8,
    b: u64,
    c: i16,
    d: f32,
    e: i8,
    wide: Vec16,
    f: f64,
    plain: Plain,
    g: u16,
    bundle: Bundle,
) -> Result<()> {
    let all = [
        a.into(),
        b,
        c as u64,
        d.to_bits().into(),
        e as u64,
        wide.0[0].into(),
        wide.0[3].into(),
        f.to_bits(),
        plain.long,
        plain.float.to_bits().into(),
        plain.shorts[1].into(),
        g.into(),
        bundle.tag.into(),
        bundle.window.local().load(1),
    ];
    bundle.out.store(block.thread_rank(), all);
    Ok(())
}

/// Each thread offers two values in a row, and notes those that its group's broadcasts give it.
#[kernel]
pub fn broadcast(block: Block, _: DevComm, width: usize, out: Span<[u64; 2]>) -> Result<()> {
    let me = block.thread_rank();
    in_groups!(block, width, |coop, _group| {
        out.store(me, [coop.broadcast(!(me as u64)), coop.broadcast(me as u8).into()]);
        Ok(())
    })
}
