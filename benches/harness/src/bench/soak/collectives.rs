//! Random calls of [`Collectives`], on unsigned integers.

use anyhow::Result;
use fastrand::Rng;
use warpwire::{Algorithm, Collectives, Communicator, DType, ReduceOp, Transfer};

use super::Totals;
use super::model::call::any_size;
use super::plan::{Arena, MOST_CALLS, SoakPlan};

#[derive(Clone, Copy, Debug)]
enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Scatter,
    AllGather,
    Gather,
    Broadcast,
    AllToAll,
    SendAndReceive,
}

const KINDS: [Kind; 11] = {
    use Kind::*;
    [
        AllReduce,
        AllReduce,
        AllReduce,
        Reduce,
        ReduceScatter,
        Scatter,
        AllGather,
        Gather,
        Broadcast,
        AllToAll,
        SendAndReceive,
    ]
};
const DTYPES: [DType; 4] = [DType::U8, DType::U16, DType::U32, DType::U64];
const ALGORITHMS: [Algorithm; 5] = {
    use Algorithm::*;
    [LowLatency, OneHop, TwoHops, Hierarchical, CopyEngines]
};

pub(super) struct Collective<'a> {
    arena: Arena<'a>,
    collectives: Collectives,
}

impl<'a> Collective<'a> {
    /// Collective. The staging is small, so that long calls wrap around it.
    pub(super) fn new(comm: &'a Communicator, longest: usize, rng: &mut Rng) -> Result<Self> {
        let mut builder = Collectives::builder().staging_bytes(comm.size() << rng.u32(17..20));
        if rng.bool() {
            builder = builder.sms(rng.usize(1..=4));
        }
        if let Some(&algorithm) = ALGORITHMS.get(rng.usize(..2 * ALGORITHMS.len())) {
            builder = builder.algorithm(algorithm);
        }
        Ok(Self { arena: Arena::new(comm, longest)?, collectives: builder.build(comm)? })
    }

    /// Collective.
    pub(super) fn step(&self, rng: &mut Rng) -> Result<Totals> {
        let (mut plan, calls) = (SoakPlan::new(&self.arena, rng), rng.usize(1..=MOST_CALLS));
        (0..calls).try_for_each(|_| self.add(&mut plan, self.arena.longest / calls))?;
        plan.run()
    }

    fn add<'p>(&'p self, plan: &mut SoakPlan<'p>, longest: usize) -> Result<()> {
        let (me, ranks, rng) = (self.arena.comm.rank(), self.arena.comm.size(), &mut plan.rng);
        let (kind, dtype) = (KINDS[rng.usize(..KINDS.len())], DTYPES[rng.usize(..DTYPES.len())]);
        let op = [ReduceOp::Sum, ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max][rng.usize(..4)];
        // For sends, `root` is the distance from sender to receiver.
        let (root, size) = (rng.usize(..ranks), dtype.size());
        let (outputs, inputs) = match kind {
            Kind::ReduceScatter | Kind::Scatter => (1, ranks),
            Kind::AllGather | Kind::Gather => (ranks, 1),
            Kind::AllToAll => (ranks, ranks),
            _ => (1, 1),
        };
        let most = longest / outputs.max(inputs) / size;
        let len = size * if rng.bool() { rng.usize(..=most) } else { any_size(rng, most) };
        let in_place = match kind {
            Kind::AllReduce | Kind::AllToAll => rng.u8(..4) == 0,
            _ => matches!(kind, Kind::Broadcast),
        };
        let sides = [plan.any_side(), plan.any_side()];
        let input = plan.part(sides[0], inputs * len, size);
        let output =
            if in_place { input.clone() } else { plan.part(sides[1], outputs * len, size) };

        let given = plan.all_hold(&input);
        let parts = |index: usize| given.iter().map(move |all| &all[index * len..][..len]);
        let total =
            matches!(kind, Kind::AllReduce | Kind::Reduce).then(|| reduce(parts(0), size, op));
        for rank in 0..ranks {
            let due = match kind {
                Kind::Reduce | Kind::Gather if rank != root => continue,
                Kind::AllReduce | Kind::Reduce => total.clone().unwrap_or_default(),
                Kind::ReduceScatter => reduce(parts(rank), size, op),
                Kind::Scatter => given[root][rank * len..][..len].to_vec(),
                Kind::AllGather | Kind::Gather => given.concat(),
                Kind::Broadcast => given[root].clone(),
                Kind::AllToAll => Vec::from_iter(parts(rank)).concat(),
                Kind::SendAndReceive => given[(rank + ranks - root) % ranks].clone(),
            };
            plan.holds(rank, &output).copy_from_slice(&due);
        }

        let name = format!("{kind:?} ({dtype:?}, {op:?}, root {root}) from {input} to {output}");
        let to = plan.operand(&output)?.with_dtype(dtype);
        let (from, all) = (plan.operand(&input)?.with_dtype(dtype), &self.collectives);
        plan.add(name, inputs * len, move |stream| match kind {
            Kind::AllReduce => all.all_reduce(stream, &to, &from, op),
            Kind::Reduce => all.reduce(stream, &to, &from, op, root),
            Kind::ReduceScatter => all.reduce_scatter(stream, &to, &from, op),
            Kind::Scatter => all.scatter(stream, &to, &from, root),
            Kind::AllGather => all.all_gather(stream, &to, &from),
            Kind::Gather => all.gather(stream, &to, &from, root),
            Kind::Broadcast => all.broadcast(stream, &to, root),
            Kind::AllToAll => all.all_to_all(stream, &to, &from),
            Kind::SendAndReceive => {
                let (next, previous) = ((me + root) % ranks, (me + ranks - root) % ranks);
                all.batch(stream, &[Transfer::send(&from, next), Transfer::recv(&to, previous)])
            }
        });
        Ok(())
    }
}

/// The elements have `size` bytes.
fn reduce<'a>(mut parts: impl Iterator<Item = &'a [u8]>, size: usize, op: ReduceOp) -> Vec<u8> {
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |high, &low| high << 8 | u64::from(low));
    let mut totals = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        for (total, element) in totals.chunks_exact_mut(size).zip(part.chunks_exact(size)) {
            let (a, b) = (number(total), number(element));
            let result = match op {
                ReduceOp::Min => a.min(b),
                ReduceOp::Max => a.max(b),
                _ => a.wrapping_add(b),
            };
            total.iter_mut().zip(result.to_le_bytes()).for_each(|(byte, new)| *byte = new);
        }
    }
    totals
}
