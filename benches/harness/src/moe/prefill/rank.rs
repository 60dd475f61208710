//! A rank's buffers, calls and checks.

use anyhow::{Result, ensure};
use warpwire::{
    Bf16, Buffer, Communicator, DevComm, Grid, Pod, Prefill, Requirements, Routing, TopK, Window,
};
use warpwire_harness_kernels::prefill::weigh_experts;

use crate::moe::check::{self, Accuracy};
use crate::moe::job::{Job, POISON, Pace};
use crate::moe::tokens::{Sizes, Tokens};
use crate::moe::workload::Workload;
use crate::moe::{Dtype, fp8};

/// Where the experts' rows are.
#[derive(Clone, Copy)]
pub(in crate::moe) enum Form {
    Buffer,
    Window,
}

/// What a dispatch and a combine moved, on all ranks together.
pub(in crate::moe) struct Moved {
    pub(super) rows: usize,
    pub(super) crossed_bytes: usize,
    pub(super) least_crossed_bytes: usize,
    pub(super) network_bytes: usize,
}

/// Rows for the experts, in both forms.
struct Rows<T> {
    width: usize,
    buffer: Buffer<T>,
    window: Window<T>,
}

pub(in crate::moe) struct Rank<'a> {
    pub(in crate::moe) job: Job<'a>,
    pub(super) prefill: Prefill,
    pub(super) staging_bytes: usize,
    pub(super) y: Buffer<Bf16>,
    dtype: Dtype,
    /// The experts' kernel runs on it.
    devcomm: DevComm,
    routing: Routing,
    ids: [Buffer<i64>; 2],
    weights: [Buffer<f32>; 2],
    x: Buffer<u8>,
    x_scales: Buffer<f32>,
    values: Rows<u8>,
    scales: Rows<f32>,
    outputs: Rows<Bf16>,
}

impl<T: Pod> Rows<T> {
    fn new(comm: &Communicator, name: &str, rows: usize, width: usize) -> Result<Self> {
        Ok(Self {
            width,
            buffer: comm.buffer(rows * width)?,
            window: comm.window(name, rows * width)?,
        })
    }

    fn first(&self, form: Form, rows: usize) -> warpwire::Result<Buffer<T>> {
        self.all(form).slice(..rows * self.width)
    }

    fn all(&self, form: Form) -> Buffer<T> {
        match form {
            Form::Buffer => self.buffer.clone(),
            Form::Window => self.window.local(),
        }
    }
}

impl<'a> Rank<'a> {
    /// Collective. Its buffers suit the first `rounds` of `workload`.
    pub(in crate::moe) fn new(
        comm: &'a Communicator,
        dtype: Dtype,
        sms: Option<usize>,
        workload: &Workload,
        rounds: usize,
    ) -> Result<Self> {
        let (job, Sizes { hidden, topk, .. }) = (Job::new(comm, workload.sizes)?, workload.sizes);
        let builder = Prefill::builder(job.sizes.shape());
        let prefill = sms.map_or(builder, |sms| builder.sms(sms)).build(comm)?;
        let mut hosts = vec![0; prefill.hosts()];
        (0..comm.size()).filter_map(|rank| prefill.host_of(rank)).for_each(|host| hosts[host] += 1);

        // Ranks begin at different rounds, so that they generate the rounds' tokens in parallel.
        let rounds = (0..rounds).map(|turn| (turn + comm.rank()) % rounds);
        let mine = rounds.map(|round| arrivals(&prefill, workload.round(round)).len());
        let rows =
            comm.all_gather(&mine.collect::<Vec<_>>())?.concat().into_iter().fold(0, usize::max);
        let (bytes, scales) = match dtype {
            Dtype::Bf16 => (hidden * size_of::<Bf16>(), 0),
            Dtype::Fp8 => (hidden, hidden.div_ceil(fp8::GROUP)),
        };
        let tokens = job.tokens.len();
        Ok(Self {
            staging_bytes: builder.sms(prefill.sms()).window_bytes(&hosts)?,
            y: comm.buffer(tokens * hidden)?,
            dtype,
            devcomm: comm.devcomm(Requirements::new())?,
            routing: prefill.routing()?,
            ids: [comm.buffer(tokens * topk)?, comm.buffer(rows * topk)?],
            weights: [comm.buffer(tokens * topk)?, comm.buffer(rows * topk)?],
            x: comm.buffer(tokens * bytes)?,
            x_scales: comm.buffer(tokens * scales)?,
            values: Rows::new(comm, "values", rows, bytes)?,
            scales: Rows::new(comm, "scales", rows, scales)?,
            outputs: Rows::new(comm, "outputs", rows, hidden)?,
            job,
            prefill,
        })
    }

    /// The size of a dispatched row, with its scales.
    fn row_bytes(&self) -> usize {
        self.values.width + self.scales.width * size_of::<f32>()
    }

    pub(super) fn expert_rows(&self) -> Result<Vec<i32>> {
        Ok(self.job.stream.read(self.routing.expert_rows())?)
    }

    fn route(&mut self) -> warpwire::Result<()> {
        let [sent, received] =
            [0, 1].map(|i| TopK { ids: &self.ids[i], weights: &self.weights[i] });
        self.prefill.route(&self.job.stream, sent, received, 1, &mut self.routing)
    }

    fn dispatch(&self, form: Form) -> warpwire::Result<()> {
        self.send(form, &self.x, &self.values)?;
        if self.dtype == Dtype::Fp8 {
            self.send(form, &self.x_scales, &self.scales)
        } else {
            Ok(())
        }
    }

    fn send<T: Pod>(&self, form: Form, x: &Buffer<T>, to: &Rows<T>) -> warpwire::Result<()> {
        let (Self { prefill, routing, .. }, stream) = (self, &self.job.stream);
        match form {
            Form::Buffer => prefill.dispatch(stream, routing, to.width, x, &to.buffer),
            Form::Window => prefill.dispatch_to_window(stream, routing, to.width, x, &to.window),
        }
    }

    fn run_experts(&self, form: Form, rows: usize) -> warpwire::Result<()> {
        let (comm, Sizes { hidden, topk, experts, .. }) = (self.job.comm, self.job.sizes);
        let call = weigh_experts(
            &self.values.all(form),
            &self.scales.all(form),
            &self.ids[1],
            &self.weights[1],
            &self.outputs.first(form, rows)?,
            [hidden, topk, self.prefill.local_experts().start, experts].map(|size| size as u32),
        );
        let threads = if comm.gpu().is_some() { 1024 } else { 32 };
        self.devcomm.launch(&self.job.stream, Grid::new(comm.sms(), threads), call)
    }

    fn combine(&self, form: Form) -> warpwire::Result<()> {
        let (hidden, outputs) = (self.outputs.width, self.outputs.all(form));
        self.prefill.combine(&self.job.stream, &self.routing, hidden, &outputs, &self.y)
    }

    /// Some tokens as they travel: the bytes of their values, and their scales.
    fn encode(&self, tokens: &Tokens, which: impl Iterator<Item = usize>) -> (Vec<u8>, Vec<f32>) {
        let (mut values, mut scales) = (Vec::new(), Vec::new());
        for row in which.map(|token| tokens.row(token)) {
            if self.dtype == Dtype::Bf16 {
                values.extend_from_slice(bytemuck::cast_slice(row));
            } else {
                let quantised = fp8::quantise(row);
                values.extend_from_slice(bytemuck::cast_slice(&quantised.0));
                scales.extend(quantised.1);
            }
        }
        (values, scales)
    }

    /// Collective: runs the whole layer on `tokens`, and checks all that it gives and sends.
    pub(in crate::moe) fn checked_round(
        &mut self,
        form: Form,
        tokens: &Tokens,
    ) -> Result<(Accuracy, Moved)> {
        let (job, (values, scales)) = (&self.job, self.encode(tokens, self.job.tokens.clone()));
        job.stream.write(&self.x, &values)?;
        job.stream.write(&self.x_scales, &scales)?;
        job.stream.write(&self.ids[0], &tokens.ids[job.share(tokens.topk)])?;
        job.stream.write(&self.weights[0], &tokens.weights[job.share(tokens.topk)])?;
        job.poison(&self.y, POISON)?;
        let (before, rows) =
            (self.prefill.traffic(&job.stream)?, arrivals(&self.prefill, tokens).len());
        self.route()?;
        self.dispatch(form)?;
        self.run_experts(form, rows)?;
        self.combine(form)?;

        let (job, local) = (&self.job, self.prefill.local_experts());
        let (counts, senders) = (self.expert_rows()?, tokens.senders(local.clone()));
        for ((expert, senders), count) in local.zip(&senders).zip(counts) {
            check::count(expert, senders, count)?;
        }
        self.check_dispatch(form, tokens)?;
        let y = job.stream.read(&self.y)?;
        let accuracy =
            check::combined(tokens, job.sizes.experts, job.tokens.start, &y, self.dtype)?;
        let after = self.prefill.traffic(&job.stream)?;
        let sent =
            [after.direct_bytes - before.direct_bytes, after.network_bytes - before.network_bytes];
        Ok((accuracy, self.check_traffic(tokens, rows, sent)?))
    }

    /// The rows are those of the tokens that select an expert here, bit for bit and in order.
    fn check_dispatch(&self, form: Form, tokens: &Tokens) -> Result<()> {
        let (stream, expected) = (&self.job.stream, arrivals(&self.prefill, tokens));
        let (rows, count) = (expected.len(), self.routing.counts(stream)?.rows);
        ensure!(count == rows, "mismatch: the rank received {count} rows, and should have {rows}");
        let values = stream.read(&self.values.first(form, rows)?)?;
        let scales = stream.read(&self.scales.first(form, rows)?)?;
        for (row, token) in expected.into_iter().enumerate() {
            let right = self.encode(tokens, token..token + 1);
            ensure!(
                values[row * self.values.width..].starts_with(&right.0)
                    && scales[row * self.scales.width..].starts_with(&right.1),
                "mismatch: row {row} is not that of token {token}"
            );
        }
        Ok(())
    }

    /// Collective: checks that each token was sent once to each other host and once to each other rank that needs
    /// it. Only a gateway that does not need the token itself adds a hop.
    fn check_traffic(&self, tokens: &Tokens, rows: usize, sent: [u64; 2]) -> Result<Moved> {
        let (job, me) = (&self.job, self.job.comm.rank());
        let host_of = |expert| self.prefill.host_of(expert / job.sizes.experts_per_rank());
        let other_hosts = |token| {
            let mut hosts: Vec<_> = tokens.selections(token).map(|(id, _)| host_of(id)).collect();
            hosts.sort_unstable();
            hosts.dedup();
            hosts.into_iter().filter(|&host| host != self.prefill.host_of(me)).count()
        };
        let (row, far) =
            (self.row_bytes() + 2 * job.sizes.hidden, job.tokens.clone().map(other_hosts));
        let least = [tokens.rows_leaving(job.sizes, me) * row, far.sum::<usize>() * row];
        let all =
            job.comm.all_gather(&[rows, sent[0] as usize, sent[1] as usize, least[0], least[1]])?;
        let [rows, direct, network, least, least_network] =
            std::array::from_fn(|index| all.iter().map(|rank| rank[index]).sum());
        ensure!(
            network == least_network && (least..=least + network).contains(&(direct + network)),
            "mismatch: {direct} bytes went within hosts and {network} between them, but {least} had to \
             cross ranks, and {least_network} of those hosts"
        );
        let crossed_bytes = direct + network;
        Ok(Moved { rows, crossed_bytes, least_crossed_bytes: least, network_bytes: network })
    }

    /// Collective: the seconds that routing takes.
    pub(super) fn time_route(&mut self, pace: Pace) -> Result<f64> {
        let [sent, received] =
            [0, 1].map(|i| TopK { ids: &self.ids[i], weights: &self.weights[i] });
        let route = |routing: &mut &mut Routing| {
            self.prefill.route(&self.job.stream, sent, received, 1, routing)
        };
        self.job.time(pace, &mut [&mut self.routing], route)
    }

    /// Collective, after a checked round: the seconds of a dispatch, a combine, and both. The timed
    /// calls must give that round's results again, bit for bit.
    pub(super) fn time_and_check(
        &self,
        form: Form,
        pace: Pace,
        tokens: &Tokens,
    ) -> Result<[f64; 3]> {
        let (job, y) = (&self.job, self.job.stream.read(&self.y)?);
        let time = |call: &dyn Fn() -> warpwire::Result<()>| job.time(pace, &mut [()], |()| call());
        let (dispatch, combine) = (time(&|| self.dispatch(form))?, time(&|| self.combine(form))?);
        job.poison(&self.values.all(form), 0xff)?;
        job.poison(&self.scales.all(form), f32::NAN)?;
        job.poison(&self.y, POISON)?;
        let both = time(&|| self.dispatch(form).and_then(|()| self.combine(form)))?;
        self.check_dispatch(form, tokens)?;
        ensure!(job.stream.read(&self.y)? == y, "mismatch: two combines of the same rows differ");
        Ok([dispatch, combine, both])
    }
}

/// The tokens that select any of this rank's experts.
fn arrivals(prefill: &Prefill, tokens: &Tokens) -> Vec<usize> {
    let local = prefill.local_experts();
    let comes = |&token: &usize| tokens.selections(token).any(|(id, _)| local.contains(&id));
    (0..tokens.len()).filter(comes).collect()
}
