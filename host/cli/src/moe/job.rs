//! One rank's part in the job.

use std::ops::Range;

use anyhow::Result;
use warpwire::{Batch, Bf16, Buffer, Communicator, DevComm, Grid, Moe, Pod, Requirements, Stream};
use warpwire_kernels::cli::expert::rotate_and_scale;

use super::check::{self, Accuracy};
use super::report::{Check, Load, Report, Timing, Traffic};
use super::tokens::{Sizes, Tokens};
use super::workload::Workload;
use super::{Args, memory};
use crate::ranks::{gather, name_of};
use crate::setup::Setup;
use crate::timing;

/// A NaN, which no check passes.
const POISON: Bf16 = Bf16::from_bits(0x7fc0);

/// Gives the report and, on rank 0 if there is an `--output`, all of `y`.
pub(super) fn run(
    comm: &Communicator,
    setup: Setup,
    args: &Args,
    workload: &Workload,
) -> Result<(Report, Vec<Bf16>)> {
    let sizes = workload.sizes;
    let set_count = memory::choose_sets(comm, &setup, sizes)?;
    let rank = Rank::new(comm, sizes)?;
    let mut sets = (0..set_count).map(|_| rank.allocate()).collect::<Result<Vec<_>>>()?;

    let mut accuracy = Accuracy::default();
    for (round, set) in sets.iter_mut().enumerate() {
        accuracy = accuracy.and(rank.checked_round(set, workload.round(round))?);
    }
    let load = Load::new(comm.all_gather(&rank.stream.read(sets[0].batch.counts())?)?.concat());
    let y = if args.output.is_some() { rank.gather_y(&sets[0])? } else { Vec::new() };
    let traffic = rank.traffic(&sets, workload)?;

    // Combine goes first, while the experts' outputs still match the order of the dispatched rows.
    let pace = Pace::new(&setup, args.flags.iters, sizes, set_count);
    sets.iter().try_for_each(|set| rank.poison(&set.y, POISON))?;
    let combine = rank.time(pace, &mut sets, |set| rank.combine(set))?;
    for (round, set) in sets.iter().enumerate() {
        rank.check_combine(set, workload.round(round))?;
    }
    let dispatch = rank.time(pace, &mut sets, |set| rank.dispatch(set))?;
    let both =
        rank.time(pace, &mut sets, |set| rank.dispatch(set).and_then(|()| rank.combine(set)))?;
    for (round, set) in sets.iter().enumerate() {
        rank.check_dispatch(set, workload.round(round))?;
    }
    accuracy = accuracy.and(rank.checked_round(&mut sets[0], workload.round(set_count))?);

    let accuracy = gather(comm, &accuracy)?.into_iter().fold(Accuracy::default(), Accuracy::and);
    let report = Report {
        setup,
        mode: name_of(&args.mode),
        dtype: name_of(&args.dtype),
        sizes,
        check: Check { rounds: set_count + 1, tolerance: check::TOLERANCE, accuracy },
        iters: pace.iters,
        calls_per_graph: pace.calls,
        sets: set_count,
        dispatch: Timing::new(dispatch, traffic.expert_bytes),
        combine: Timing::new(combine, traffic.expert_bytes),
        dispatch_combine: Timing::new(both, 2 * traffic.expert_bytes),
        traffic,
        load,
    };
    Ok((report, y))
}

/// How much is timed.
#[derive(Clone, Copy)]
struct Pace {
    iters: usize,
    /// Calls in a graph: a multiple of the sets.
    calls: usize,
    flying_start: bool,
}

impl Pace {
    fn new(setup: &Setup, iters: Option<usize>, sizes: Sizes, sets: usize) -> Self {
        if !setup.is_fast() {
            let iters = iters.unwrap_or(if setup.emulated() { 1 } else { 3 });
            return Self { iters, calls: sets, flying_start: false };
        }
        // Short calls share the cost of starting a graph. Long ones need not.
        let moved = 2 * sizes.tokens * sizes.topk * sizes.hidden;
        let calls = ((1 << 30) / moved.max(1)).clamp(1, 24).next_multiple_of(sets);
        Self { iters: iters.unwrap_or(200), calls, flying_start: true }
    }
}

/// All that one dispatch and combine read and write.
struct Set {
    x: Buffer<Bf16>,
    ids: Buffer<i64>,
    weights: Buffer<f32>,
    batch: Batch,
    outputs: Buffer<Bf16>,
    y: Buffer<Bf16>,
}

struct Rank<'a> {
    comm: &'a Communicator,
    sizes: Sizes,
    tokens: Range<usize>,
    moe: Moe,
    /// The experts' kernel runs on it.
    devcomm: DevComm,
    stream: Stream,
}

impl<'a> Rank<'a> {
    fn new(comm: &'a Communicator, sizes: Sizes) -> Result<Self> {
        Ok(Self {
            comm,
            sizes,
            tokens: sizes.tokens_of(comm.rank()),
            moe: Moe::new(comm, sizes.shape())?,
            devcomm: comm.devcomm(Requirements::new())?,
            stream: comm.stream()?,
        })
    }

    /// This rank's elements of a matrix with a row for each token.
    fn share(&self, width: usize) -> Range<usize> {
        self.tokens.start * width..self.tokens.end * width
    }

    fn allocate(&self) -> Result<Set> {
        let (comm, batch) = (self.comm, self.moe.batch()?);
        let (values, selections) = (self.share(self.sizes.hidden), self.share(self.sizes.topk));
        Ok(Set {
            x: comm.buffer(values.len())?,
            ids: comm.buffer(selections.len())?,
            weights: comm.buffer(selections.len())?,
            outputs: comm.buffer(batch.rows().len())?,
            y: comm.buffer(values.len())?,
            batch,
        })
    }

    fn dispatch(&self, set: &mut Set) -> warpwire::Result<()> {
        self.moe.dispatch(&self.stream, &set.x, &set.ids, &set.weights, &mut set.batch)
    }

    fn run_experts(&self, Set { batch, outputs, .. }: &Set) -> warpwire::Result<()> {
        let (Sizes { hidden, experts, .. }, local) = (self.sizes, self.moe.local_experts());
        let threads = if self.comm.gpu().is_some() { 1024 } else { 32 };
        let grid = Grid::new(local.len().clamp(1, self.comm.sms()), threads);
        let call =
            rotate_and_scale(batch.rows(), batch.counts(), outputs, hidden, local.start, experts);
        self.devcomm.launch(&self.stream, grid, call)
    }

    fn combine(&self, set: &Set) -> warpwire::Result<()> {
        self.moe.combine(&self.stream, &set.batch, &set.outputs, &set.y)
    }

    fn poison<T: Pod>(&self, buffer: &Buffer<T>, value: T) -> warpwire::Result<()> {
        self.stream.write(buffer, &vec![value; buffer.len()])
    }

    /// Collective: runs the whole layer on `tokens`, and checks all that it gives this rank.
    fn checked_round(&self, set: &mut Set, tokens: &Tokens) -> Result<Accuracy> {
        self.stream.write(&set.x, &tokens.x[self.share(tokens.hidden)])?;
        self.stream.write(&set.ids, &tokens.ids[self.share(tokens.topk)])?;
        self.stream.write(&set.weights, &tokens.weights[self.share(tokens.topk)])?;
        self.poison(set.batch.counts(), 0)?;
        self.poison(&set.y, POISON)?;
        // No kernel is to spin on a shared device while a peer still allocates or copies.
        self.comm.barrier()?;
        self.dispatch(set)?;
        self.run_experts(set)?;
        self.combine(set)?;
        self.check_dispatch(set, tokens)?;
        self.check_combine(set, tokens)
    }

    fn check_dispatch(&self, Set { batch, .. }: &Set, tokens: &Tokens) -> Result<()> {
        let (local, counts) = (self.moe.local_experts(), self.stream.read(batch.counts())?);
        for (index, senders) in tokens.senders(local.clone()).iter().enumerate() {
            let (expert, start) = (local.start + index, batch.rows().len() / local.len() * index);
            check::count(expert, senders, counts[index])?;
            let rows = batch.rows().slice(start..start + senders.len() * tokens.hidden)?;
            check::dispatched(tokens, expert, senders, &self.stream.read(&rows)?)?;
        }
        Ok(())
    }

    fn check_combine(&self, set: &Set, tokens: &Tokens) -> Result<Accuracy> {
        check::combined(tokens, self.sizes.experts, self.tokens.start, &self.stream.read(&set.y)?)
    }

    /// Collective: the seconds that one `call` takes on the slowest rank, in a graph that takes the
    /// sets in turn.
    fn time(
        &self,
        pace: Pace,
        sets: &mut [Set],
        call: impl Fn(&mut Set) -> warpwire::Result<()>,
    ) -> Result<f64> {
        let Self { comm, stream, .. } = self;
        let mut turns = (0..sets.len()).cycle().take(pace.calls);
        let graph = stream.capture(|| turns.try_for_each(|turn| call(&mut sets[turn])))?;
        let replay = || stream.replay(&graph);
        let seconds = timing::median(pace.iters, || {
            comm.barrier()?;
            Ok(if pace.flying_start {
                timing::flying_start(stream, replay)
            } else {
                stream.time(replay)
            }?)
        })?;
        timing::slowest(comm, seconds / pace.calls as f64)
    }

    /// Collective: what one call moves, as a mean over the sets.
    fn traffic(&self, sets: &[Set], workload: &Workload) -> Result<Traffic> {
        let (mut delivered, mut leaving) = (0, 0);
        for (round, set) in sets.iter().enumerate() {
            let counts = self.stream.read(set.batch.counts())?;
            delivered += counts.iter().map(|&count| count as usize).sum::<usize>();
            leaving += workload.round(round).rows_leaving(self.sizes, self.comm.rank());
        }
        let bytes = |rows: usize| -> Result<usize> {
            let total: usize = self.comm.all_gather(&[rows])?.into_iter().flatten().sum();
            Ok(total * self.sizes.hidden * size_of::<Bf16>() / sets.len())
        };
        Ok(Traffic { expert_bytes: bytes(delivered)?, crossed_bytes: bytes(leaving)? })
    }

    /// Collective: all of `y` on rank 0, and nothing on the others.
    fn gather_y(&self, set: &Set) -> Result<Vec<Bf16>> {
        // Elements in one all-gather, well within its limit.
        const AT_ONCE: usize = 8 << 20;
        let (sizes, mine) = (self.sizes, self.stream.read(&set.y)?);
        let (piece, mut parts) = (AT_ONCE / sizes.ranks, vec![Vec::new(); sizes.ranks]);
        let mut pieces = mine.chunks(piece);
        for _ in 0..(sizes.tokens_of(0).len() * sizes.hidden).div_ceil(piece) {
            let gathered = self.comm.all_gather(pieces.next().unwrap_or_default())?;
            if self.comm.rank() == 0 {
                parts.iter_mut().zip(gathered).for_each(|(part, more)| part.extend(more));
            }
        }
        Ok(parts.concat())
    }
}
