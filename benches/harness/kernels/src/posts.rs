//! What posting a put with a signal costs the kernel.

use warpwire_device::prelude::*;
use warpwire_device::{Sharing, now_ns};

/// The words of each put: too many to travel inside a request.
pub const WORDS: usize = 8;

/// The first `producers` threads of each block put `rounds` rows each to the last rank, each with a
/// signal. With `own_contexts`, each block has a context to itself.
///
/// `span_ns` gets the earliest start and, inverted, the latest end. The flush is outside that.
#[kernel(max_threads = 256)]
pub fn post_flood(
    block: Block,
    comm: DevComm,
    to: View<u64>,
    from: View<u64>,
    [producers, rounds, own_contexts]: [usize; 3],
    span_ns: Span<u64>,
) -> Result<()> {
    let gin = match own_contexts {
        0 => comm.gin(0)?,
        // SAFETY: no two blocks have one index, and the benchmark launches one kernel at a time.
        _ => unsafe { comm.gin(block.index())?.shared_by(Sharing::Block) },
    };
    let (peer, signal) = (comm.world().neighbour(-1), comm.signal(0)?);
    if block.thread_rank() < producers {
        let (first, began) = ((block.index() * producers + block.thread_rank()) * rounds, now_ns());
        for row in first..first + rounds {
            let words = row * WORDS..(row + 1) * WORDS;
            gin.put(
                block.thread(),
                peer,
                to.slice(words.clone()),
                from.slice(words),
                signal.add(1),
            )?;
        }
        let ended = now_ns();
        span_ns.atomic(0, Scope::Gpu).fetch_min(began, Ordering::Relaxed);
        span_ns.atomic(1, Scope::Gpu).fetch_min(!ended, Ordering::Relaxed);
    }
    gin.flush(block)
}

/// Waits for `count` signals.
#[kernel(max_threads = 32)]
pub fn await_posts(block: Block, comm: DevComm, count: u64) -> Result<()> {
    comm.gin(0)?.wait(block, comm.signal(0)?, count)
}
