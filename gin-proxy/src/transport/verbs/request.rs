//! Work requests, and the packet sequence numbers (PSNs) that tell which of them a peer has executed.
//!
//! RC numbers the packets of a queue pair. All before the number that the responder expects next has
//! landed, and no add after it has. With adaptive routing a write after it may have, but then no
//! signal has yet told of that write.

use super::batches::Ticket;
use super::ports::MAX_PORTS;

/// PSNs have 24 bits.
const PSNS: u32 = 1 << 24;
/// The most packets that are posted and not known to be complete. It leaves no doubt about which
/// lap a number is of.
pub(super) const WINDOW: u32 = PSNS / 4;

/// The number `packets` after `psn`.
pub(super) fn after(psn: u32, packets: u32) -> u32 {
    psn.wrapping_add(packets) % PSNS
}

/// How many packets lead from `from` to `to`.
pub(super) fn between(from: u32, to: u32) -> u32 {
    to.wrapping_sub(from) % PSNS
}

/// Registered memory, as its rank's ports name it. A request takes its keys only when it is posted, since its link can move.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Keyed {
    pub(super) address: u64,
    pub(super) keys: [u32; MAX_PORTS],
}

impl Keyed {
    pub(super) fn plus(self, bytes: u64) -> Self {
        Self { address: self.address + bytes, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Write(Keyed),
    /// Writes these bytes, which travel inside the request.
    Inline(u64),
    Read(Keyed),
    /// A read that nobody needs. Once it is complete, the writes before it are in memory, and not only in the NIC.
    Confirm,
    Add(u64),
    /// Makes the update that lies here, and puts the old value in its place.
    Atomic(Keyed),
    /// Adds zero, and puts the old value here. Unlike other atomics it can be repeated.
    Load(Keyed),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Request {
    pub(super) verb: Verb,
    pub(super) remote: Keyed,
    /// Never zero.
    pub(super) bytes: u32,
    /// The batch that waits for it.
    pub(super) ticket: Option<Ticket>,
    /// It is not posted until each of its link's side links has completed this many [`Verb::Confirm`]s.
    pub(super) after: u64,
}

impl Request {
    #[inline]
    pub(super) fn new(verb: Verb, remote: Keyed, bytes: u32, ticket: Option<Ticket>) -> Self {
        Self { verb, remote, bytes, ticket, after: 0 }
    }

    /// How many PSNs it takes.
    pub(super) fn packets(&self, mtu: u32) -> u32 {
        self.bytes.div_ceil(mtu)
    }

    /// What has to be posted again if the peer executed its first `packets` and no answer came.
    ///
    /// No byte of those is written twice, since the peer may already have seen and reused it. A read
    /// is repeated whole: its data may be lost, and it changes nothing there.
    pub(super) fn remainder(self, packets: u32, mtu: u32) -> Option<Self> {
        match self.verb {
            Verb::Read(_) | Verb::Confirm | Verb::Load(_) => Some(self),
            _ if packets >= self.packets(mtu) => None,
            Verb::Write(from) => {
                let landed = packets * mtu;
                Some(Self {
                    verb: Verb::Write(from.plus(landed.into())),
                    remote: self.remote.plus(landed.into()),
                    bytes: self.bytes - landed,
                    ..self
                })
            }
            Verb::Inline(_) | Verb::Add(_) | Verb::Atomic(_) => Some(self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_wrap_at_24_bits() {
        assert_eq!(after(PSNS - 2, 5), 3);
        assert_eq!(between(PSNS - 2, 3), 5);
    }

    #[test]
    fn only_what_has_not_landed_remains() {
        let at = |address| Keyed { address, keys: [7; MAX_PORTS] };
        let request = |verb, to, bytes| Request::new(verb, at(to), bytes, None);
        let write = request(Verb::Write(at(10)), 5, 2049);
        assert_eq!(write.remainder(0, 1024), Some(write));
        assert_eq!(write.remainder(2, 1024), Some(request(Verb::Write(at(2058)), 2053, 1)));
        assert_eq!(write.remainder(3, 1024), None);
        for small in [Verb::Add(1), Verb::Inline(1)].map(|verb| request(verb, 0, 8)) {
            assert_eq!([0, 1].map(|packets| small.remainder(packets, 1024)), [Some(small), None]);
        }
        let read = request(Verb::Read(at(0)), 0, 2049);
        assert_eq!(read.remainder(3, 1024), Some(read));
        let load = request(Verb::Load(at(0)), 0, 8);
        assert_eq!(load.remainder(1, 1024), Some(load));
    }
}
