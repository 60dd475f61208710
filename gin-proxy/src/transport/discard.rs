//! A transport that sends nothing, for measuring the ring and the engine alone.

use super::{Event, Motion, Token, Transport, Work};

/// Completes every write at once, without touching it. Reads fail.
#[derive(Default)]
pub struct Discard(Vec<Event>);

impl Transport for Discard {
    unsafe fn post(&mut self, token: Token, batch: &[Work]) {
        let read = batch
            .iter()
            .find(|work| matches!(work.motion, Motion::ReadToStaging(_) | Motion::ReadToWindow(_)));
        self.0.push(read.map_or(Event::Done(token), |read| Event::ReadFailed(token, read.peer)));
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        let any = !self.0.is_empty();
        events.append(&mut self.0);
        any
    }
}
