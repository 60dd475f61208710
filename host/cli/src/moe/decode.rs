//! One rank's part in `--mode decode`.

use anyhow::Result;
use warpwire::{Batch, Bf16, Buffer, Communicator, DevComm, Grid, Moe, Requirements};
use warpwire_kernels::cli::expert::rotate_and_scale;

use super::check::{self, Accuracy};
use super::job::{Job, POISON, Pace};
use super::report::{Check, Load, Report, Timing, Traffic};
use super::tokens::{Sizes, Tokens};
use super::workload::Workload;
use super::{Args, memory};
use crate::ranks::{gather, name_of};
use crate::setup::Setup;

/// Gives the report and, on rank 0 if there is an `--output`, all of `y`.
pub(super) fn run(
    comm: &Communicator,
    setup: Setup,
    args: &Args,
    workload: &Workload,
) -> Result<(Report, Vec<Bf16>)> {
    anyhow::ensure!(args.dtype == super::Dtype::Bf16, "--dtype fp8 is not available in this build");
    let sizes = workload.sizes;
    let set_count = memory::choose_sets(comm, &setup, sizes)?;
    let rank = Rank::new(comm, sizes)?;
    let mut sets = (0..set_count).map(|_| rank.allocate()).collect::<Result<Vec<_>>>()?;

    let mut accuracy = Accuracy::default();
    for (round, set) in sets.iter_mut().enumerate() {
        accuracy = accuracy.and(rank.checked_round(set, workload.round(round))?);
    }
    let load = Load::new(comm.all_gather(&rank.job.stream.read(sets[0].batch.counts())?)?.concat());
    let y = if args.output.is_some() { rank.job.gather_y(&sets[0].y)? } else { Vec::new() };
    let traffic = rank.traffic(&sets, workload)?;

    // Combine goes first, while the experts' outputs still match the order of the dispatched rows.
    let pace = Pace::new(&setup, args.flags.iters, sizes, set_count);
    sets.iter().try_for_each(|set| rank.job.poison(&set.y, POISON))?;
    let combine = rank.job.time(pace, &mut sets, |set| rank.combine(set))?;
    for (round, set) in sets.iter().enumerate() {
        rank.check_combine(set, workload.round(round))?;
    }
    let dispatch = rank.job.time(pace, &mut sets, |set| rank.dispatch(set))?;
    let both = rank
        .job
        .time(pace, &mut sets, |set| rank.dispatch(set).and_then(|()| rank.combine(set)))?;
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
        check: Check { rounds: set_count + 1, tolerance: args.dtype.tolerance(), accuracy },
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
    job: Job<'a>,
    moe: Moe,
    /// The experts' kernel runs on it.
    devcomm: DevComm,
}

impl<'a> Rank<'a> {
    fn new(comm: &'a Communicator, sizes: Sizes) -> Result<Self> {
        Ok(Self {
            job: Job::new(comm, sizes)?,
            moe: Moe::new(comm, sizes.shape())?,
            devcomm: comm.devcomm(Requirements::new())?,
        })
    }

    fn allocate(&self) -> Result<Set> {
        let (comm, batch) = (self.job.comm, self.moe.batch()?);
        let (values, selections) =
            (self.job.share(self.job.sizes.hidden), self.job.share(self.job.sizes.topk));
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
        self.moe.dispatch(&self.job.stream, &set.x, &set.ids, &set.weights, &mut set.batch)
    }

    fn run_experts(&self, Set { batch, outputs, .. }: &Set) -> warpwire::Result<()> {
        let (Sizes { hidden, experts, .. }, local) = (self.job.sizes, self.moe.local_experts());
        let threads = if self.job.comm.gpu().is_some() { 1024 } else { 32 };
        let grid = Grid::new(local.len().clamp(1, self.job.comm.sms()), threads);
        let call =
            rotate_and_scale(batch.rows(), batch.counts(), outputs, hidden, local.start, experts);
        self.devcomm.launch(&self.job.stream, grid, call)
    }

    fn combine(&self, set: &Set) -> warpwire::Result<()> {
        self.moe.combine(&self.job.stream, &set.batch, &set.outputs, &set.y)
    }

    /// Collective: runs the whole layer on `tokens`, and checks all that it gives this rank.
    fn checked_round(&self, set: &mut Set, tokens: &Tokens) -> Result<Accuracy> {
        self.job.stream.write(&set.x, &tokens.x[self.job.share(tokens.hidden)])?;
        self.job.stream.write(&set.ids, &tokens.ids[self.job.share(tokens.topk)])?;
        self.job.stream.write(&set.weights, &tokens.weights[self.job.share(tokens.topk)])?;
        self.job.poison(set.batch.counts(), 0)?;
        self.job.poison(&set.y, POISON)?;
        // No kernel is to spin on a shared device while a peer still allocates or copies.
        self.job.comm.barrier()?;
        self.dispatch(set)?;
        self.run_experts(set)?;
        self.combine(set)?;
        self.check_dispatch(set, tokens)?;
        self.check_combine(set, tokens)
    }

    fn check_dispatch(&self, Set { batch, .. }: &Set, tokens: &Tokens) -> Result<()> {
        let (local, counts) = (self.moe.local_experts(), self.job.stream.read(batch.counts())?);
        for (index, senders) in tokens.senders(local.clone()).iter().enumerate() {
            let (expert, start) = (local.start + index, batch.rows().len() / local.len() * index);
            check::count(expert, senders, counts[index])?;
            let rows = batch.rows().slice(start..start + senders.len() * tokens.hidden)?;
            check::dispatched(tokens, expert, senders, &self.job.stream.read(&rows)?)?;
        }
        Ok(())
    }

    fn check_combine(&self, set: &Set, tokens: &Tokens) -> Result<Accuracy> {
        check::combined(
            tokens,
            self.job.sizes.experts,
            self.job.tokens.start,
            &self.job.stream.read(&set.y)?,
            super::Dtype::Bf16,
        )
    }

    /// Collective: what one call moves, as a mean over the sets.
    fn traffic(&self, sets: &[Set], workload: &Workload) -> Result<Traffic> {
        let (mut delivered, mut leaving) = (0, 0);
        for (round, set) in sets.iter().enumerate() {
            let counts = self.job.stream.read(set.batch.counts())?;
            delivered += counts.iter().map(|&count| count as usize).sum::<usize>();
            leaving += workload.round(round).rows_leaving(self.job.sizes, self.job.comm.rank());
        }
        let bytes = |rows: usize| -> Result<usize> {
            let total: usize = self.job.comm.all_gather(&[rows])?.into_iter().flatten().sum();
            Ok(total * self.job.sizes.hidden * size_of::<Bf16>() / sets.len())
        };
        Ok(Traffic { expert_bytes: bytes(delivered)?, crossed_bytes: bytes(leaving)? })
    }
}
