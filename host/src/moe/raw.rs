//! Decode on bare addresses, for a caller whose arrays are new in every call.
//!
//! Making a [`Batch`](super::Batch) and its buffers each time would cost half as much as the launch.

use warpwire_bootstrap::ensure;
use warpwire_device::Span;
use warpwire_kernels::moe::{self as kernels, Phases};

use super::batch::BatchPlan;
use super::buffers::Outputs;
use super::call;
use crate::{
    Arg, Buffer, Call, Grid, Holds, Moe, MoeFormat, MoeShape, Pod, Result, SentCall, Stream,
};

/// A shape and a format that fit one [`Moe`].
pub struct RawPlan(BatchPlan, super::Identity);

/// A kernel argument of raw addresses. The launch does not keep their memory alive; the caller does.
struct Bare<P>(P);

// SAFETY: only `RawPlan`'s unsafe calls make one, and their callers keep its memory valid until the call is over.
unsafe impl<P> Arg<P> for Bare<P> {
    unsafe fn bind(self, _: &mut Holds) -> P {
        self.0
    }
}

/// # Safety
/// The `bytes` at `address` are valid for as long as the call runs.
unsafe fn span<T: Pod>(address: usize, bytes: usize) -> Result<Span<T>> {
    let start = if bytes == 0 { std::ptr::dangling_mut() } else { address as *mut T };
    ensure!(start.is_aligned() && !start.is_null(), "an array at {start:?} is not aligned");
    // SAFETY: `start` is aligned, and the caller guarantees that its `bytes` stay valid while the kernel runs.
    Ok(unsafe { Span::from_raw_parts(start, bytes / size_of::<T>()) })
}

impl RawPlan {
    /// Lays out a batch of `shape` and `format`. It fails with `Invalid` where [`Moe::batch_bytes`] does.
    pub fn new(moe: &Moe, shape: MoeShape, format: MoeFormat) -> Result<Self> {
        Ok(Self(moe.plan(shape, format)?, moe.identity()))
    }

    /// Returns the size of `rest`: all of a batch but its rows and scales. It starts with the experts' counts.
    pub fn rest_bytes(&self) -> usize {
        self.0.bytes - self.0.parts[2].start
    }

    /// Returns where the routing's `returned`, `returns`, `selections` and `own_rows` start in `rest`, and how many
    /// places a token has in a combine.
    pub fn routing_parts(&self) -> ([usize; 4], usize) {
        let starts = [4, 5, 6, 7].map(|part| self.0.parts[part].start - self.0.parts[2].start);
        (starts, self.0.layout.places)
    }

    /// Runs [`Moe::dispatch`] on raw addresses, or [`Moe::send_dispatch`] if `split` is set. A `totals` of zero
    /// turns the statistics off.
    ///
    /// # Safety
    /// Each address has as much memory as this plan and `tokens` say, on the rank's device, until the
    /// call is over. Those of `rows`, `scales` and `rest` are multiples of 16.
    pub unsafe fn dispatch(
        &self,
        (moe, stream): (&Moe, &Stream),
        tokens: usize,
        [x, ids, rows, scales, rest, totals]: [usize; 6],
        split: bool,
    ) -> Result<Option<SentCall>> {
        let BatchPlan { layout, ref parts, .. } = self.0;
        // SAFETY: the caller guarantees that each address has the bytes given here until the call is over.
        let calls = self.check(moe, tokens).and_then(|()| unsafe {
            let delivery = kernels::Delivery {
                rows: span(rows, parts[0].len())?,
                scales: span(scales, parts[1].len())?,
                counts: span(rest, parts[2].len())?,
                statistics: span(totals, if totals == 0 { 0 } else { parts[2].len() })?,
            };
            let routing = self.routing(rest)?;
            let (x, ids) =
                (span(x, tokens * layout.hidden * 2)?, span(ids, tokens * layout.topk * 8)?);
            Ok((moe.dispatching_grid(layout), move |phases| {
                let (routing, x, ids, to) = (Bare(routing), Bare(x), Bare(ids), Bare(delivery));
                call!(moe, dispatch(layout, routing, phases, tokens, x, ids, to))
            }))
        });
        run(moe, stream, calls, split)
    }

    /// Runs [`Moe::combine`] on raw addresses, or [`Moe::send_combine`] if `split` is set.
    ///
    /// # Safety
    /// As for [`dispatch`](Self::dispatch), which has filled `rest` for as many tokens.
    pub unsafe fn combine(
        &self,
        (moe, stream): (&Moe, &Stream),
        tokens: usize,
        [rest, outputs, weights, y]: [usize; 4],
        split: bool,
    ) -> Result<Option<SentCall>> {
        let (layout, rows) = (self.0.layout, self.0.experts.len() * self.0.layout.expert_rows());
        // SAFETY: the caller guarantees that each address has the bytes given here until the call is over.
        let calls = self.check(moe, tokens).and_then(|()| unsafe {
            let rows = span(outputs, rows * layout.hidden * 2)?;
            let outputs = Outputs {
                rows: Buffer::from_raw_parts(moe.devcomm.comm(), rows.as_ptr(), rows.len())?,
                window: moe.exchange.regions.slice(..0)?.cast()?,
            };
            let (routing, weights) =
                (self.routing(rest)?, span(weights, tokens * layout.topk * 4)?);
            let y = span(y, tokens * layout.hidden * 2)?;
            Ok((moe.combining_grid(layout), move |phases| {
                let (routing, weights, y) = (Bare(routing), Bare(weights), Bare(y));
                call!(moe, combine(layout, routing, phases, tokens, &outputs, weights, y))
            }))
        });
        run(moe, stream, calls, split)
    }

    fn check(&self, moe: &Moe, tokens: usize) -> Result<()> {
        let most = self.0.layout.max_tokens;
        ensure!(tokens <= most, "x has {tokens} tokens, and max_tokens is {most}");
        moe.check_owner("batch", self.1)
    }

    /// # Safety
    /// `rest` has [`rest_bytes`](Self::rest_bytes).
    unsafe fn routing(&self, rest: usize) -> Result<kernels::Routing> {
        let [_, _, counts, calls, returned, returns, selections, own_rows] = &self.0.parts;
        let at = |part: &std::ops::Range<usize>| rest + part.start - counts.start;
        // SAFETY: the caller guarantees `rest_bytes` bytes at `rest`, and each part lies within them.
        unsafe {
            Ok(kernels::Routing {
                calls: span(at(calls), calls.len())?,
                returned: span(at(returned), returned.len())?,
                returns: span(at(returns), returns.len())?,
                selections: span(at(selections), selections.len())?,
                own_rows: span(at(own_rows), own_rows.len())?,
            })
        }
    }
}

fn run(
    moe: &Moe,
    stream: &Stream,
    calls: Result<(Grid, impl Fn(Phases) -> Call)>,
    split: bool,
) -> Result<Option<SentCall>> {
    match split {
        true => moe.send(stream, calls).map(Some),
        false => moe.launch(stream, calls, Phases::BOTH).map(|_| None),
    }
}
