//! The handle that dispatches and combines follow.

use warpwire_bootstrap::Token;

use super::buffers::Routes;
use crate::{Buffer, Result, Stream};

/// Records where one batch of tokens goes, as [`Prefill::route`](crate::Prefill::route) found it, like the handle
/// of DeepEP's `dispatch`.
///
/// Any number of dispatches and combines can follow it, until it is routed again. It holds no rows, so keeping one
/// for each layer until the backward pass is cheap.
pub struct Routing {
    pub(super) routes: Routes,
    pub(super) rows: Buffer<i32>,
    pub(super) expert_rows: Buffer<i32>,
    /// Identifies its `Prefill`: the number of that one's devcomm, and the id of its rank.
    pub(super) owner: (u64, Token),
    /// The serial number of the `route` call that filled it, and that call's number of tokens.
    pub(super) routed: Option<(u64, usize)>,
}

/// Says how many rows this rank receives along a [`Routing`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoutedCounts {
    /// The number of rows: one for each token that selects any of this rank's experts.
    pub rows: usize,
    /// How many of those each local expert takes, rounded up to the expert alignment.
    pub expert_rows: Vec<usize>,
}

impl Routing {
    /// Returns [`RoutedCounts::rows`] in device memory, with shape `[1]`.
    pub fn rows(&self) -> &Buffer<i32> {
        &self.rows
    }

    /// Returns [`RoutedCounts::expert_rows`] in device memory, with shape `[local experts]`.
    pub fn expert_rows(&self) -> &Buffer<i32> {
        &self.expert_rows
    }

    /// Synchronises `stream`, and copies both counts to the host, as DeepEP's `dispatch` does without
    /// `num_worst_tokens`. Only a caller that sizes buffers by them needs this.
    ///
    /// # Errors
    /// Those of [`Stream::read`], which include a fault of the `route` on that stream.
    pub fn counts(&self, stream: &Stream) -> Result<RoutedCounts> {
        let counts = stream.read(&self.routes.counts)?;
        let expert_rows = counts[1..].iter().map(|&count| count as usize).collect();
        Ok(RoutedCounts { rows: counts[0] as usize, expert_rows })
    }
}

impl std::fmt::Debug for Routing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let tokens = self.routed.map(|(_, tokens)| tokens);
        f.debug_struct("Routing").field("tokens", &tokens).finish_non_exhaustive()
    }
}
