//! Batches that can end with reads of this rank's own memory.

use super::request::Request;
pub(super) use crate::transport::batches::Ticket;

/// Each flush has the index of its link.
pub(super) type Batches = crate::transport::batches::Batches<(u32, Request)>;

/// Ends the batch with `flush`, on link `own`. One for each link and key is enough.
pub(super) fn end_with(batches: &mut Batches, ticket: Ticket, own: u32, flush: Request) {
    let flushes = batches.flushes_of(ticket);
    if flushes.iter().all(|(link, known)| (*link, known.remote.keys) != (own, flush.remote.keys)) {
        flushes.push((own, Request { ticket: Some(ticket), ..flush }));
    }
}
