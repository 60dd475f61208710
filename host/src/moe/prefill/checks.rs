//! Checks the arguments of prefill's calls, and describes each call to its kernel.

use warpwire_bootstrap::{ensure, error};
use warpwire_kernels::moe::prefill::{Form, Transfer};
use warpwire_runtime::identity::digest;

use super::builder::max_row_bytes;
use super::{Prefill, Routing};
use crate::moe::check_len;
use crate::{Buffer, Pod, Result};

/// A kind of collective call, with what only that kind has for ranks to agree on.
#[derive(Clone, Copy, Hash)]
pub(super) enum Kind<'a> {
    Route(Form),
    /// Has the name of the element type, and the window and offset of the pool, if there is one.
    Dispatch(&'a str, Option<(u64, usize)>),
    DispatchWeights,
    Combine,
    CombineWeights,
}

impl Kind<'_> {
    /// A digest of all that ranks must agree on in a call along routing `serial`.
    pub(super) fn tag(self, serial: u64, row_bytes: usize) -> u64 {
        digest((self, serial, row_bytes))
    }
}

impl Prefill {
    pub(super) fn check_owner(&self, routing: &Routing) -> Result<()> {
        ensure!(routing.owner == self.identity(), "the routing belongs to another Prefill");
        Ok(())
    }

    pub(super) fn count_tokens(&self, ids: &Buffer<i64>) -> Result<usize> {
        let tokens = count_rows("topk_idx", ids, self.exchange.shape.topk as usize)?;
        let most = self.shape.max_tokens;
        ensure!(tokens <= most, "topk_idx has {tokens} tokens, and max_tokens is {most}");
        Ok(tokens)
    }

    /// Checks the buffers of a dispatch or combine: that of this rank's tokens, and that of its experts' rows. Each
    /// comes with its name, for errors.
    pub(super) fn transfer<T: Pod>(
        &self,
        kind: Kind<'_>,
        routing: &Routing,
        width: usize,
        (tokens_name, tokens): (&str, &Buffer<T>),
        (rows_name, rows): (&str, &Buffer<T>),
    ) -> Result<Transfer> {
        self.check_owner(routing)?;
        let (serial, count) =
            routing.routed.ok_or_else(|| error!(Invalid, "the routing has not been routed"))?;
        let (shape, row_bytes) = (self.exchange.shape, width.saturating_mul(size_of::<T>()));
        let most = max_row_bytes(self.shape);
        ensure!(
            (1..=most).contains(&row_bytes),
            "a row has {row_bytes} bytes; this Prefill takes 1 to {most}"
        );
        check_len(tokens_name, tokens, count, width)?;
        let weights = matches!(kind, Kind::DispatchWeights | Kind::CombineWeights);
        let (scattered, expanded) =
            (weights && !routing.routes.is(Form::Plain), routing.routes.is(Form::Expanded));
        count_rows(rows_name, rows, if scattered && expanded { 1 } else { width })?;
        let [one, other] = [tokens, rows].map(|buffer| {
            buffer.as_ptr().addr()..buffer.as_ptr().addr() + buffer.len() * size_of::<T>()
        });
        ensure!(
            one.start.max(other.start) >= one.end.min(other.end),
            "{tokens_name} and {rows_name} overlap"
        );

        let staged = shape.ranks > 1 || scattered || expanded;
        let fitting = if staged { shape.slot_bytes as usize / row_bytes } else { usize::MAX };
        Ok(Transfer {
            tag: kind.tag(serial, row_bytes),
            row_bytes: row_bytes as u32,
            step_tokens: fitting.min(shape.block_tokens as usize) as u32,
            tokens: count as u32,
            scattered: scattered.into(),
        })
    }
}

pub(super) fn count_rows<T: Pod>(name: &str, buffer: &Buffer<T>, width: usize) -> Result<usize> {
    let len = buffer.len();
    ensure!(len.is_multiple_of(width), "{name} has {len} elements, which is not rows of {width}");
    Ok(len / width)
}
