//! Waits until no kernel or transfer of any rank can be touching some windows.

use std::time::Duration;

use warpwire_bootstrap::{Result, error};
use warpwire_task::clock::Instant;

use crate::communicator::Communicator;
use crate::cuda::{cu, retire};
use crate::rma::Rma;
use crate::window::Suspendable;

/// Returns how long a rank waits for its own work: short enough that the others have not timed out waiting for it.
pub(super) fn patience(comm: &Communicator) -> Duration {
    comm.timeout() / 2
}

/// Collective: waits until all work that any rank has enqueued on `windows` is over, and its puts have landed. Every
/// rank must have stopped enqueueing.
pub(crate) fn settle(
    comm: &Communicator,
    what: &'static str,
    windows: &[&dyn Suspendable],
) -> Result<()> {
    let finished = finish_own_work(comm, windows);
    comm.0.control.begin(what).all_ok(finished)?;
    let forget = || {
        windows
            .iter()
            .filter_map(|window| window.memory().own.shadow.get())
            .for_each(|shadow| shadow.clear())
    };
    let Some(network) = &comm.0.network else {
        forget();
        return Ok(());
    };
    // A put is complete for its sender once a socket has taken it. What an engine sends to a peer
    // after that, from whichever context, arrives behind it.
    let rma = Rma::builder().signals(0).contexts(network.engine_count()).build(comm)?;
    let landed = comm.stream().and_then(|stream| {
        rma.barrier(&stream)?;
        stream.synchronize()
    });
    let landed = landed.inspect_err(|error| rma.abort(&error.to_string()));
    comm.0.control.begin(what).all_ok(landed).map(|()| forget())
}

fn finish_own_work(comm: &Communicator, windows: &[&dyn Suspendable]) -> Result<()> {
    let (patience, began) = (patience(comm), Instant::now());
    let left = || patience.saturating_sub(began.elapsed());
    while let Some(busy) = windows.iter().find(|window| window.residency().is_pinned()) {
        if left().is_zero() {
            let (name, seconds) = (&busy.residency().name, patience.as_secs_f64());
            return Err(error!(Timeout, "a stream is still using {name} after {seconds} s"));
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    if let Some(gpu) = comm.0.device.gpu() {
        // The caller may have replayed its graphs on streams that we have never seen.
        // SAFETY: the context is current.
        retire::when_idle(gpu, left(), || unsafe { cu!(cuCtxSynchronize()) })?;
    }
    comm.0.network.as_ref().map_or(Ok(()), |network| network.drain(left()))
}
