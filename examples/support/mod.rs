//! What the examples that measure themselves share.

use warpwire::{Communicator, Result, Stream};

/// Collective: a block for each SM of the rank that has the fewest. Blocks that wait must all be
/// resident, and that many always are.
pub(crate) fn blocks(comm: &Communicator) -> Result<usize> {
    Ok(comm.all_gather(&[comm.sms()])?.concat().into_iter().fold(usize::MAX, usize::min))
}

/// `len` values from -1 to 1. Any rank can make any other's, to check its own results.
pub(crate) fn random(seed: usize, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| 2.0 * random.f32() - 1.0).collect()
}

/// Collective: the microseconds that `work` takes on the slowest rank. It is the median over replays
/// of a graph, each right behind an untimed one that brings the ranks into step.
pub(crate) fn microseconds(
    comm: &Communicator,
    stream: &Stream,
    work: impl Fn() -> Result<()>,
) -> Result<f64> {
    let (calls, replays) = if comm.gpu().is_some() { (10, 11) } else { (1, 1) };
    let graph = stream.capture(|| (0..calls).try_for_each(|_| work()))?;
    let mut times = Vec::new();
    for _ in 0..replays {
        comm.barrier()?;
        stream.replay(&graph)?;
        times.push(stream.time(|| stream.replay(&graph))?);
    }
    times.sort_unstable();
    let mine = times[replays / 2].as_secs_f64() * 1e6 / f64::from(calls);
    Ok(comm.all_gather(&[mine])?.concat().into_iter().fold(0.0, f64::max))
}

/// Prints `line` once for the job, with what it ran on.
pub(crate) fn report(comm: &Communicator, line: std::fmt::Arguments<'_>) {
    if let (0, Some(route)) = (comm.rank(), comm.route(comm.size() - 1)) {
        let (ranks, sharing, device) = (comm.size(), comm.ranks_on_device(), comm.device());
        println!("{ranks} ranks, {sharing} to a {device} device, {route} route: {line}");
    }
}
