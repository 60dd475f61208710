//! The steps of a round, and what they run on.

use std::fmt;

use anyhow::{Context, Result};
use fastrand::Rng;
use warpwire::Communicator;

use super::Totals;
use super::collectives::Collective;
use super::model::call::any_size;
use super::streamed::Streamed;
use super::transfers::Transfers;
use crate::moe::layer::{self, Decode};

#[derive(Clone, Copy, Debug)]
enum Work {
    Transfers,
    Streamed,
    Collectives,
    Decode,
    Prefill,
}

const WORKS: [Work; 5] =
    [Work::Transfers, Work::Streamed, Work::Collectives, Work::Decode, Work::Prefill];

#[derive(Clone, Copy, Debug)]
enum Step {
    /// On the windows and devcomms that last as long as the communicator.
    Lasting(Work),
    /// On new ones, which are then dropped.
    Fresh(Work),
    /// On a new communicator of so many ranks, in a new order.
    Split(Work, usize),
}

/// One rank of a communicator that is being soaked.
pub(super) struct Rank<'a> {
    comm: &'a Communicator,
    rng: Rng,
    /// How many steps have ended well.
    pub(super) steps: usize,
    pub(super) totals: Totals,
    transfers: Transfers<'a>,
    streamed: Streamed<'a>,
    collective: Collective<'a>,
    decode: Decode<'a>,
}

impl<'a> Rank<'a> {
    /// Collective. All that it will do follows from `seed`.
    pub(super) fn new(comm: &'a Communicator, seed: u64) -> Result<Self> {
        let (mut rng, longest) = (Rng::with_seed(seed), longest(comm) / 4);
        Ok(Self {
            comm,
            steps: 0,
            totals: Totals::default(),
            transfers: Transfers::new(comm, longest, &mut rng)?,
            streamed: Streamed::new(comm, longest)?,
            collective: Collective::new(comm, longest, &mut rng)?,
            decode: Decode::new(comm, &mut rng)?,
            rng,
        })
    }

    /// Collective: a step of every kind, and several of some, in a random order.
    pub(super) fn round(&mut self) -> Result<()> {
        let (ranks, rng) = (self.comm.size(), &mut self.rng);
        let lasting =
            [(Work::Transfers, 5), (Work::Streamed, 2), (Work::Collectives, 3), (Work::Decode, 2)];
        let lasting =
            lasting.into_iter().flat_map(|(work, times)| vec![Step::Lasting(work); times]);
        let mut steps = Vec::from_iter(lasting.chain(WORKS.map(Step::Fresh)));
        for members in [ranks, rng.usize(1..=ranks)] {
            steps.push(Step::Split(WORKS[rng.usize(..WORKS.len())], members));
        }
        rng.shuffle(&mut steps);
        for step in steps {
            let (mut rng, me) = (self.rng.fork(), self.comm.rank());
            let ended = self.take(step, &mut rng).and_then(|totals| {
                // Where ranks share a GPU, none is to allocate while the kernels of others wait.
                self.comm.barrier()?;
                Ok(totals)
            });
            self.totals +=
                ended.with_context(|| format!("step {} ({step}), rank {me}", self.steps))?;
            self.steps += 1;
        }
        Ok(())
    }

    fn take(&mut self, step: Step, rng: &mut Rng) -> Result<Totals> {
        match step {
            Step::Lasting(Work::Transfers) => self.transfers.step(rng),
            Step::Lasting(Work::Streamed) => self.streamed.step(rng),
            Step::Lasting(Work::Collectives) => self.collective.step(rng),
            Step::Lasting(_) => self.decode.run(rng).map(of_layer),
            Step::Fresh(work) => afresh(self.comm, work, rng),
            Step::Split(work, members) => {
                let mut keys = Vec::from_iter(0..self.comm.size());
                rng.shuffle(&mut keys);
                let key = keys[self.comm.rank()];
                let Some(child) = self.comm.split((key < members).then_some(0), key as i64)? else {
                    return Ok(Totals::default());
                };
                let totals = super::or_abort(&child, afresh(&child, work, rng))?;
                child.barrier()?;
                Ok(totals)
            }
        }
    }
}

/// Collective.
fn afresh(comm: &Communicator, work: Work, rng: &mut Rng) -> Result<Totals> {
    let longest = longest(comm);
    let longest = if rng.u8(..4) == 0 { longest } else { any_size(rng, longest) };
    match work {
        Work::Transfers => {
            let mut transfers = Transfers::new(comm, longest, rng)?;
            let totals = transfers.step(rng)?;
            if rng.bool() {
                transfers.close()?;
            }
            Ok(totals)
        }
        Work::Streamed => Streamed::new(comm, longest)?.step(rng),
        Work::Collectives => Collective::new(comm, longest, rng)?.step(rng),
        Work::Decode => Decode::new(comm, rng)?.run(rng).map(of_layer),
        Work::Prefill => layer::prefill(comm, rng).map(of_layer),
    }
}

/// The most bytes in one call. Every rank models the memory of all, so it falls as they get more.
fn longest(comm: &Communicator) -> usize {
    ((36 << 20) / comm.size().pow(2)).clamp(4 << 10, 4 << 20)
}

/// A dispatch and a combine of tokens with so many `bytes`. Only one copy of each is counted.
fn of_layer(bytes: usize) -> Totals {
    Totals { operations: 2, moved_bytes: bytes, checked_bytes: bytes }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Lasting(work) | Self::Fresh(work) | Self::Split(work, _)) = self;
        f.write_str(match work {
            Work::Transfers => "a kernel's transfers",
            Work::Streamed => "stream-ordered calls",
            Work::Collectives => "collectives",
            Work::Decode => "MoE decode",
            Work::Prefill => "MoE prefill",
        })?;
        match self {
            Self::Lasting(_) => Ok(()),
            Self::Fresh(_) => write!(f, ", on new windows"),
            Self::Split(_, members) => write!(f, ", on a split of {members} ranks"),
        }
    }
}
