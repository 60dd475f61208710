//! What one dispatch delivers.

use std::ops::Range;

use warpwire_bootstrap::ensure;
use warpwire_kernels::moe::Layout;

use super::buffers::{ALIGN, Delivery, Exchange, Routing};
use crate::{Buffer, Moe, MoeFormat, MoeShape, Pod, Result};

/// Holds what one dispatch delivered to this rank's experts, and the routing that a combine needs to send their
/// outputs back. It stands for the tensors and the handle that DeepEP's `low_latency_dispatch` returns.
///
/// Reuse it from call to call, or keep several to have several batches in flight.
pub struct Batch {
    pub(super) layout: Layout,
    pub(super) delivery: Delivery,
    pub(super) routing: Routing,
    pub(super) owner: super::Identity,
    /// How many tokens this rank sent in the last dispatch.
    pub(super) tokens: Option<usize>,
    experts: Range<usize>,
}

impl Batch {
    /// Returns the ids of this rank's experts.
    pub fn local_experts(&self) -> Range<usize> {
        self.experts.clone()
    }

    /// Returns the received rows, `[local experts, ranks * max_tokens, hidden]`, as [`Bf16`](crate::Bf16) or
    /// [`E4m3`](crate::E4m3), whichever the format has. An expert's first [`counts`](Self::counts) rows are valid,
    /// in no particular order; the rest are left as they were.
    ///
    /// # Errors
    /// `Invalid` if `T` does not have the size of the format's elements.
    pub fn rows<T: Pod>(&self) -> Result<Buffer<T>> {
        let (theirs, ours) = (size_of::<T>(), self.layout.row_bytes / self.layout.hidden);
        ensure!(theirs == ours, "the batch's elements have {ours} byte(s), not {theirs}");
        self.delivery.rows.cast()
    }

    /// Returns the rows' FP8 scales, `[local experts, scales of a row, ranks * max_tokens]`, as `f32`, or as `u32`
    /// for UE8M0. That is column-major, as FP8 matrix products want. It is empty for BF16.
    ///
    /// # Errors
    /// `Invalid` if the scales' size or alignment does not suit `T`.
    pub fn scales<T: Pod>(&self) -> Result<Buffer<T>> {
        self.delivery.scales.cast()
    }

    /// Returns how many rows each expert received, `[local experts]`, in device memory.
    pub fn counts(&self) -> &Buffer<i32> {
        &self.delivery.counts
    }

    /// Makes later dispatches of this batch add their counts to `totals`, `[local experts]`, like DeepEP's
    /// `cumulative_local_expert_recv_stats`. `None` turns that off.
    ///
    /// # Errors
    /// `Invalid` if `totals` has another length.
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
    /// Allocates a [`Batch`], for dispatches of `shape` in `format` to fill. DeepEP's dispatch allocates its own
    /// results.
    ///
    /// # Errors
    /// Those of [`batch_bytes`](Self::batch_bytes) and [`Communicator::buffer`](crate::Communicator::buffer).
    pub fn batch(&self, shape: MoeShape, format: MoeFormat) -> Result<Batch> {
        self.batch_in(shape, format, &self.devcomm.comm().buffer(self.batch_bytes(shape, format)?)?)
    }

    /// Returns how many bytes a [`Batch`] of `shape` and `format` takes on this rank.
    ///
    /// # Errors
    /// `Invalid` if `shape` is past the limits of [`MoeShape`], or does not fit the window.
    pub fn batch_bytes(&self, shape: MoeShape, format: MoeFormat) -> Result<usize> {
        self.plan(shape, format).map(|plan| plan.bytes)
    }

    /// Makes a [`Batch`] in the caller's `memory`, whose contents do not matter. This allocates nothing, so it can
    /// be called for each dispatch, and during a capture.
    ///
    /// # Errors
    /// `Invalid` if `memory` is not aligned to 16 bytes or is shorter than [`batch_bytes`](Self::batch_bytes), or
    /// if that call fails.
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
