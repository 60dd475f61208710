//! Posting and polling through plain verbs.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use warpwire_rdma::sys::*;

use super::{Public, behind, pointer, release, shared, status};
use crate::completion::{Cq, List};
use crate::devx::LOG_MOST_CQES;
use crate::memory::Span;
use crate::queue::Stage;
use crate::refusal::{Result, refusal, require};
use crate::work::{Opcode, Work};

pub(super) struct Completions {
    pub(super) number: u32,
    list: Arc<Mutex<List>>,
}

impl Public for ibv_cq {
    type Own = Completions;
}

pub(super) unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    let shared = shared(context);
    pointer(shared.call(|state| {
        require!((1..1 << LOG_MOST_CQES).contains(&cqe), "a CQ cannot have {cqe} entries");
        require!(EOPNOTSUPP: channel.is_null() && vector == 0, "there are no completion events");
        let (number, list) = (state.number()?, Arc::new(Mutex::new(List::default())));
        list.lock().capacity = cqe as usize;
        state.cqs.insert(number, Cq::List(list.clone()));
        let cq = ibv_cq { context, cq_context, cqe, ..Default::default() };
        Ok(cq.hand_out(shared, Completions { number, list }))
    }))
}

pub(super) unsafe extern "C" fn destroy_cq(cq: *mut ibv_cq) -> c_int {
    let (shared, own) = behind(cq);
    release(cq, shared.call(|state| state.destroy_cq(own.number)))
}

pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, out: *mut ibv_wc) -> c_int {
    let mut list = behind(cq).1.list.lock();
    if list.overrun {
        return -refusal!(EOVERFLOW, "the CQ has overrun").report();
    }
    let mut count = 0;
    while count < most
        && let Some(completion) = list.pop()
    {
        out.add(count as usize).write(completion);
        count += 1;
    }
    count
}

unsafe fn translate(request: &ibv_send_wr, limits: &ibv_qp_init_attr) -> Result<Work> {
    let flags = request.send_flags;
    let known = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_INLINE;
    require!(flags & !known == 0, "the send flags are {flags:#x}");
    let mut work = Work {
        id: request.wr_id,
        signalled: flags & IBV_SEND_SIGNALED != 0 || limits.sq_sig_all != 0,
        fenced: flags & IBV_SEND_FENCE != 0,
        ..Work::default()
    };
    let (rdma, atomic) = (request.wr.rdma, request.wr.atomic);
    (work.opcode, work.remote_key, work.remote_address, work.operands) = match request.opcode {
        IBV_WR_RDMA_WRITE => (Opcode::Write, rdma.rkey, rdma.remote_addr, [0; 2]),
        IBV_WR_RDMA_READ => (Opcode::Read, rdma.rkey, rdma.remote_addr, [0; 2]),
        IBV_WR_ATOMIC_FETCH_AND_ADD => {
            (Opcode::Add, atomic.rkey, atomic.remote_addr, [atomic.compare_add, 0])
        }
        IBV_WR_ATOMIC_CMP_AND_SWP => (
            Opcode::CompareSwap,
            atomic.rkey,
            atomic.remote_addr,
            [atomic.swap, atomic.compare_add],
        ),
        other => return Err(refusal!(EINVAL, "the opcode {other} is not supported")),
    };
    let count = request.num_sge;
    require!(count.cast_unsigned() <= limits.cap.max_send_sge, "num_sge is {count}");
    if count > 0 {
        let ibv_sge { addr, length, lkey } = *request.sg_list;
        work.local = Span { key: lkey, address: addr, bytes: length };
    }
    let Span { address, bytes, .. } = work.local;
    if flags & IBV_SEND_INLINE != 0 && bytes > 0 {
        require!(work.opcode == Opcode::Write, "only a write can be inline");
        require!(ENOMEM: bytes <= limits.cap.max_inline_data, "{bytes} bytes cannot be inline");
        let mut data = vec![0; bytes as usize];
        warpwire_simt::racy::copy(data.as_mut_ptr(), address as *const u8, data.len());
        work.inline = Some(data);
    }
    Ok(work)
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    let (shared, limits) = behind(qp);
    let posted = shared.call(|state| {
        let qp = state.qp((*qp).qp_num);
        require!(matches!(qp.stage, Stage::Rts | Stage::Error), "a post in {:?}", qp.stage);
        while let Some(request) = next.as_ref() {
            let taken = qp.next_serial() - qp.polled.load(Relaxed);
            require!(ENOMEM: taken < limits.cap.max_send_wr.into(), "the send queue is full");
            qp.works.push_back(translate(request, limits)?);
            next = request.next;
        }
        Ok(())
    });
    status(posted.inspect_err(|_| refused.write(next)))
}

pub(super) unsafe extern "C" fn post_recv(
    _: *mut ibv_qp,
    request: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    refused.write(request);
    refusal!(EOPNOTSUPP, "the software NIC has only one-sided operations").report()
}
