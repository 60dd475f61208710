//! Queue pairs of plain verbs.

use warpwire_rdma::Address;
use warpwire_rdma::sys::*;

use super::{Node, PSN, call, eventually};

/// A queue pair of plain verbs, with its own CQ.
pub(crate) struct Pair<'a> {
    pub(crate) node: &'a Node,
    pub(crate) qp: *mut ibv_qp,
    pub(crate) cq: *mut ibv_cq,
}

#[derive(Clone, Copy)]
pub(crate) struct Post {
    pub(crate) opcode: ibv_wr_opcode,
    pub(crate) flags: u32,
    pub(crate) local: ibv_sge,
    pub(crate) remote: u64,
    pub(crate) rkey: u32,
}

impl<'a> Pair<'a> {
    pub(crate) const DEPTH: u32 = 64;
    pub(crate) const ADDEND: u64 = 3;

    pub(crate) fn new(node: &'a Node) -> Self {
        let null = std::ptr::null_mut();
        let cq = call!(ibv_create_cq(node.nic.context(), Self::DEPTH as i32, null, null.cast(), 0));
        let cap = ibv_qp_cap {
            max_send_wr: Self::DEPTH,
            max_send_sge: 1,
            max_inline_data: 8,
            ..Default::default()
        };
        let mut wish = ibv_qp_init_attr {
            send_cq: cq,
            recv_cq: cq,
            cap,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        Self { node, qp: call!(ibv_create_qp(node.nic.domain(), &raw mut wish)), cq }
    }

    pub(crate) fn connected(a: &'a Node, b: &'a Node) -> (Self, Self) {
        Self::connected_but(a, b, |_| {})
    }

    /// `change` alters the attributes of the second.
    pub(crate) fn connected_but(
        a: &'a Node,
        b: &'a Node,
        change: fn(&mut ibv_qp_attr),
    ) -> (Self, Self) {
        let (first, second) = (Self::new(a), Self::new(b));
        first.connect(&b.nic.address, second.number(), |_| {});
        second.connect(&a.nic.address, first.number(), change);
        (first, second)
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: it is live.
        unsafe { (*self.qp).qp_num }
    }

    pub(crate) fn modify(&self, mut to: ibv_qp_attr, qp_state: ibv_qp_state, mask: u32) -> i32 {
        to.qp_state = qp_state;
        call!(ibv_modify_qp(self.qp, &raw mut to, (mask | IBV_QP_STATE) as i32))
    }

    pub(crate) fn attributes(&self, peer: &Address, dest_qp_num: u32) -> ibv_qp_attr {
        ibv_qp_attr {
            port_num: 1,
            qp_access_flags: IBV_ACCESS_REMOTE_READ
                | IBV_ACCESS_REMOTE_WRITE
                | IBV_ACCESS_REMOTE_ATOMIC,
            ah_attr: self.node.nic.path_to(peer, Some(106)),
            path_mtu: IBV_MTU_1024,
            dest_qp_num,
            rq_psn: PSN,
            sq_psn: PSN,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            timeout: 24,
            ..Default::default()
        }
    }

    pub(crate) const STEPS: [(ibv_qp_state, u32); 3] = [
        (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
        (
            IBV_QPS_RTR,
            IBV_QP_AV
                | IBV_QP_PATH_MTU
                | IBV_QP_DEST_QPN
                | IBV_QP_RQ_PSN
                | IBV_QP_MAX_DEST_RD_ATOMIC
                | IBV_QP_MIN_RNR_TIMER,
        ),
        (
            IBV_QPS_RTS,
            IBV_QP_TIMEOUT
                | IBV_QP_RETRY_CNT
                | IBV_QP_RNR_RETRY
                | IBV_QP_SQ_PSN
                | IBV_QP_MAX_QP_RD_ATOMIC,
        ),
    ];

    pub(crate) fn connect(&self, peer: &Address, number: u32, change: fn(&mut ibv_qp_attr)) {
        let mut to = self.attributes(peer, number);
        change(&mut to);
        for (state, mask) in [(IBV_QPS_RESET, 0)].into_iter().chain(Self::STEPS) {
            assert_eq!(
                self.modify(to, state, mask),
                0,
                "{:?}",
                warpwire_rdma::PROVIDERS_REASON.take()
            );
        }
    }

    pub(crate) fn query(&self) -> ibv_qp_attr {
        let (mut now, mut initial) = Default::default();
        assert_eq!(call!(ibv_query_qp(self.qp, &raw mut now, -1, &raw mut initial)), 0);
        now
    }

    /// A signalled request between the same offset of both windows.
    pub(crate) fn request(
        &self,
        opcode: ibv_wr_opcode,
        peer: &Node,
        offset: u64,
        length: u32,
    ) -> Post {
        let local = ibv_sge { addr: offset, length, lkey: self.node.region.local_key() };
        Post {
            opcode,
            flags: IBV_SEND_SIGNALED,
            local,
            remote: offset,
            rkey: peer.region.remote_key(),
        }
    }

    /// Posts one chain, in which each `wr_id` is its position.
    pub(crate) fn post(&self, posts: &[Post]) -> i32 {
        let mut locals: Vec<_> = posts.iter().map(|post| post.local).collect();
        let mut chain = vec![ibv_send_wr::default(); posts.len()];
        let (first, mut refused) = (chain.as_mut_ptr(), std::ptr::null_mut());
        for (index, post) in posts.iter().enumerate() {
            let mut request = ibv_send_wr {
                wr_id: index as u64,
                sg_list: locals.as_mut_ptr().wrapping_add(index),
                num_sge: 1,
                opcode: post.opcode,
                send_flags: post.flags,
                ..Default::default()
            };
            (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (post.remote, post.rkey);
            if post.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD {
                (request.wr.atomic.compare_add, request.wr.atomic.rkey) = (Self::ADDEND, post.rkey);
            }
            if index + 1 < posts.len() {
                request.next = first.wrapping_add(index + 1);
            }
            // SAFETY: the chain has room for each.
            unsafe { first.add(index).write(request) };
        }
        // SAFETY: the queue pair is live, and so is the chain.
        unsafe {
            (*self.node.nic.context()).ops.post_send.unwrap()(self.qp, first, &raw mut refused)
        }
    }

    pub(crate) fn poll(&self) -> Result<Option<ibv_wc>, i32> {
        let mut completion = ibv_wc::default();
        // SAFETY: the CQ is live.
        match unsafe {
            (*self.node.nic.context()).ops.poll_cq.unwrap()(self.cq, 1, &raw mut completion)
        } {
            error @ ..0 => Err(error),
            count => Ok((count == 1).then_some(completion)),
        }
    }

    /// Posts signalled requests, and returns how each ended.
    pub(crate) fn run(&self, posts: &[Post]) -> Vec<ibv_wc_status> {
        assert_eq!(self.post(posts), 0, "{:?}", warpwire_rdma::PROVIDERS_REASON.take());
        let status = |index| {
            let completion = eventually(|| self.poll().unwrap());
            assert_eq!((completion.wr_id, completion.qp_num), (index, self.number()));
            completion.status
        };
        (0..posts.len() as u64).map(status).collect()
    }
}

impl Drop for Pair<'_> {
    fn drop(&mut self) {
        assert_eq!([call!(ibv_destroy_qp(self.qp)), call!(ibv_destroy_cq(self.cq))], [0, 0]);
    }
}
