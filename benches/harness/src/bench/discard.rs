//! A transport that sends nothing, for measuring the ring and the engine alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use warpwire_proxy::transport::{Event, Opcode, Token, Transport, Work};

/// Completes every write at once, without sending it. Reads fail.
pub(super) struct Discard {
    events: Vec<Event>,
    totals: Arc<[AtomicU64; 2]>,
}

impl Discard {
    /// It adds the count and the sum of the values that it is given to `totals`, for checking.
    pub(super) fn new(totals: Arc<[AtomicU64; 2]>) -> Self {
        Self { events: Vec::new(), totals }
    }
}

impl Transport for Discard {
    unsafe fn post(&mut self, token: Token, batch: &[Work]) {
        let (mut event, mut count, mut sum) = (Event::Done(token), 0, 0_u64);
        for work in batch {
            match work.opcode {
                Opcode::Value(value) => (count, sum) = (count + 1, sum.wrapping_add(value)),
                Opcode::ReadToStaging(_) | Opcode::ReadToWindow(_) | Opcode::Atomic(_) => {
                    event = Event::ReadFailed(token, work.peer)
                }
                Opcode::None | Opcode::Write(_) => {}
            }
        }
        self.totals[0].fetch_add(count, Ordering::Relaxed);
        self.totals[1].fetch_add(sum, Ordering::Relaxed);
        self.events.push(event);
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        let any = !self.events.is_empty();
        events.append(&mut self.events);
        any
    }
}
