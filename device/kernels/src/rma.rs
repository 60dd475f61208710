//! The one-sided calls that the host puts on a stream.
//!
//! There are only two kernels, because a job that uses them may have to compile each from PTX.

use warpwire_device::UnevenView;
use warpwire_device::prelude::*;

/// The bits of a [`transfer`]'s `how`.
pub mod how {
    /// The bytes come to this rank.
    pub const GET: u32 = 1;
    /// The local side is `window`, and not `buffer`.
    pub const IN_WINDOW: u32 = 2;
    /// A signal follows the put. The grid has one block.
    pub const SIGNAL: u32 = 4;
}

/// What [`meet`] does.
pub mod op {
    /// Adds one to `signal` on `peer`.
    pub const SIGNAL: u32 = 0;
    /// Takes `count` of `signal` from each of the `peers` ranks that start with `peer`.
    pub const WAIT: u32 = 1;
    /// A barrier of all ranks, on all contexts.
    pub const BARRIER: u32 = 2;
    /// Faults if the word in `suspended` is set.
    pub const GUARD: u32 = 3;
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
    suspended: Span<u32>,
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
        _ if suspended.load(0) == 0 => Ok(()),
        _ => Err(fault!("a graph was replayed while a window that it uses is suspended")),
    }
}
