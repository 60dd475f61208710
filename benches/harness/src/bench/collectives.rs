//! All-reduce and all-to-all among all ranks, replayed from a graph.

use anyhow::{Result, ensure};
use warpwire::{Algorithm, Bf16, Collectives, DType, Operand, ReduceOp, Route, Window};

use super::{Bench, Row, compare};
use crate::timing::{flying_start, slowest};

/// Calls rotate through this many inputs and outputs. Staging has two banks, so with three, stale data from an
/// earlier call cannot pass the check.
const SETS: usize = 3;
/// Each input starts this many words after the last.
const SHIFT: usize = 64;
/// The inputs repeat after this prime number of words, so that the sums are quick to make.
const PERIOD: usize = 250_007;
/// From this size on, an all-reduce has to send no more than the minimum.
const LARGE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Case {
    /// An all-reduce of this type, or else an all-to-all.
    sums: Option<DType>,
    bytes: usize,
    window: bool,
}

/// The library's own choice of algorithm.
pub(super) fn run(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let large = if bench.comm.gpu().is_some() { 64 << 20 } else { LARGE_BYTES };
    let collectives = Collectives::new(bench.comm)?;
    let mut rows = Vec::new();
    for (sums, bytes) in [
        (Some(DType::F32), 1 << 10),
        (Some(DType::F32), large),
        (Some(DType::Bf16), large),
        (None, 1 << 10),
        (None, large),
    ] {
        let data = Data::new(bench, sums, bytes)?;
        for window in [true, false] {
            let case = Case { sums, bytes: data.bytes, window };
            let (seconds, crossed) = measure(bench, &collectives, case, &data)?;
            let least = case.least_crossed(bench.comm.size());
            ensure!(
                crossed == least || (crossed > least && sums.is_some() && bytes < LARGE_BYTES),
                "{} of {bytes} bytes sent {crossed} between ranks, and the minimum is {least}",
                case.name()
            );
            let size = sums.unwrap_or(DType::F32).size();
            let parameters = [("bytes", case.bytes), ("element", size), ("window", window.into())];
            rows.push(Row::new(case.name(), &parameters, seconds * 1e6, "us"));
            if window && least > 0 {
                let ratio = crossed as f64 / least as f64;
                rows.push(Row::new("sent_over_least", &parameters[..2], ratio, "ratio"));
            }
        }
    }
    Ok(rows)
}

/// Each algorithm around the sizes at which the best one changes.
pub(super) fn algorithms(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let comm = bench.comm;
    let mut all = Vec::new();
    for (name, algorithm) in [
        ("low_latency", Algorithm::LowLatency),
        ("one_hop", Algorithm::OneHop),
        ("two_hops", Algorithm::TwoHops),
    ] {
        all.push((name, algorithm, Collectives::builder().algorithm(algorithm).build(comm)?));
    }
    let mut rows = Vec::new();
    for bytes in (14..=if bench.setup.is_fast() { 22 } else { 14 }).map(|log| 1 << log) {
        let case = Case { sums: Some(DType::F32), bytes, window: false };
        let data = Data::new(bench, case.sums, bytes)?;
        for (name, _, collectives) in all.iter().filter(|one| one.2.algorithm(bytes) == one.1) {
            let (seconds, _) = measure(bench, collectives, case, &data)?;
            rows.push(Row::new(name, &[("bytes", bytes)], seconds * 1e6, "us"));
        }
    }
    Ok(rows)
}

impl Case {
    fn name(self) -> &'static str {
        if self.sums.is_some() { "all_reduce" } else { "all_to_all" }
    }

    /// Over all ranks.
    fn least_crossed(self, ranks: usize) -> u64 {
        ((1 + usize::from(self.sums.is_some())) * (ranks - 1) * self.bytes) as u64
    }
}

/// Collective: the slowest rank's seconds for a call, and the bytes that all ranks sent in one.
fn measure(
    bench: &Bench<'_>,
    collectives: &Collectives,
    case: Case,
    data: &Data,
) -> Result<(f64, u64)> {
    let Bench { comm, stream, .. } = bench;
    let words = case.bytes / 4;
    // Enough calls that the skew between the ranks' launches hardly counts.
    let direct = (0..comm.size()).all(|peer| comm.route(peer) == Some(Route::Direct));
    let worth = if direct { 1 << 30 } else { 4 << 20 };
    let calls =
        SETS * if bench.setup.is_fast() { (worth / SETS / case.bytes).clamp(1, 32) } else { 1 };
    let operand = |window: &Window<u32>, start: usize| -> warpwire::Result<Operand> {
        let window = window.slice(start..start + words)?;
        let operand = if case.window { (&window).into() } else { Operand::from(&window.local()) };
        Ok(operand.with_dtype(case.sums.unwrap_or(DType::F32)))
    };
    let output_of = |set: usize| data.outputs.local().slice(set * words..(set + 1) * words);
    // What an earlier case left there must not pass. The input is no result.
    for set in 0..SETS {
        stream.copy(&output_of(set)?, &data.input.local().slice(set + 1..set + 1 + words)?)?;
    }
    let graph = stream.capture(|| {
        (0..calls).map(|call| call % SETS).try_for_each(|set| {
            let output = operand(&data.outputs, set * words)?;
            let input = operand(&data.input, set * SHIFT)?;
            match case.sums {
                Some(_) => collectives.all_reduce(stream, output, input, ReduceOp::Sum),
                None => collectives.all_to_all(stream, output, input),
            }
        })
    })?;

    let (before, mut made) = (collectives.bytes_sent(stream)?, 0);
    let seconds = bench.median(format!("{}, {} bytes", case.name(), case.bytes), || {
        let replay = || {
            made += calls as u64;
            stream.replay(&graph)
        };
        Ok(flying_start(stream, replay)?)
    })?;
    let sent = comm.all_gather(&[collectives.bytes_sent(stream)? - before])?;
    let sent: u64 = sent.into_iter().flatten().sum();
    ensure!(sent.is_multiple_of(made), "{made} equal calls sent {sent} bytes in all");
    for set in 0..SETS {
        data.check(case, set, &stream.read(&output_of(set)?)?)?;
    }
    Ok((slowest(comm, seconds)? / calls as f64, sent / made))
}

/// Random inputs, and what must come of them.
struct Data {
    /// An all-to-all's are whole vectors for each rank.
    bytes: usize,
    input: Window<u32>,
    outputs: Window<u32>,
    /// The sums; or what each rank has for this one. They are as much longer as the input is.
    expected: Vec<Vec<u32>>,
}

impl Data {
    fn new(bench: &Bench<'_>, sums: Option<DType>, bytes: usize) -> Result<Self> {
        let (comm, slack) = (bench.comm, SETS * SHIFT);
        let (me, ranks) = (comm.rank(), comm.size());
        let bytes = if sums.is_some() { bytes } else { bytes.next_multiple_of(16 * ranks) };
        let (words, halves) = (bytes / 4, sums == Some(DType::Bf16));
        let pack = |pair: [f32; 2]| if halves { Bf16::pack(pair) } else { pair[0].to_bits() };
        let values = |rank: usize, index: usize| {
            let bits = fastrand::Rng::with_seed((rank as u64) << 40 | index as u64).u64(..);
            let unit = |bits: u64| (bits as i32) as f32 / i32::MAX as f32;
            let pair = [unit(bits), unit(bits >> 32)];
            if halves { pair.map(|one| Bf16::unpack(one.to_bits())[1]) } else { pair }
        };
        let sum = |index| {
            let all = (0..ranks).map(|rank| values(rank, index));
            pack(all.reduce(|a, b| [a[0] + b[0], a[1] + b[1]]).unwrap_or_default())
        };
        let periodic = |start: usize, len: usize, word: &dyn Fn(usize) -> u32| {
            let first = (start..start + PERIOD.min(len + slack)).map(|index| word(index % PERIOD));
            let mut all = Vec::from_iter(first).repeat((len + slack).div_ceil(PERIOD));
            all.truncate(len + slack);
            all
        };
        let words_of = |rank, start, len| periodic(start, len, &|index| pack(values(rank, index)));
        let part = words / ranks;
        let expected = match sums {
            Some(_) => vec![periodic(0, words, &sum)],
            None => (0..ranks).map(|rank| words_of(rank, me * part, part)).collect(),
        };
        let input = comm.window("input", words + slack)?;
        bench.stream.write(&input.local(), &words_of(me, 0, words))?;
        Ok(Self { bytes, input, outputs: comm.window("outputs", SETS * words)?, expected })
    }

    fn check(&self, case: Case, set: usize, found: &[u32]) -> Result<()> {
        let mut parts = found.chunks(found.len() / self.expected.len()).zip(&self.expected);
        parts.try_for_each(|(found, expected)| {
            compare(case.name(), found, &expected[set * SHIFT..][..found.len()])
        })
    }
}
