//! Kernels that put and get, by any route.

use warpwire_device::prelude::*;
use warpwire_device::{Pod, Zeroable};

use crate::support::{fill, in_groups, observe, pattern};

/// The local side of a transfer is a window.
pub const WINDOW: usize = 0;
/// The local side of a transfer is a buffer.
pub const BUFFER: usize = 1;
/// The local side of a transfer is shared memory.
pub const SHARED: usize = 2;

/// The elements that a group moves: several for each thread, and an odd number.
#[inline(always)]
pub fn row_len(width: usize) -> usize {
    3 * width + 5 - width % 2
}

#[inline(always)]
fn local_side(block: Block, side: usize, window: View<u32>, buffer: Span<u32>) -> Span<u32> {
    match side {
        WINDOW => window.local(),
        BUFFER => buffer,
        _ => block.shared_memory().take(buffer.len()),
    }
}

/// Each group fills a row, puts it to the next rank, and copies the row that it gets to `seen`.
#[kernel]
pub fn put_rows(
    block: Block,
    comm: DevComm,
    [width, side, round]: [usize; 3],
    window: View<u32>,
    buffer: Span<u32>,
    inbox: View<u32>,
    seen: Span<u32>,
) -> Result<()> {
    let (next, gin, len) = (comm.world().neighbour(1), comm.gin(0)?, row_len(width));
    let local = local_side(block, side, window, buffer);
    in_groups!(block, width, |coop, group| {
        let (to, arrived) = (inbox.row(group, len), comm.signal(group)?);
        fill(coop, comm, local.row(group, len), round, group * len);
        if side == WINDOW {
            gin.put(coop, next, to, window.row(group, len), arrived.add(1))?;
        } else {
            gin.put(coop, next, to, local.row(group, len), arrived.add(1))?;
        }
        gin.wait(coop, arrived, 1)?;
        observe(coop, seen.row(group, len), to.local());
        gin.flush(coop)
    })
}

/// Each group gets a row of the next rank's `outbox`, and copies it to `seen`.
#[kernel]
pub fn get_rows(
    block: Block,
    comm: DevComm,
    [width, side, round]: [usize; 3],
    window: View<u32>,
    buffer: Span<u32>,
    outbox: View<u32>,
    seen: Span<u32>,
) -> Result<()> {
    let (next, gin, len) = (comm.world().neighbour(1), comm.gin(0)?, row_len(width));
    let (local, barrier) =
        (local_side(block, side, window, buffer), comm.barrier(block, comm.world(), 0)?);
    fill(block, comm, outbox.local(), round, 0);
    barrier.sync()?;
    in_groups!(block, width, |coop, group| {
        if side == WINDOW {
            gin.get(coop, next, window.row(group, len), outbox.row(group, len))?;
        } else {
            gin.get(coop, next, local.row(group, len), outbox.row(group, len))?;
        }
        gin.flush(coop)?;
        observe(coop, seen.row(group, len), local.row(group, len));
        Ok(())
    })?;
    barrier.sync()
}

/// Each group puts one value to the next rank, although all its threads offer one, and then adds 3
/// to a signal. Each thread notes the value that its group gets.
#[kernel]
pub fn put_values(
    block: Block,
    comm: DevComm,
    width: usize,
    inbox: View<u32>,
    seen: Span<u32>,
) -> Result<()> {
    let (world, gin, me) = (comm.world(), comm.gin(0)?, block.thread_rank());
    in_groups!(block, width, |coop, group| {
        let (next, arrived) = (world.neighbour(1), comm.signal(group)?);
        gin.put_value(coop, next, inbox.at(group), pattern(world.me().rank(), width, me), ())?;
        gin.signal(coop, next, arrived.add(3))?;
        gin.wait(coop, arrived, 3)?;
        seen.store(me, inbox.local().load(group));
        gin.flush(coop)
    })
}

/// Puts the low 1, 2, 3, 4 and 8 bytes of `value` to the next rank, 16 bytes apart.
#[kernel]
pub fn put_narrow_values(block: Block, comm: DevComm, inbox: View<u8>, value: u64) -> Result<()> {
    let [a, b, c, ..] = value.to_le_bytes();
    put_at(block, comm, inbox, 1, a)?;
    put_at(block, comm, inbox, 18, value as u16)?;
    put_at(block, comm, inbox, 35, [a, b, c])?;
    put_at(block, comm, inbox, 52, value as u32)?;
    put_at(block, comm, inbox, 72, value)?;
    comm.gin(0)?.wait(block, comm.signal(0)?, 5)
}

#[inline(always)]
fn put_at<T: Pod>(block: Block, comm: DevComm, inbox: View<u8>, at: usize, value: T) -> Result<()> {
    let Some(to) = inbox.slice(at..at + size_of::<T>()).cast() else {
        return Err(fault!("offset {} is not aligned", at));
    };
    comm.gin(0)?.put_value(block, comm.world().neighbour(1), to, value, comm.signal(0)?.add(1))
}

/// One put or get, in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Transfer {
    /// The rank that makes the call.
    pub caller: usize,
    /// The rank at the other end.
    pub peer: usize,
    /// One for a get, and zero for a put.
    pub get: usize,
    /// The target's offset.
    pub to: usize,
    /// The source's offset.
    pub from: usize,
    /// How many bytes.
    pub len: usize,
}

impl Transfer {
    /// Starts it, if this rank is its caller. A put adds one to the peer's signal 0.
    #[inline(always)]
    fn start(self, coop: impl Coop, comm: DevComm, memory: View<u8>) -> Result<()> {
        let (world, gin) = (comm.world(), comm.gin(0)?);
        let to = memory.slice(self.to..self.to + self.len);
        let from = memory.slice(self.from..self.from + self.len);
        if self.caller != world.me().rank() {
            Ok(())
        } else if self.get == 1 {
            gin.get(coop, world.peer(self.peer)?, to, from)
        } else {
            gin.put(coop, world.peer(self.peer)?, to, from, comm.signal(0)?.add(1))
        }
    }
}

/// The groups share out `transfers`, which do not overlap, and flush. With `in_order` they may
/// overlap: the first group makes them all, with a flush and two barriers after each.
#[kernel]
pub fn transfer(
    block: Block,
    comm: DevComm,
    [width, in_order]: [usize; 2],
    transfers: Span<Transfer>,
    memory: View<u8>,
) -> Result<()> {
    let gin = comm.gin(0)?;
    let groups = if in_order == 1 { 1 } else { block.size() / width };
    in_groups!(block, width, |coop, group| {
        let mut next = if group < groups { group } else { transfers.len() };
        while next < transfers.len() {
            transfers.load(next).start(coop, comm, memory)?;
            if in_order == 1 {
                gin.flush(coop)?;
                // The first tells only a put's target that it has landed.
                for _ in 0..2 {
                    comm.barrier(coop, comm.world(), 0)?.sync()?;
                }
            }
            next += groups;
        }
        gin.flush(coop)
    })
}

/// Rank 0 marks every `stride`th element of `from`, counting from the end, and sends it all in one
/// put. Rank 1 reads those places of `to` as soon as it has the signal, the last one first.
///
/// If `from` is empty, the source is rank 0's own part of `to`, which a proxy can send in place.
#[kernel]
pub fn put_marked(
    block: Block,
    comm: DevComm,
    to: View<u32>,
    from: Span<u32>,
    stride: usize,
    seen: Span<u32>,
) -> Result<()> {
    let (world, gin, arrived) = (comm.world(), comm.gin(0)?, comm.signal(0)?);
    let place = |mark: usize| to.len() - 1 - mark * stride;
    if world.me().rank() == 0 {
        let source = if from.is_empty() { to.local() } else { from };
        for mark in block.each(seen.len()) {
            source.store(place(mark), pattern(0, 0, mark));
        }
        if from.is_empty() {
            gin.put(block, world.peer(1)?, to, to, arrived.add(1))?;
        } else {
            gin.put(block, world.peer(1)?, to, from, arrived.add(1))?;
        }
        return gin.flush(block);
    }
    gin.wait(block, arrived, 1)?;
    for mark in block.each(seen.len()) {
        seen.store(mark, to.local().load(place(mark)));
    }
    Ok(())
}
