//! One collective call, with its operands anywhere that they can be, checked against the model.

use std::ops::Range;

use warpwire::{Collectives, DType, Factor, Operand, ReduceOp, Result, Window};

use super::model::{DTYPES, OPS, coarse_elements, elements, reduced};
use crate::common::{Rank, assert_same, random_bytes};
use crate::placement::hosts_of;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Gather,
    Scatter,
    Broadcast,
    AllToAll,
    Uneven,
}

use Kind::*;

pub(super) const KINDS: [Kind; 9] =
    [AllReduce, Reduce, ReduceScatter, AllGather, Gather, Scatter, Broadcast, AllToAll, Uneven];

#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) kind: Kind,
    pub(super) dtype: DType,
    pub(super) op: ReduceOp,
    /// The sum is premultiplied: by a value on even ranks, and by device memory on the others.
    pub(super) premultiplied: bool,
    /// The order of a sum makes no difference.
    pub(super) coarse: bool,
    /// The elements in a part.
    pub(super) count: usize,
    pub(super) root: usize,
    pub(super) in_place: bool,
    /// For the input and the output: whether it is a window, and how far past an aligned address.
    pub(super) windows: [bool; 2],
    pub(super) skews: [usize; 2],
    pub(super) seed: usize,
}

impl Case {
    pub(super) fn random(kind: Kind, most_bytes: usize, ranks: usize, seed: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let dtype = DTYPES[random.usize(..DTYPES.len())];
        let bytes = [0, 1, 17, most_bytes / 8, most_bytes, most_bytes][random.usize(..6)];
        Self {
            kind,
            dtype,
            op: OPS[random.usize(..OPS.len())],
            premultiplied: false,
            coarse: false,
            count: random.usize(bytes.div_ceil(2)..=bytes).div_ceil(dtype.size()),
            root: random.usize(..ranks),
            in_place: kind == Broadcast || random.bool(),
            windows: [random.bool(), random.bool()],
            skews: [(); 2].map(|()| if random.bool() { 0 } else { random.usize(..16) }),
            seed,
        }
    }

    /// The elements that `from` has for `to`.
    fn split(&self, from: usize, to: usize) -> usize {
        let pair = if self.in_place { from + to } else { 2 * from + to };
        if self.kind == Uneven { self.count * (pair % 4) / 3 } else { self.count }
    }

    /// The part of `from`'s input that concerns `to`.
    fn part(&self, from: usize, to: usize) -> Range<usize> {
        let divided = matches!(self.kind, ReduceScatter | Scatter | AllToAll | Uneven);
        let start: usize = (0..if divided { to } else { 0 }).map(|to| self.split(from, to)).sum();
        start * self.dtype.size()..(start + self.split(from, to)) * self.dtype.size()
    }

    fn input(&self, rank: usize, ranks: usize) -> Vec<u8> {
        let count = self.part(rank, ranks - 1).end / self.dtype.size();
        let make = if self.coarse { coarse_elements } else { elements };
        make(self.dtype, count, self.seed << 8 | rank)
    }

    fn factor(&self, rank: usize) -> Option<Vec<u8>> {
        self.premultiplied.then(|| elements(self.dtype, 1, !self.seed << 8 | rank))
    }

    fn output(&self, me: usize, hosts: &[Vec<usize>]) -> Vec<u8> {
        let ranks = hosts.iter().map(Vec::len).sum();
        let factors: Vec<_> = (0..ranks).filter_map(|rank| self.factor(rank)).collect();
        let inputs: Vec<_> = (0..ranks).map(|rank| self.input(rank, ranks)).collect();
        let parts: Vec<_> = (0..ranks).map(|rank| &inputs[rank][self.part(rank, me)]).collect();
        match self.kind {
            AllReduce | Reduce | ReduceScatter => {
                reduced(self.dtype, self.op, &parts, (&factors, hosts))
            }
            Scatter | Broadcast => parts[self.root].to_vec(),
            AllGather | Gather | AllToAll | Uneven => parts.concat(),
        }
    }

    /// Runs it in `arena`, all the rest of which must stay as it was.
    pub(super) fn check(
        &self,
        rank: &Rank,
        collectives: &Collectives,
        arena: &Window<u8>,
    ) -> Result<()> {
        let Self { kind, op, root, .. } = *self;
        let (me, ranks, stream) = (rank.rank(), rank.size(), &rank.stream);
        let (input, output) = (self.input(me, ranks), self.output(me, &hosts_of(rank)?));
        let own_part = me * self.count * self.dtype.size();
        let output_at = 64 + self.skews[1];
        let [input_at, output_at] = match kind {
            _ if !self.in_place => [arena.len() / 2 + self.skews[0], output_at],
            AllGather | Gather => [output_at + own_part, output_at],
            ReduceScatter | Scatter => [output_at, output_at + own_part],
            _ => [output_at; 2],
        };
        let mut image = random_bytes(self.seed, arena.len());
        image[input_at..][..input.len()].copy_from_slice(&input);
        stream.write(&arena.local(), &image)?;
        if me == root || !matches!(kind, Reduce | Gather) {
            image[output_at..][..output.len()].copy_from_slice(&output);
        }

        let operand = |at: usize, len: usize, window: bool| -> Result<Operand> {
            let part = arena.slice(at..at + len)?;
            let operand = if window { Operand::from(&part) } else { Operand::from(&part.local()) };
            Ok(operand.with_dtype(self.dtype))
        };
        let mut from = operand(input_at, input.len(), self.windows[0])?;
        if let Some(bytes) = self.factor(me) {
            let value = bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
            let factor = match me % 2 {
                0 => Factor::from(value),
                _ => Factor::from(&rank.buffer_from(&bytes)?),
            };
            from = from.times(factor.with_dtype(self.dtype));
        }
        let to = operand(output_at, output.len(), self.windows[1])?;
        match kind {
            AllReduce => collectives.all_reduce(stream, to, from, op),
            Reduce => collectives.reduce(stream, to, from, op, root),
            ReduceScatter => collectives.reduce_scatter(stream, to, from, op),
            AllGather => collectives.all_gather(stream, to, from),
            Gather => collectives.gather(stream, to, from, root),
            Scatter => collectives.scatter(stream, to, from, root),
            Broadcast => collectives.broadcast(stream, to, root),
            AllToAll => collectives.all_to_all(stream, to, from),
            Uneven => {
                let receives: Vec<_> = (0..ranks).map(|peer| self.split(peer, me)).collect();
                let sends: Vec<_> = (0..ranks).map(|peer| self.split(me, peer)).collect();
                collectives.all_to_all_uneven(stream, to, from, &receives, &sends)
            }
        }?;
        assert_same(&rank.read(&arena.local())?, &image, (me, self));
        Ok(())
    }
}

pub(super) fn arena(rank: &Rank, most_bytes: usize) -> Result<Window<u8>> {
    rank.window("arena", 2 * (rank.size() * (most_bytes + 16) + 128).next_multiple_of(16))
}
