//! Measures the links. All ranks work at once, as they do in a collective, each with the next of its host or its rail.

use anyhow::Result;
use warpwire::__private::{DirectLink, NetworkLink};
use warpwire::{DevComm, Grid, Requirements, Window};
use warpwire_harness_kernels::tune::{host_barriers, relay};
use warpwire_runtime::layer;

use crate::bench::{Bench, collectives, compare, random};
use crate::ranks::gather;
use crate::timing::{flying_start, slowest};

/// The most blocks that a collective uses by default, among direct peers and with a network.
const SMS: [usize; 2] = [32, 16];
const LARGE_PIECE_BYTES: usize = 256 << 10;
const SHORT_BYTES: usize = 256;
const MESSAGE_BYTES: usize = 4 << 10;
/// How many puts a block keeps in flight, unless it is timing one's way.
const AHEAD: usize = 8;

/// The ranks that this one puts to and gets from, if it takes part.
type Ring = Option<[usize; 2]>;

/// The arguments of the kernel of that name.
struct Relay {
    piece_bytes: usize,
    pieces: usize,
    ahead: usize,
}

struct Rig<'a> {
    bench: &'a Bench<'a>,
    devcomm: DevComm,
    source: Window<u8>,
    target: Window<u8>,
    /// The most blocks that all ranks can run.
    sms: usize,
    /// How often something short is repeated in a sample.
    rounds: usize,
}

/// Collective: returns the figures of each kind of link that the job has.
pub(super) fn measure(bench: &Bench<'_>) -> Result<(Option<DirectLink>, Option<NetworkLink>)> {
    let (comm, me) = (bench.comm, bench.comm.rank());
    let hosts = collectives::hosts(bench)?;
    let host = hosts.iter().find(|host| host.contains(&me)).expect("every rank has a host");
    let member = host.partition_point(|&rank| rank < me);
    let rail = Vec::from_iter(hosts.iter().filter_map(|host| host.get(member).copied()));
    let ring = |ranks: &[usize]| {
        let (at, size) = (ranks.iter().position(|&rank| rank == me)?, ranks.len());
        (size > 1).then(|| [ranks[(at + 1) % size], ranks[(at + size - 1) % size]])
    };

    let bytes = if comm.gpu().is_some() { 64 << 20 } else { 1 << 20 };
    let rig = Rig {
        bench,
        devcomm: comm.devcomm(Requirements::new().signals(SMS[0]).barriers(1))?,
        source: comm.window("source", bytes)?,
        target: comm.window("target", bytes)?,
        sms: gather(comm, &comm.sms())?.into_iter().fold(usize::MAX, usize::min),
        rounds: bench.rounds() as usize / 4,
    };
    bench.stream.write(&rig.source.local(), &random(bytes, me as u64))?;
    let direct = hosts.iter().any(|host| host.len() > 1).then(|| rig.direct(ring(host)));
    Ok((direct.transpose()?, (hosts.len() > 1).then(|| rig.network(ring(&rail))).transpose()?))
}

impl Rig<'_> {
    fn direct(&self, ring: Ring) -> Result<DirectLink> {
        let (stream, grid) = (&self.bench.stream, Grid::new(1, 32));
        let barriers = |rounds| self.devcomm.launch(stream, grid, host_barriers(rounds));
        let copy = |bytes: usize| {
            let (to, from) = (self.target.local().slice(..bytes)?, self.source.slice(..bytes)?);
            ring.map_or(Ok(()), |[_, previous]| layer::copy_from_peer(stream, &to, &from, previous))
        };
        self.clear()?;
        let copy_seconds = self.seconds("copy engines", 1, || copy(self.source.len()))?;
        self.check(ring, self.source.len())?;
        Ok(DirectLink {
            launch_us: 1e6 * self.seconds("launch", self.rounds, || barriers(0))?,
            barrier_us: 1e6 * self.seconds("barrier", 1, || barriers(4 * self.rounds))?
                / (4 * self.rounds) as f64,
            gb_s: self.gb_s("direct", ring, self.sms.min(SMS[0]))?,
            sm_gb_s: self.gb_s("direct, one SM", ring, 1)?,
            copy_us: 1e6 * self.seconds("small copies", self.rounds, || copy(MESSAGE_BYTES))?,
            copy_gb_s: self.source.len() as f64 / copy_seconds / 1e9,
        })
    }

    fn network(&self, ring: Ring) -> Result<NetworkLink> {
        let each_us = |label, piece_bytes, ahead| -> Result<f64> {
            let how = Relay { piece_bytes, pieces: self.rounds, ahead };
            Ok(1e6 * self.relay(label, ring, 1, how)? / self.rounds as f64)
        };
        Ok(NetworkLink {
            latency_us: each_us("latency", SHORT_BYTES, 0)?,
            message_us: each_us("messages", MESSAGE_BYTES, AHEAD)?,
            gb_s: self.gb_s("network", ring, self.sms.min(SMS[1]))?,
            // The one SM both sends and receives.
            sm_gb_s: 2.0 * self.gb_s("network, one SM", ring, 1)?,
        })
    }

    fn gb_s(&self, label: &str, ring: Ring, blocks: usize) -> Result<f64> {
        // Whole pieces for each block.
        let blocks = 1 << blocks.ilog2();
        let pieces = (self.source.len() / blocks).div_ceil(LARGE_PIECE_BYTES);
        let how = Relay { piece_bytes: LARGE_PIECE_BYTES, pieces, ahead: AHEAD };
        Ok(self.source.len() as f64 / self.relay(label, ring, blocks, how)? / 1e9)
    }

    fn relay(&self, label: &str, ring: Ring, blocks: usize, how: Relay) -> Result<f64> {
        let grid = Grid::new(blocks, if self.bench.comm.gpu().is_some() { 512 } else { 32 });
        self.clear()?;
        let seconds = self.seconds(label, 1, || {
            let Some([next, _]) = ring else { return Ok(()) };
            self.devcomm.launch(
                &self.bench.stream,
                grid,
                relay(&self.target, &self.source, next, how.piece_bytes, how.pieces, how.ahead),
            )
        })?;
        self.check(ring, self.source.len().min(blocks * how.pieces * how.piece_bytes))?;
        Ok(seconds)
    }

    /// Collective: the slowest rank's time for `work`, in a graph that has it `times` over.
    fn seconds(
        &self,
        label: &str,
        times: usize,
        mut work: impl FnMut() -> warpwire::Result<()>,
    ) -> Result<f64> {
        let Bench { comm, stream, .. } = self.bench;
        let graph = stream.capture(|| (0..times).try_for_each(|_| work()))?;
        let sample = || Ok(flying_start(stream, || stream.replay(&graph))?);
        Ok(slowest(comm, self.bench.median(label.to_owned(), sample)?)? / times as f64)
    }

    /// Collective. What an earlier measurement left must not pass the next one's check.
    fn clear(&self) -> Result<()> {
        self.bench.stream.copy(&self.target.local(), &self.source.local())?;
        self.bench.stream.synchronize()?;
        Ok(self.bench.comm.barrier()?)
    }

    fn check(&self, ring: Ring, bytes: usize) -> Result<()> {
        let Some([_, previous]) = ring else { return Ok(()) };
        let found = self.bench.stream.read(&self.target.local().slice(..bytes)?)?;
        compare("what arrived", &found, &random(self.source.len(), previous as u64)[..bytes])
    }
}
