//! The queue pairs of plain verbs.

use std::ffi::c_int;

use warpwire_rdma::sys::*;

use super::{Public, behind, domain, pointer, release, status};
use crate::address::Fabric;
use crate::completion::Cq;
use crate::memory::REMOTE_ACCESS;
use crate::nic::State;
use crate::queue::{LOG_LONGEST_MESSAGE, LOG_MOST_SLOTS, Peer, Qp, Sending, Stage};
use crate::refusal::{Result, refusal, require};

const MOST_INLINE_BYTES: u32 = 512;

impl Public for ibv_qp {
    type Own = ibv_qp_init_attr;
}

pub(super) unsafe extern "C" fn create(
    pd: *mut ibv_pd,
    asked: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    let ((shared, &domain), asked, context) = (behind(pd), *asked, (*pd).context);
    pointer(shared.call(|state| {
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, .. } = asked;
        require!(EOPNOTSUPP: qp_type == IBV_QPT_RC && srq.is_null(), "only RC without an SRQ");
        let ours = |cq: *mut ibv_cq| !cq.is_null() && (*cq).context == context;
        require!(ours(send_cq) && ours(recv_cq), "a QP needs two CQs of its own device");
        require!(cap.max_send_wr <= 1 << LOG_MOST_SLOTS, "max_send_wr is {}", cap.max_send_wr);
        require!(cap.max_send_sge <= 1, "max_send_sge is {}", cap.max_send_sge);
        require!(cap.max_inline_data <= MOST_INLINE_BYTES, "max_inline_data is over the limit");
        let number = state.number()?;
        let qp = Qp {
            number,
            pd: domain,
            send_cq: behind(send_cq).1.number,
            receive_cq: behind(recv_cq).1.number,
            ..Qp::default()
        };
        state.qps.insert(number, qp);
        let (qp_num, blank) = (number, ibv_qp::default());
        let qp = ibv_qp { context, qp_context, pd, send_cq, recv_cq, qp_num, qp_type, ..blank };
        Ok(qp.hand_out(shared, asked))
    }))
}

pub(super) unsafe extern "C" fn create_direct(
    context: *mut ibv_context,
    asked: *mut ibv_qp_init_attr_ex,
    direct: *mut mlx5dv_qp_init_attr,
) -> *mut ibv_qp {
    let ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask,
        pd,
        ..
    } = *asked;
    let (shared, flags) = (behind(context).0, ((*direct).comp_mask, (*direct).create_flags));
    let check = |state: &State| {
        require!(comp_mask == IBV_QP_INIT_ATTR_PD, "the mask is {comp_mask:#x}");
        let out_of_order =
            (MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into(), MLX5DV_QP_CREATE_OOO_DP);
        require!(EOPNOTSUPP: flags == out_of_order, "the mask and the flags are {flags:#x?}");
        require!(EOPNOTSUPP: state.options.out_of_order, "it has no out-of-order queue pairs");
        Ok(())
    };
    // Asking is how a program finds out, so a refusal is not logged.
    let checked = check(&shared.lock());
    pointer(checked.map(|()| {
        let qp = create(
            pd,
            &mut ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all },
        );
        qp.as_ref().inspect(|qp| shared.lock().qp(qp.qp_num).out_of_order = true);
        qp
    }))
}

fn purge(state: &mut State, number: u32) {
    let cq = state.qp(number).send_cq;
    if let Some(Cq::List(list)) = state.cqs.get(&cq) {
        list.lock().purge(number);
    }
}

pub(super) unsafe extern "C" fn destroy(qp: *mut ibv_qp) -> c_int {
    let number = (*qp).qp_num;
    behind(qp).0.change(|state| {
        purge(state, number);
        state.qps.remove(&number);
    });
    release(qp, Ok(()))
}

/// The attributes that a change to `target` needs, and those that it allows besides.
fn masks(target: ibv_qp_state) -> Result<(u32, u32)> {
    const RTR: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    const RTS: u32 = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN;
    Ok(match target {
        IBV_QPS_RESET | IBV_QPS_ERR => (0, 0),
        IBV_QPS_INIT => (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0),
        IBV_QPS_RTR => {
            (RTR | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, IBV_QP_ACCESS_FLAGS)
        }
        IBV_QPS_RTS => (RTS | IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER),
        _ => return Err(refusal!(EINVAL, "state {target} is not supported")),
    })
}

fn change(state: &mut State, number: u32, to: &ibv_qp_attr, mask: u32) -> Result {
    let (needed, optional) = masks(to.qp_state)?;
    let (target, needed) = (to.qp_state, needed | IBV_QP_STATE);
    require!(
        mask & !optional == needed,
        "state {target} takes the mask {needed:#x}, not {mask:#x}"
    );
    let has_route = state.port.up || !state.options.resolves_routes;
    require!(ENETUNREACH: has_route || target != IBV_QPS_RTR, "the port is down");
    let (fabric, partitions, qp) =
        (state.fabric, state.options.partitions(state.fabric), state.qp(number));
    let access = if mask & IBV_QP_ACCESS_FLAGS == 0 { qp.access } else { to.qp_access_flags };
    require!(access & !(REMOTE_ACCESS | IBV_ACCESS_LOCAL_WRITE) == 0, "the access is {access:#x}");
    match target {
        IBV_QPS_INIT => {
            qp.initialise(to.port_num.into(), (partitions, to.pkey_index.into()), access)?
        }
        IBV_QPS_RTR => {
            let (lid, class) = domain::destination(fabric, &to.ah_attr)?;
            let peer = Peer {
                lid,
                class,
                priority: if fabric == Fabric::Roce { to.ah_attr.sl & 7 } else { 0 },
                qpn: to.dest_qp_num,
                mtu: to.path_mtu,
                longest_message: 1 << LOG_LONGEST_MESSAGE,
                psn: to.rq_psn,
                reads: to.max_dest_rd_atomic.into(),
            };
            qp.ready_to_receive(fabric, peer)?;
        }
        IBV_QPS_RTS => qp.ready_to_send(Sending {
            psn: to.sq_psn,
            reads: to.max_rd_atomic.into(),
            timeout: to.timeout.into(),
            retries: to.retry_cnt.into(),
        })?,
        IBV_QPS_ERR => {
            require!(qp.stage != Stage::Reset, "QP {number:#x} cannot go from Reset to Error");
            qp.stage = Stage::Error;
        }
        _ => {
            qp.reset();
            purge(state, number);
            return Ok(());
        }
    }
    qp.access = access;
    Ok(())
}

pub(super) unsafe extern "C" fn modify(
    qp: *mut ibv_qp,
    to: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    let changed =
        behind(qp).0.call(|state| change(state, (*qp).qp_num, &*to, mask.cast_unsigned()));
    status(changed.map(|()| (*qp).state = (*to).qp_state).map_err(|mut refusal| {
        if refusal.errno == libc::EPROTO {
            refusal.errno = libc::EINVAL;
        }
        refusal
    }))
}

pub(super) unsafe extern "C" fn query(
    qp: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    _mask: c_int,
    initial: *mut ibv_qp_init_attr,
) -> c_int {
    let (shared, asked) = behind(qp);
    let mut state = shared.lock();
    let Qp { stage, access, peer, sending, .. } = *state.qp((*qp).qp_num);
    let qp_state = match stage {
        Stage::Reset => IBV_QPS_RESET,
        Stage::Init => IBV_QPS_INIT,
        Stage::Rtr => IBV_QPS_RTR,
        Stage::Rts => IBV_QPS_RTS,
        Stage::Error => IBV_QPS_ERR,
    };
    attributes.write(ibv_qp_attr {
        qp_state,
        cur_qp_state: qp_state,
        path_mtu: peer.mtu,
        rq_psn: peer.psn,
        sq_psn: sending.psn,
        dest_qp_num: peer.qpn,
        qp_access_flags: access,
        cap: asked.cap,
        max_rd_atomic: sending.reads as u8,
        max_dest_rd_atomic: peer.reads as u8,
        port_num: 1,
        timeout: sending.timeout as u8,
        retry_cnt: sending.retries as u8,
        ..Default::default()
    });
    initial.write(*asked);
    0
}
