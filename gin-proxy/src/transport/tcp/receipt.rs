//! Tells the engine when the last part of a batch is done.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use super::Shared;
use crate::transport::{Event, Token};

/// Each frame of a batch holds a clone. Dropping the last sends the batch's event.
#[derive(Clone)]
pub(super) struct Receipt(Arc<Batch>);

struct Batch {
    token: Token,
    bytes: u64,
    failed: OnceLock<u32>,
    shared: Arc<Shared>,
}

impl Receipt {
    pub(super) fn new(token: Token, bytes: u64, shared: Arc<Shared>) -> Self {
        shared.in_flight.fetch_add(bytes, Ordering::Relaxed);
        Self(Arc::new(Batch { token, bytes, failed: OnceLock::new(), shared }))
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn fail_read(&self, peer: u32) {
        self.0.failed.get_or_init(|| peer);
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.shared.in_flight.fetch_sub(self.bytes, Ordering::Relaxed);
        self.shared.tell(
            self.failed
                .get()
                .map_or(Event::Done(self.token), |peer| Event::ReadFailed(self.token, *peer)),
        );
    }
}
