//! MoE prefill: routing, dispatch and combine as library calls.

mod buffers;
mod builder;
mod checks;
mod flows;
mod routing;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

pub use buffers::{PrefillLayout, TopK};
pub use builder::PrefillBuilder;
pub use routing::{RoutedCounts, Routing};
use warpwire_bootstrap::ensure;
use warpwire_kernels::moe::prefill as kernels;
use warpwire_runtime::identity::element_name;
use warpwire_runtime::layer;
use warpwire_runtime::stream::Sequence;

use self::buffers::{Exchange, Routes};
use self::checks::{Kind, count_rows};
use self::flows::Hosts;
use super::check_len;
use crate::{
    Bf16, Buffer, Call, Communicator, DevComm, Grid, MoeShape, Pod, Result, Stream, Window,
};

/// The threads of a kernel's blocks, and the shared memory of each warp.
const COUNTING: (usize, usize) = (kernels::COUNTING_THREADS, 0);
const MOVING: (usize, usize) = (kernels::MOVING_THREADS, kernels::WARP_SHARED_BYTES);

/// The all-to-all of a mixture-of-experts layer, for many tokens: prefill and training.
///
/// [`route`](Self::route) finds where a batch goes. [`dispatch`](Self::dispatch) and
/// [`combine`](Self::combine) then move rows along that [`Routing`], and each is the other's gradient.
/// Each call is one kernel, never waits on the host, and can be captured in a graph. All ranks make the
/// same collective calls in the same order. They run in that order, on whatever streams and in whatever
/// graphs.
///
/// A call that is refused, like one that faults, poisons the `Prefill` and ends the peers' waits.
pub struct Prefill {
    devcomm: DevComm,
    exchange: Exchange,
    sequence: Sequence,
    hosts: Hosts,
    shape: MoeShape,
    /// How many routings have been made.
    routed: AtomicU64,
}

/// The bytes of rows that a rank's kernels have sent to other ranks, as they counted them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PrefillTraffic {
    /// To ranks of its host, what it forwarded included.
    pub direct_bytes: u64,
    /// To other hosts.
    pub network_bytes: u64,
}

impl Prefill {
    /// Collective: an exchange with the default options. Its rows can be as large as `hidden` BF16s.
    pub fn new(comm: &Communicator, shape: MoeShape) -> Result<Self> {
        Self::builder(shape).build(comm)
    }

    /// The way to set options, and to learn sizes.
    pub fn builder(shape: MoeShape) -> PrefillBuilder {
        PrefillBuilder::new(shape)
    }

    /// The experts of this rank. Expert `e` lives on rank `e / ceil(experts / ranks)`, so the last
    /// ranks can have fewer, or none.
    pub fn local_experts(&self) -> Range<usize> {
        self.shape.experts_of(self.devcomm.comm().rank(), self.devcomm.comm().size())
    }

    /// How many hosts there are: groups of ranks that map each other's memory.
    pub fn hosts(&self) -> usize {
        self.hosts.count()
    }

    /// The host of `rank`, if there is such a rank. Hosts are in the order of their first ranks.
    pub fn host_of(&self, rank: usize) -> Option<usize> {
        (rank < self.hosts.ranks()).then(|| self.hosts.host_of(rank))
    }

    /// How many SMs a call uses.
    pub fn sms(&self) -> usize {
        self.exchange.shape.blocks as usize
    }

    /// The most rows that a rank can receive: one for each token of each rank.
    pub fn max_rows(&self) -> usize {
        self.devcomm.comm().size() * self.shape.max_tokens
    }

    /// Synchronises `stream`, and says what this rank has sent so far.
    pub fn traffic(&self, stream: &Stream) -> Result<PrefillTraffic> {
        let bytes = stream.read(&self.exchange.traffic)?;
        Ok(PrefillTraffic { direct_bytes: bytes[0], network_bytes: bytes[1] })
    }

    /// The fault or abort that poisoned it, if any so far. It waits for no kernel.
    pub fn check(&self) -> Result<()> {
        self.devcomm.check()
    }

    /// Poisons it, from any thread. Its waits, here and on the peers, end with an error that gives
    /// `reason`.
    pub fn abort(&self, reason: &str) {
        self.devcomm.abort(reason);
    }

    /// Room for a routing.
    pub fn routing(&self) -> Result<Routing> {
        self.routing_in(&self.devcomm.comm().buffer(self.routing_bytes())?)
    }

    /// The memory that a routing takes.
    pub fn routing_bytes(&self) -> usize {
        Routes::ends(self.exchange.shape)[3] * size_of::<u32>()
    }

    /// A routing in the caller's `memory`, which is aligned to 4 bytes and can hold anything. This
    /// allocates nothing, so it can be called for each batch, and during a capture.
    pub fn routing_in(&self, memory: &Buffer<u8>) -> Result<Routing> {
        let (bytes, given) = (self.routing_bytes(), memory.len());
        ensure!(given >= bytes, "the routing needs {bytes} bytes, and got {given}");
        let routes = Routes::within(&memory.slice(..bytes)?.cast()?, self.exchange.shape)?;
        let (rows, expert_rows) = (routes.counts.slice(..1)?, routes.counts.slice(1..)?);
        Ok(Routing { routes, rows, expert_rows, owner: self.identity(), routed: None })
    }

    /// Counts where the tokens of `topk_idx` (`[tokens, topk]`) go. It involves no other rank, and no
    /// other call needs it: it is for statistics and load balancing.
    pub fn layout(
        &self,
        stream: &Stream,
        topk_idx: &Buffer<i64>,
        layout: PrefillLayout<'_>,
    ) -> Result<()> {
        self.launch(stream, "layout", COUNTING, || {
            let (shape, tokens) = (self.exchange.shape, self.count_tokens(topk_idx)?);
            check_len("per_rank", layout.per_rank, 1, shape.ranks as usize)?;
            check_len("per_host", layout.per_host, 1, shape.hosts as usize)?;
            check_len("per_expert", layout.per_expert, 1, shape.experts as usize)?;
            check_len("in_rank", layout.in_rank, tokens, shape.ranks as usize)?;
            Ok(kernels::layout(&self.exchange, topk_idx, layout))
        })
    }

    /// Collective: fills `routing` for the tokens of `sent`, and lists in `received` what will come.
    ///
    /// A rank gets one row for each token that selects any of its experts, ordered by source rank and
    /// then by token. In `received` a row's ids count from this rank's first expert, and the others
    /// are -1, with weight 0. So is a repeated id, whose weight is added to the first; and so are all
    /// rows past the last. Too few rows are an error; [`max_rows`](Self::max_rows) always suffice.
    ///
    /// The routing's count for each expert is rounded up to a multiple of `expert_alignment`.
    pub fn route(
        &self,
        stream: &Stream,
        sent: TopK<'_>,
        received: TopK<'_>,
        expert_alignment: usize,
        routing: &mut Routing,
    ) -> Result<()> {
        self.launch(stream, "route", COUNTING, || {
            let topk = self.exchange.shape.topk as usize;
            self.check_owner(routing)?;
            let tokens = self.count_tokens(sent.ids)?;
            check_len("topk_weights", sent.weights, tokens, topk)?;
            let rows = count_rows("recv_topk_idx", received.ids, topk)?;
            check_len("recv_topk_weights", received.weights, rows, topk)?;
            ensure!(
                (1..=1 << 20).contains(&expert_alignment),
                "expert_alignment is {expert_alignment}; it can be 1 to 2^20"
            );
            let serial = self.routed.fetch_add(1, Ordering::Relaxed);
            routing.routed = Some((serial, tokens));
            let (alignment, tag) = (expert_alignment as u32, Kind::Route.tag(serial, 0));
            Ok(kernels::route(&self.exchange, &routing.routes, sent, received, alignment, tag))
        })
    }

    /// Collective: sends the rows of `x` (`[tokens, width]`) along `routing`, and puts those that come
    /// at the start of `rows` (`[at least that many, width]`). The rest of `rows` is left alone.
    ///
    /// Rows are any plain data, of one type on all ranks. For FP8, dispatch the values and then their scales.
    pub fn dispatch<T: Pod>(
        &self,
        stream: &Stream,
        routing: &Routing,
        width: usize,
        x: &Buffer<T>,
        rows: &Buffer<T>,
    ) -> Result<()> {
        dispatch_as(self, stream, routing, (&element_name::<T>(), width), x, rows)
    }

    /// Like [`dispatch`](Self::dispatch), into the same part of a window on every rank. Senders write
    /// each row in its place, which saves a copy. They wait until this rank's stream has reached the call.
    pub fn dispatch_to_window<T: Pod>(
        &self,
        stream: &Stream,
        routing: &Routing,
        width: usize,
        x: &Buffer<T>,
        rows: &Window<T>,
    ) -> Result<()> {
        self.launch(stream, "dispatch", MOVING, || {
            let (element, local) = (element_name::<T>(), rows.local());
            let kind = Kind::DispatchToWindow(&element, layer::place(rows));
            let transfer = self.transfer(kind, routing, width, ("x", x), ("rows", &local))?;
            let (x, local, window) = (x.cast()?, local.cast()?, rows.cast()?);
            Ok(kernels::dispatch(&self.exchange, &routing.routes, transfer, &x, &local, &window))
        })
    }

    /// Collective: fills `y` (`[tokens, width]`) with each token's sum of its `rows` on all ranks, which
    /// are laid out as a dispatch leaves them, in a window or not. No weights are applied.
    ///
    /// Sums are in `f32`, and are rounded once for each other host and once at the end. The result is
    /// the same, bit for bit, on every run with the same hosts.
    pub fn combine(
        &self,
        stream: &Stream,
        routing: &Routing,
        width: usize,
        rows: &Buffer<Bf16>,
        y: &Buffer<Bf16>,
    ) -> Result<()> {
        self.sum(stream, Kind::Combine, routing, width, rows, y)
    }

    /// Like [`combine`](Self::combine), for rows of `topk` weights. That of the received weights gives
    /// the sent ones back, and that of their gradients gives the router's.
    pub fn combine_weights(
        &self,
        stream: &Stream,
        routing: &Routing,
        rows: &Buffer<f32>,
        y: &Buffer<f32>,
    ) -> Result<()> {
        self.sum(stream, Kind::CombineWeights, routing, self.exchange.shape.topk as usize, rows, y)
    }

    fn sum<T: Pod>(
        &self,
        stream: &Stream,
        kind: Kind<'_>,
        routing: &Routing,
        width: usize,
        rows: &Buffer<T>,
        y: &Buffer<T>,
    ) -> Result<()> {
        self.launch(stream, "combine", MOVING, || {
            let transfer = self.transfer(kind, routing, width, ("y", y), ("rows", rows))?;
            let (y, rows, element) = (y.cast()?, rows.cast()?, size_of::<T>());
            Ok(kernels::combine(&self.exchange, &routing.routes, transfer, &y, &rows, element))
        })
    }

    /// The peers have launched their side and would wait for ours, so a refusal is told to them.
    fn launch(
        &self,
        stream: &Stream,
        name: &'static str,
        (threads, warp_shared_bytes): (usize, usize),
        call: impl FnOnce() -> Result<Call>,
    ) -> Result<()> {
        // More lanes would only cost the emulator time.
        let threads = if self.devcomm.comm().gpu().is_some() { threads } else { 64 };
        let launched = self.sequence.run(stream, || {
            let call = call()?;
            // A GPU with less shared memory gets fewer warps. They divide the same work, in the same order.
            let fitting = self.devcomm.max_shared_bytes(&call)? / warp_shared_bytes.max(1);
            let warps = fitting.min(threads / 32);
            let grid = Grid::new(self.sms(), 32 * warps).shared_bytes(warps * warp_shared_bytes);
            self.devcomm.launch(stream, layer::for_call(name, grid), call)
        });
        launched.inspect_err(|error| self.devcomm.abort(&error.to_string()))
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

/// Like [`dispatch`](Prefill::dispatch), for elements that stand for the type called `element`.
pub fn dispatch_as<T: Pod>(
    prefill: &Prefill,
    stream: &Stream,
    routing: &Routing,
    (element, width): (&str, usize),
    x: &Buffer<T>,
    rows: &Buffer<T>,
) -> Result<()> {
    prefill.launch(stream, "dispatch", MOVING, || {
        let transfer =
            prefill.transfer(Kind::Dispatch(element), routing, width, ("x", x), ("rows", rows))?;
        let (x, rows, none) = (x.cast()?, rows.cast()?, prefill.exchange.staging.slice(..0)?);
        Ok(kernels::dispatch(&prefill.exchange, &routing.routes, transfer, &x, &rows, &none))
    })
}
