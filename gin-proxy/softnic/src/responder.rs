//! Executes the peers' requests as they come, and answers each once its bytes have landed.

use parking_lot::{Mutex, MutexGuard};
use warpwire_rdma::sys::{IBV_EVENT_QP_ACCESS_ERR, IBV_EVENT_QP_REQ_ERR};

use super::address::DEVICES;
use super::bus::{Bus, Ticket};
use super::memory::{Access, Regions, Span};
use super::nic::State;
use super::queue::{MASK_24, Qp, Stage};
use super::refusal::{Refusal, Result, refusal, require};
use super::wire::{BUFFER_BYTES, Packet, Wire};
use super::work::{Opcode, Syndrome};

/// The adds of one device are atomic with each other, however often it has been opened.
static ADDING: [Mutex<()>; DEVICES] = [const { Mutex::new(()) }; DEVICES];

/// Hardware drops a packet that fails here, and its sender runs out of retries.
fn accept(qp: &Qp, packet: &Packet) -> Result {
    require!(matches!(qp.stage, Stage::Rtr | Stage::Rts), "it is in {:?}", qp.stage);
    let (lid, qpn) = (packet.requester_lid, packet.requester_qpn);
    require!((lid, qpn) == (qp.peer.lid, qp.peer.qpn), "it is not connected to QP {qpn:#x}");
    require!(u32::from(packet.mtu) == qp.peer.mtu, "its peer has another MTU");
    require!((packet.from_out_of_order != 0) == qp.out_of_order, "only one end is out of order");
    let ahead = packet.psn.wrapping_sub(qp.peer.psn) & MASK_24;
    let in_turn = ahead == 0 || (packet.out_of_order != 0 && ahead <= MASK_24 / 2);
    require!(in_turn, "it expects PSN {:#x}, not {:#x}", qp.peer.psn, packet.psn);
    Ok(())
}

fn validate(qp: &Qp, packet: &Packet) -> Result<Access> {
    let access = match Opcode::decode(packet.opcode) {
        Some(Opcode::Write) => Access::RemoteWrite,
        Some(Opcode::Read) => Access::RemoteRead,
        Some(Opcode::Add | Opcode::CompareSwap) => Access::RemoteAtomic,
        _ => return Err(refusal!(EINVAL, "the opcode is {:#x}", packet.opcode)),
    };
    require!(access.allowed_by(qp.access), "it does not allow {access:?}");
    require!(packet.rest <= qp.peer.longest_message, "{} bytes are too many", packet.rest);
    require!(
        access == Access::RemoteWrite || u32::from(packet.reads) <= qp.peer.reads,
        "its max_dest_rd_atomic is {}, and its peer's max_rd_atomic {}",
        qp.peer.reads,
        packet.reads
    );
    let word = packet.bytes == 8 && packet.address.is_multiple_of(8);
    require!(
        access != Access::RemoteAtomic || word,
        "an add at {:#x} is misaligned",
        packet.address
    );
    Ok(access)
}

struct Responder<'a> {
    regions: &'a Regions,
    bus: &'a mut Bus,
    device: usize,
    /// Held from the first add until the last sum has landed.
    adding: Option<MutexGuard<'static, ()>>,
}

impl Responder<'_> {
    /// Returns the answer's payload.
    fn execute(
        &mut self,
        qp: &mut Qp,
        packet: &Packet,
        payload: &[u8],
    ) -> std::result::Result<Ticket, (Syndrome, Refusal)> {
        accept(qp, packet).map_err(|cause| (Syndrome::RETRIES_EXHAUSTED, cause))?;
        let access = validate(qp, packet).map_err(|cause| (Syndrome::INVALID_REQUEST, cause))?;
        let mut answer = Ticket::default();
        // No key is checked for no bytes.
        if packet.rest > 0 {
            let span = Span { key: packet.key, address: packet.address, bytes: packet.rest };
            let whole = self.regions.find(qp.pd, span, access);
            let whole = whole.map_err(|cause| (Syndrome::REMOTE_ACCESS, cause))?;
            let place = whole.cut(0, packet.bytes.into());
            match access {
                Access::RemoteWrite => self.bus.write(place, payload),
                Access::RemoteAtomic => {
                    self.adding.get_or_insert_with(|| ADDING[self.device].lock());
                    let [value, expected] = packet.operands;
                    answer =
                        self.bus.update(place, |old| match packet.opcode == Opcode::Add as u8 {
                            true => old.wrapping_add(value),
                            false if old == expected => value,
                            false => old,
                        });
                }
                _ => {
                    // A read pushes the writes before it through PCIe.
                    self.bus.land_all();
                    answer = self.bus.read(place);
                }
            }
        }
        qp.placed.insert(packet.psn, qp.peer.psn_after(packet.psn, packet.bytes));
        while let Some(next) = qp.placed.remove(&qp.peer.psn) {
            qp.peer.psn = next;
        }
        Ok(answer)
    }
}

impl State {
    /// Returns whether there was a request.
    pub(super) fn respond(&mut self, wire: &mut Wire) -> std::result::Result<bool, String> {
        let (lid, mut any, mut answers) = (wire.lid, false, Vec::new());
        for link in wire.all_inbound().filter(|link| link.has_room()) {
            let device = self.device;
            let mut responder =
                Responder { regions: &self.regions, bus: &mut self.bus, device, adding: None };
            let mut answered_bytes = 0;
            while answered_bytes < BUFFER_BYTES
                && let Some((packet, payload)) = link.next()
            {
                any = true;
                let number = packet.responder_qpn;
                let arrives =
                    self.port.up && (!self.options.rails || packet.device as usize == device);
                let outcome = match self.qps.get_mut(&number).filter(|_| arrives) {
                    None => Err(Syndrome::RETRIES_EXHAUSTED),
                    Some(qp) => {
                        responder.execute(qp, &packet, payload).map_err(|(syndrome, cause)| {
                            if qp.stage != Stage::Error {
                                self.log.error(format!(
                                    "QP {number:#x} refuses a request: {}",
                                    cause.why
                                ));
                            }
                            // One that is connected to itself stops when the answer comes.
                            let to_itself = (qp.peer.lid, qp.peer.qpn) == (lid, number);
                            if syndrome != Syndrome::RETRIES_EXHAUSTED && !to_itself {
                                qp.stage = Stage::Error;
                                self.events.raise(match syndrome {
                                    Syndrome::REMOTE_ACCESS => IBV_EVENT_QP_ACCESS_ERR,
                                    _ => IBV_EVENT_QP_REQ_ERR,
                                });
                            }
                            syndrome
                        })
                    }
                };
                let (syndrome, ticket) = match outcome {
                    Err(syndrome) => (syndrome, 0..0),
                    Ok(_) if packet.lose_ack != 0 => (Syndrome::RETRIES_EXHAUSTED, 0..0),
                    // Only a write's last piece is acknowledged.
                    Ok(ticket) if ticket.is_empty() && packet.bytes < packet.rest => continue,
                    Ok(ticket) => (Syndrome::NONE, ticket),
                };
                answered_bytes += ticket.len();
                answers.push((Packet { is_answer: 1, syndrome: syndrome.0, ..packet }, ticket));
            }
            responder.bus.run()?;
            drop(responder);
            answers
                .drain(..)
                .for_each(|(packet, ticket)| link.send(&packet, self.bus.bytes(ticket)));
            self.bus.clear();
        }
        Ok(any)
    }
}
