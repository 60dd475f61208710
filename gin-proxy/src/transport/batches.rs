//! Counts the parts of each batch in flight.

use super::{Event, Token};

/// Names a batch in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket(u32);

struct Batch<F> {
    token: Token,
    parts: u32,
    failed: Option<u32>,
    /// What is to be done when all other parts are.
    flushes: Vec<F>,
}

pub(super) struct Batches<F = ()> {
    all: Vec<Batch<F>>,
    free: Vec<Ticket>,
    /// The flushes that are due. Each is a part of its batch.
    pub(super) flushes: Vec<F>,
    pub(super) events: Vec<Event>,
}

impl<F> Default for Batches<F> {
    fn default() -> Self {
        Self { all: Vec::new(), free: Vec::new(), flushes: Vec::new(), events: Vec::new() }
    }
}

impl<F> Batches<F> {
    /// Starts a batch of one part.
    pub(super) fn begin(&mut self, token: Token) -> Ticket {
        let batch = Batch { token, parts: 1, failed: None, flushes: Vec::new() };
        let Some(ticket) = self.free.pop() else {
            self.all.push(batch);
            return Ticket(self.all.len() as u32 - 1);
        };
        *self.get(ticket) = batch;
        ticket
    }

    #[inline]
    fn get(&mut self, ticket: Ticket) -> &mut Batch<F> {
        &mut self.all[ticket.0 as usize]
    }

    /// Adds a part.
    #[inline]
    pub(super) fn hold(&mut self, ticket: Ticket) -> Ticket {
        self.get(ticket).parts += 1;
        ticket
    }

    /// The flushes that the batch is to end with.
    pub(super) fn flushes_of(&mut self, ticket: Ticket) -> &mut Vec<F> {
        &mut self.get(ticket).flushes
    }

    /// Ends a part that was a read from `peer`, without its data.
    pub(super) fn fail(&mut self, ticket: Ticket, peer: u32) {
        self.get(ticket).failed.get_or_insert(peer);
        self.release(ticket);
    }

    /// Ends a part.
    #[inline]
    pub(super) fn release(&mut self, ticket: Ticket) {
        let batch = &mut self.all[ticket.0 as usize];
        batch.parts -= 1;
        if batch.parts > 0 {
            return;
        }
        if batch.failed.is_none() && !batch.flushes.is_empty() {
            batch.parts = batch.flushes.len() as u32;
            return self.flushes.append(&mut batch.flushes);
        }
        let token = batch.token;
        self.events
            .push(batch.failed.map_or(Event::Done(token), |peer| Event::ReadFailed(token, peer)));
        self.free.push(ticket);
    }
}
