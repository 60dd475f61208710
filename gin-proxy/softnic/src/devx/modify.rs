//! The commands that change a queue pair's state.

use std::ops::RangeInclusive;

use warpwire_rdma::sys::{
    IBV_ACCESS_REMOTE_ATOMIC, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE,
};

use super::ifc::*;
use super::{Object, run};
use crate::address::{self, Fabric, Global, Path};
use crate::nic::State;
use crate::queue::{LOG_LONGEST_MESSAGE, Peer, Qp, Sending, Stage};
use crate::refusal::{Result, refusal, require};

/// Each access flag, with its field and its bit of `opt_param_mask`.
const ACCESS: [(u32, Field, u32); 3] = [
    (IBV_ACCESS_REMOTE_READ, qpc::rre, QP_OPTPAR_RRE),
    (IBV_ACCESS_REMOTE_ATOMIC, qpc::rae, QP_OPTPAR_RAE),
    (IBV_ACCESS_REMOTE_WRITE, qpc::rwe, QP_OPTPAR_RWE),
];
const OPTIONAL_ACCESS: u32 = QP_OPTPAR_RRE | QP_OPTPAR_RAE | QP_OPTPAR_RWE;
const ATOMIC_MODES: RangeInclusive<u32> = QPC_ATOMIC_MODE_IB_SPEC..=QPC_ATOMIC_MODE_UP_TO_8B;
const UDP_PORTS: RangeInclusive<u32> = 0xc000..=0xffff;

impl State {
    pub(crate) fn modify_object(
        &mut self,
        object: Object,
        input: &[u8],
        output: &mut [u8],
    ) -> Result {
        let Object::Qp(number) = object else {
            return Err(refusal!(EINVAL, "a CQ cannot be modified"));
        };
        let (fabric, partitions, qp) =
            (self.fabric, self.options.partitions(self.fabric), self.qp(number));
        run(input, output, |command, opcode, _| {
            let (layout, qpn) = match opcode {
                CMD_OP_RST2INIT_QP => (rst2init_qp_in::LAYOUT, rst2init_qp_in::qpn),
                CMD_OP_INIT2RTR_QP => (init2rtr_qp_in::LAYOUT, init2rtr_qp_in::qpn),
                CMD_OP_RTR2RTS_QP => (rtr2rts_qp_in::LAYOUT, rtr2rts_qp_in::qpn),
                CMD_OP_2ERR_QP => (qp_2err_in::LAYOUT, qp_2err_in::qpn),
                CMD_OP_2RST_QP => (qp_2rst_in::LAYOUT, qp_2rst_in::qpn),
                _ => return Err(refusal!(EINVAL, "it is no change of state that is supported")),
            };
            command.expect(layout)?;
            command.take_exactly(qpn, number)?;
            match opcode {
                CMD_OP_RST2INIT_QP => initialise(qp, command, partitions),
                CMD_OP_INIT2RTR_QP => ready_to_receive(qp, command, fabric),
                CMD_OP_RTR2RTS_QP => ready_to_send(qp, command),
                CMD_OP_2ERR_QP => command.finish().map(|()| qp.stage = Stage::Error),
                _ => command.finish().map(|()| qp.reset()),
            }
        })
    }
}

/// The access flags after a command. Like firmware, this ignores a field that `mask` does not name.
fn access(before: u32, command: &mut Command, context: Field, mask: u32) -> Result<u32> {
    let mode = command.take(context + qpc::atomic_mode);
    let mut flags = before;
    for (flag, field, option) in ACCESS {
        let set = command.take(context + field);
        if mask & option != 0 {
            let atomic = flag == IBV_ACCESS_REMOTE_ATOMIC && set != 0;
            require!(!atomic || ATOMIC_MODES.contains(&mode), "rae with atomic_mode {mode}");
            flags = flags & !flag | (flag * set);
        }
    }
    Ok(flags)
}

fn options(command: &mut Command, field: Field, allowed: u32) -> Result<u32> {
    let mask = command.take(field);
    require!(mask & !allowed == 0, "opt_param_mask is {mask:#x}, and may have only {allowed:#x}");
    Ok(mask)
}

fn initialise(qp: &mut Qp, command: &mut Command, partitions: &[u16]) -> Result {
    let context = rst2init_qp_in::qpc;
    let path = context + qpc::primary_address_path;
    command.take_exactly(context + qpc::pm_state, QPC_PM_STATE_MIGRATED)?;
    let flags = access(0, command, context, OPTIONAL_ACCESS)?;
    let [port, pkey] =
        [ads::vhca_port_num, ads::pkey_index].map(|field| command.take(path + field));
    command.finish()?;
    qp.initialise(port, (partitions, pkey), flags)
}

fn ready_to_receive(qp: &mut Qp, command: &mut Command, fabric: Fabric) -> Result {
    let context = init2rtr_qp_in::qpc;
    let allowed = OPTIONAL_ACCESS | QP_OPTPAR_PKEY_INDEX;
    let mask = options(command, init2rtr_qp_in::opt_param_mask, allowed)?;
    let flags = access(qp.access, command, context, mask)?;
    let path = context + qpc::primary_address_path;
    let (lid, class) = destination(command, path, fabric)?;
    let log_message = command.take(context + qpc::log_msg_max);
    require!((1..=LOG_LONGEST_MESSAGE).contains(&log_message), "log_msg_max is {log_message}");
    command.take(context + qpc::min_rnr_nak);
    let peer = Peer {
        lid,
        class,
        priority: if fabric == Fabric::Roce { command.take(path + ads::eth_prio) as u8 } else { 0 },
        qpn: command.take(context + qpc::remote_qpn),
        mtu: command.take(context + qpc::mtu),
        longest_message: 1 << log_message,
        psn: command.take(context + qpc::next_rcv_psn),
        reads: 1 << command.take(context + qpc::log_rra_max),
    };
    command.finish()?;
    qp.ready_to_receive(fabric, peer).map(|()| qp.access = flags)
}

/// The peer's LID, and the traffic class or service level.
fn destination(command: &mut Command, path: Field, fabric: Fabric) -> Result<(u16, u8)> {
    require!(command.take(path + ads::vhca_port_num) <= 1, "there is only port 1");
    command.take_exactly(path + ads::pkey_index, 0)?;
    let routed = command.take(path + ads::grh) != 0 || fabric == Fabric::Roce;
    command.take(path + ads::tclass);
    command.take(path + ads::flow_label);
    let global = routed.then(|| Global {
        gid: command.take_wide(path + ads::rgid_rip).to_be_bytes(),
        source_index: command.take(path + ads::src_addr_index),
        hop_limit: command.take(path + ads::hop_limit) as u8,
    });
    if fabric == Fabric::InfiniBand {
        let lid = fabric.resolve(&Path { lid: command.take(path + ads::rlid) as u16, global })?;
        return Ok((lid, command.take(path + ads::sl) as u8));
    }
    let lid = fabric.resolve(&Path { lid: 0, global })?;
    let [a, b, c, d, e, f] = address::mac(lid);
    command.take_exactly(path + ads::rmac_47_32, u32::from_be_bytes([0, 0, a, b]))?;
    command.take_exactly(path + ads::rmac_31_0, u32::from_be_bytes([c, d, e, f]))?;
    let port = command.take(path + ads::udp_sport);
    require!(UDP_PORTS.contains(&port), "udp_sport is {port:#x}, outside {UDP_PORTS:#x?}");
    Ok((lid, (command.take(path + ads::dscp) << 2) as u8))
}

fn ready_to_send(qp: &mut Qp, command: &mut Command) -> Result {
    let context = rtr2rts_qp_in::qpc;
    let mask =
        options(command, rtr2rts_qp_in::opt_param_mask, OPTIONAL_ACCESS | QP_OPTPAR_RNR_TIMEOUT)?;
    let flags = access(qp.access, command, context, mask)?;
    // Any value will do, since nothing is ever sent twice.
    for field in [qpc::log_ack_req_freq, qpc::rnr_retry, qpc::min_rnr_nak] {
        command.take(context + field);
    }
    let sending = Sending {
        psn: command.take(context + qpc::next_send_psn),
        reads: 1 << command.take(context + qpc::log_sra_max),
        timeout: command.take(context + qpc::primary_address_path + ads::ack_timeout),
        retries: command.take(context + qpc::retry_count),
    };
    command.finish()?;
    qp.ready_to_send(sending).map(|()| qp.access = flags)
}
