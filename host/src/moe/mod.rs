//! MoE decode: dispatch and combine as library calls.

mod batch;
mod buffers;
mod builder;
pub(crate) mod prefill;
pub(crate) mod raw;
mod relay;
mod shape;

pub use batch::Batch;
pub use buffers::ExpertOutputs;
pub use builder::MoeBuilder;
pub use shape::{MoeFormat, MoeShape};
use warpwire_bootstrap::{ensure, error};
use warpwire_kernels::moe::{self as kernels, Layout, Phases, THREADS};
use warpwire_runtime::layer::{self, Caller};
use warpwire_runtime::stream::Sequence;

use self::buffers::{Exchange, Outputs};
use crate::{Bf16, Buffer, Call, Communicator, DevComm, Grid, Pod, Result, Stream};

/// Makes a call of the flat or the hierarchical kernel of this name, whichever `$moe` uses.
macro_rules! call {
    ($moe:expr, $kernel:ident($($argument:expr),*)) => {
        match $moe.is_hierarchical() {
            true => kernels::hierarchical::$kernel(&$moe.exchange, $($argument),*),
            false => kernels::$kernel(&$moe.exchange, $($argument),*),
        }
    };
}
use call;

/// The block size on the emulator, where more threads would only cost time.
const EMULATED_THREADS: usize = 64;
/// A combine with at most this many elements for each block is small: half the warps move it in one step.
const SMALL_SHARE: usize = 8192;

/// Runs the all-to-all of a mixture-of-experts layer for decoding. It corresponds to the low-latency mode of DeepEP
/// V1. NCCL's and NVSHMEM's core APIs have no equivalent.
///
/// [`dispatch`](Self::dispatch) and [`combine`](Self::combine) are collective, and each is one kernel. They never
/// wait on the host, and can be captured in a graph. All ranks must send the same calls in the same order. The
/// calls run in that order, on whatever streams and in whatever graphs.
///
/// # Errors
/// A dispatch, a combine or either half of one can fail at once, with these [`ErrorKind`](crate::ErrorKind)s:
/// - `Invalid` if a buffer does not have the shape that the call states, if the batch is of another `Moe`, or if
///   the stream or a buffer is on another device.
/// - `System` if CUDA refuses the launch.
/// - The earlier error, if the `Moe` is poisoned.
///
/// What a kernel finds comes later, from [`Stream::synchronize`], [`check`](Self::check) or the next call:
/// - `Kernel` if an expert's id is out of range, if the ranks differ in their call, shape, format or batch, or if a
///   [`SentCall`] was not received in time.
/// - `Timeout` if a peer is late, and `PeerFailed` if one has failed, unless [masking](MoeBuilder::masking) is on.
/// - `Aborted` after [`abort`](Self::abort).
///
/// Any of these poisons the `Moe` and ends the peers' waits. Make a new one to go on.
pub struct Moe {
    devcomm: DevComm,
    exchange: Exchange,
    sequence: Sequence,
    blocks: usize,
    /// Holds a 1, which [`Moe::mask`] copies into the mask.
    one: Buffer<u32>,
}

/// Identifies a `Moe`: the number of its devcomm, and the id of its rank.
type Identity = (u64, warpwire_bootstrap::Token);

/// A dispatch or combine of which only the send half has been enqueued, like DeepEP's receive hook. Pass it to
/// [`Moe::receive`] before sending the call after the next, and before combining its batch.
#[derive(Debug)]
#[must_use = "the call is not over until it is received"]
pub struct SentCall {
    owner: Identity,
    grid: Grid,
    receive: Call,
}

impl Moe {
    /// Makes a `Moe` with the default options, and a window just large enough for `shape`. Every rank must call it.
    ///
    /// # Errors
    /// `Invalid` if `shape` is past the limits of [`MoeShape`], `Mismatch` if the ranks' shapes differ, and those
    /// of [`MoeBuilder::build`].
    pub fn new(comm: &Communicator, shape: MoeShape) -> Result<Self> {
        let MoeShape { experts, hidden, topk, max_tokens } = shape;
        let mut call = layer::begin(comm, "Moe::new");
        call.expect("number of experts", experts).expect("hidden size", hidden);
        call.expect("topk", topk).expect("max_tokens", max_tokens);
        let bytes = call.all_ok(Self::builder().window_bytes(shape, comm.size()))?;
        drop(call);
        Self::builder().build(comm, bytes)
    }

    /// Returns a builder, for setting options and for giving the window's size in bytes.
    pub fn builder() -> MoeBuilder {
        MoeBuilder::default()
    }

    /// Sends each token of `x` (`[tokens, hidden]`) to the experts in its row of `topk_idx` (`[tokens, topk]`), and
    /// fills `batch` with what this rank's experts get, like DeepEP's `low_latency_dispatch`.
    ///
    /// An id of -1 selects nothing, and an id repeated in one token gives one row.
    ///
    /// # Errors
    /// `Invalid` if `x` has more than `max_tokens` tokens, and the [shared errors](Self#errors).
    #[track_caller]
    pub fn dispatch(
        &self,
        stream: &Stream,
        x: &Buffer<Bf16>,
        topk_idx: &Buffer<i64>,
        batch: &mut Batch,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.launch(stream, self.dispatching(x, topk_idx, batch), Phases::BOTH).map(drop)
    }

    /// Enqueues the send half of a [`dispatch`](Self::dispatch), like DeepEP's `low_latency_dispatch` with
    /// `return_recv_hook`. It waits for no peer, so other kernels can have the whole GPU while the rows travel. `x`
    /// and `topk_idx` can be reused once it has run.
    ///
    /// # Errors
    /// Those of [`dispatch`](Self::dispatch).
    #[track_caller]
    pub fn send_dispatch(
        &self,
        stream: &Stream,
        x: &Buffer<Bf16>,
        topk_idx: &Buffer<i64>,
        batch: &mut Batch,
    ) -> Result<SentCall> {
        let _caller = Caller::note();
        self.send(stream, self.dispatching(x, topk_idx, batch))
    }

    /// Fills `y` (`[tokens, hidden]`) with the sum of each token's experts' `outputs`, times its `topk_weights`
    /// (`[tokens, topk]`), like DeepEP's `low_latency_combine`. The outputs are laid out like [`Batch::rows`], and
    /// may be those very rows.
    ///
    /// It adds in `f32`, in the order of the selections, and rounds once. So the result is the same,
    /// bit for bit, on every run and with any number of ranks. A [hierarchical](MoeBuilder::hierarchical) exchange
    /// first rounds each other host's sum, so its bits are the same for the same ranks on the same hosts.
    ///
    /// # Errors
    /// `Invalid` if no dispatch has filled `batch`, and the [shared errors](Self#errors).
    #[track_caller]
    pub fn combine(
        &self,
        stream: &Stream,
        batch: &Batch,
        outputs: impl Into<ExpertOutputs>,
        topk_weights: &Buffer<f32>,
        y: &Buffer<Bf16>,
    ) -> Result<()> {
        let _caller = Caller::note();
        let calls = self.combining(batch, outputs.into(), topk_weights, y);
        self.launch(stream, calls, Phases::BOTH).map(drop)
    }

    /// Enqueues the send half of a [`combine`](Self::combine), like DeepEP's `low_latency_combine` with
    /// `return_recv_hook`. It waits for no peer. `outputs` and `topk_weights` must stay unchanged until the receive
    /// half has run.
    ///
    /// # Errors
    /// Those of [`combine`](Self::combine).
    #[track_caller]
    pub fn send_combine(
        &self,
        stream: &Stream,
        batch: &Batch,
        outputs: impl Into<ExpertOutputs>,
        topk_weights: &Buffer<f32>,
        y: &Buffer<Bf16>,
    ) -> Result<SentCall> {
        let _caller = Caller::note();
        self.send(stream, self.combining(batch, outputs.into(), topk_weights, y))
    }

    /// Enqueues the receive half of `call`, which waits for the peers and writes the results. It is like calling
    /// DeepEP's receive hook.
    ///
    /// # Errors
    /// `Invalid` if `call` is of another `Moe`, and the [shared errors](Self#errors).
    #[track_caller]
    pub fn receive(&self, stream: &Stream, call: SentCall) -> Result<()> {
        let _caller = Caller::note();
        let SentCall { owner, grid, receive } = call;
        let calls = self.check_owner("call", owner).map(|()| (grid, |_| receive.clone()));
        self.launch(stream, calls, Phases::RECEIVE).map(drop)
    }

    /// Returns whether rows cross the network [host by host](MoeBuilder::hierarchical).
    pub fn is_hierarchical(&self) -> bool {
        !self.exchange.relay.paths.is_empty()
    }

    /// Returns a flag for each rank, in device memory, which is not zero if that rank is masked. The buffer is
    /// empty without [`MoeBuilder::masking`].
    ///
    /// A masked rank is sent nothing and not waited for, and its experts add nothing to a combine.
    /// It stays masked for the life of this `Moe`, so never clear an element.
    pub fn masked(&self) -> &Buffer<u32> {
        &self.exchange.mask
    }

    /// Masks `rank` for this rank's later calls, without waiting for it to miss a deadline, like DeepEP's
    /// `low_latency_update_mask_buffer`.
    ///
    /// # Errors
    /// `Invalid` if masking is off, or if `rank` is out of range or is this rank; and those of [`Stream::copy`].
    /// They do not poison the `Moe`.
    pub fn mask(&self, stream: &Stream, rank: usize) -> Result<()> {
        let (comm, mask) = (self.devcomm.comm(), self.masked());
        ensure!(!mask.is_empty(), "this Moe was built without masking");
        ensure!(rank < comm.size(), "rank {rank} is out of range: there are {}", comm.size());
        ensure!(rank != comm.rank(), "a rank cannot mask itself");
        self.sequence.run(stream, || stream.copy(&mask.slice(rank..=rank)?, &self.one))
    }

    /// Enqueues a copy of [`masked`](Self::masked) into `flags`, after all earlier calls, like DeepEP's
    /// `low_latency_query_mask_buffer`.
    ///
    /// # Errors
    /// Those of [`Stream::copy`], such as `Invalid` if the lengths differ. They do not poison the `Moe`.
    pub fn copy_masked(&self, stream: &Stream, flags: &Buffer<u32>) -> Result<()> {
        self.sequence.run(stream, || stream.copy(flags, self.masked()))
    }

    /// Reports whether the `Moe` is poisoned, without waiting for any kernel, like `ncclCommGetAsyncError`.
    ///
    /// # Errors
    /// The fault or abort that poisoned it: see the [shared errors](Self#errors).
    pub fn check(&self) -> Result<()> {
        self.devcomm.check()
    }

    /// Poisons the `Moe`, from any thread. Its waits, here and on the peers, end with an error that gives `reason`.
    /// It is like `ncclCommAbort`, but frees nothing and leaves the communicator usable.
    pub fn abort(&self, reason: &str) {
        self.devcomm.abort(reason);
    }

    /// Synchronises `stream`, and returns how many bytes of rows, scales, selections and weights this rank's kernels have
    /// sent to other ranks so far.
    ///
    /// # Errors
    /// Those of [`Stream::read`].
    pub fn bytes_sent(&self, stream: &Stream) -> Result<u64> {
        Ok(stream.read(&self.exchange.traffic)?.iter().sum())
    }

    fn dispatching(
        &self,
        x: &Buffer<Bf16>,
        ids: &Buffer<i64>,
        batch: &mut Batch,
    ) -> Result<(Grid, impl Fn(Phases) -> Call)> {
        let layout @ Layout { hidden, topk, max_tokens, .. } = batch.layout;
        let (len, tokens) = (x.len(), x.len() / hidden);
        self.check_owner("batch", batch.owner)?;
        ensure!(len == tokens * hidden, "x has {len} elements, which is not rows of {hidden}");
        ensure!(tokens <= max_tokens, "x has {tokens} tokens, and max_tokens is {max_tokens}");
        check_len("topk_idx", ids, tokens, topk)?;
        batch.tokens = Some(tokens);
        let Batch { routing, delivery, .. } = &*batch;
        Ok((self.dispatching_grid(layout), move |phases| {
            call!(self, dispatch(layout, routing, phases, tokens, x, ids, delivery))
        }))
    }

    fn combining(
        &self,
        batch: &Batch,
        ExpertOutputs { rows, window }: ExpertOutputs,
        weights: &Buffer<f32>,
        y: &Buffer<Bf16>,
    ) -> Result<(Grid, impl Fn(Phases) -> Call)> {
        let (layout, routing) = (batch.layout, &batch.routing);
        self.check_owner("batch", batch.owner)?;
        let tokens =
            batch.tokens.ok_or_else(|| error!(Invalid, "the batch has not been dispatched"))?;
        check_len("outputs", &rows, batch.counts().len() * layout.expert_rows(), layout.hidden)?;
        check_len("topk_weights", weights, tokens, layout.topk)?;
        check_len("y", y, tokens, layout.hidden)?;
        let window = window.map_or_else(|| self.exchange.regions.slice(..0)?.cast(), Ok)?;
        let outputs = Outputs { rows, window };
        Ok((self.combining_grid(layout), move |phases| {
            call!(self, combine(layout, routing, phases, tokens, &outputs, weights, y))
        }))
    }

    fn dispatching_grid(&self, layout: Layout) -> Grid {
        layer::for_call("dispatch", self.grid(layout, THREADS))
    }

    /// Warps that find no work still hold up the others, so a small call gets half as many.
    fn combining_grid(&self, layout: Layout) -> Grid {
        let small = layout.max_tokens * layout.topk * layout.hidden <= self.blocks * SMALL_SHARE;
        layer::for_call("combine", self.grid(layout, if small { THREADS / 2 } else { THREADS }))
    }

    fn grid(&self, layout: Layout, threads: usize) -> Grid {
        let threads = if self.devcomm.comm().gpu().is_some() { threads } else { EMULATED_THREADS };
        Grid::new(self.blocks, threads).shared_bytes(kernels::shared_bytes(layout.ranks))
    }

    fn send(
        &self,
        stream: &Stream,
        calls: Result<(Grid, impl Fn(Phases) -> Call)>,
    ) -> Result<SentCall> {
        let (grid, call) = self.launch(stream, calls, Phases::SEND)?;
        Ok(SentCall { owner: self.identity(), grid, receive: call(Phases::RECEIVE) })
    }

    /// Launches these `phases` after the previous call. If that fails it aborts, since the peers' kernels would
    /// otherwise wait for this rank's.
    fn launch<F: Fn(Phases) -> Call>(
        &self,
        stream: &Stream,
        calls: Result<(Grid, F)>,
        phases: Phases,
    ) -> Result<(Grid, F)> {
        let launched = calls.and_then(|(grid, call)| {
            let launch = || self.devcomm.launch(stream, grid, call(phases));
            self.sequence.run(stream, launch).map(|()| (grid, call))
        });
        launched.inspect_err(|error| self.devcomm.abort(&error.to_string()))
    }

    fn identity(&self) -> Identity {
        layer::identity(&self.devcomm)
    }

    fn check_owner(&self, what: &str, owner: Identity) -> Result<()> {
        ensure!(owner == self.identity(), "the {what} belongs to another Moe");
        Ok(())
    }
}

fn check_len<T: Pod>(name: &str, buffer: &Buffer<T>, rows: usize, width: usize) -> Result<()> {
    ensure!(
        buffer.len() == rows * width,
        "{name} has {} elements, and should be [{rows}, {width}]",
        buffer.len()
    );
    Ok(())
}

impl std::fmt::Debug for Moe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Moe").field("blocks", &self.blocks).finish_non_exhaustive()
    }
}
