//! The placements of ping-pongs: which SM runs them, and at which addresses.
//!
//! On an H100 a round trip varies by half a microsecond with the SMs that take part and with where in L2 the words
//! lie. So launches rotate through many placements, and each sample is the mean of several.

use std::time::Duration;

use anyhow::Result;
use warpwire::{Communicator, Grid};
use warpwire_harness_kernels::bench::Placement;

use super::{Bench, over_network};
use crate::ranks::gather;

const PLACEMENTS: usize = 173;
const BYTES_APART: usize = 4224;
/// What a signal takes up.
pub(super) const SIGNAL_BYTES: usize = 64;
/// The room that all placements need, beyond that of one.
pub(super) const SPREAD_BYTES: usize = PLACEMENTS * BYTES_APART;
/// The launches in a sample.
const LAUNCHES: u64 = 8;

pub(super) struct Placements {
    rank: usize,
    /// How many blocks there are to rotate through.
    players: usize,
    launches: usize,
    played: [u64; PLACEMENTS],
}

/// The placement of one launch.
pub(super) struct PlacedLaunch {
    /// The offset of its bytes in every buffer.
    pub(super) at: usize,
    pub(super) placement: Placement,
    pub(super) grid: Grid,
}

impl Placements {
    pub(super) fn new(comm: &Communicator) -> Self {
        let players = if comm.gpu().is_some() { comm.sms().max(1) } else { 1 };
        Self { rank: comm.rank(), players, launches: 0, played: [0; PLACEMENTS] }
    }

    pub(super) fn next(&mut self, threads: usize, rounds: u64) -> PlacedLaunch {
        self.launches += 1;
        let (index, player) =
            (self.launches % PLACEMENTS, self.launches * (1 + 6 * self.rank) % self.players);
        let (at, played) = (index * BYTES_APART, self.played[index]);
        self.played[index] += rounds;
        let placement = [(at / SIGNAL_BYTES) as u64, played, player as u64];
        PlacedLaunch { at, placement, grid: Grid::new(self.players, threads.next_multiple_of(32)) }
    }
}

/// Collective: returns the microseconds of a round trip of `bytes`. `play` times a given number of rounds on the
/// next placement.
pub(super) fn round_trip(
    bench: &Bench<'_>,
    bytes: usize,
    mut play: impl FnMut(u64) -> Result<Duration>,
) -> Result<f64> {
    // The most rounds in a sample, the most bytes that they send each way, and its launches.
    let (most, worth, launches) = match (bench.setup.is_fast(), over_network(bench.comm)?) {
        (true, false) => (bench.rounds(), 64 << 20, LAUNCHES),
        (true, true) => (bench.rounds() / 5, 8 << 20, 1),
        // A launch's first round is slow, and among few it would be most of the time.
        (false, has_proxy) if has_cores(bench.comm, has_proxy)? => (1000, 1 << 20, 1),
        (false, _) => (bench.rounds(), 1 << 20, 1),
    };
    let rounds = (most.min(worth / bytes as u64) / launches).max(1);
    let seconds = bench
        .median(format!("latency, {bytes} B"), || (0..launches).map(|_| play(rounds)).sum())?;
    Ok(seconds * 1e6 / (launches * rounds) as f64)
}

/// Collective: whether the ranks are emulated, with a core for each kernel and each proxy.
fn has_cores(comm: &Communicator, has_proxy: bool) -> Result<bool> {
    let (cores, threads) =
        (std::thread::available_parallelism()?.get(), comm.size() << u8::from(has_proxy));
    Ok(!gather(comm, &(comm.gpu().is_none() && cores >= threads))?.contains(&false))
}
