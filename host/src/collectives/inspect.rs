//! Shows calls to the inspector, if that is on.

use warpwire_kernels::collectives::{mark, mark_call};
use warpwire_runtime::layer;

use super::Collectives;
use crate::{Grid, Result, Stream};

/// A collective, or one send or receive.
pub(super) struct Seen {
    pub(super) name: &'static str,
    /// Whether it sends, and its peer.
    pub(super) direction: Option<(bool, usize)>,
    pub(super) bytes: usize,
}

impl Collectives {
    /// Runs `launch`, which makes these `calls` and holds their sequences.
    pub(super) fn inspected(
        &self,
        stream: &Stream,
        calls: impl Iterator<Item = Seen> + Clone,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some((times, first)) =
            self.begin_times.as_ref().and_then(|times| Some((times, calls.clone().next()?)))
        else {
            return launch();
        };
        // Each sequence has its own word.
        let word = first.direction.map_or(0, |(sends, peer)| 1 + 2 * peer + usize::from(sends));
        let began = times.slice(word..=word)?;
        let note = |name, what, peer: usize, bytes: usize| {
            let call = mark_call(what, &began, peer as u32, bytes as u64);
            self.devcomm.launch(stream, layer::for_call(name, Grid::new(1, 32)), call)
        };
        note(first.name, mark::BEGIN, 0, 0)?;
        launch()?;
        calls.into_iter().try_for_each(|Seen { name, direction, bytes }| match direction {
            Some((sends, peer)) => {
                note(name, if sends { mark::SEND } else { mark::RECV }, peer, bytes)
            }
            None => note(name, mark::COLLECTIVE, usize::MAX, bytes),
        })
    }
}
