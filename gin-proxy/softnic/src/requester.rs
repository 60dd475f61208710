//! Sends work requests, and takes their answers. Each queue pair sends in order; no two do.

use std::time::{Duration, Instant};

use warpwire_rdma::sys::IBV_EVENT_PORT_ERR;

use super::bus::Ticket;
use super::memory::{Access, Span};
use super::nic::State;
use super::options::Fault;
use super::queue::{LEAST_PATIENCE, Qp, Stage};
use super::refusal::{Refusal, Result, refusal, require};
use super::wire::{BUFFER_BYTES, PIECE_BYTES, Packet, Wire};
use super::work::{Opcode, Syndrome, Work};

const LONGEST_STALL_MICROS: u64 = 500;

type Failure = (Syndrome, Refusal);

pub(super) struct Faults {
    /// How many have been started.
    pub(super) requests: u64,
    /// Each with the number of requests that go before it.
    pub(super) planned: Vec<(u64, Fault)>,
    pub(super) flaky: Option<u32>,
    pub(super) random: fastrand::Rng,
}

impl Faults {
    pub(super) fn add(&mut self, after: u64, fault: Fault) {
        self.planned.push((self.requests.saturating_add(after), fault));
    }

    /// Counts a work request, and says what befalls it.
    fn draw(&mut self, opcode: Opcode) -> Option<Fault> {
        let before = self.requests;
        self.requests += 1;
        let due = self.planned.iter().position(|(after, fault)| match fault {
            _ if *after > before => false,
            Fault::LostAck => !opcode.is_local(),
            Fault::LostAddAck => opcode.is_atomic(),
            _ => true,
        });
        due.map(|index| self.planned.remove(index).1).or_else(|| {
            let lost = !opcode.is_local() && self.random.u32(..self.flaky?) == 0;
            let ways = [Fault::LostAck, Fault::Syndrome(Syndrome::RETRIES_EXHAUSTED.0)];
            lost.then(|| ways[self.random.usize(..2)])
        })
    }
}

fn check_length(qp: &Qp, work: &Work) -> Result {
    let (bytes, most) = (work.local.bytes, qp.peer.longest_message);
    require!(bytes <= most, "{bytes} bytes are more than a message's {most}");
    require!(!work.opcode.is_atomic() || bytes == 8, "an atomic has a result of {bytes} bytes");
    Ok(())
}

/// The local bytes of a work request, from `offset` on.
fn local_from(work: &Work, offset: u32) -> Span {
    let Span { key, address, bytes } = work.local;
    Span { key, address: address.wrapping_add(offset.into()), bytes: bytes - offset }
}

impl State {
    /// Returns whether anything was started or sent.
    pub(super) fn request(&mut self, wire: &mut Wire) -> std::result::Result<bool, String> {
        let ready = |qp: &&Qp| qp.stage == Stage::Rts && !qp.failing && qp.sent < qp.works.len();
        let mut turns: Vec<_> = self.qps.values().filter(ready).map(|qp| qp.number).collect();
        self.faults.random.shuffle(&mut turns);
        let (before, mut packets, mut room) = (self.faults.requests, Vec::new(), BUFFER_BYTES);
        for number in turns {
            // It is taken out, so that the rest of the state can be used beside it.
            let Some(mut qp) = self.qps.remove(&number) else { continue };
            if !self.stalls(&mut qp) {
                while room > 0 && qp.may_send(wire) {
                    match self.next_packet(&mut qp, wire) {
                        Ok(None) => {}
                        Ok(Some((packet, ticket))) => {
                            room = room.saturating_sub(size_of::<Packet>() + ticket.len());
                            packets.push((qp.peer.lid, packet, ticket));
                        }
                        Err((syndrome, cause)) => {
                            qp.fail(qp.sent, syndrome, &mut self.log, &cause.why)
                        }
                    }
                }
            }
            self.qps.insert(number, qp);
        }
        self.bus.run()?;
        let any = !packets.is_empty() || self.faults.requests > before;
        for (lid, packet, ticket) in packets {
            let payload = self.bus.bytes(ticket);
            if let Some(qp) = self.qps.get_mut(&packet.requester_qpn)
                && (self.options.adaptive_routing || qp.out_of_order)
            {
                qp.detours.send((wire, lid), packet, payload, &mut self.faults.random);
            } else if let Some(link) = wire.outbound(lid) {
                link.send(&packet, payload);
            }
        }
        self.bus.clear();
        Ok(self.end_detours(wire) || any)
    }

    /// Sends the delayed packets that are due, and says whether there were any. Those of a queue
    /// pair that has stopped are lost.
    fn end_detours(&mut self, wire: &mut Wire) -> bool {
        let mut any = false;
        for qp in self.qps.values_mut().filter(|qp| !qp.detours.is_empty()) {
            match qp.stage {
                Stage::Rts => any |= qp.detours.deliver((wire, qp.peer.lid), Some(Instant::now())),
                _ => qp.detours = Default::default(),
            }
        }
        any
    }

    fn stalls(&mut self, qp: &mut Qp) -> bool {
        if !self.options.reorder {
            return false;
        }
        let (now, random) = (Instant::now(), &mut self.faults.random);
        qp.stalled_until = match qp.stalled_until {
            Some(until) => Some(until).filter(|until| now < *until),
            None => (random.u8(..4) == 0)
                .then(|| now + Duration::from_micros(random.u64(..LONGEST_STALL_MICROS))),
        };
        qp.stalled_until.is_some()
    }

    fn start(&mut self, qp: &mut Qp) -> std::result::Result<(), Failure> {
        let work = &mut qp.works[qp.sent];
        work.started = true;
        match self.faults.draw(work.opcode) {
            Some(Fault::Syndrome(code)) => return Err((Syndrome(code), refusal!(EIO, "injected"))),
            Some(Fault::LostAck | Fault::LostAddAck) => work.lose_ack = true,
            Some(Fault::Outage(length)) => {
                self.set_port(false);
                self.port.returns = Instant::now().checked_add(length);
                qp.lose(&mut self.log, "the port went down");
            }
            Some(Fault::Blackout(length)) => {
                (self.port.dark, self.port.returns) = (true, Instant::now().checked_add(length));
                self.events.raise(IBV_EVENT_PORT_ERR);
            }
            None => {}
        }
        let work = &qp.works[qp.sent];
        check_length(qp, work).map_err(|cause| (Syndrome::LOCAL_LENGTH, cause))?;
        if work.opcode.fetches() {
            if qp.sending.reads == 0 {
                return Err((Syndrome::LOCAL_OPERATION, refusal!(EINVAL, "max_rd_atomic is 0")));
            }
            qp.fetching += 1;
        }
        Ok(())
    }

    /// Takes the first work request that has not been sent in full one step further.
    fn next_packet(
        &mut self,
        qp: &mut Qp,
        wire: &mut Wire,
    ) -> std::result::Result<Option<(Packet, Ticket)>, Failure> {
        if !qp.works[qp.sent].started {
            self.start(qp)?;
        }
        let work = &mut qp.works[qp.sent];
        let rest = local_from(work, work.sent_bytes);
        let bytes = rest.bytes.min(PIECE_BYTES);
        let mut payload = Ticket::default();
        if let Some(data) = &work.inline {
            payload = self.bus.stage(data);
        } else if bytes > 0 {
            let access = if work.opcode.fetches() { Access::LocalWrite } else { Access::LocalRead };
            let place = self.regions.find(qp.pd, rest, access);
            let place = place.map_err(|cause| (Syndrome::LOCAL_PROTECTION, cause))?;
            if work.opcode == Opcode::Dump {
                self.bus.land_all();
            }
            if access == Access::LocalRead {
                payload = self.bus.read(place.cut(0, bytes.into()));
            }
        }
        if work.opcode.is_local() {
            work.outcome.get_or_insert(Syndrome::NONE);
            qp.sent += 1;
            return Ok(None);
        }

        let lost = |why: String| (Syndrome::RETRIES_EXHAUSTED, refusal!(EIO, "{why}"));
        if !self.port.up {
            return Err(lost("the port is down".into()));
        }
        let peer = qp.peer;
        if !qp.is_full_member {
            return Err(lost("limited members of a partition cannot reach each other".into()));
        }
        let longest = bytes.min(128 << peer.mtu);
        if peer.lid != wire.lid && self.options.path_mtu.is_some_and(|most| longest > most) {
            return Err(lost(format!("a switch drops packets of {longest} bytes")));
        }
        if peer.lid != wire.lid && qp.out_of_order && self.options.drops_out_of_order {
            return Err(lost("a switch drops the packets of out-of-order queue pairs".into()));
        }
        wire.connect(peer.lid).map_err(|cause| lost(format!("no NIC {:#x}: {cause}", peer.lid)))?;
        let last = bytes == rest.bytes;
        let packet = Packet {
            serial: qp.first + qp.sent as u64,
            address: work.remote_address.wrapping_add(work.sent_bytes.into()),
            operands: work.operands,
            key: work.remote_key,
            bytes,
            rest: rest.bytes,
            psn: qp.sending.psn,
            requester_qpn: qp.number,
            responder_qpn: peer.qpn,
            requester_lid: wire.lid,
            device: self.device as u16,
            from_out_of_order: qp.out_of_order.into(),
            opcode: work.opcode as u8,
            mtu: peer.mtu as u8,
            reads: qp.sending.reads as u8,
            lose_ack: (work.lose_ack && last).into(),
            ..Packet::default()
        };
        work.sent_bytes += bytes;
        qp.sending.psn = peer.psn_after(packet.psn, bytes);
        qp.sent += usize::from(last);
        Ok(Some((packet, payload)))
    }

    /// Returns whether there was an answer.
    pub(super) fn take_answers(&mut self, wire: &mut Wire) -> bool {
        let mut any = false;
        for (lid, link) in wire.all_outbound() {
            while let Some((packet, payload)) = link.next() {
                self.take_answer(&packet, payload);
                any = true;
            }
            let silence = link.moved.elapsed();
            if !link.closed && silence < LEAST_PATIENCE {
                continue;
            }
            for qp in self.qps.values_mut().filter(|qp| qp.peer.lid == lid) {
                if link.closed {
                    qp.lose(&mut self.log, "the peer's NIC is gone");
                } else if qp.sending.patience().is_some_and(|patience| silence > patience) {
                    qp.lose(&mut self.log, "the peer's NIC is silent");
                }
            }
        }
        any
    }

    fn take_answer(&mut self, packet: &Packet, payload: &[u8]) {
        let qp = self.qps.get_mut(&packet.requester_qpn);
        let Some(qp) = qp.filter(|qp| qp.stage == Stage::Rts) else { return };
        let index = packet.serial.wrapping_sub(qp.first) as usize;
        let work = qp.works.get_mut(index);
        let Some(work) = work.filter(|work| work.started && work.outcome.is_none()) else { return };
        if Syndrome(packet.syndrome) != Syndrome::NONE {
            let why = "the peer refused it or dropped it, or its answer was lost";
            return qp.fail(index, Syndrome(packet.syndrome), &mut self.log, why);
        }
        let offset = work.local.bytes.checked_sub(packet.rest);
        let Some(offset) = offset.filter(|_| packet.opcode == work.opcode as u8) else {
            return qp.fail(
                index,
                Syndrome::BAD_RESPONSE,
                &mut self.log,
                "the answer is another's",
            );
        };
        if !payload.is_empty() {
            let span = Span { bytes: packet.bytes, ..local_from(work, offset) };
            match self.regions.find(qp.pd, span, Access::LocalWrite) {
                Ok(to) if self.options.late_reads && work.opcode == Opcode::Read => {
                    self.bus.write_late(to, payload);
                }
                Ok(to) => self.bus.write(to, payload),
                Err(cause) => {
                    return qp.fail(index, Syndrome::LOCAL_PROTECTION, &mut self.log, &cause.why);
                }
            }
        }
        if packet.bytes == packet.rest {
            work.outcome = Some(Syndrome::NONE);
            qp.fetching -= u32::from(work.opcode.fetches());
        }
    }
}

impl Qp {
    fn may_send(&self, wire: &mut Wire) -> bool {
        let work = self.works.get(self.sent).filter(|work| work.outcome.is_none() && !self.failing);
        let Some(work) = work else { return false };
        let most_fetching = match work.opcode {
            _ if work.started => u32::MAX,
            _ if work.fenced => 0,
            opcode if opcode.fetches() => self.sending.reads.saturating_sub(1),
            _ => u32::MAX,
        };
        self.fetching <= most_fetching
            && wire.outbound(self.peer.lid).is_none_or(|link| link.has_room() && !link.closed)
    }
}
