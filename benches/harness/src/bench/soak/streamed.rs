//! Random calls of [`Rma`].

use anyhow::Result;
use fastrand::Rng;
use warpwire::{Communicator, Rma};

use super::Totals;
use super::model::call::any_size;
use super::plan::{Arena, MOST_CALLS, Side, SoakPlan};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    PutThenBarrier,
    PutThenSignal,
    PutWithSignal,
    Get,
}

const KINDS: [Kind; 4] =
    [Kind::PutThenBarrier, Kind::PutThenSignal, Kind::PutWithSignal, Kind::Get];

pub(super) struct Streamed<'a> {
    arena: Arena<'a>,
    rma: Rma,
}

impl<'a> Streamed<'a> {
    /// Collective.
    pub(super) fn new(comm: &'a Communicator, longest: usize) -> Result<Self> {
        Ok(Self { arena: Arena::new(comm, longest)?, rma: Rma::new(comm)? })
    }

    /// Collective.
    pub(super) fn step(&self, rng: &mut Rng) -> Result<Totals> {
        let (mut plan, calls) = (SoakPlan::new(&self.arena, rng), rng.usize(1..=MOST_CALLS));
        for _ in 0..calls {
            let len = self.arena.longest / calls;
            let len = if rng.bool() { rng.usize(..=len) } else { any_size(rng, len) };
            self.add(&mut plan, len)?;
        }
        plan.run()
    }

    /// Adds a put from each rank to the rank some places on, which copies the bytes as soon as it may.
    fn add<'p>(&'p self, plan: &mut SoakPlan<'p>, len: usize) -> Result<()> {
        let (me, ranks, rma) = (self.arena.comm.rank(), self.arena.comm.size(), &self.rma);
        let (kind, shift) = (KINDS[plan.rng.usize(..KINDS.len())], plan.rng.usize(..ranks));
        let (next, previous) = ((me + shift) % ranks, (me + ranks - shift) % ranks);
        let (signal, side) = (plan.rng.usize(..4), plan.any_side());
        let [remote, local, copy] =
            [Side::Window, side, Side::Buffer].map(|side| plan.part(side, len, 1));
        let (to, from) = if kind == Kind::Get { (&local, &remote) } else { (&remote, &local) };
        for (rank, sent) in plan.all_hold(from).iter().enumerate() {
            for part in [to, &copy] {
                plan.holds((rank + shift) % ranks, part).copy_from_slice(sent);
            }
        }

        let name = format!("{kind:?} from {from} to {to}, {shift} ranks on, copied to {copy}");
        let (arrived, copy, remote) =
            (plan.buffer(to)?, plan.buffer(&copy)?, plan.window(&remote)?);
        let (buffer, window) = (plan.buffer(&local)?, plan.window(&local)?);
        macro_rules! with_local {
            (|$local:ident| $call:expr) => {
                match (side, &window, &buffer) {
                    (Side::Window, $local, _) => $call,
                    (Side::Buffer, _, $local) => $call,
                }
            };
        }
        plan.add(name, len, move |stream| {
            with_local!(|local| match kind {
                Kind::Get => rma.get(stream, previous, local, &remote),
                Kind::PutWithSignal => rma.put_signal(stream, next, &remote, local, signal),
                _ => rma.put(stream, next, &remote, local),
            })?;
            if kind == Kind::PutThenSignal {
                rma.signal(stream, next, signal)?;
            }
            match kind {
                Kind::Get => {}
                Kind::PutThenBarrier => rma.barrier(stream)?,
                _ => rma.wait_signal(stream, [previous], signal, 1)?,
            }
            stream.copy(&copy, &arrived)
        });
        Ok(())
    }
}
