//! The firmware's side of DEVX commands: the making of queues.

pub(super) mod ifc;
mod modify;

use std::sync::Arc;

use ifc::*;

use super::completion::{CQE_BYTES, Cq, Ring};
use super::doorbell::SendRing;
use super::memory::{Access, PAGE, Place};
use super::nic::State;
use super::queue::Qp;
use super::refusal::{Refusal, Result, refusal, require};
use super::work::SLOT_BYTES;

/// The number of the only event queue.
pub(super) const EQN: u32 = 0x17;
pub(super) const LOG_MOST_CQES: u32 = 22;
const RECORD_BYTES: u64 = 8;
const BAD_PARAMETER: u32 = 0x03;
const BAD_QP_STATE: u32 = 0x10;

pub(super) struct Umem {
    pub(super) place: Place,
    pub(super) flags: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Object {
    Cq(u32),
    Qp(u32),
}

/// Gives `execute` a command and its opcode. A refusal becomes a status in the output.
fn run<T>(
    input: &[u8],
    output: &mut [u8],
    execute: impl FnOnce(&mut Command, u32, &mut [u8]) -> Result<T>,
) -> Result<T> {
    let (least_in, least_out) =
        (general_obj_in_cmd_hdr::LAYOUT.bits / 8, general_obj_out_cmd_hdr::LAYOUT.bits / 8);
    require!(input.len() >= least_in && output.len() >= least_out, "a mailbox is too short");
    output.fill(0);
    let mut command = Command(input.to_vec());
    let opcode = command.take(general_obj_in_cmd_hdr::opcode);
    execute(&mut command, opcode, output).map_err(|Refusal { errno, why }| {
        general_obj_out_cmd_hdr::status
            .put(output, if errno == libc::EPROTO { BAD_QP_STATE } else { BAD_PARAMETER });
        refusal!(EREMOTEIO, "command {opcode:#x}: {why}")
    })
}

impl State {
    pub(super) fn create_object(&mut self, input: &[u8], output: &mut [u8]) -> Result<Object> {
        run(input, output, |command, opcode, output| {
            let number = self.number()?;
            if opcode == CMD_OP_CREATE_CQ {
                self.cqs.insert(number, Cq::Ring(self.decode_cq(command)?));
                create_cq_out::cqn.put(output, number);
                return Ok(Object::Cq(number));
            }
            require!(opcode == CMD_OP_CREATE_QP, "it creates neither a CQ nor a QP");
            self.qps.insert(number, self.decode_qp(command, number)?);
            create_qp_out::qpn.put(output, number);
            Ok(Object::Qp(number))
        })
    }

    fn decode_cq(&self, command: &mut Command) -> Result<Ring> {
        let context = create_cq_in::cq_context;
        command.expect(create_cq_in::LAYOUT)?;
        command.take_exactly(create_cq_in::cq_umem_valid, 1)?;
        command.take_exactly(context + cqc::dbr_umem_valid, 1)?;
        command.take_exactly(context + cqc::oi, 1)?;
        command.take_exactly(context + cqc::c_eqn_or_apu_element, EQN)?;
        let uar = command.take(context + cqc::uar_page);
        require!(self.uars.contains_key(&uar), "there is no UAR {uar:#x}");
        let log_size = command.take(context + cqc::log_cq_size);
        require!(log_size <= LOG_MOST_CQES, "log_cq_size is {log_size}");
        let (entries, record, umems) = self.claim(
            command,
            [create_cq_in::cq_umem_id, create_cq_in::cq_umem_offset],
            [context + cqc::dbr_umem_id, context + cqc::dbr_addr],
            (CQE_BYTES as u64) << log_size,
        )?;
        let writable = Access::LocalWrite.allowed_by(self.umems[&umems[0]].flags);
        require!(writable, "the umem of a CQ needs local write access");
        command.finish()?;
        Ok(Ring::new(entries, record, umems))
    }

    fn decode_qp(&self, command: &mut Command, number: u32) -> Result<Qp> {
        let context = create_qp_in::qpc;
        command.expect(create_qp_in::LAYOUT)?;
        command.take_exactly(create_qp_in::wq_umem_valid, 1)?;
        command.take_exactly(context + qpc::dbr_umem_valid, 1)?;
        command.take_exactly(context + qpc::rq_type, ZERO_LEN_RQ)?;
        let migration = command.take(context + qpc::pm_state);
        require!(matches!(migration, 0 | QPC_PM_STATE_MIGRATED), "pm_state is {migration}");
        let timestamps = if self.options.real_time_clock {
            TIMESTAMP_FORMAT_DEFAULT
        } else {
            TIMESTAMP_FORMAT_FREE_RUNNING
        };
        command.take_exactly(context + qpc::ts_format, timestamps)?;

        let pd = command.take(context + qpc::pd);
        require!(self.pds.contains(&pd), "there is no PD {pd:#x}");
        let [send_cq, receive_cq] =
            [qpc::cqn_snd, qpc::cqn_rcv].map(|cq| command.take(context + cq));
        let is_ring = |cq| matches!(self.cqs.get(&cq), Some(Cq::Ring(_)));
        require!(is_ring(send_cq), "cqn_snd is {send_cq:#x}, which DEVX did not make");
        require!(receive_cq == 0 || is_ring(receive_cq), "cqn_rcv is {receive_cq:#x}");

        let page = command.take(context + qpc::uar_page);
        let uar =
            self.uars.get(&page).ok_or_else(|| refusal!(EINVAL, "there is no UAR {page:#x}"))?;
        require!(Arc::strong_count(uar) == 1, "UAR {page:#x} has a QP, and ours serve only one");
        let bytes = (SLOT_BYTES as u64) << command.take(context + qpc::log_sq_size);
        let (slots, record, umems) = self.claim(
            command,
            [create_qp_in::wq_umem_id, create_qp_in::wq_umem_offset],
            [context + qpc::dbr_umem_id, context + qpc::dbr_addr],
            bytes,
        )?;
        let user_index = command.take(context + qpc::user_index);
        command.finish()?;
        let ring = Some(SendRing { slots, record, umems, uar: uar.clone(), next: 0 });
        Ok(Qp { number, pd, send_cq, receive_cq, user_index, ring, ..Qp::default() })
    }

    /// The ring, the record and the umems of each queue.
    fn claims(&self) -> impl Iterator<Item = (Place, Place, [u32; 2])> {
        let cqs = self.cqs.values().filter_map(|cq| match cq {
            Cq::Ring(ring) => Some((ring.entries, ring.record, ring.umems)),
            Cq::List(_) => None,
        });
        let rings = self.qps.values().filter_map(|qp| qp.ring.as_ref());
        cqs.chain(rings.map(|ring| (ring.slots, ring.record, ring.umems)))
    }

    /// The same of a new queue, from the fields that hold their umems and offsets.
    fn claim(
        &self,
        command: &mut Command,
        ring: [Field; 2],
        record: [Field; 2],
        ring_bytes: u64,
    ) -> Result<(Place, Place, [u32; 2])> {
        let mut find = |[id, at]: [Field; 2], bytes: u64, alignment: u64| {
            let (number, offset, name) = (command.take(id), command.take_wide(at) as u64, at.name);
            let umem = self.umems.get(&number);
            let umem =
                umem.ok_or_else(|| refusal!(EINVAL, "{} {number:#x} is no umem", id.name))?;
            let place = umem.place.part(offset, bytes);
            let place = place.ok_or_else(|| {
                refusal!(EINVAL, "{bytes} bytes at {name} {offset} leave the umem")
            })?;
            require!(place.address % alignment == 0, "{name} {offset} is not {alignment}-aligned");
            let taken = self.claims().any(|(a, b, _)| a.overlaps(&place) || b.overlaps(&place));
            require!(!taken, "{name} {offset} overlaps another queue");
            Ok((place, number))
        };
        let (ring, ring_umem) = find(ring, ring_bytes, PAGE)?;
        let (record, record_umem) = find(record, RECORD_BYTES, RECORD_BYTES)?;
        require!(!ring.overlaps(&record), "the doorbell record lies in its ring");
        Ok((ring, record, [ring_umem, record_umem]))
    }

    pub(super) fn destroy_object(&mut self, object: Object) -> Result {
        match object {
            Object::Cq(number) => self.destroy_cq(number)?,
            Object::Qp(number) => drop(self.qps.remove(&number)),
        }
        Ok(())
    }

    pub(super) fn destroy_umem(&mut self, number: u32) -> Result {
        let used = self.claims().any(|(.., umems)| umems.contains(&number));
        require!(EBUSY: !used, "umem {number:#x} still holds a queue");
        self.umems.remove(&number);
        Ok(())
    }
}
