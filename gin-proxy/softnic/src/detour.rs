//! Adaptive routing, and out-of-order queue pairs: a write takes a longer path, and the writes behind it arrive first.
//!
//! The responder places each write as it comes. It executes a read or an add only after all that was
//! posted before it, which is modelled by ending the detours when one is sent.

use std::time::{Duration, Instant};

use super::wire::{Packet, Wire};
use super::work::Opcode;

const LONGEST_MICROS: u64 = 2000;
const MOST_DELAYED: usize = 16;

/// The packets of one queue pair that are on a longer path.
#[derive(Default)]
pub(super) struct Detours {
    /// Each with the time of its arrival.
    delayed: Vec<(Instant, Packet, Vec<u8>)>,
}

impl Detours {
    /// Sends a packet to `lid`, now or later.
    pub(super) fn send(
        &mut self,
        (wire, lid): (&mut Wire, u16),
        packet: Packet,
        payload: &[u8],
        random: &mut fastrand::Rng,
    ) {
        let is_write = packet.opcode == Opcode::Write as u8;
        let packet = Packet { out_of_order: u32::from(is_write && !self.is_empty()), ..packet };
        // Only a write's last piece is delayed, since that one brings its acknowledgement.
        let may_wait = packet.bytes == packet.rest && self.delayed.len() < MOST_DELAYED;
        if is_write && may_wait && random.u8(..3) == 0 {
            let arrival = Instant::now() + Duration::from_micros(random.u64(..LONGEST_MICROS));
            return self.delayed.push((arrival, packet, payload.to_vec()));
        }
        if !is_write {
            self.deliver((wire, lid), None);
        }
        wire.outbound(lid).into_iter().for_each(|link| link.send(&packet, payload));
    }

    /// Sends the packets that are due `by` then, or all, and says whether there were any.
    pub(super) fn deliver(&mut self, (wire, lid): (&mut Wire, u16), by: Option<Instant>) -> bool {
        let before = self.delayed.len();
        let due = self.delayed.extract_if(.., |(arrival, ..)| by.is_none_or(|now| *arrival <= now));
        for (_, packet, payload) in due {
            wire.outbound(lid).into_iter().for_each(|link| link.send(&packet, &payload));
        }
        self.delayed.len() < before
    }

    pub(super) fn is_empty(&self) -> bool {
        self.delayed.is_empty()
    }
}
