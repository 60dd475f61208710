//! The handle that dispatches and combines follow.

use warpwire_bootstrap::Token;

use super::buffers::Routes;
use crate::{Buffer, Result, Stream};

/// Where one batch of tokens goes, as [`Prefill::route`](crate::Prefill::route) found it. Any number of
/// dispatches and combines can follow it, until it is routed again. It holds no rows, so keeping one
/// for each layer until the backward pass is cheap.
pub struct Routing {
    pub(super) routes: Routes,
    pub(super) rows: Buffer<i32>,
    pub(super) expert_rows: Buffer<i32>,
    /// The number of the exchange's devcomm, and its rank.
    pub(super) owner: (u64, Token),
    /// Which of the exchange's routings it holds, and of how many tokens.
    pub(super) routed: Option<(u64, usize)>,
}

/// What a [`Routing`] brings to this rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoutedCounts {
    /// One row comes for each token that selects any of this rank's experts.
    pub rows: usize,
    /// How many of those each local expert takes, rounded up to the expert alignment.
    pub expert_rows: Vec<usize>,
}

impl Routing {
    /// `[1]`, on the device: [`RoutedCounts::rows`].
    pub fn rows(&self) -> &Buffer<i32> {
        &self.rows
    }

    /// `[local experts]`, on the device: [`RoutedCounts::expert_rows`].
    pub fn expert_rows(&self) -> &Buffer<i32> {
        &self.expert_rows
    }

    /// Synchronises `stream`, and reads both. Only a caller who sizes buffers by them needs this.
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
