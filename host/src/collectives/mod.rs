//! Collectives, and sends and receives, as library calls.

mod builder;
mod call;
mod choice;
mod launch;
mod operand;
mod pairs;

use std::fmt;

pub use builder::CollectivesBuilder;
pub use choice::Algorithm;
pub use operand::{Element, Operand, standing_for};
pub use pairs::{Transfer, any_tag};
use warpwire_bootstrap::reword;
use warpwire_kernels::collectives::BlockState;
pub use warpwire_kernels::collectives::{DType, ReduceOp};
use warpwire_runtime::stream::Sequence;

use self::builder::{Channels, Geometry, Workspace};
use self::call::Operation;
use self::launch::Request;
use crate::{Communicator, DevComm, Result, Stream};

/// All-reduce and its kin among all ranks of a communicator, and sends and receives between any two.
///
/// Each call enqueues kernels and returns. None waits on the host or allocates device memory, and all
/// can be captured in a graph. All ranks make the same collective calls in the same order. They run in
/// that order, on whatever streams and in whatever graphs. Transfers are apart from them, and each
/// direction between two ranks keeps an order of its own.
///
/// Outputs come before inputs. To work in place, pass the same memory for both, or for the shorter
/// one this rank's part of the longer.
///
/// Ranks that disagree on a call get an [`ErrorKind::Mismatch`](crate::ErrorKind::Mismatch) from
/// [`Stream::synchronize`] or [`check`](Self::check). That, like any fault or refused call, poisons
/// the `Collectives` and ends the peers' waits.
pub struct Collectives {
    devcomm: DevComm,
    geometry: Geometry,
    algorithm: Option<Algorithm>,
    workspace: Workspace,
    channels: Channels,
    sequence: Sequence,
    /// For each peer, the sequence of receives and that of sends.
    directions: Vec<[Sequence; 2]>,
}

impl Collectives {
    /// Collective: with the default options.
    pub fn new(comm: &Communicator) -> Result<Self> {
        Self::builder().build(comm)
    }

    /// The way to set options.
    pub fn builder() -> CollectivesBuilder {
        CollectivesBuilder::default()
    }

    /// Fills `output` with the reduction of all ranks' `input`s. All get the same bits.
    pub fn all_reduce(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        op: ReduceOp,
    ) -> Result<()> {
        self.run(stream, Request { op, ..Request::new(Operation::AllReduce, output, input) })
    }

    /// The same on `root` alone. The other ranks' `output` is ignored.
    pub fn reduce(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        self.run(stream, Request { op, root, ..Request::new(Operation::Reduce, output, input) })
    }

    /// `input` has an equal part for each rank. Fills `output` with the reduction of this rank's parts.
    pub fn reduce_scatter(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        op: ReduceOp,
    ) -> Result<()> {
        self.run(stream, Request { op, ..Request::new(Operation::ReduceScatter, output, input) })
    }

    /// Fills `output` with all ranks' `input`s, in rank order.
    pub fn all_gather(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
    ) -> Result<()> {
        self.run(stream, Request::new(Operation::AllGather, output, input))
    }

    /// The same on `root` alone. The other ranks' `output` is ignored.
    pub fn gather(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        root: usize,
    ) -> Result<()> {
        self.run(stream, Request { root, ..Request::new(Operation::Gather, output, input) })
    }

    /// Fills `output` with this rank's part of `root`'s `input`. The other ranks' `input` is ignored.
    pub fn scatter(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        root: usize,
    ) -> Result<()> {
        self.run(stream, Request { root, ..Request::new(Operation::Scatter, output, input) })
    }

    /// Fills `data` with `root`'s.
    pub fn broadcast(&self, stream: &Stream, data: impl Into<Operand>, root: usize) -> Result<()> {
        let data = data.into();
        self.run(stream, Request { root, ..Request::new(Operation::Broadcast, &data, &data) })
    }

    /// Both have an equal part for each rank. Part `r` of `output` is what rank `r` had for this one.
    pub fn all_to_all(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
    ) -> Result<()> {
        self.run(stream, Request::new(Operation::AllToAll, output, input))
    }

    /// The same with parts of any lengths, one after another: `input_splits[r]` elements go to rank
    /// `r`, and `output_splits[r]` come from it. In place, the two are equal.
    pub fn all_to_all_uneven(
        &self,
        stream: &Stream,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
        output_splits: &[usize],
        input_splits: &[usize],
    ) -> Result<()> {
        let request = Request::new(Operation::AllToAllUneven, output, input);
        self.run_uneven(stream, request, [output_splits, input_splits])
    }

    /// Holds `stream` up until every rank's has got here. Synchronise it to hold the host up too.
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        let nothing = self.workspace.splits.slice(..0)?;
        self.run(stream, Request::new(Operation::Barrier, &nothing, &nothing))
    }

    /// The algorithm of an [`all_reduce`](Self::all_reduce) of `bytes` on each rank.
    pub fn algorithm(&self, bytes: usize) -> Algorithm {
        self.geometry.choose(bytes, self.algorithm)
    }

    /// Synchronises, and returns the payload that this rank's kernels have sent to other ranks so far.
    pub fn bytes_sent(&self, stream: &Stream) -> Result<u64> {
        let states = stream.read(&self.workspace.states.cast::<BlockState>()?)?;
        Ok(states.iter().map(|state| state.bytes_sent).sum())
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

    /// Launches a collective after the last one.
    fn in_order(
        &self,
        stream: &Stream,
        operation: Operation,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.or_abort(operation, || self.sequence.run(stream, launch))
    }

    /// The peers have launched their side and would wait for ours, so a refusal is told to them.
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
