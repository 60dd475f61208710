//! MoE prefill: routing, dispatch and combine as library calls.

mod buffers;
mod builder;
mod checks;
mod flows;
mod index;
mod routing;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

pub use buffers::{PrefillLayout, TopK};
pub use builder::PrefillBuilder;
pub use index::RowIndex;
pub use routing::{RoutedCounts, Routing};
use warpwire_bootstrap::ensure;
use warpwire_kernels::moe::prefill::{self as kernels, Form};
use warpwire_runtime::identity::element_name;
use warpwire_runtime::layer::{self, Caller};
use warpwire_runtime::stream::Sequence;

use self::buffers::{Exchange, Routes};
use self::checks::Kind;
use self::flows::Hosts;
use super::check_len;
use crate::{
    Bf16, Buffer, Call, Communicator, DevComm, Grid, MoeShape, Pod, Result, Stream, Window,
};

/// The threads of a kernel's blocks, and the shared memory of each warp.
const COUNTING: (usize, usize) = (kernels::COUNTING_THREADS, 0);
const MOVING: (usize, usize) = (kernels::MOVING_THREADS, kernels::WARP_SHARED_BYTES);

/// Runs the all-to-all of a mixture-of-experts layer for many tokens, in prefill and training. It corresponds to
/// the normal (high-throughput) mode of DeepEP V1. NCCL's and NVSHMEM's core APIs have no equivalent.
///
/// [`route`](Self::route) finds where a batch goes. [`dispatch`](Self::dispatch) and [`combine`](Self::combine)
/// then move rows along that [`Routing`], and each is the other's gradient. Each call is one kernel, never waits on
/// the host, and can be captured in a graph. All ranks must make the same collective calls in the same order. The
/// calls run in that order, on whatever streams and in whatever graphs.
///
/// # Errors
/// Every call that enqueues a kernel can fail at once, with these [`ErrorKind`](crate::ErrorKind)s:
/// - `Invalid` if a buffer does not have the shape that the call states, if there are more than `max_tokens`
///   tokens, if the routing is of another `Prefill`, or if the stream or a buffer is on another device.
/// - `System` if CUDA refuses the launch.
/// - The earlier error, if the `Prefill` is poisoned.
///
/// What a kernel finds comes later, from [`Stream::synchronize`], [`check`](Self::check) or the next call:
/// - `Kernel` if an expert's id is out of range, if a buffer has too few rows for what this rank receives, or if
///   the ranks differ in their call, routing, row width, element type or window.
/// - `Timeout` if a peer is late, `PeerFailed` if one has failed, and `Aborted` after [`abort`](Self::abort).
///
/// Any of these poisons the `Prefill` and ends the peers' waits. Make a new one to go on.
pub struct Prefill {
    devcomm: DevComm,
    exchange: Exchange,
    sequence: Sequence,
    hosts: Hosts,
    shape: MoeShape,
    /// How many times `route` has been called.
    routed: AtomicU64,
}

/// The bytes of rows that a rank's kernels have sent to other ranks, as they counted them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PrefillTraffic {
    /// The bytes sent to ranks of its own host, including those that it forwarded as a gateway.
    pub direct_bytes: u64,
    /// The bytes sent to other hosts.
    pub network_bytes: u64,
}

/// The options of [`Prefill::dispatch_with`].
#[derive(Clone, Copy, Debug, Default)]
pub struct DispatchOptions<'a> {
    /// A window in which ranks keep their rows; all pass the same one. If a rank's rows lie anywhere in it, the senders
    /// write them in place, which saves a copy. A rank whose rows lie elsewhere gets them through the staging memory.
    pub pool: Option<&'a Window<u8>>,
    /// Whether to clear the expanded rows that only align an expert's, like DeepEP's `do_zero_padding`.
    pub zero_padding: bool,
}

impl Prefill {
    /// Makes a `Prefill` with the default options, for rows as large as `hidden` BF16s. Every rank must call it.
    ///
    /// # Errors
    /// Those of [`PrefillBuilder::build`].
    pub fn new(comm: &Communicator, shape: MoeShape) -> Result<Self> {
        Self::builder(shape).build(comm)
    }

    /// Returns a builder, for setting options and for finding the window's size beforehand.
    pub fn builder(shape: MoeShape) -> PrefillBuilder {
        PrefillBuilder::new(shape)
    }

    /// Returns the ids of this rank's experts. Expert `e` lives on rank `e / ceil(experts / ranks)`, so the last
    /// ranks can have fewer, or none.
    pub fn local_experts(&self) -> Range<usize> {
        self.shape.experts_of(self.devcomm.comm().rank(), self.devcomm.comm().size())
    }

    /// Returns the number of hosts. A host is a group of ranks that map each other's memory.
    pub fn hosts(&self) -> usize {
        self.hosts.count()
    }

    /// Returns the host of `rank`, or `None` if there is no such rank. Hosts are numbered in the order of their
    /// first ranks.
    pub fn host_of(&self, rank: usize) -> Option<usize> {
        (rank < self.hosts.ranks()).then(|| self.hosts.host_of(rank))
    }

    /// Returns how many SMs a call uses.
    pub fn sms(&self) -> usize {
        self.exchange.shape.blocks as usize
    }

    /// Returns the most rows that a rank can receive: one for each token of each rank.
    pub fn max_rows(&self) -> usize {
        self.devcomm.comm().size() * self.shape.max_tokens
    }

    /// Synchronises `stream`, and returns how many bytes this rank has sent so far.
    ///
    /// # Errors
    /// Those of [`Stream::read`].
    pub fn traffic(&self, stream: &Stream) -> Result<PrefillTraffic> {
        let bytes = stream.read(&self.exchange.traffic)?;
        Ok(PrefillTraffic { direct_bytes: bytes[0], network_bytes: bytes[1] })
    }

    /// Reports whether the `Prefill` is poisoned, without waiting for any kernel, like `ncclCommGetAsyncError`.
    ///
    /// # Errors
    /// The fault or abort that poisoned it: see the [shared errors](Self#errors).
    pub fn check(&self) -> Result<()> {
        self.devcomm.check()
    }

    /// Poisons the `Prefill`, from any thread. Its waits, here and on the peers, end with an error that gives
    /// `reason`. It is like `ncclCommAbort`, but frees nothing and leaves the communicator usable.
    pub fn abort(&self, reason: &str) {
        self.devcomm.abort(reason);
    }

    /// Allocates a [`Routing`], for [`route`](Self::route) to fill.
    ///
    /// # Errors
    /// Those of [`Communicator::buffer`].
    pub fn routing(&self) -> Result<Routing> {
        self.routing_in(&self.devcomm.comm().buffer(self.routing_bytes())?)
    }

    /// Returns how many bytes a [`Routing`] takes.
    pub fn routing_bytes(&self) -> usize {
        Routes::ends(self.exchange.shape)[6] * size_of::<u32>()
    }

    /// Makes a [`Routing`] in the caller's `memory`, whose contents do not matter. This allocates nothing, so it
    /// can be called for each batch, and during a capture.
    ///
    /// # Errors
    /// `Invalid` if `memory` is not aligned to 4 bytes, or is shorter than [`routing_bytes`](Self::routing_bytes).
    pub fn routing_in(&self, memory: &Buffer<u8>) -> Result<Routing> {
        let (bytes, given) = (self.routing_bytes(), memory.len());
        ensure!(given >= bytes, "the routing needs {bytes} bytes, and got {given}");
        let routes = Routes::within(&memory.slice(..bytes)?.cast()?, self.exchange.shape)?;
        let (rows, expert_rows) = (routes.counts.slice(..1)?, routes.counts.slice(1..)?);
        Ok(Routing { routes, rows, expert_rows, owner: self.identity(), routed: None })
    }

    /// Counts how many tokens of `topk_idx` (`[tokens, topk]`) go to each rank, host and expert, like DeepEP's
    /// `get_dispatch_layout`. It involves no other rank, and no other call needs it: it is for statistics and load
    /// balancing.
    ///
    /// # Errors
    /// The [shared errors](Self#errors). No peer waits for this call, so refusing it at once poisons nothing.
    pub fn layout(
        &self,
        stream: &Stream,
        topk_idx: &Buffer<i64>,
        layout: PrefillLayout<'_>,
    ) -> Result<()> {
        self.launch_alone(stream, "layout", COUNTING, || {
            let (shape, tokens) = (self.exchange.shape, self.count_tokens(topk_idx)?);
            check_len("per_rank", layout.per_rank, 1, shape.ranks as usize)?;
            check_len("per_host", layout.per_host, 1, shape.hosts as usize)?;
            check_len("per_expert", layout.per_expert, 1, shape.experts as usize)?;
            check_len("in_rank", layout.in_rank, tokens, shape.ranks as usize)?;
            Ok(kernels::layout(&self.exchange, topk_idx, layout))
        })
    }

    /// Fills `routing` for the tokens of `sent`, and lists in `received` the selections of each row that this rank
    /// will receive. Every rank must call it. It is the first half of DeepEP's `dispatch`.
    ///
    /// A rank gets one row for each token that selects any of its experts, ordered by source rank and then by
    /// token. In `received`, ids count from this rank's first expert, and other ranks' experts become -1 with
    /// weight 0. So does a repeated id, whose weight is added to its first occurrence, and so do all rows past the
    /// last.
    ///
    /// The routing's count for each expert is rounded up to a multiple of `expert_alignment`.
    ///
    /// # Errors
    /// `Invalid` unless `expert_alignment` is 1 to 2^20, and the [shared errors](Self#errors), with `Kernel` if
    /// `received` has too few rows. [`max_rows`](Self::max_rows) always suffice.
    #[track_caller]
    pub fn route(
        &self,
        stream: &Stream,
        sent: TopK<'_>,
        received: TopK<'_>,
        expert_alignment: usize,
        routing: &mut Routing,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.launch_route(stream, [sent, received], expert_alignment, None, routing)
    }

    /// Sends the rows of `x` (`[tokens, width]`) along `routing`, and writes those that this rank receives at the
    /// start of `rows` (`[at least that many, width]`). The rest of `rows` is left alone. Every rank must call it.
    /// It is like DeepEP's `dispatch` with a cached handle.
    ///
    /// Rows are any plain data, of one type on all ranks. For FP8, dispatch the values and then their scales.
    ///
    /// # Errors
    /// `Invalid` if [`route`](Self::route) has not filled `routing`, if the two buffers overlap, or if a row is
    /// empty or larger than both `hidden` BF16s and `topk` `f32`s; and the [shared errors](Self#errors).
    #[track_caller]
    pub fn dispatch<T: Pod>(
        &self,
        stream: &Stream,
        routing: &Routing,
        width: usize,
        x: &Buffer<T>,
        rows: &Buffer<T>,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.dispatch_with(stream, routing, width, x, rows, DispatchOptions::default())
    }

    /// Dispatches as [`dispatch`](Self::dispatch) does, but into a window, of which all ranks pass the same part.
    /// Senders write each row straight to its place, which saves a copy. They wait until this rank's stream has
    /// reached the call. DeepEP has no equivalent.
    ///
    /// # Errors
    /// Those of [`dispatch`](Self::dispatch), and `Invalid` if the window is of another communicator.
    #[track_caller]
    pub fn dispatch_to_window<T: Pod>(
        &self,
        stream: &Stream,
        routing: &Routing,
        width: usize,
        x: &Buffer<T>,
        rows: &Window<T>,
    ) -> Result<()> {
        let _caller = Caller::note();
        let pool = rows.cast().inspect_err(|error| self.abort(&error.to_string()))?;
        let options = DispatchOptions { pool: Some(&pool), zero_padding: false };
        self.dispatch_with(stream, routing, width, x, &rows.local(), options)
    }

    /// Dispatches as [`dispatch`](Self::dispatch) does, with `options`.
    ///
    /// # Errors
    /// Those of [`dispatch`](Self::dispatch), and `Invalid` if the pool is of another communicator, or if there is
    /// zero padding and the rows are not expanded.
    #[track_caller]
    pub fn dispatch_with<T: Pod>(
        &self,
        stream: &Stream,
        routing: &Routing,
        width: usize,
        x: &Buffer<T>,
        rows: &Buffer<T>,
        options: DispatchOptions<'_>,
    ) -> Result<()> {
        let _caller = Caller::note();
        dispatch_as(self, stream, routing, (&element_name::<T>(), width), [x, rows], options)
    }

    /// Sends new `weights` (`[tokens, topk]`) along `routing`. After [`route_indexed`](Self::route_indexed), each goes
    /// where that put its selection's weight, and the rest of `received` is left alone. After
    /// [`route`](Self::route), whole rows go, as in [`dispatch`](Self::dispatch).
    ///
    /// # Errors
    /// Those of [`dispatch`](Self::dispatch).
    #[track_caller]
    pub fn dispatch_weights(
        &self,
        stream: &Stream,
        routing: &Routing,
        weights: &Buffer<f32>,
        received: &Buffer<f32>,
    ) -> Result<()> {
        let _caller = Caller::note();
        let (topk, options) = (self.shape.topk, DispatchOptions::default());
        self.spread(stream, Kind::DispatchWeights, routing, topk, [weights, received], options)
    }

    /// Sums the `rows` that all ranks hold for each of this rank's tokens into `y` (`[tokens, width]`), like
    /// DeepEP's `combine`. Every rank must call it. `rows` is laid out as a dispatch leaves it, in a window or not.
    /// No weights are applied.
    ///
    /// Sums are in `f32`, and are rounded once for each other host and once at the end. The result is the same, bit
    /// for bit, on every run with the same hosts.
    ///
    /// # Errors
    /// Those of [`dispatch`](Self::dispatch).
    #[track_caller]
    pub fn combine(
        &self,
        stream: &Stream,
        routing: &Routing,
        width: usize,
        rows: &Buffer<Bf16>,
        y: &Buffer<Bf16>,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.combine_with_bias(stream, routing, width, rows, &[], y)
    }

    /// Combines as [`combine`](Self::combine) does, and starts each sum with up to two `biases`, which are shaped
    /// like `y`. It is like the `bias` of DeepEP's `combine`.
    ///
    /// # Errors
    /// Those of [`dispatch`](Self::dispatch), and `Invalid` if there are more than two biases.
    #[track_caller]
    pub fn combine_with_bias(
        &self,
        stream: &Stream,
        routing: &Routing,
        width: usize,
        rows: &Buffer<Bf16>,
        biases: &[&Buffer<Bf16>],
        y: &Buffer<Bf16>,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.sum(stream, Kind::Combine, routing, width, [rows, y], biases)
    }

    /// Sums rows of `topk` weights into `y` (`[tokens, topk]`) as [`combine`](Self::combine) does, like the
    /// `topk_weights` of DeepEP's `combine`. Combining the received weights gives back the sent ones, and combining
    /// their gradients gives the router's gradient. After [`route_indexed`](Self::route_indexed), `rows` is laid out
    /// like the weights that it received, and each weight comes only from its expert's rank.
    ///
    /// # Errors
    /// Those of [`dispatch`](Self::dispatch).
    #[track_caller]
    pub fn combine_weights(
        &self,
        stream: &Stream,
        routing: &Routing,
        rows: &Buffer<f32>,
        y: &Buffer<f32>,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.sum(stream, Kind::CombineWeights, routing, self.shape.topk, [rows, y], &[])
    }

    fn launch_route(
        &self,
        stream: &Stream,
        [sent, received]: [TopK<'_>; 2],
        alignment: usize,
        index: Option<RowIndex<'_>>,
        routing: &mut Routing,
    ) -> Result<()> {
        self.launch(stream, "route", COUNTING, || {
            self.check_owner(routing)?;
            let tokens = self.count_tokens(sent.ids)?;
            check_len("topk_weights", sent.weights, tokens, self.shape.topk)?;
            ensure!(
                (1..=1 << 20).contains(&alignment),
                "expert_alignment is {alignment}; it can be 1 to 2^20"
            );
            let none = routing.rows.slice(..0)?;
            let (form, counts) = self.check_listing(received, alignment, index, &none)?;
            let serial = self.routed.fetch_add(1, Ordering::Relaxed);
            routing.routed = Some((serial, tokens));
            routing.routes.form = form as usize;
            routing.routes.origins = index.map_or(none, |index| index.origins.clone());
            let (routes, tag) = (&routing.routes, Kind::Route(form).tag(serial, 0));
            Ok(kernels::route(
                &self.exchange,
                routes,
                &counts,
                sent,
                received,
                alignment as u32,
                tag,
            ))
        })
    }

    fn spread<T: Pod>(
        &self,
        stream: &Stream,
        kind: Kind<'_>,
        routing: &Routing,
        width: usize,
        [x, rows]: [&Buffer<T>; 2],
        DispatchOptions { pool, zero_padding }: DispatchOptions<'_>,
    ) -> Result<()> {
        self.launch(stream, "dispatch", MOVING, || {
            let transfer = self.transfer(kind, routing, width, ("x", x), ("rows", rows))?;
            ensure!(
                !zero_padding || routing.routes.is(Form::Expanded),
                "zero_padding needs a routing whose rows are expanded"
            );
            let (x, rows) = (x.cast::<u8>()?, rows.cast::<u8>()?);
            let pool =
                pool.map_or_else(|| self.exchange.staging.slice(..0), |pool| Ok(pool.clone()))?;
            let (local, routes) = (pool.local(), &routing.routes);
            let landing = rows.as_ptr().addr().checked_sub(local.as_ptr().addr());
            let landing = landing.filter(|at| !local.is_empty() && at + rows.len() <= local.len());
            let (landing, zeroes) =
                (landing.map_or(kernels::STAGED, |at| at as u64), usize::from(zero_padding));
            Ok(kernels::dispatch(
                &self.exchange,
                routes,
                transfer,
                &x,
                &rows,
                &pool,
                landing,
                zeroes,
            ))
        })
    }

    fn sum<T: Pod>(
        &self,
        stream: &Stream,
        kind: Kind<'_>,
        routing: &Routing,
        width: usize,
        [rows, y]: [&Buffer<T>; 2],
        biases: &[&Buffer<T>],
    ) -> Result<()> {
        self.launch(stream, "combine", MOVING, || {
            let transfer = self.transfer(kind, routing, width, ("y", y), ("rows", rows))?;
            ensure!(biases.len() <= 2, "a combine takes up to 2 biases, not {}", biases.len());
            for bias in biases {
                check_len("bias", bias, transfer.tokens as usize, width)?;
            }
            let (y, rows, routes) = (y.cast::<u8>()?, rows.cast::<u8>()?, &routing.routes);
            let bias =
                |index: usize| biases.get(index).map_or_else(|| y.slice(..0), |bias| bias.cast());
            let (first, second, element) = (bias(0)?, bias(1)?, size_of::<T>());
            Ok(kernels::combine(
                &self.exchange,
                routes,
                transfer,
                &y,
                &rows,
                &first,
                &second,
                element,
            ))
        })
    }

    /// Launches a collective `call`. If that fails it aborts, since the peers' kernels would otherwise wait for this
    /// rank's.
    fn launch(
        &self,
        stream: &Stream,
        name: &'static str,
        block: (usize, usize),
        call: impl FnOnce() -> Result<Call>,
    ) -> Result<()> {
        self.launch_alone(stream, name, block, call)
            .inspect_err(|error| self.devcomm.abort(&error.to_string()))
    }

    /// Launches `call` after the previous one.
    fn launch_alone(
        &self,
        stream: &Stream,
        name: &'static str,
        (threads, warp_shared_bytes): (usize, usize),
        call: impl FnOnce() -> Result<Call>,
    ) -> Result<()> {
        // On the emulator, more threads would only cost time.
        let threads = if self.devcomm.comm().gpu().is_some() { threads } else { 64 };
        self.sequence.run(stream, || {
            let call = call()?;
            // A GPU with less shared memory gets fewer warps. They divide the same work, in the same order.
            let fitting = self.devcomm.max_shared_bytes(&call)? / warp_shared_bytes.max(1);
            let warps = fitting.min(threads / 32);
            let grid = Grid::new(self.sms(), 32 * warps).shared_bytes(warps * warp_shared_bytes);
            self.devcomm.launch(stream, layer::for_call(name, grid), call)
        })
    }

    fn identity(&self) -> (u64, warpwire_bootstrap::Token) {
        layer::identity(&self.devcomm)
    }
}

impl std::fmt::Debug for Prefill {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Prefill").field("shape", &self.shape).finish_non_exhaustive()
    }
}

/// Runs [`Prefill::dispatch_with`] with `element` as the name of the type that the ranks compare, in place of `T`'s.
pub fn dispatch_as<T: Pod>(
    prefill: &Prefill,
    stream: &Stream,
    routing: &Routing,
    (element, width): (&str, usize),
    [x, rows]: [&Buffer<T>; 2],
    options: DispatchOptions<'_>,
) -> Result<()> {
    let kind = Kind::Dispatch(element, options.pool.map(layer::place));
    prefill.spread(stream, kind, routing, width, [x, rows], options)
}
