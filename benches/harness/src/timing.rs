//! Turning repetitions into one figure.

use std::time::Duration;

use anyhow::Result;
use warpwire::{Communicator, Stream};

/// The median of `iters` samples, in seconds. One more is taken first, as a warm-up.
pub(crate) fn median(iters: usize, mut sample: impl FnMut() -> Result<Duration>) -> Result<f64> {
    sample()?;
    let mut samples = (0..iters).map(|_| sample()).collect::<Result<Vec<_>>>()?;
    samples.sort_unstable();
    Ok((samples[(iters - 1) / 2] + samples[iters / 2]).as_secs_f64() / 2.0)
}

/// Collective: the largest of the ranks' times.
pub(crate) fn slowest(comm: &Communicator, seconds: f64) -> Result<f64> {
    Ok(comm.all_gather(&[seconds])?.into_iter().flatten().fold(0.0, f64::max))
}

/// Times `work` right behind an untimed run of itself. That keeps the device busy while the host
/// enqueues, and brings the ranks into step, so that neither delay is counted.
pub(crate) fn flying_start(
    stream: &Stream,
    mut work: impl FnMut() -> warpwire::Result<()>,
) -> warpwire::Result<Duration> {
    work()?;
    stream.time(work)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_leaves_out_the_warm_up() {
        let of = |seconds: &[u64]| {
            let mut samples = seconds.iter().copied().map(Duration::from_secs);
            median(seconds.len() - 1, || Ok(samples.next().unwrap())).unwrap()
        };
        assert_eq!(of(&[99, 5]), 5.0);
        assert_eq!(of(&[99, 9, 1, 2]), 2.0);
        assert_eq!(of(&[99, 9, 1, 2, 3]), 2.5);
    }
}
