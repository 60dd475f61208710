//! All-reduce and all-to-all among all ranks, replayed from a graph.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use warpwire::__private::{Operation, Question, forecast};
use warpwire::{
    Algorithm, Bf16, Collectives, CollectivesBuilder, DType, Operand, ReduceOp, Route, Window,
};
use warpwire_runtime::layer;

use super::{Bench, Row, compare};
use crate::ranks::gather;
use crate::timing::{flying_start, slowest};

/// Calls rotate through this many inputs and outputs. Staging has two banks, so with three, stale data from an
/// earlier call cannot pass the check.
const SETS: usize = 3;
/// Each input starts this many words after the last.
const SHIFT: usize = 64;
/// The inputs repeat after this prime number of words, so that the sums are quick to make.
const PERIOD: usize = 250_007;

#[derive(Clone, Copy)]
pub(super) struct Case {
    /// An all-reduce of this type, or else an all-to-all.
    pub(super) sums: Option<DType>,
    pub(super) bytes: usize,
    pub(super) window: bool,
}

/// The library's own choice of algorithm.
pub(super) fn run(bench: &Bench<'_>, builder: CollectivesBuilder) -> Result<Vec<Row>> {
    let large = if bench.comm.gpu().is_some() { 64 << 20 } else { 1 << 20 };
    let collectives = builder.build(bench.comm)?;
    let is_hierarchy = (2..bench.comm.size()).contains(&hosts(bench)?.len());
    let flat = is_hierarchy
        .then(|| builder.algorithm(Algorithm::TwoHops).build(bench.comm))
        .transpose()?;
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
            let least = case.least_counted(&collectives, bench.comm.size());
            ensure!(
                crossed >= least,
                "{} of {bytes} bytes sent {crossed} between ranks, and the minimum is {least}",
                case.name()
            );
            let size = sums.unwrap_or(DType::F32).size();
            let parameters = [("bytes", case.bytes), ("element", size), ("window", window.into())];
            rows.push(Row::new(case.name(), &parameters, seconds * 1e6, "us"));
            if let Some(flat) = flat.as_ref().filter(|_| sums == Some(DType::F32) && bytes == large)
            {
                let (seconds, _) = measure(bench, flat, case, &data)?;
                rows.push(Row::new("flat_all_reduce", &parameters, seconds * 1e6, "us"));
            }
            if window && least > 0 {
                let ratio = crossed as f64 / least as f64;
                rows.push(Row::new("sent_over_least", &parameters[..2], ratio, "ratio"));
            }
        }
    }
    Ok(rows)
}

/// Each algorithm around the sizes at which the best one changes.
pub(super) fn algorithms(bench: &Bench<'_>, builder: CollectivesBuilder) -> Result<Vec<Row>> {
    use Algorithm::*;
    let mut all = Vec::new();
    for algorithm in [LowLatency, OneHop, TwoHops, Hierarchical] {
        all.push((algorithm, builder.algorithm(algorithm).build(bench.comm)?));
    }
    let mut rows = Vec::new();
    for bytes in (14..=if bench.setup.is_fast() { 22 } else { 14 }).map(|log| 1 << log) {
        let case = Case { sums: Some(DType::F32), bytes, window: false };
        let data = Data::new(bench, case.sums, bytes)?;
        for (algorithm, collectives) in all.iter().filter(|one| one.1.algorithm(bytes) == one.0) {
            let (seconds, _) = measure(bench, collectives, case, &data)?;
            rows.push(Row::new(&algorithm.to_string(), &[("bytes", bytes)], seconds * 1e6, "us"));
        }
    }
    Ok(rows)
}

/// Collective: each host's ranks, in the order in which they are reduced.
pub(super) fn hosts(bench: &Bench<'_>) -> Result<Vec<Vec<usize>>> {
    let mut hosts = BTreeMap::<usize, Vec<usize>>::new();
    for (rank, first) in
        gather(bench.comm, &layer::first_direct_rank(bench.comm))?.into_iter().enumerate()
    {
        hosts.entry(first).or_default().push(rank);
    }
    Ok(hosts.into_values().collect())
}

impl Case {
    fn name(self) -> &'static str {
        if self.sums.is_some() { "all_reduce" } else { "all_to_all" }
    }

    /// Over all ranks. Only kernels count what they send, and the copy engines do not.
    fn least_counted(self, collectives: &Collectives, ranks: usize) -> u64 {
        let (operation, count) = (Operation::AllToAll, self.bytes / ranks);
        let question = Question { operation, dtype: DType::U8, count, window: self.window };
        if self.sums.is_none()
            && forecast(collectives, question).algorithm == Algorithm::CopyEngines
        {
            return 0;
        }
        ((1 + usize::from(self.sums.is_some())) * (ranks - 1) * self.bytes) as u64
    }
}

/// Collective: the slowest rank's seconds for a call, and the bytes that all ranks sent in one.
pub(super) fn measure(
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
pub(super) struct Data {
    /// An all-to-all's are whole vectors for each rank.
    pub(super) bytes: usize,
    input: Window<u32>,
    outputs: Window<u32>,
    /// The sums; or what each rank has for this one. They are as much longer as the input is.
    expected: Vec<Vec<u32>>,
}

impl Data {
    pub(super) fn new(bench: &Bench<'_>, sums: Option<DType>, bytes: usize) -> Result<Self> {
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
        let (hosts, add) = (hosts(bench)?, |a: [f32; 2], b: [f32; 2]| [a[0] + b[0], a[1] + b[1]]);
        let sum = |index| {
            let partials = hosts
                .iter()
                .flat_map(|host| host.iter().map(|&rank| values(rank, index)).reduce(add));
            pack(partials.reduce(add).unwrap_or_default())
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
