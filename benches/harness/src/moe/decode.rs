//! One rank's part in `--mode decode`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use warpwire::__private::Placement;
use warpwire::{Batch, Bf16, Buffer, Communicator, DevComm, Grid, Moe, MoeFormat, Requirements};
use warpwire_harness_kernels::expert::{rotate_and_scale, rotate_and_scale_fp8};
use warpwire_runtime::layer;

use super::check::{self, Accuracy};
use super::job::{Job, POISON, Pace};
use super::report::{Check, Load, Report, Timing, Traffic};
use super::tokens::{Sizes, Tokens};
use super::workload::Workload;
use super::{Args, Dtype, fp8, memory};
use crate::ranks::{gather, name_of};
use crate::setup::Setup;

/// Gives the report and, on rank 0 if there is an `--output`, all of `y`.
pub(super) fn run(
    comm: &Communicator,
    setup: Setup,
    args: &Args,
    workload: &Workload,
) -> Result<(Report, Vec<Bf16>)> {
    let sizes = workload.sizes;
    let set_count = memory::choose_sets(comm, &setup, sizes)?;
    let rank = Rank::new(comm, sizes, args.dtype)?;
    let (job, stream) = (&rank.job, &rank.job.stream);
    let mut sets = (0..set_count).map(|_| rank.allocate()).collect::<Result<Vec<_>>>()?;

    let mut accuracy = Accuracy::default();
    for (round, set) in sets.iter_mut().enumerate() {
        accuracy = accuracy.and(rank.checked_round(set, workload.round(round))?);
    }
    let load = Load::new(comm.all_gather(&stream.read(sets[0].batch.counts())?)?.concat());
    let y = if args.output.is_some() { job.gather_y(&sets[0].y)? } else { Vec::new() };
    let (traffic, dispatched_bytes) = rank.traffic(&sets, workload)?;

    // Combine goes first, while the experts' outputs still match the order of the dispatched rows.
    let pace = Pace::new(&setup, args.flags.iters, sizes, set_count);
    sets.iter().try_for_each(|set| job.poison(&set.y, POISON))?;
    let combine = job.time(pace, &mut sets, |set| rank.combine(set))?;
    for (round, set) in sets.iter().enumerate() {
        rank.check_combine(set, workload.round(round))?;
    }
    let dispatch = job.time(pace, &mut sets, |set| rank.dispatch(set))?;
    let in_phases = job.time(pace, &mut sets, |set| rank.in_phases(set))?;
    let both =
        job.time(pace, &mut sets, |set| rank.dispatch(set).and_then(|()| rank.combine(set)))?;
    for (round, set) in sets.iter().enumerate() {
        rank.check_dispatch(set, workload.round(round))?;
    }
    accuracy = accuracy.and(rank.checked_round(&mut sets[0], workload.round(set_count))?);

    let accuracy = gather(comm, &accuracy)?.into_iter().fold(Accuracy::default(), Accuracy::and);
    let both_bytes = dispatched_bytes + traffic.expert_bytes;
    let report = Report {
        setup,
        mode: name_of(&args.mode),
        dtype: name_of(&args.dtype),
        sizes,
        check: Check { rounds: set_count + 1, tolerance: args.dtype.tolerance(), accuracy },
        iters: pace.iters,
        calls_per_graph: pace.calls,
        sets: set_count,
        dispatch: Timing::new(dispatch, dispatched_bytes),
        combine: Timing::new(combine, traffic.expert_bytes),
        dispatch_combine: Timing::new(both, both_bytes),
        in_phases: Some(Timing::new(in_phases, both_bytes)),
        traffic,
        load,
        prefill: None,
    };
    Ok((report, y))
}

/// All that one dispatch and combine read and write.
pub(super) struct Set {
    x: Buffer<Bf16>,
    ids: Buffer<i64>,
    weights: Buffer<f32>,
    batch: Batch,
    outputs: Buffer<Bf16>,
    y: Buffer<Bf16>,
}

pub(super) struct Rank<'a> {
    pub(super) job: Job<'a>,
    dtype: Dtype,
    moe: Moe,
    /// The experts' kernel runs on it.
    devcomm: DevComm,
}

impl<'a> Rank<'a> {
    pub(super) fn new(comm: &'a Communicator, sizes: Sizes, dtype: Dtype) -> Result<Self> {
        Ok(Self {
            job: Job::new(comm, sizes)?,
            dtype,
            moe: Moe::new(comm, sizes.shape())?,
            devcomm: comm.devcomm(Requirements::new())?,
        })
    }

    /// Rows that each expert has room for.
    fn room(&self) -> usize {
        self.job.sizes.ranks * self.job.sizes.shape().max_tokens
    }

    pub(super) fn allocate(&self) -> Result<Set> {
        let Job { comm, sizes, .. } = self.job;
        let format = if self.dtype == Dtype::Fp8 { MoeFormat::Fp8 } else { MoeFormat::Bf16 };
        let batch = self.moe.batch(sizes.shape(), format)?;
        let (values, selections) = (self.job.share(sizes.hidden), self.job.share(sizes.topk));
        Ok(Set {
            x: comm.buffer(values.len())?,
            ids: comm.buffer(selections.len())?,
            weights: comm.buffer(selections.len())?,
            outputs: comm.buffer(batch.counts().len() * self.room() * sizes.hidden)?,
            y: comm.buffer(values.len())?,
            batch,
        })
    }

    fn dispatch(&self, set: &mut Set) -> warpwire::Result<()> {
        self.moe.dispatch(&self.job.stream, &set.x, &set.ids, &mut set.batch)
    }

    fn run_experts(&self, Set { batch, outputs, .. }: &Set) -> warpwire::Result<()> {
        let Job { comm, sizes: Sizes { hidden, experts, .. }, .. } = self.job;
        let (local, counts) = (batch.local_experts(), batch.counts());
        let threads = if comm.gpu().is_some() { 1024 } else { 32 };
        let call = match self.dtype {
            Dtype::Bf16 => {
                rotate_and_scale(&batch.rows()?, counts, outputs, hidden, local.start, experts)
            }
            Dtype::Fp8 => {
                let sizes = [hidden, local.start, experts];
                rotate_and_scale_fp8(&batch.rows()?, &batch.scales()?, counts, outputs, sizes)
            }
        };
        let grid = Grid::new(local.len().clamp(1, comm.sms()), threads);
        self.devcomm.launch(&self.job.stream, grid, call)
    }

    fn combine(&self, set: &Set) -> warpwire::Result<()> {
        self.moe.combine(&self.job.stream, &set.batch, &set.outputs, &set.weights, &set.y)
    }

    /// Dispatch and combine as four kernels.
    fn in_phases(
        &self,
        Set { x, ids, weights, batch, outputs, y }: &mut Set,
    ) -> warpwire::Result<()> {
        let (moe, stream) = (&self.moe, &self.job.stream);
        moe.receive(stream, moe.send_dispatch(stream, x, ids, batch)?)?;
        moe.receive(stream, moe.send_combine(stream, batch, &*outputs, weights, y)?)
    }

    /// Collective: runs the whole layer on `tokens`, and checks all that it gives this rank.
    pub(super) fn checked_round(&self, set: &mut Set, tokens: &Tokens) -> Result<Accuracy> {
        let job = &self.job;
        job.stream.write(&set.x, &tokens.x[job.share(tokens.hidden)])?;
        job.stream.write(&set.ids, &tokens.ids[job.share(tokens.topk)])?;
        job.stream.write(&set.weights, &tokens.weights[job.share(tokens.topk)])?;
        job.poison(set.batch.counts(), 0)?;
        job.poison(&set.y, POISON)?;
        // No kernel is to spin on a shared device while a peer still allocates or copies.
        job.comm.barrier()?;
        self.dispatch(set)?;
        self.run_experts(set)?;
        self.combine(set)?;
        self.check_dispatch(set, tokens)?;
        self.check_combine(set, tokens)
    }

    fn check_dispatch(&self, Set { batch, .. }: &Set, tokens: &Tokens) -> Result<()> {
        let (stream, hidden, room) = (&self.job.stream, tokens.hidden, self.room());
        let (local, counts) = (batch.local_experts(), stream.read(batch.counts())?);
        let (scales, groups) = (stream.read(&batch.scales::<f32>()?)?, hidden.div_ceil(fp8::GROUP));
        let mut quantised = vec![None; tokens.len()];
        for (index, senders) in tokens.senders(local.clone()).iter().enumerate() {
            let (expert, start) = (local.start + index, index * room * hidden);
            check::count(expert, senders, counts[index])?;
            let filled = start..start + senders.len() * hidden;
            if self.dtype == Dtype::Bf16 {
                let rows = stream.read(&batch.rows()?.slice(filled)?)?;
                check::dispatched(tokens, expert, senders, &rows)?;
                continue;
            }
            let rows = stream.read(&batch.rows::<u8>()?.slice(filled)?)?;
            let rows = rows.chunks(hidden).enumerate().map(|(row, values)| {
                let scale = |group| scales[(index * groups + group) * room + row];
                [values, cast_slice(&Vec::from_iter((0..groups).map(scale)))].concat()
            });
            check::same_rows(expert, senders, rows, |token| {
                let bytes = quantised[token].get_or_insert_with(|| {
                    let (values, scales) = fp8::quantise(tokens.row(token));
                    [cast_slice::<_, u8>(&values), cast_slice(&scales)].concat()
                });
                bytes.clone()
            })?;
        }
        Ok(())
    }

    fn check_combine(&self, set: &Set, tokens: &Tokens) -> Result<Accuracy> {
        let Job { sizes, tokens: mine, stream, .. } = &self.job;
        check::combined(tokens, sizes.experts, mine.start, &stream.read(&set.y)?, self.dtype)
    }

    /// Collective, after one round on each set: what a round moves, and the bytes that it dispatches.
    /// Fails if the kernels sent more than they must.
    fn traffic(&self, sets: &[Set], workload: &Workload) -> Result<(Traffic, usize)> {
        let Job { comm, sizes, tokens, stream } = &self.job;
        let (me, by_host) = (comm.rank(), self.moe.is_hierarchical());
        let placement =
            Placement::new(comm.all_gather(&[layer::first_direct_rank(comm)])?.concat());
        // Without an agent, a row goes straight between this rank and its expert's.
        let via = |home| if by_host { placement.agent_near(me, home) } else { me };
        let (mut delivered, mut messages, mut returned) = (0, 0, 0);
        for (round, set) in sets.iter().enumerate() {
            let round = workload.round(round);
            delivered += round.senders(set.batch.local_experts()).concat().len();
            let [out, back] = round.decode_rows(*sizes, me, via);
            (messages, returned) = (messages + out, returned + back);
        }
        let output = sizes.hidden * size_of::<Bf16>();
        let input = match self.dtype {
            Dtype::Bf16 => output,
            Dtype::Fp8 => sizes.hidden + size_of::<f32>() * sizes.hidden.div_ceil(fp8::GROUP),
        };
        // Besides the rows, each peer gets the shape and the selections, and a row is padded to 16 bytes. An agent
        // gets the selections again, with their weights.
        let agents = BTreeSet::from_iter((0..sizes.ranks).map(via)).len() - 1;
        let selections = tokens.len() * sizes.topk;
        let routing = (sizes.ranks - 1) * (32 + 4 * selections) + agents * 12 * selections;
        let least = messages * input + returned * output;
        let most = least + sets.len() * routing + messages * (sizes.hidden.wrapping_neg() % 16) * 2;
        let sent = self.moe.bytes_sent(stream)? as usize;

        let all = comm.all_gather(&[delivered * output, sent, least, delivered * input, most])?;
        let [expert_bytes, sent, least, dispatched, most] =
            std::array::from_fn(|which| all.iter().map(|rank| rank[which]).sum::<usize>());
        ensure!(
            (least..=most).contains(&sent),
            "mismatch: the ranks sent each other {sent} bytes, and should send {least} to {most}"
        );
        let traffic = Traffic {
            expert_bytes: expert_bytes / sets.len(),
            crossed_bytes: sent / sets.len(),
            least_crossed_bytes: least / sets.len(),
        };
        Ok((traffic, dispatched / sets.len()))
    }
}
