//! Which transfers leave the first substream, in what frames, and for which of the others.

use std::time::Duration;

use super::MAX_PAYLOAD;
use crate::transport::Work;

/// A transfer of this size is always striped. A substream's turn is as long.
const LARGE_BYTES: u64 = 128 << 10;
/// One of this size is striped if enough is in flight with it. An addition has to wait for the other substreams, so it
/// takes twice the size.
const MEDIUM_BYTES: u64 = 16 << 10;
/// What is enough if the substreams' threads have to be woken. Otherwise it is [`LARGE_BYTES`].
const WORTH_WAKING_BYTES: u64 = 1 << 20;
/// Threads that poll for this long after their last work are taken to be awake.
const AWAKE: Duration = Duration::from_millis(1);

pub(super) struct Stripes {
    substreams: usize,
    enough_bytes: u64,
    /// The substream whose turn it is, and the bytes that it has been given in this turn.
    next: usize,
    given: u64,
}

impl Stripes {
    /// Stripes over `substreams`, whose threads poll for `alert` after their last work.
    pub(super) fn new(substreams: usize, alert: Duration) -> Self {
        let enough_bytes = if alert >= AWAKE { LARGE_BYTES } else { WORTH_WAKING_BYTES };
        Self { substreams, enough_bytes, next: 0, given: 0 }
    }

    /// Returns the size of the frames in which `work` is striped, or `None` if it stays on the first substream.
    /// `in_flight` includes its own batch.
    pub(super) fn frame_bytes(&self, work: &Work, in_flight: u64) -> Option<u64> {
        let least = match in_flight >= self.enough_bytes {
            true => MEDIUM_BYTES << u32::from(work.add.is_some()),
            false => LARGE_BYTES,
        };
        // With short frames, the receiver copies one while the next arrives. Behind a backlog, long ones cost less.
        let has_backlog = in_flight > 2 * LARGE_BYTES * self.substreams as u64;
        (self.substreams > 0 && work.bytes >= least).then_some(if has_backlog {
            MAX_PAYLOAD as u64
        } else {
            LARGE_BYTES
        })
    }

    /// Returns the substream for a frame of `bytes`.
    pub(super) fn take(&mut self, bytes: u32) -> usize {
        if self.given >= LARGE_BYTES {
            (self.next, self.given) = ((self.next + 1) % self.substreams, 0);
        }
        self.given += u64::from(bytes);
        self.next
    }
}
