//! All-reduce, residual and RMSNorm in one call, against a reference on the host.

use std::hash::{DefaultHasher, Hash, Hasher};

use half::{bf16, f16};
use warpwire::{
    Bf16, Buffer, Collectives, DType, E4m3, Element, ErrorKind, F16, FusedNorm, NormArrays,
    NormOutput, Pod, Result,
};

use crate::common::{Rank, SHORT, Setup, assert_error, assert_same};
use crate::routes::{Route, Routes};

const EPSILON: f32 = 1e-3;
/// The relative error allowed to the arithmetic in `f32`, before the one rounding.
const SLACK: f64 = 2e-5;
/// The bytes on each side of an array, which no call may change. As 16 bits or as 8, they are NaNs.
const MARGIN: [u8; 32] = [0xff; 32];
/// With this scale, the largest outputs saturate.
const SCALE: f32 = 1.0 / 200.0;
/// The types, and the scale of an FP8 output.
const FORMATS: [(DType, Option<f32>); 4] = [
    (DType::Bf16, None),
    (DType::F16, None),
    (DType::Bf16, Some(SCALE)),
    (DType::F16, Some(SCALE)),
];

fn narrow(dtype: DType, value: f32) -> u16 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_bits(),
        _ => bf16::from_f32(value).to_bits(),
    }
}

fn widen(dtype: DType, bits: u16) -> f32 {
    match dtype {
        DType::F16 => f16::from_bits(bits).to_f32(),
        _ => bf16::from_bits(bits).to_f32(),
    }
}

/// The arrays of a call, and what it should give.
struct Case {
    dtype: DType,
    scale: Option<f32>,
    inputs: Vec<Vec<u16>>,
    residual: Vec<u16>,
    weight: Vec<u16>,
    new_residual: Vec<u16>,
    /// The least and the most that each element of the output can be.
    output: Vec<[f32; 2]>,
}

impl Case {
    fn new(ranks: usize, [rows, hidden]: [usize; 2], format: (DType, Option<f32>)) -> Self {
        let (dtype, scale) = format;
        let seed = (rows << 32 | hidden << 1) as u64 | u64::from(scale.is_some());
        let mut rng = fastrand::Rng::with_seed(seed);
        // Rows differ in size. In every third, epsilon outweighs the mean square.
        let mut random = |rows: usize| -> Vec<u16> {
            let sizes = (0..rows).flat_map(|row| vec![[4.0, 0.01, 900.0][row % 3]; hidden]);
            sizes.map(|size| narrow(dtype, size * (rng.f32() - 0.5))).collect()
        };
        let inputs: Vec<_> = (0..ranks).map(|_| random(rows)).collect();
        let (residual, weight) = (random(rows), random(1));

        let add = |(at, old): (usize, &u16)| {
            let sum = narrow(dtype, inputs.iter().map(|input| widen(dtype, input[at])).sum());
            narrow(dtype, widen(dtype, sum) + widen(dtype, *old))
        };
        let new_residual: Vec<_> = residual.iter().enumerate().map(add).collect();
        let exact = |bits: &u16| f64::from(widen(dtype, *bits));
        let round = |value: f64| match scale {
            None => widen(dtype, narrow(dtype, value as f32)),
            Some(scale) => E4m3::from_f32((value / f64::from(scale)) as f32).to_f32(),
        };
        let mut output = Vec::new();
        for row in new_residual.chunks(hidden) {
            let mean = row.iter().map(|bits| exact(bits).powi(2)).sum::<f64>() / hidden as f64;
            let root = (mean + f64::from(EPSILON)).sqrt();
            output.extend(row.iter().zip(&weight).map(|(bits, weight)| {
                let value = exact(bits) / root * exact(weight);
                [-SLACK, SLACK].map(|slack| round(value + slack * value.abs()))
            }));
        }
        Self { dtype, scale, inputs, residual, weight, new_residual, output }
    }

    fn upload(&self, rank: &Rank) -> Result<Uploaded<'_>> {
        self.upload_first(rank, self.residual.len() / self.weight.len())
    }

    fn upload_first(&self, rank: &Rank, rows: usize) -> Result<Uploaded<'_>> {
        let len = rows * self.weight.len();
        let blank = |size: usize| Fenced::new(rank, &vec![0xff_u8; size * len]);
        Ok(Uploaded {
            case: self,
            len,
            output: blank(if self.scale.is_some() { 1 } else { 2 })?,
            new_residual: blank(2)?,
            input: Fenced::new(rank, &self.inputs[rank.rank()][..len])?,
            residual: Fenced::new(rank, &self.residual[..len])?,
            weight: Fenced::new(rank, &self.weight)?,
            scale: self.scale.map(|scale| rank.buffer_from(&[scale])).transpose()?,
        })
    }
}

/// An array between two [`MARGIN`]s.
struct Fenced(Buffer<u8>);

impl Fenced {
    fn new<T: Pod>(rank: &Rank, data: &[T]) -> Result<Self> {
        rank.buffer_from(&[&MARGIN, bytemuck::cast_slice(data), &MARGIN].concat()).map(Self)
    }

    fn array<T: Pod>(&self) -> Result<Buffer<T>> {
        self.0.slice(MARGIN.len()..self.0.len() - MARGIN.len())?.cast()
    }

    fn read<T: Pod>(&self, rank: &Rank) -> Result<Vec<T>> {
        let all = rank.read(&self.0)?;
        assert!(all.starts_with(&MARGIN) && all.ends_with(&MARGIN), "a margin was overwritten");
        let elements = all[MARGIN.len()..all.len() - MARGIN.len()].chunks(size_of::<T>());
        Ok(elements.map(bytemuck::pod_read_unaligned).collect())
    }
}

/// The first `len` elements of a case, in a rank's memory.
struct Uploaded<'a> {
    case: &'a Case,
    len: usize,
    output: Fenced,
    new_residual: Fenced,
    input: Fenced,
    residual: Fenced,
    weight: Fenced,
    scale: Option<Buffer<f32>>,
}

impl Uploaded<'_> {
    fn enqueue(&self, rank: &Rank, norm: &FusedNorm, all: &Collectives) -> Result<()> {
        match self.case.dtype {
            DType::F16 => self.enqueue_as::<F16>(rank, norm, all),
            _ => self.enqueue_as::<Bf16>(rank, norm, all),
        }
    }

    fn enqueue_as<T: Element>(
        &self,
        rank: &Rank,
        norm: &FusedNorm,
        all: &Collectives,
    ) -> Result<()> {
        let arrays = NormArrays::<T> {
            output: match &self.scale {
                None => NormOutput::Plain(&self.output.array()?),
                Some(scale) => NormOutput::Fp8 { rows: &self.output.array()?, scale },
            },
            new_residual: &self.new_residual.array()?,
            input: &self.input.array()?,
            residual: &self.residual.array()?,
            weight: &self.weight.array()?,
        };
        norm.run(&rank.stream, all, arrays, EPSILON)
    }

    /// Compares the results with the reference, and returns the bits of the output.
    fn check(&self, rank: &Rank) -> Result<Vec<u32>> {
        let (case, len) = (self.case, self.len);
        let name =
            format!("{len} of {:?}, in rows of {}", (case.dtype, case.scale), case.weight.len());
        assert_same(&self.new_residual.read(rank)?, &case.new_residual[..len], &name);
        assert_same(&self.input.read(rank)?, &case.inputs[rank.rank()][..len], &name);
        assert_same(&self.residual.read(rank)?, &case.residual[..len], &name);
        let output: Vec<_> = match case.scale {
            None => self.output.read(rank)?.into_iter().map(|one| widen(case.dtype, one)).collect(),
            Some(_) => self.output.read(rank)?.into_iter().map(E4m3::to_f32).collect(),
        };
        for (at, (value, [least, most])) in output.iter().zip(&case.output).enumerate() {
            assert!(
                (least..=most).contains(&value),
                "output {at} is {value} and should be from {least} to {most}, in {name}"
            );
        }
        Ok(output.into_iter().map(f32::to_bits).collect())
    }
}

fn routes(routes: &[Route]) -> Routes {
    Setup::any_route().only(routes)
}

fn digest(bits: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    bits.hash(&mut hasher);
    hasher.finish()
}

#[track_caller]
fn assert_ranks_agree(digests: &[u64]) {
    assert!(digests.windows(2).all(|pair| pair[0] == pair[1]), "the ranks differ: {digests:x?}");
}

/// Makes a call for each number of rows in each format, on one object and with no pause between them.
fn compare(routes: Routes, ranks: usize, hidden: usize, rows: &[usize]) {
    let cases = |format| rows.iter().map(move |&rows| Case::new(ranks, [rows, hidden], format));
    let cases: Vec<_> = FORMATS.into_iter().flat_map(cases).collect();
    assert_ranks_agree(&routes.run(ranks, |rank| {
        let (norm, all) = (FusedNorm::new(rank, hidden)?, Collectives::new(rank)?);
        let calls = cases.iter().map(|case| case.upload(rank)).collect::<Result<Vec<_>>>()?;
        calls.iter().try_for_each(|call| call.enqueue(rank, &norm, &all))?;
        let outputs = calls.iter().map(|call| call.check(rank)).collect::<Result<Vec<_>>>()?;
        rank.barrier().map(|()| digest(outputs))
    }));
}

#[test]
fn calls_in_a_row_match_the_reference_on_each_route() {
    compare(Setup::any_route().main(), 3, 100, &[1, 0, 5, 2, 3]);
}

#[test]
fn rows_of_any_length_match_the_reference() {
    for hidden in [1, 7, 7168, 9000] {
        compare(routes(&[Route::Direct, Route::Mixed]), 3, hidden, &[0, 1, 3]);
    }
}

#[test]
fn any_number_of_ranks_matches_the_reference() {
    for ranks in [1, 2, 5] {
        compare(routes(&[Route::Direct, Route::Mixed]), ranks, 264, &[3]);
    }
}

#[test]
fn there_can_be_more_rows_than_blocks() {
    compare(routes(&[Route::Direct, Route::Tcp]), 2, 20, &[131, 2]);
}

#[test]
fn many_rows_go_through_the_all_reduce_and_get_the_same_bits() {
    const HIDDEN: usize = 9001;
    const FEW: usize = 2;
    let cases = [FORMATS[0], FORMATS[3]].map(|one| Case::new(4, [80, HIDDEN], one));
    assert_ranks_agree(&routes(&[Route::Direct]).run(4, |rank| {
        let (norm, all) = (FusedNorm::new(rank, HIDDEN)?, Collectives::new(rank)?);
        // A call that is given these shows which way it goes.
        let broken = Collectives::new(rank)?;
        rank.barrier()?;
        broken.abort("on purpose");
        let mut digests = Vec::new();
        for case in &cases {
            let (many, few) = (case.upload(rank)?, case.upload_first(rank, FEW)?);
            many.enqueue(rank, &norm, &all)?;
            few.enqueue(rank, &norm, &broken)?;
            let (many, few) = (many.check(rank)?, few.check(rank)?);
            assert_same(&few, &many[..FEW * HIDDEN], (case.dtype, case.scale));
            digests.push(digest(many));
        }
        rank.barrier()?;
        let outcome = cases[0].upload(rank)?.enqueue(rank, &norm, &broken);
        assert_error(outcome, ErrorKind::Aborted, &["on purpose"]);
        Ok(digest(digests))
    }));
}

/// In the fused kernel, zero stands for a word that has not come, and words travel inverted.
#[test]
fn words_of_all_zeros_or_all_ones_arrive() {
    routes(&[Route::Direct]).run(2, |rank| {
        let (norm, all) = (FusedNorm::new(rank, 8)?, Collectives::new(rank)?);
        let bits = [[0, 0], [0, u64::MAX]][rank.rank()];
        let input = &rank.buffer_from(&bytemuck::cast::<[u64; 2], [Bf16; 8]>(bits))?;
        let ones = &rank.buffer_from(&[Bf16::from_f32(1.0); 8])?;
        let (output, new_residual) = (&rank.buffer(8)?, &rank.buffer(8)?);
        let output = NormOutput::Plain(output);
        let arrays = NormArrays { output, new_residual, input, residual: ones, weight: ones };
        norm.run(&rank.stream, &all, arrays, EPSILON)?;
        let found: Vec<_> = rank.read(new_residual)?.into_iter().map(Bf16::to_f32).collect();
        assert!(found[..4] == [1.0; 4] && found[4..].iter().all(|one| one.is_nan()), "{found:?}");
        rank.barrier()
    });
}

#[test]
fn a_graph_reads_its_arrays_and_its_scale_at_each_replay() {
    let case = |(rows, scale)| Case::new(2, [rows, 100], (DType::Bf16, Some(scale)));
    // The number of rows seeds the data. Only the first three are used.
    let cases = [(3, 1.0), (4, SCALE), (5, 0.3)].map(case);
    routes(&[Route::Direct, Route::Tcp]).run(2, |rank| {
        let (norm, all) = (FusedNorm::new(rank, 100)?, Collectives::new(rank)?);
        let mut call = cases[0].upload(rank)?;
        let graph = rank.stream.capture(|| call.enqueue(rank, &norm, &all))?;
        for case in &cases {
            rank.stream.write(&call.input.array()?, &case.inputs[rank.rank()][..call.len])?;
            rank.stream.write(&call.residual.array()?, &case.residual[..call.len])?;
            rank.stream.write(&call.weight.array()?, &case.weight)?;
            rank.stream.write(call.scale.as_ref().unwrap(), case.scale.as_slice())?;
            rank.stream.replay(&graph)?;
            call.case = case;
            call.check(rank)?;
        }
        rank.barrier()
    });
}

#[test]
fn a_hidden_size_that_is_out_of_range_or_differs_is_refused() {
    Setup::mapped().run(2, |rank| {
        for hidden in [0, (1 << 24) + 1] {
            let words = [&*format!("hidden is {hidden}; it can be from 1 to 2^24")];
            assert_error(FusedNorm::new(rank, hidden), ErrorKind::Invalid, &words);
        }
        let outcome = FusedNorm::new(rank, 64 + rank.rank());
        assert_error(outcome, ErrorKind::Mismatch, &["hidden", "64", "65"]);
        Ok(())
    });
}

#[test]
fn arrays_that_overlap_or_have_the_wrong_length_are_refused() {
    const OVERLAP: &str = "an output overlaps another array";
    // The output, the new residual, the input, the residual and the weight, end to end.
    let good = [0..16, 16..32, 32..48, 48..64, 64..72];
    let mistakes = [
        (0, 0..8, "output has 8 elements, and should have 16"),
        (1, 16..31, "new_residual has 15 elements, and should have 16"),
        (2, 32..47, "input has 15 elements, which are not whole rows of 8"),
        (3, 48..56, "residual has 8 elements, and should have 16"),
        (4, 64..73, "weight has 9 elements, and should have 8"),
        (0, 1..17, OVERLAP),
        (0, 32..48, OVERLAP),
        (0, 48..64, OVERLAP),
        (0, 71..87, OVERLAP),
        (1, 17..33, OVERLAP),
        (1, 48..64, OVERLAP),
        (1, 71..87, OVERLAP),
    ];
    Setup::mapped().run(1, |rank| {
        let ones = [Bf16::from_f32(1.0); 96];
        let (all, memory) = (Collectives::new(rank)?, rank.buffer_from(&ones)?);
        let part = |range: &std::ops::Range<usize>| memory.slice(range.clone()).unwrap();
        fn arrays<T>(
            [output, new_residual, input, residual, weight]: &[Buffer<T>; 5],
        ) -> NormArrays<'_, T> {
            NormArrays { output: NormOutput::Plain(output), new_residual, input, residual, weight }
        }
        let refused = |call: &dyn Fn(&FusedNorm) -> Result<()>, detail: &str| {
            let (norm, words) =
                (FusedNorm::new(rank, 8)?, ["all_reduce_rms_norm was refused", detail]);
            assert_error(call(&norm), ErrorKind::Invalid, &words);
            assert_error(norm.check(), ErrorKind::Aborted, &words);
            Result::<()>::Ok(())
        };

        for (which, range, detail) in &mistakes {
            let mut parts = good.each_ref().map(part);
            parts[*which] = part(range);
            refused(&|norm| norm.run(&rank.stream, &all, arrays(&parts), EPSILON), detail)?;
        }
        let parts = good.each_ref().map(part);
        for (rows, scale, detail) in [
            (0..16, 80..82, "output has 32 elements, and should have 16"),
            (0..8, 80..84, "scale has 2 elements, and should have 1"),
            (0..8, 6..8, OVERLAP),
            (0..8, 30..32, OVERLAP),
        ] {
            let output =
                NormOutput::Fp8 { rows: &part(&rows).cast()?, scale: &part(&scale).cast()? };
            let arrays = NormArrays { output, ..arrays(&parts) };
            refused(&|norm| norm.run(&rank.stream, &all, arrays, EPSILON), detail)?;
        }
        let floats = parts.each_ref().map(|part| part.cast::<f32>().unwrap());
        let detail = "the elements are F32; they can be Bf16 or F16";
        refused(&|norm| norm.run(&rank.stream, &all, arrays(&floats), EPSILON), detail)?;
        assert_eq!(rank.read(&memory)?, ones);

        // Arrays that only touch are fine.
        let (norm, all) = (FusedNorm::new(rank, 8)?, Collectives::new(rank)?);
        norm.run(&rank.stream, &all, arrays(&parts), EPSILON)?;
        assert_eq!(rank.read(&parts[1])?, [Bf16::from_f32(2.0); 16]);
        Ok(())
    });
}

#[test]
fn a_refusal_ends_the_peers_wait() {
    let cases = [8, 9].map(|hidden| Case::new(2, [1, hidden], FORMATS[0]));
    routes(&[Route::Direct, Route::Tcp]).run(2, |rank| {
        let (norm, all) = (FusedNorm::new(rank, 8)?, Collectives::new(rank)?);
        let call = cases[rank.rank()].upload(rank)?;
        let outcome = call.enqueue(rank, &norm, &all).and_then(|()| rank.stream.synchronize());
        let kind = [ErrorKind::PeerFailed, ErrorKind::Invalid][rank.rank()];
        assert_error(outcome, kind, &["input has 9 elements"]);
        rank.barrier()
    });
}

#[test]
fn ranks_that_disagree_are_told_what_each_gave() {
    let [bf16, f16, ..] = FORMATS;
    let pairs = [[(2, bf16), (3, bf16)], [(0, f16), (1, f16)], [(2, bf16), (2, f16)]];
    routes(&[Route::Direct]).run(2, |rank| {
        let all = Collectives::new(rank)?;
        for pair in pairs {
            let (rows, format) = pair[rank.rank()];
            let (norm, case) = (FusedNorm::new(rank, 100)?, Case::new(2, [rows, 100], format));
            let call = case.upload(rank)?;
            call.enqueue(rank, &norm, &all)?;
            let outcome = rank.stream.synchronize();
            // One rank may hear of it from the other first.
            let found = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Mismatch);
            assert!(rank.all_gather(&[u8::from(found)])?.contains(&vec![1]), "{outcome:?}");
            let kind = if found { ErrorKind::Mismatch } else { ErrorKind::PeerFailed };
            let [one, other] = pair.map(|(rows, (dtype, _))| format!("{rows} rows of {dtype:?}"));
            assert_error(outcome, kind, &[&one, &other]);
        }
        Ok(())
    });
}

/// One rank waits in the all-reduce and the other in the fused kernel, so neither sees the other's call.
#[test]
fn ranks_whose_rows_take_different_ways_both_fail() {
    let case = Case::new(2, [129, 8], FORMATS[0]);
    routes(&[Route::Direct]).run(2, |rank| {
        let (norm, all) =
            (FusedNorm::new(rank, 8)?, Collectives::builder().timeout(SHORT).build(rank)?);
        let call = case.upload_first(rank, [1, 129][rank.rank()])?;
        rank.barrier()?;
        let outcome = call.enqueue(rank, &norm, &all).and_then(|()| rank.stream.synchronize());
        let kind = [ErrorKind::PeerFailed, ErrorKind::Timeout][rank.rank()];
        assert_error(outcome, kind, &["all_reduce"]);
        Ok(())
    });
}
