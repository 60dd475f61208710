//! Kernels that fail on purpose.
//!
//! A comment in angle brackets marks a line that a test expects in an error.

use warpwire_device::prelude::*;

/// Fail by returning a fault.
pub const FAULT: usize = 0;
/// Fail by using a bad index.
pub const BAD_INDEX: usize = 1;
/// Fail by panicking.
pub const PANIC: usize = 2;

/// The others meet at a block barrier.
pub const BLOCK_BARRIER: usize = 0;
/// The others meet at a named barrier.
pub const NAMED_BARRIER: usize = 1;
/// The others meet at a shuffle.
pub const SHUFFLE: usize = 2;

#[inline(always)]
fn fail(how: usize, cell: Span<u32>) -> Result<()> {
    match how {
        FAULT => return Err(fault!("the input {} is not in 0..{}", -7, u64::MAX)), // <fault>
        BAD_INDEX => cell.store(9, 1),                                             // <bad index>
        _ => panic!("the kernel has had enough"),                                  // <panic>
    }
    Ok(())
}

/// Thread 33 of the last block fails. `cell` has one element.
#[kernel]
pub fn one_thread_fails(block: Block, _: DevComm, how: usize, cell: Span<u32>) -> Result<()> {
    if block.index() + 1 == block.count() && block.thread_rank() == 33 {
        fail(how, cell)?;
    }
    Ok(())
}

/// The second warp fails, or half of it if the `meeting` is a shuffle. The rest of its group go to
/// the meeting, and then try to signal rank 1.
#[kernel]
pub fn fail_before_meeting(
    block: Block,
    comm: DevComm,
    [how, meeting]: [usize; 2],
    cell: Span<u32>,
) -> Result<()> {
    let (warp, gin) = (block.warp(), comm.gin(0)?);
    let (peer, add) = (comm.world().peer(1)?, comm.signal(0)?.add(1));
    if warp.index() == 1 && (meeting != SHUFFLE || warp.thread_rank() >= 16) {
        fail(how, cell)?;
    }
    if meeting == BLOCK_BARRIER {
        block.sync();
        gin.signal(block, peer, add)?;
    } else if meeting == NAMED_BARRIER {
        if let Some(group) = block.warp_group(2, 0..3) {
            group.sync();
            gin.signal(group, peer, add)?;
        }
    } else if warp.index() == 1 {
        cell.store(0, warp.shuffle(1_u32, 0));
        gin.signal(warp, peer, add)?;
    }
    Ok(())
}

/// Panics with a message that has to be formatted.
#[kernel]
pub fn formatted_panic(_: Block, _: DevComm, number: u32) -> Result<()> {
    assert!(number < 10, "{number} is too many"); // <formatted panic>
    Ok(())
}

/// Stores `value` in every element.
#[kernel]
pub fn set(block: Block, _: DevComm, cells: Span<u32>, value: u32) -> Result<()> {
    for i in block.each(cells.len()) {
        cells.store(i, value);
    }
    Ok(())
}

/// Stores one. Only one test launches it, so that it can tell what a first launch does.
#[kernel]
pub fn launched_once(_: Block, _: DevComm, cell: Span<u32>) -> Result<()> {
    cell.store(0, 1);
    Ok(())
}

/// What [`misuse`] can get wrong.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each is one line of the kernel")]
pub enum Misuse {
    PutAt,
    PutFrom,
    PutLength,
    GetAt,
    GetLength,
    ValueAt,
    ValueLength,
    Row,
    Chunk,
    ChunkOfStranger,
    CopyLength,
    Store,
    Atomic,
    Peer,
    Stride,
    Context,
    Signal,
    Counter,
    Barrier,
    BarrierOfOthers,
    NamedBarrier,
    Warps,
}

/// Makes the mistake `which` with the bad number `n`, in a job of two ranks. `to` and `from` have 8
/// elements.
#[kernel]
pub fn misuse(
    block: Block,
    comm: DevComm,
    [which, n]: [usize; 2],
    to: View<u32>,
    from: View<u32>,
) -> Result<()> {
    let is = |misuse: Misuse| which == misuse as usize;
    let or = |misuse: Misuse, good: usize| if is(misuse) { n } else { good };
    let range = |start: usize, len: usize| start..start.wrapping_add(len);

    let world = comm.world();
    let (peer, gin) = (world.peer(or(Misuse::Peer, 1))?, comm.gin(or(Misuse::Context, 0))?);
    let others = world.strided(1, or(Misuse::Stride, 1), 1 + usize::from(is(Misuse::Stride)))?;
    let signal = comm.signal(or(Misuse::Signal, 0))?;
    let counter = comm.counter(or(Misuse::Counter, 0))?;
    let team = if is(Misuse::BarrierOfOthers) { others } else { world };
    comm.barrier(block, team, or(Misuse::Barrier, 0))?;
    block.warp_group(or(Misuse::NamedBarrier, 0), 0..or(Misuse::Warps, 1));

    if is(Misuse::GetAt) || is(Misuse::GetLength) {
        let source = from.slice(range(or(Misuse::GetAt, 0), or(Misuse::GetLength, 4)));
        gin.get(block, peer, to.slice(..4), source)?;
    } else if is(Misuse::ValueAt) {
        gin.put_value(block, peer, to.at(n), 1, signal.add(1))?;
    } else if is(Misuse::ValueLength) {
        gin.put_value(block, peer, to.slice(..n), 1, signal.add(1))?;
    } else if is(Misuse::CopyLength) {
        to.local().copy_from(block, from.local().slice(..n));
    } else if is(Misuse::Store) {
        to.local().store(n, 1);
    } else if is(Misuse::Atomic) {
        to.local().atomic(n, Scope::System).add(1, Ordering::Relaxed);
    }

    let target = if is(Misuse::Row) {
        to.row(n, 4)
    } else if is(Misuse::Chunk) {
        to.slice(..n).chunk(peer, world)
    } else if is(Misuse::ChunkOfStranger) {
        to.chunk(world.me(), others)
    } else {
        to.slice(range(or(Misuse::PutAt, 0), 4))
    };
    let source = from.slice(range(or(Misuse::PutFrom, 0), or(Misuse::PutLength, 4)));
    gin.put(block, peer, target, source, (signal.add(1), counter.tick()))?;
    gin.flush(block)
}
