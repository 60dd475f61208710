//! Collectives, and sends and receives, as library calls.

mod builder;
mod call;
mod copy_engines;
mod factor;
mod forecast;
mod geometry;
mod growth;
mod hosts;
mod inspect;
mod launch;
mod links;
mod model;
mod multicast;
mod operand;
mod pairs;
mod request;

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

pub use builder::CollectivesBuilder;
pub use call::Operation;
pub use factor::Factor;
pub use forecast::{Forecast, Question, forecast, forecast_on, planning_by};
pub use growth::growing;
pub use links::{DirectLink, LinkFile, Links, NetworkLink};
pub use operand::{Element, Operand, standing_for};
pub use pairs::{Transfer, any_tag};
use parking_lot::Mutex;
use warpwire_bootstrap::reword;
use warpwire_kernels::collectives::BlockState;
pub use warpwire_kernels::collectives::{DType, ReduceOp};
use warpwire_runtime::layer::{self, Caller};
pub use warpwire_runtime::settings::Algorithm;
use warpwire_runtime::stream::Sequence;

use self::builder::{Channels, Mail, Workspace};
use self::geometry::Geometry;
use self::growth::Growth;
use self::inspect::Seen;
use self::launch::ChoiceKey;
use self::model::{Choice, Model};
use self::request::Request;
use crate::{Buffer, Communicator, DevComm, Result, Stream};

/// Runs NCCL's collectives among all ranks of a communicator, and sends and receives between any two.
///
/// Each call enqueues kernels and returns. None waits on the host or allocates device memory, and all can be
/// captured in a graph. All ranks must make the same collective calls in the same order. The calls run in that
/// order, on whatever streams and in whatever graphs. Sends and receives are independent of the collectives, and
/// each direction between two ranks keeps an order of its own.
///
/// Outputs come before inputs, which is the reverse of NCCL's order. To work in place, pass the same memory for
/// both, or pass this rank's part of the longer operand as the shorter one.
///
/// # Errors
/// Every call that enqueues a kernel can fail at once, with these [`ErrorKind`](crate::ErrorKind)s:
/// - `Invalid` if the operands differ in type, overlap other than in place, or are not whole elements; if a part is
///   too long (the limit is 2^40 elements, or less with very little staging); or if the stream or a buffer is on
///   another device.
/// - `Invalid` if the reduction is bitwise and the type is not an integer, or if a [factor](Operand::times) does not
///   suit the call.
/// - `System` if CUDA refuses the launch.
/// - The earlier error, if the `Collectives` is poisoned.
///
/// What a kernel finds comes later, from [`Stream::synchronize`], [`check`](Self::check) or the next call:
/// - `Mismatch` if the ranks disagree on the call, or on its type, reduction, root, size or window.
/// - `Timeout` if a peer is late, `PeerFailed` if one has failed, and `Aborted` after [`abort`](Self::abort).
///
/// Any of these poisons the `Collectives` and ends the peers' waits. Make a new one to go on.
pub struct Collectives {
    devcomm: DevComm,
    model: Model,
    choices: Mutex<HashMap<ChoiceKey, Choice>>,
    workspace: Workspace,
    /// With a network.
    mail: Option<Mail>,
    growth: Option<Growth>,
    channels: Channels,
    sequence: Sequence,
    /// For each peer, the sequence of receives and that of sends.
    directions: Vec<[Sequence; 2]>,
    /// With the inspector on: for each sequence, when its latest call began.
    begin_times: Option<Buffer<u64>>,
}

impl Collectives {
    /// Makes a `Collectives` with the default options. Every rank must call it. In NCCL the communicator itself
    /// runs the collectives.
    ///
    /// # Errors
    /// Those of [`CollectivesBuilder::build`].
    pub fn new(comm: &Communicator) -> Result<Self> {
        Self::builder().build(comm)
    }

    /// Returns a builder, for setting options.
    pub fn builder() -> CollectivesBuilder {
        CollectivesBuilder::default()
    }

    /// Reduces every rank's `input` with `op` into every rank's `output`, like `ncclAllReduce`. All ranks get the
    /// same bits.
    ///
    /// # Errors
    /// `Invalid` if the operands differ in length, and the [shared errors](Self#errors).
    #[track_caller]
    pub fn all_reduce(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        op: ReduceOp,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.run(stream, Request { op, ..Request::new(Operation::AllReduce, output, input) })
    }

    /// Reduces every rank's `input` with `op` into `output` on `root`, like `ncclReduce`. Other ranks' `output` is
    /// ignored.
    ///
    /// # Errors
    /// `Invalid` if `root` is out of range or its operands differ in length, and the [shared errors](Self#errors).
    #[track_caller]
    pub fn reduce(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.run(stream, Request { op, root, ..Request::new(Operation::Reduce, output, input) })
    }

    /// Reduces part `r` of every rank's `input` with `op` into `output` on rank `r`, like `ncclReduceScatter`.
    /// `input` has one part for each rank, each as long as `output`.
    ///
    /// # Errors
    /// `Invalid` if `input` has another length, and the [shared errors](Self#errors).
    #[track_caller]
    pub fn reduce_scatter(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        op: ReduceOp,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.run(stream, Request { op, ..Request::new(Operation::ReduceScatter, output, input) })
    }

    /// Concatenates every rank's `input`, in rank order, into every rank's `output`, like `ncclAllGather`.
    ///
    /// # Errors
    /// `Invalid` unless `output` is as long as all inputs together, and the [shared errors](Self#errors).
    #[track_caller]
    pub fn all_gather(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.run(stream, Request::new(Operation::AllGather, output, input))
    }

    /// Concatenates every rank's `input`, in rank order, into `output` on `root`, like `ncclGather`. Other ranks'
    /// `output` is ignored.
    ///
    /// # Errors
    /// `Invalid` if `root` is out of range or its `output` is not as long as all inputs together, and the
    /// [shared errors](Self#errors).
    #[track_caller]
    pub fn gather(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        root: usize,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.run(stream, Request { root, ..Request::new(Operation::Gather, output, input) })
    }

    /// Copies part `r` of `root`'s `input` into `output` on rank `r`, like `ncclScatter`. Other ranks' `input` is
    /// ignored.
    ///
    /// # Errors
    /// `Invalid` if `root` is out of range or its `input` is not as long as all outputs together, and the
    /// [shared errors](Self#errors).
    #[track_caller]
    pub fn scatter(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        root: usize,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.run(stream, Request { root, ..Request::new(Operation::Scatter, output, input) })
    }

    /// Copies `root`'s `data` into every other rank's `data`, like `ncclBroadcast` in place.
    ///
    /// # Errors
    /// `Invalid` if `root` is out of range, and the [shared errors](Self#errors).
    #[track_caller]
    pub fn broadcast(&self, stream: &Stream, data: impl Into<Operand>, root: usize) -> Result<()> {
        let _caller = Caller::note();
        let data = data.into();
        self.run(stream, Request { root, ..Request::new(Operation::Broadcast, &data, &data) })
    }

    /// Sends part `r` of `input` to rank `r`, and receives part `r` of `output` from it, like `ncclAlltoAll`. All
    /// parts have the same length.
    ///
    /// # Errors
    /// `Invalid` if the operands differ in length or do not divide among the ranks, and the
    /// [shared errors](Self#errors).
    #[track_caller]
    pub fn all_to_all(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.run(stream, Request::new(Operation::AllToAll, output, input))
    }

    /// Sends `input_splits[r]` elements of `input` to each rank `r`, and receives `output_splits[r]` elements of
    /// `output` from it. The parts lie one after another, in rank order.
    ///
    /// This is torch's `all_to_all_single` with split sizes. In NCCL it takes a group of `ncclSend`s and
    /// `ncclRecv`s.
    ///
    /// # Errors
    /// - `Invalid` if a list of splits does not have one entry for each rank or does not add up to its operand's
    ///   length, if the two entries for this rank differ, or if the call is in place and the lists differ.
    /// - The [shared errors](Self#errors), with `Mismatch` if a rank sends another count than its peer expects.
    #[track_caller]
    pub fn all_to_all_uneven(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        output_splits: &[usize],
        input_splits: &[usize],
    ) -> Result<()> {
        let _caller = Caller::note();
        let request = Request::new(Operation::AllToAllUneven, output, input);
        self.run_uneven(stream, request, [output_splits, input_splits])
    }

    /// Makes later work on `stream` wait until every rank's stream has reached this call, like
    /// `nvshmemx_sync_all_on_stream`. Synchronise the stream to make the host wait too.
    ///
    /// # Errors
    /// The [shared errors](Self#errors).
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        let nothing = self.workspace.splits.slice(..0)?;
        self.run(stream, Request::new(Operation::Barrier, &nothing, &nothing))
    }

    /// Returns the algorithm that an [`all_reduce`](Self::all_reduce) of `bytes` of `f32`s, in a buffer on each rank, uses.
    pub fn algorithm(&self, bytes: usize) -> Algorithm {
        let count =
            bytes.div_ceil(size_of::<f32>()).min(warpwire_kernels::collectives::MAX_COUNT as usize);
        let (operation, dtype) = (Operation::AllReduce, DType::F32);
        self.model.forecast(Question { operation, dtype, count, window: false }).algorithm
    }

    /// Sets how long each wait may take, in this rank's calls from now on. Calls that are already enqueued, or
    /// captured in a graph, keep theirs. NCCL has no equivalent.
    ///
    /// # Errors
    /// `Invalid` if `timeout` is zero or over a year.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        layer::set_timeout(&self.devcomm, timeout)
    }

    /// Synchronises `stream`, and returns how many bytes of payload this rank's kernels have sent to other ranks so
    /// far. NCCL has no equivalent.
    ///
    /// # Errors
    /// Those of [`Stream::read`].
    pub fn bytes_sent(&self, stream: &Stream) -> Result<u64> {
        let states = stream.read(&self.workspace.states.cast::<BlockState>()?)?;
        Ok(states.iter().map(|state| state.bytes_sent).sum())
    }

    /// Reports whether the `Collectives` is poisoned, without waiting for any kernel, like `ncclCommGetAsyncError`.
    ///
    /// # Errors
    /// The fault or abort that poisoned it: see the [shared errors](Self#errors).
    pub fn check(&self) -> Result<()> {
        self.devcomm.check()
    }

    /// Poisons the `Collectives`, from any thread. Its waits, here and on the peers, end with an error that gives
    /// `reason`. It is like `ncclCommAbort`, but frees nothing and leaves the communicator usable.
    pub fn abort(&self, reason: &str) {
        self.devcomm.abort(reason);
    }

    fn geometry(&self) -> &Geometry {
        &self.model.geometry
    }

    /// Launches a collective so that it runs after the previous one, on whatever stream that was.
    fn in_order(
        &self,
        stream: &Stream,
        (operation, bytes): (Operation, usize),
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let seen = std::iter::once_with(|| Seen { name: operation.name(), direction: None, bytes });
        self.or_abort(operation, || {
            self.sequence.run(stream, || self.inspected(stream, seen, launch))
        })
    }

    /// Runs `launch`, and aborts if that fails, since the peers' kernels would otherwise wait for this rank's.
    fn or_abort(&self, operation: Operation, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        self.check()?;
        launch().map_err(|cause| {
            let error = reword(cause, |cause| format!("{} was refused: {cause}", operation.name()));
            self.abort(&error.to_string());
            error
        })
    }
}

impl fmt::Debug for Collectives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "collectives on {:?}", self.devcomm)
    }
}

/// Makes later work on `stream` wait for the collectives so far, and its synchronisation report their faults.
pub fn follow(collectives: &Collectives, stream: &Stream) -> Result<()> {
    collectives.sequence.follow(stream, &collectives.devcomm)
}

/// Returns whether a call of `collectives` is in flight, on any stream.
pub fn is_busy(collectives: &Collectives) -> bool {
    collectives.directions.iter().flatten().chain([&collectives.sequence]).any(Sequence::is_busy)
}
