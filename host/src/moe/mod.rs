//! MoE decode: dispatch and combine as library calls.

mod buffers;
mod builder;

use std::ops::Range;

use warpwire_kernels::moe::{self as kernels, Shape};

pub use builder::{MoeBuilder, MoeShape};

use self::buffers::{Exchange, Routing, Tokens};
use crate::error::{ensure, error};
use crate::{Bf16, Buffer, Call, Communicator, DevComm, Grid, Pod, Result, Stream};

/// The all-to-all of a mixture-of-experts layer, for decoding.
///
/// [`dispatch`](Self::dispatch) and [`combine`](Self::combine) are collective, and each is one
/// kernel. They never wait on the host, and can be captured in a graph. All ranks make the same
/// calls in the same order, and calls on one `Moe` must not run at the same time.
///
/// A call that is refused, like one that faults, poisons the `Moe` and ends the peers' waits.
pub struct Moe {
    devcomm: DevComm,
    exchange: Exchange,
    threads: usize,
}

/// What one dispatch delivered to this rank's experts, and the way back. Reuse it from call to
/// call, or keep several to have several batches in flight.
pub struct Batch {
    rows: Buffer<Bf16>,
    counts: Buffer<i32>,
    routing: Routing,
    /// The number of the `Moe`'s devcomm, and its rank.
    owner: (u64, crate::bootstrap::Token),
    /// The tokens of the last dispatch.
    tokens: Option<usize>,
}

impl Batch {
    /// `[local experts, ranks * max_tokens, hidden]`. Each expert's rows come first, in no
    /// particular order; the rest are stale.
    pub fn rows(&self) -> &Buffer<Bf16> {
        &self.rows
    }

    /// `[local experts]`: how many rows each has.
    pub fn counts(&self) -> &Buffer<i32> {
        &self.counts
    }
}

impl Moe {
    /// Collective: an exchange with the default options.
    pub fn new(comm: &Communicator, shape: MoeShape) -> Result<Self> {
        Self::builder(shape).build(comm)
    }

    /// The way to set options.
    pub fn builder(shape: MoeShape) -> MoeBuilder {
        MoeBuilder::new(shape)
    }

    /// The experts of this rank. Expert `e` lives on rank `e / ceil(experts / ranks)`, so the last
    /// ranks can have fewer, or none.
    pub fn local_experts(&self) -> Range<usize> {
        local_experts(self.exchange.shape, self.devcomm.comm.rank())
    }

    /// Room for the result of a dispatch.
    pub fn batch(&self) -> Result<Batch> {
        let (comm, shape, experts) =
            (&self.devcomm.comm, self.exchange.shape, self.local_experts().len());
        Ok(Batch {
            rows: comm.buffer(experts * shape.expert_rows() * shape.hidden as usize)?,
            counts: comm.buffer(experts)?,
            routing: Routing::new(comm, shape)?,
            owner: self.identity(),
            tokens: None,
        })
    }

    /// Sends each token of `x` (`[tokens, hidden]`) to the experts in its row of `topk_idx`
    /// (`[tokens, topk]`), and fills `batch` with what this rank's experts get.
    ///
    /// An id of -1 selects nothing. An id repeated in one token gives one row, and its weights add.
    /// `topk_weights` travel now so that each rank can return a single sum for each token.
    pub fn dispatch(
        &self,
        stream: &Stream,
        x: &Buffer<Bf16>,
        topk_idx: &Buffer<i64>,
        topk_weights: &Buffer<f32>,
        batch: &mut Batch,
    ) -> Result<()> {
        self.launch(stream, || {
            let Shape { hidden, topk, max_tokens, .. } = self.exchange.shape;
            let count = x.len() / hidden as usize;
            self.check_owner(batch)?;
            ensure!(
                x.len() == count * hidden as usize,
                "x has {} elements, which is not rows of {hidden}",
                x.len()
            );
            ensure!(
                count <= max_tokens as usize,
                "x has {count} tokens, and max_tokens is {max_tokens}"
            );
            check_len("topk_idx", topk_idx, count, topk as usize)?;
            check_len("topk_weights", topk_weights, count, topk as usize)?;
            batch.tokens = Some(count);
            let tokens = Tokens { x, ids: topk_idx, weights: topk_weights };
            Ok(kernels::dispatch(
                &self.exchange,
                tokens,
                count,
                &batch.routing,
                &batch.rows,
                &batch.counts,
            ))
        })
    }

    /// Fills `y` (`[tokens, hidden]`) with each token's weighted sum of its experts' `outputs`, which
    /// are laid out like [`Batch::rows`] and may be those very rows.
    ///
    /// Each rank sums in `f32` and rounds to BF16, and the token's rank does the same with those
    /// sums. The result is the same, bit for bit, on every run.
    pub fn combine(
        &self,
        stream: &Stream,
        batch: &Batch,
        outputs: &Buffer<Bf16>,
        y: &Buffer<Bf16>,
    ) -> Result<()> {
        self.launch(stream, || {
            let hidden = self.exchange.shape.hidden as usize;
            self.check_owner(batch)?;
            let count =
                batch.tokens.ok_or_else(|| error!(Invalid, "the batch has not been dispatched"))?;
            check_len("outputs", outputs, batch.rows.len() / hidden, hidden)?;
            check_len("y", y, count, hidden)?;
            Ok(kernels::combine(&self.exchange, &batch.routing, outputs, y, count))
        })
    }

    /// The peers have launched their side and would wait for ours, so a refusal is told to them.
    fn launch(&self, stream: &Stream, call: impl FnOnce() -> Result<Call>) -> Result<()> {
        let grid = Grid::new(self.exchange.shape.blocks as usize, self.threads)
            .shared_bytes(kernels::SHARED_BYTES);
        let launched = call().and_then(|call| self.devcomm.launch(stream, grid, call));
        launched.inspect_err(|error| self.devcomm.abort(&error.to_string()))
    }

    fn identity(&self) -> (u64, crate::bootstrap::Token) {
        (self.devcomm.resources.status.devcomm, self.devcomm.comm.0.id)
    }

    fn check_owner(&self, batch: &Batch) -> Result<()> {
        ensure!(batch.owner == self.identity(), "the batch belongs to another Moe");
        Ok(())
    }
}

fn local_experts(shape: Shape, rank: usize) -> Range<usize> {
    let first = |rank: usize| (rank * shape.experts_per_rank as usize).min(shape.experts as usize);
    first(rank)..first(rank + 1)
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
        f.debug_struct("Moe").field("shape", &self.exchange.shape).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batch")
            .field("rows", &self.rows)
            .field("tokens", &self.tokens)
            .finish_non_exhaustive()
    }
}
