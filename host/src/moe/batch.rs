//! What one dispatch delivers.

use std::ops::Range;

use warpwire_bootstrap::ensure;
use warpwire_kernels::moe::Layout;

use super::buffers::{ALIGN, Delivery, Exchange, Routing};
use crate::{Buffer, Moe, MoeFormat, MoeShape, Pod, Result};

/// What one dispatch delivered to this rank's experts, and the way back. Reuse it from call to
/// call, or keep several to have several batches in flight.
pub struct Batch {
    pub(super) layout: Layout,
    pub(super) delivery: Delivery,
    pub(super) routing: Routing,
    pub(super) owner: super::Identity,
    /// The tokens of the last dispatch.
    pub(super) tokens: Option<usize>,
    experts: Range<usize>,
}

impl Batch {
    /// The experts of this rank.
    pub fn local_experts(&self) -> Range<usize> {
        self.experts.clone()
    }

    /// `[local experts, ranks * max_tokens, hidden]`, as [`Bf16`](crate::Bf16) or
    /// [`E4m3`](crate::E4m3), whichever the format has. Each expert's rows come first, in no
    /// particular order; the rest are left as they were.
    pub fn rows<T: Pod>(&self) -> Result<Buffer<T>> {
        let (theirs, ours) = (size_of::<T>(), self.layout.row_bytes / self.layout.hidden);
        ensure!(theirs == ours, "the batch's elements have {ours} byte(s), not {theirs}");
        self.delivery.rows.cast()
    }

    /// `[local experts, scales of a row, ranks * max_tokens]`, as `f32`, or as `u32` for UE8M0. That
    /// is column-major, as FP8 matrix products want. It is empty for BF16.
    pub fn scales<T: Pod>(&self) -> Result<Buffer<T>> {
        self.delivery.scales.cast()
    }

    /// `[local experts]`: how many rows each has.
    pub fn counts(&self) -> &Buffer<i32> {
        &self.delivery.counts
    }

    /// Makes later dispatches of this batch add their counts to `totals`, `[local experts]`.
    pub fn set_statistics(&mut self, totals: Option<&Buffer<i32>>) -> Result<()> {
        if let Some(totals) = totals {
            super::check_len("totals", totals, 1, self.experts.len())?;
        }
        self.delivery.statistics =
            totals.map_or_else(|| self.counts().slice(..0), |t| t.slice(..))?;
        Ok(())
    }
}

/// The parts of a batch, as ranges of bytes.
pub(super) struct BatchPlan {
    pub(super) layout: Layout,
    pub(super) experts: Range<usize>,
    pub(super) parts: [Range<usize>; 8],
    pub(super) bytes: usize,
}

impl Moe {
    /// Room for the result of a dispatch. It fails if `shape` does not fit the window.
    pub fn batch(&self, shape: MoeShape, format: MoeFormat) -> Result<Batch> {
        self.batch_in(shape, format, &self.devcomm.comm().buffer(self.batch_bytes(shape, format)?)?)
    }

    /// The memory that such a batch takes on this rank.
    pub fn batch_bytes(&self, shape: MoeShape, format: MoeFormat) -> Result<usize> {
        self.plan(shape, format).map(|plan| plan.bytes)
    }

    /// A batch in the caller's `memory`, which starts on a multiple of 16 bytes and can hold
    /// anything. This allocates nothing, so it can be called for each dispatch, and during a capture.
    pub fn batch_in(
        &self,
        shape: MoeShape,
        format: MoeFormat,
        memory: &Buffer<u8>,
    ) -> Result<Batch> {
        let BatchPlan { layout, experts, parts, bytes } = self.plan(shape, format)?;
        ensure!(memory.len() >= bytes, "the batch needs {bytes} bytes, and got {}", memory.len());
        ensure!(
            memory.as_ptr().addr().is_multiple_of(16),
            "a batch's memory must start on a multiple of 16 bytes"
        );
        let [rows, scales, counts, calls, returned, returns, selections, own_rows] =
            parts.map(|part| memory.slice(part));
        let counts = counts?.cast()?;
        let statistics = counts.slice(..0)?;
        Ok(Batch {
            layout,
            delivery: Delivery { rows: rows?, scales: scales?.cast()?, counts, statistics },
            routing: Routing {
                calls: calls?.cast()?,
                returned: returned?.cast()?,
                returns: returns?.cast()?,
                selections: selections?.cast()?,
                own_rows: own_rows?.cast()?,
            },
            owner: self.identity(),
            tokens: None,
            experts,
        })
    }

    pub(super) fn plan(&self, shape: MoeShape, format: MoeFormat) -> Result<BatchPlan> {
        let (comm, exchange) = (self.devcomm.comm(), &self.exchange);
        let layout = shape.layout([comm.size(), self.blocks], format, !exchange.mask.is_empty())?;
        ensure!(
            layout.region_bytes <= exchange.region_bytes,
            "{shape:?} needs a window of {} bytes, and this one has {}",
            Exchange::bytes(comm.size(), layout.region_bytes),
            Exchange::bytes(comm.size(), 0) + exchange.regions.len()
        );
        let experts = shape.experts_of(comm.rank(), comm.size());
        let (rows, selections) =
            (experts.len() * layout.expert_rows(), shape.max_tokens * shape.topk);
        let mut bytes = 0_usize;
        let parts = [
            rows * layout.row_bytes,
            rows * layout.scale_words * 4,
            experts.len() * 4,
            self.blocks * 16,
            4,
            layout.returns() * 16,
            selections * 8,
            selections * 4,
        ]
        .map(|size| {
            let start = bytes.next_multiple_of(ALIGN);
            bytes = start + size;
            start..bytes
        });
        Ok(BatchPlan { layout, experts, parts, bytes })
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batch")
            .field("experts", &self.experts)
            .field("tokens", &self.tokens)
            .finish_non_exhaustive()
    }
}
