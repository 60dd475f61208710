//! Every collective against a model, by every algorithm, and in every place that operands can be.

use std::ops::Range;

use warpwire::{Collectives, DType, Factor, Operand, ReduceOp, Result, Window};

use super::model::{BITWISE_OPS, DTYPES, OPS, elements, from_fp8, reduced};
use super::{ALGORITHMS, cramped};
use crate::common::{Rank, Setup, assert_same, layer_job, random_bytes};
use crate::routes::Route;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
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

const KINDS: [Kind; 9] =
    [AllReduce, Reduce, ReduceScatter, AllGather, Gather, Scatter, Broadcast, AllToAll, Uneven];

#[derive(Clone, Copy, Debug)]
struct Case {
    kind: Kind,
    dtype: DType,
    op: ReduceOp,
    /// The sum is premultiplied: by a value on even ranks, and by device memory on the others.
    premultiplied: bool,
    /// The elements in a part.
    count: usize,
    root: usize,
    in_place: bool,
    /// For the input and the output: whether it is a window, and how far past an aligned address.
    windows: [bool; 2],
    skews: [usize; 2],
    seed: usize,
}

impl Case {
    fn random(kind: Kind, most_bytes: usize, ranks: usize, seed: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let dtype = DTYPES[random.usize(..DTYPES.len())];
        let bytes = [0, 1, 17, most_bytes / 8, most_bytes, most_bytes][random.usize(..6)];
        Self {
            kind,
            dtype,
            op: OPS[random.usize(..OPS.len())],
            premultiplied: false,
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
        elements(self.dtype, count, self.seed << 8 | rank)
    }

    fn factor(&self, rank: usize) -> Option<Vec<u8>> {
        self.premultiplied.then(|| elements(self.dtype, 1, !self.seed << 8 | rank))
    }

    fn output(&self, me: usize, ranks: usize) -> Vec<u8> {
        let factors: Vec<_> = (0..ranks).filter_map(|rank| self.factor(rank)).collect();
        let inputs: Vec<_> = (0..ranks).map(|rank| self.input(rank, ranks)).collect();
        let parts: Vec<_> = (0..ranks).map(|rank| &inputs[rank][self.part(rank, me)]).collect();
        match self.kind {
            AllReduce | Reduce | ReduceScatter => reduced(self.dtype, self.op, &parts, &factors),
            Scatter | Broadcast => parts[self.root].to_vec(),
            AllGather | Gather | AllToAll | Uneven => parts.concat(),
        }
    }

    /// Runs it in `arena`, all the rest of which must stay as it was.
    fn check(&self, rank: &Rank, collectives: &Collectives, arena: &Window<u8>) -> Result<()> {
        let Self { kind, op, root, .. } = *self;
        let (me, ranks, stream) = (rank.rank(), rank.size(), &rank.stream);
        let (input, output) = (self.input(me, ranks), self.output(me, ranks));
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

fn arena(rank: &Rank, most_bytes: usize) -> Result<Window<u8>> {
    rank.window("arena", 2 * (rank.size() * (most_bytes + 16) + 128).next_multiple_of(16))
}

/// `rounds` random cases of each kind, by each algorithm.
fn random_cases(rank: &Rank, rounds: usize, most_bytes: usize) -> Result<()> {
    let (arena, mut seed) = (arena(rank, most_bytes)?, 1000 * rank.size());
    for algorithm in ALGORITHMS {
        let collectives = cramped(rank, algorithm)?;
        // Across a network nothing is flagged, and the cases would repeat those of one hop.
        let rounds = if collectives.algorithm(0) == algorithm { rounds } else { 0 };
        for kind in KINDS.repeat(rounds) {
            seed += 1;
            Case::random(kind, most_bytes, rank.size(), seed).check(rank, &collectives, &arena)?;
        }
    }
    Ok(())
}

#[test]
fn every_collective_is_right_on_every_route() {
    layer_job(3, |rank| random_cases(rank, 2, 2500));
}

#[test]
fn any_number_of_ranks_will_do() {
    for (ranks, rounds) in [(1, 4), (2, 6), (5, 4), (9, 1)] {
        Setup::mapped().run(ranks, |rank| random_cases(rank, rounds, 6000));
    }
    Setup::any_route().only(&[Route::ChaosMixed]).run(5, |rank| random_cases(rank, 1, 1500));
}

#[test]
fn the_default_sizes_and_choices_are_right_too() {
    Setup::any_route().only(&[Route::Direct, Route::Mixed]).run(3, |rank| {
        let (collectives, arena) = (Collectives::new(rank)?, arena(rank, 4 * 175_001)?);
        let chosen = [4 * 70, 4 * 175_001].map(|bytes| collectives.algorithm(bytes));
        let direct = (0..3).all(|peer| rank.route(peer) == Some(warpwire::Route::Direct));
        assert_eq!(chosen, [ALGORITHMS[usize::from(!direct)], ALGORITHMS[2]]);
        let kinds = [AllReduce, Broadcast, AllToAll].into_iter().enumerate();
        for ((seed, kind), count) in kinds.flat_map(|kind| [70, 175_001].map(|n| (kind, n))) {
            let case = Case::random(kind, 0, 3, seed + count);
            Case { count, dtype: DType::I32, ..case }.check(rank, &collectives, &arena)?;
        }
        Ok(())
    });
}

#[test]
fn every_type_has_every_reduction() {
    Setup::mapped().run(3, |rank| {
        let arena = arena(rank, 8 * 99)?;
        for algorithm in [ALGORITHMS[0], ALGORITHMS[2]] {
            let collectives = cramped(rank, algorithm)?;
            let pairs = DTYPES.into_iter().flat_map(|dtype| OPS.map(|op| (dtype, op)));
            let integers = DTYPES.into_iter().filter(|dtype| dtype.is_integer());
            let pairs = pairs.chain(integers.flat_map(|dtype| BITWISE_OPS.map(|op| (dtype, op))));
            for (seed, (dtype, op)) in pairs.enumerate() {
                let case = Case { dtype, op, count: 99, ..Case::random(AllReduce, 0, 3, seed) };
                case.check(rank, &collectives, &arena)?;
            }
        }
        Ok(())
    });
}

/// The emulator reduces most of a long piece in runs of 8 KiB.
#[test]
fn long_pieces_are_reduced_rightly_to_their_ragged_ends() {
    Setup::any_route().only(&[Route::Direct, Route::Mixed]).run(3, |rank| {
        let (arena, mut seed) = (arena(rank, 36_100)?, 0);
        for algorithm in [ALGORITHMS[1], ALGORITHMS[2]] {
            let builder = Collectives::builder().algorithm(algorithm).sms(1);
            let collectives = builder.staging_bytes(1 << 20).build(rank)?;
            for (dtype, sums) in DTYPES.into_iter().flat_map(|one| [(one, true), (one, false)]) {
                seed += 1;
                let case = Case::random(KINDS[seed % 3], 0, 3, seed);
                let op = if sums { ReduceOp::Sum } else { case.op };
                let count = 36_000 / dtype.size() + 1;
                Case { dtype, op, count, ..case }.check(rank, &collectives, &arena)?;
            }
        }
        Ok(())
    });
}

#[test]
fn each_rank_premultiplies_by_its_own_factor() {
    Setup::any_route().only(&[Route::Direct, Route::Mixed]).run(3, |rank| {
        let arena = arena(rank, 8 * 99)?;
        for (turn, algorithm) in ALGORITHMS.into_iter().enumerate() {
            let collectives = cramped(rank, algorithm)?;
            for (seed, dtype) in DTYPES.into_iter().enumerate() {
                let case = Case::random(KINDS[(seed + turn) % 3], 0, 3, seed + 100 * turn);
                Case { dtype, op: ReduceOp::Sum, premultiplied: true, count: 99, ..case }.check(
                    rank,
                    &collectives,
                    &arena,
                )?;
            }
        }
        Ok(())
    });
}

#[test]
fn fp8_results_are_rounded_to_nearest_even_over_the_whole_range() {
    Setup::mapped().run(2, |rank| {
        let collectives = Collectives::new(rank)?;
        for dtype in [DType::E4m3, DType::E5m2] {
            let numbers = Vec::from_iter((0..=255).filter(|&bits| !from_fp8(dtype, bits).is_nan()));
            let mut random = fastrand::Rng::with_seed(1);
            let inputs = [(); 2]
                .map(|()| Vec::from_iter((0..4000).flat_map(|_| random.choice(&numbers).copied())));
            let (input, output) =
                (rank.buffer_from(&inputs[rank.rank()])?, rank.buffer::<u8>(4000)?);
            let [from, to] = [&input, &output].map(|one| Operand::from(one).with_dtype(dtype));
            for op in [ReduceOp::Sum, ReduceOp::Product] {
                collectives.all_reduce(&rank.stream, &to, &from, op)?;
                let wanted = reduced(dtype, op, &[&inputs[0], &inputs[1]], &[]);
                assert_same(&rank.read(&output)?, &wanted, (dtype, op));
            }
        }
        Ok(())
    });
}

#[test]
fn a_broadcast_keeps_the_bits_of_nans() {
    Setup::mapped().run(3, |rank| {
        let sent = [0xff, 0xff, 0xc1, 0x7f, 0x01, 0x7c, 0x7d, 0xfd].repeat(64);
        for algorithm in ALGORITHMS {
            let collectives = cramped(rank, algorithm)?;
            for dtype in DTYPES {
                let given = if rank.rank() == 1 { sent.clone() } else { vec![0_u8; sent.len()] };
                let data = rank.buffer_from(&given)?;
                collectives.broadcast(&rank.stream, Operand::from(&data).with_dtype(dtype), 1)?;
                assert_same(&rank.read(&data)?, &sent, (algorithm, dtype));
            }
        }
        Ok(())
    });
}

#[test]
fn a_nan_on_any_rank_survives_every_reduction() {
    Setup::mapped().run(3, |rank| {
        let (collectives, output) = (Collectives::new(rank)?, rank.buffer::<f32>(4)?);
        let mut values = [1.0; 4];
        values[rank.rank()] = f32::NAN;
        let input = rank.buffer_from(&values)?;
        for op in OPS {
            collectives.all_reduce(&rank.stream, &output, &input, op)?;
            let nans: Vec<_> = rank.read(&output)?.into_iter().map(f32::is_nan).collect();
            assert_eq!(nans, [true, true, true, false], "{op:?}");
        }
        Ok(())
    });
}

#[test]
fn two_hops_send_no_more_than_they_must() {
    const BYTES: usize = 3000;
    Setup::any_route().only(&[Route::Direct, Route::Mixed]).run(3, |rank| {
        let (collectives, arena) = (cramped(rank, ALGORITHMS[2])?, arena(rank, BYTES)?);
        let least =
            [(AllReduce, 4), (ReduceScatter, 6), (AllGather, 6), (Broadcast, 2), (AllToAll, 6)];
        for (kind, parts) in least {
            for window in [false, true] {
                let case = Case { dtype: DType::U8, count: BYTES, ..Case::random(kind, 0, 3, 1) };
                let before = collectives.bytes_sent(&rank.stream)?;
                Case { windows: [window; 2], skews: [0; 2], ..case }.check(
                    rank,
                    &collectives,
                    &arena,
                )?;
                let sent =
                    rank.all_gather(&[collectives.bytes_sent(&rank.stream)? - before])?.concat();
                assert_eq!(sent.iter().sum::<u64>(), parts * BYTES as u64, "{kind:?}");
                assert!(kind != Broadcast || sent[case.root] == BYTES as u64, "{sent:?}");
            }
        }
        Ok(())
    });
}
