//! Turns work into requests between registered windows.

use std::sync::Arc;

use warpwire_abi::Place;
use warpwire_abi::gdaki::Segment;
use warpwire_rdma::Keys;

use super::batches::{Batches, Ticket};
use super::link::Link;
use super::pinned::Pinned;
use super::request::{Keyed, Request, Verb, WINDOW};
use crate::transport::{Opcode, Work};
use crate::{Region, Windows};

/// What one batch is translated with. Keys can change between batches, so it lasts no longer.
pub(super) struct Translator<'a> {
    pub(super) me: u32,
    pub(super) windows: &'a Windows,
    pub(super) staging: &'a Pinned,
    /// The most bytes in one request.
    pub(super) longest: u32,
    /// Where results go that nobody reads.
    pub(super) sink: Keyed,
    pub(super) ticket: Ticket,
    /// The windows met so far.
    pub(super) known: &'a mut Vec<(u32, Arc<Region>)>,
}

/// The NIC's name for the byte at `offset`, and how many from there on have the same key.
#[inline]
fn find(segments: &[Segment], offset: u64, strict: bool) -> Option<(Keyed, u64)> {
    let segment = segments.iter().find(|segment| offset < segment.end)?;
    let key = if strict { segment.strict_key } else { segment.key };
    Some((Keyed { address: segment.base.wrapping_add(offset), key }, segment.end - offset))
}

impl Translator<'_> {
    /// A window's address and keys.
    #[inline]
    fn window(&mut self, id: u32) -> Option<(u64, &Keys)> {
        let index = match self.known.iter().position(|known| known.0 == id) {
            Some(index) => index,
            None => {
                self.known.push((id, self.windows.get(id)?));
                self.known.len() - 1
            }
        };
        let region = &self.known[index].1;
        Some((region.bounds.address, region.keys.as_ref()?))
    }

    #[inline]
    fn remote(&mut self, rank: u32, at: Place, strict: bool) -> Option<(Keyed, u64)> {
        find(self.window(at.window)?.1.remote.get(rank as usize)?, at.offset, strict)
    }

    #[inline]
    fn local(&mut self, window: Option<u32>, address: u64) -> Option<(Keyed, u64)> {
        let Some(window) = window else { return Some((self.staging.local(address), u64::MAX)) };
        let (start, keys) = self.window(window)?;
        find(&keys.local, address - start, false)
    }

    /// Gives `link` the requests of `work`. It stops with `None` at a window that has no keys.
    #[inline]
    pub(super) fn order(
        &mut self,
        work: &Work,
        link: &mut Link,
        batches: &mut Batches,
    ) -> Option<()> {
        let (window, ticket) = ((work.window != Work::STAGING).then_some(work.window), self.ticket);
        let longest =
            u64::from(self.longest).min(u64::from(link.queue.mtu) * u64::from(WINDOW / 2));
        let mut start = 0;
        while start < work.bytes {
            let at = Place { offset: work.remote.offset + start, ..work.remote };
            let (remote, there) =
                self.remote(work.peer, at, matches!(work.opcode, Opcode::Atomic(_)))?;
            let (verb, here) = match work.opcode {
                Opcode::None => break,
                Opcode::Value(value) => (Verb::Inline(value >> (8 * start)), 8),
                Opcode::Write(from) => {
                    self.local(window, from + start).map(|(from, run)| (Verb::Write(from), run))?
                }
                Opcode::ReadToStaging(to) => (Verb::Read(self.staging.local(to + start)), u64::MAX),
                Opcode::Atomic(to) => (Verb::Atomic(self.staging.local(to)), u64::MAX),
                Opcode::ReadToWindow(to) => {
                    let (local, run) = self.local(window, to + start)?;
                    batches.end_with(ticket, self.flush(work.window, to + start)?);
                    (Verb::Read(local), run)
                }
            };
            let bytes = (work.bytes - start).min(there).min(here).min(longest);
            link.push(Request {
                verb,
                remote,
                bytes: bytes as u32,
                ticket: Some(batches.hold(ticket)),
            });
            start += bytes;
        }
        if let Some(add) = work.add {
            let (remote, _) = self.remote(work.peer, add.at, true)?;
            link.push(Request {
                verb: Verb::Add(add.value),
                remote,
                bytes: 8,
                ticket: Some(batches.hold(ticket)),
            });
        }
        Some(())
    }

    /// A read's completion goes to host memory and its data to the GPU, so the completion can be
    /// there first. The NIC's own read of the target cannot pass that data.
    fn flush(&mut self, window: u32, target: u64) -> Option<Request> {
        let offset = target - self.window(window)?.0;
        let (remote, _) = self.remote(self.me, Place { window, offset }, true)?;
        Some(Request { verb: Verb::Read(self.sink), remote, bytes: 1, ticket: None })
    }
}
