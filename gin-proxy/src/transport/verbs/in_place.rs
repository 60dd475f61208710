//! Turns work into requests between registered windows.

use std::sync::Arc;

use warpwire_abi::gdaki::Segment;
use warpwire_abi::{AtomicUpdate, Place};
use warpwire_rdma::Keys;

use super::batches::{Batches, Ticket, end_with};
use super::link::Link;
use super::pinned::Pinned;
use super::request::{Keyed, Request, Verb, WINDOW};
use crate::transport::{Opcode, Work, atomic_at};
use crate::{Region, Windows};

/// A write of this size is divided between a link and its side links.
const STRIPED_BYTES: u64 = 256 << 10;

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

/// Where a context's work for one peer goes.
pub(super) struct Outlet<'a> {
    pub(super) link: &'a mut Link,
    pub(super) sides: &'a mut [Link],
    /// The index of this rank's link to itself through the same port.
    pub(super) own: u32,
}

/// The ports' name for the byte at `offset`, given each one's segments, and how many from there on have the same keys.
#[inline]
fn find<'a>(
    ports: impl Iterator<Item = &'a [Segment]>,
    offset: u64,
    strict: bool,
) -> Option<(Keyed, u64)> {
    let mut found = None;
    for (port, segments) in ports.enumerate() {
        let Some(segment) = segments.iter().find(|segment| offset < segment.end) else { break };
        let named = Keyed { address: segment.base.wrapping_add(offset), ..Keyed::default() };
        let (keyed, _) = found.get_or_insert((named, segment.end - offset));
        keyed.keys[port] = if strict { segment.strict_key } else { segment.key };
    }
    found
}

/// How many writes each of a link's `sides` has been given to confirm. All have had the same.
#[inline]
fn confirms(sides: &[Link]) -> u64 {
    sides.first().map_or(0, |side| side.confirms)
}

impl Translator<'_> {
    /// A window's address and keys.
    #[inline]
    fn window(&mut self, id: u32) -> Option<(u64, &[Keys])> {
        let index = match self.known.iter().position(|known| known.0 == id) {
            Some(index) => index,
            None => {
                self.known.push((id, self.windows.get(id)?));
                self.known.len() - 1
            }
        };
        let region = &self.known[index].1;
        Some((region.bounds.address, &region.keys))
    }

    #[inline]
    fn remote(&mut self, rank: u32, at: Place, strict: bool) -> Option<(Keyed, u64)> {
        let ports = self.window(at.window)?.1.iter();
        find(ports.map_while(|keys| Some(&keys.remote.get(rank as usize)?[..])), at.offset, strict)
    }

    #[inline]
    fn local(&mut self, window: Option<u32>, address: u64) -> Option<(Keyed, u64)> {
        let Some(window) = window else { return Some((self.staging.local(address), u64::MAX)) };
        let (start, keys) = self.window(window)?;
        find(keys.iter().map(|keys| &keys.local[..]), address - start, false)
    }

    /// Gives the links the requests of `work`. It stops with `None` at a window that has no keys.
    #[inline]
    pub(super) fn order(
        &mut self,
        work: &Work,
        Outlet { link, sides, own }: Outlet<'_>,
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
                // SAFETY: the batch is being posted.
                Opcode::Atomic(to) if unsafe { atomic_at(to) } == AtomicUpdate::Add(0) => {
                    (Verb::Load(self.staging.local(to)), u64::MAX)
                }
                Opcode::Atomic(to) => (Verb::Atomic(self.staging.local(to)), u64::MAX),
                Opcode::ReadToWindow(to) => {
                    let (local, run) = self.local(window, to + start)?;
                    end_with(batches, ticket, own, self.flush(work.window, to + start)?);
                    (Verb::Read(local), run)
                }
            };
            let bytes = (work.bytes - start).min(there).min(here).min(longest);
            start += bytes;
            let mut request = Request::new(verb, remote, bytes as u32, Some(batches.hold(ticket)));
            match verb {
                Verb::Write(from) if bytes >= STRIPED_BYTES && !sides.is_empty() => {
                    let (share, mut end) = (bytes / (sides.len() as u64 + 1) / 4096 * 4096, bytes);
                    // The same window gave the keys of the write.
                    let strict =
                        self.remote(work.peer, at, true).map_or(remote, |(strict, _)| strict);
                    for side in &mut *sides {
                        let first = end - share;
                        side.push(Request::new(
                            Verb::Write(from.plus(first)),
                            remote.plus(first),
                            share as u32,
                            None,
                        ));
                        side.push(Request::new(
                            Verb::Confirm,
                            strict.plus(end - 1),
                            1,
                            Some(batches.hold(ticket)),
                        ));
                        end = first;
                    }
                    request.bytes = end as u32;
                }
                Verb::Atomic(_) | Verb::Load(_) => request.after = confirms(sides),
                _ => {}
            }
            link.push(request);
        }
        if let Some(add) = work.add {
            let (remote, _) = self.remote(work.peer, add.at, true)?;
            let request = Request::new(Verb::Add(add.value), remote, 8, Some(batches.hold(ticket)));
            link.push(Request { after: confirms(sides), ..request });
        }
        Some(())
    }

    /// A read's completion goes to host memory and its data to the GPU, so the completion can be
    /// there first. The NIC's own read of the target cannot pass that data.
    fn flush(&mut self, window: u32, target: u64) -> Option<Request> {
        let offset = target - self.window(window)?.0;
        let (remote, _) = self.remote(self.me, Place { window, offset }, true)?;
        Some(Request::new(Verb::Read(self.sink), remote, 1, None))
    }
}
