//! The one-sided calls that the host puts on a stream.
//!
//! There are only three kernels, because a job that uses them may have to compile each from PTX.

use core::ops::Range;

use warpwire_device::prelude::*;
use warpwire_device::{Gin, UnevenView};

/// How many entries of a page list a block of [`transfer_pages`] keeps in shared memory, at 16 bytes each.
pub const PAGES_AT_ONCE: usize = 1024;

/// Its most threads. With more, each would have too few registers.
pub const PAGE_THREADS: usize = 768;

/// The bits of the `how` of [`transfer`] and [`transfer_pages`].
pub mod how {
    /// The bytes come to this rank.
    pub const GET: u32 = 1;
    /// The local side is `window`, and not `buffer`.
    pub const IN_WINDOW: u32 = 2;
    /// A signal follows the put. The grid has one block.
    pub const SIGNAL: u32 = 4;
    /// Pages are moved by single threads, and not by warps.
    pub const BY_THREADS: u32 = 8;
}

/// What [`meet`] does.
pub mod op {
    /// Adds one to `signal` on `peer`.
    pub const SIGNAL: u32 = 0;
    /// Takes `count` of `signal` from each of the `peers` ranks that start with `peer`.
    pub const WAIT: u32 = 1;
    /// A barrier of all ranks, on all contexts.
    pub const BARRIER: u32 = 2;
    /// Faults if the first of `words` is set.
    pub const GUARD: u32 = 3;
    /// `words` has a sender and a signal in each pair. It replaces the first by how many of those have come and not
    /// been taken, and takes `count` if there are that many. It waits for nothing.
    pub const LOOK: u32 = 4;
}

/// Each sender has its own count of each signal.
#[inline(always)]
fn signal_of(comm: DevComm, sender: Peer, signal: usize) -> Result<warpwire_device::Signal> {
    comm.signal(signal * comm.world().size() + sender.rank())
}

/// A put to `remote` on `peer`, or a get from it, with a share for each block. When it ends, the
/// local side is free or filled.
#[kernel(never_waits)]
pub fn transfer(
    block: Block,
    comm: DevComm,
    how: u32,
    peer: usize,
    signal: usize,
    remote: UnevenView<u8>,
    window: UnevenView<u8>,
    buffer: Span<u8>,
) -> Result<()> {
    let (world, gin) = (comm.world(), comm.gin(0)?);
    let peer = world.peer(peer)?;
    let (remote, window, buffer) =
        (remote.share_of(block), window.share_of(block), buffer.share_of(block));
    let putter = if how & how::SIGNAL != 0 { gin.deferred() } else { gin };
    match (how & how::GET != 0, how & how::IN_WINDOW != 0) {
        (false, false) => putter.put(block, peer, remote, buffer, ())?,
        (false, true) => putter.put(block, peer, remote, window, ())?,
        (true, false) => gin.get(block, peer, buffer, remote)?,
        (true, true) => gin.get(block, peer, window, remote)?,
    }
    if how & how::SIGNAL != 0 {
        gin.signal(block, peer, signal_of(comm, world.me(), signal)?.add(1))?;
    }
    gin.flush(block)
}

/// A [`transfer`] of pages: for each `i`, between page `there[i]` of `remote` and page `here[i]` of the local side.
///
/// The listed pages count as one run of bytes, of which each block and then each group takes an equal share. So a few
/// large pages spread as well as many small ones.
#[kernel(never_waits, max_threads = 768)]
pub fn transfer_pages(
    block: Block,
    comm: DevComm,
    how: u32,
    peer: usize,
    page_bytes: usize,
    there: Span<u64>,
    here: Span<u64>,
    remote: UnevenView<u8>,
    window: UnevenView<u8>,
    buffer: Span<u8>,
) -> Result<()> {
    let (gin, peer) = (comm.gin(0)?, comm.world().peer(peer)?);
    let list = block.shared_memory().take::<u64>(2 * PAGES_AT_ONCE);
    // The divisions then need no check.
    let page_bytes = page_bytes.max(1);
    let pages = Pages { gin: gin.deferred(), how, peer, page_bytes, list, remote, window, buffer };
    let mut left = share(block, 0..there.len() * page_bytes);
    while left.start < left.end {
        let first = left.start / page_bytes;
        let (base, end) = (first * page_bytes, left.end.min((first + PAGES_AT_ONCE) * page_bytes));
        // The lists may lie in host memory, which is slow to read a word at a time.
        for index in block.each((end - base).div_ceil(page_bytes)) {
            list.store(2 * index, there.load(first + index));
            list.store(2 * index + 1, here.load(first + index));
        }
        block.sync();
        match how & how::BY_THREADS != 0 {
            true => pages.transfer(block.thread(), left.start - base..end - base)?,
            false => pages.transfer(block.warp(), left.start - base..end - base)?,
        }
        block.sync();
        left.start = end;
    }
    gin.flush(block)
}

/// The share of `bytes` that falls to `part`. Its length is a multiple of what a warp moves at once.
#[inline(always)]
fn share(part: impl Part, bytes: Range<usize>) -> Range<usize> {
    let each = (bytes.end - bytes.start).div_ceil(part.count().max(1)).next_multiple_of(512);
    let start = bytes.end.min(bytes.start + part.index() * each);
    start..bytes.end.min(start + each)
}

/// The arguments of [`transfer_pages`], with the block's piece of the lists.
#[derive(Clone, Copy)]
struct Pages {
    gin: Gin,
    how: u32,
    peer: Peer,
    page_bytes: usize,
    list: Span<u64>,
    remote: UnevenView<u8>,
    window: UnevenView<u8>,
    buffer: Span<u8>,
}

impl Pages {
    /// Moves the group's share of `bytes`, which count from the first page in `list`.
    #[inline(always)]
    fn transfer(self, group: impl Part, bytes: Range<usize>) -> Result<()> {
        let Self { gin, how, peer, page_bytes, list, .. } = self;
        let bytes = share(group, bytes);
        let (mut index, mut left) = (bytes.start / page_bytes, bytes.end - bytes.start);
        let mut start = bytes.start - index * page_bytes;
        while left > 0 {
            let end = page_bytes.min(start + left);
            let (there, here) = (list.load(2 * index) as usize, list.load(2 * index + 1) as usize);
            let remote = self.remote.row(there, page_bytes).slice(start..end);
            if how & how::IN_WINDOW != 0 {
                let window = self.window.row(here, page_bytes).slice(start..end);
                match how & how::GET != 0 {
                    true => gin.get(group, peer, window, remote)?,
                    false => gin.put(group, peer, remote, window, ())?,
                }
            } else {
                let buffer = self.buffer.row(here, page_bytes).slice(start..end);
                match how & how::GET != 0 {
                    true => gin.get(group, peer, buffer, remote)?,
                    false => gin.put(group, peer, remote, buffer, ())?,
                }
            }
            (index, left, start) = (index + 1, left - (end - start), 0);
        }
        Ok(())
    }
}

/// One block does what `op` says. What a wait has taken is kept in the signal's shadow, so a graph
/// can be replayed.
#[kernel(max_threads = 256)]
pub fn meet(
    block: Block,
    comm: DevComm,
    op: u32,
    peer: usize,
    peers: usize,
    signal: usize,
    count: u64,
    words: Span<u32>,
) -> Result<()> {
    let (world, gin) = (comm.world(), comm.gin(0)?);
    match op {
        op::SIGNAL => {
            gin.signal(block, world.peer(peer)?, signal_of(comm, world.me(), signal)?.add(1))
        }
        op::WAIT => {
            // After a fault the other waits end at once, and the report names those that were not over.
            let mut outcome = Ok(());
            for rank in peer..peer + peers {
                let sender = world.peer(rank)?;
                outcome =
                    gin.__take(block, sender, signal_of(comm, sender, signal)?, count, signal);
            }
            outcome
        }
        op::BARRIER => comm.barrier(block, world, 0)?.sync(),
        op::LOOK => {
            let Some(words) = words.cast::<u64>() else {
                return Err(fault!("a list is unaligned"));
            };
            for pair in block.each(words.len() / 2) {
                let sender = world.peer(words.load(2 * pair) as usize)?;
                let signal = signal_of(comm, sender, words.load(2 * pair + 1) as usize)?;
                // A wait that is under way has moved the shadow ahead.
                let come = gin.peek(signal).wrapping_sub(gin.shadow(signal)).cast_signed().max(0);
                if count > 0 && come as u64 >= count {
                    gin.expect(signal, count);
                }
                words.store(2 * pair, come as u64);
            }
            Ok(())
        }
        _ if words.load(0) == 0 => Ok(()),
        _ => Err(fault!("a graph was replayed while a window that it uses is suspended")),
    }
}
