//! NICs, memory and both kinds of queue pair. Requests are written here by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
use warpwire_proxy::rdma::devx::{QueuePair, Rings, Uar, Umem};
use warpwire_proxy::rdma::{Address, Choice, MemoryRegion, Nic, Ordering, Source, Tuning};
use warpwire_proxy::softnic;
use warpwire_proxy::sys::*;

pub(crate) const ROCE: &str = "softnic0";
pub(crate) const INFINIBAND: &str = "softnic1";
pub(crate) const PSN: u32 = 0xff_fffe;

/// Calls a function of the table.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the tests pass live objects, and memory that outlives them.
        unsafe { warpwire_proxy::softnic::api().$name.unwrap()($($argument),*) }
    };
}
pub(crate) use call;

pub(crate) fn eventually<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_micros(20));
    }
}

pub(crate) struct Pages(Arc<MmapRaw>);

impl Pages {
    pub(crate) fn new(bytes: usize) -> Self {
        Self(Arc::new(MmapOptions::new().len(bytes).no_reserve_swap().map_anon().unwrap().into()))
    }

    /// They are never unmapped, so their addresses are never used again.
    pub(crate) fn kept(bytes: usize) -> Self {
        let pages = Self::new(bytes);
        std::mem::forget(pages.0.clone());
        pages
    }

    pub(crate) fn address(&self) -> u64 {
        self.0.as_ptr() as u64
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn put(&self, offset: usize, data: &[u8]) {
        assert!(offset + data.len() <= self.len());
        // SAFETY: the range was just checked.
        unsafe { self.0.as_mut_ptr().add(offset).copy_from(data.as_ptr(), data.len()) }
    }

    pub(crate) fn get(&self, offset: usize, bytes: usize) -> Vec<u8> {
        assert!(offset + bytes <= self.len());
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().add(offset), bytes).to_vec() }
    }

    pub(crate) fn word(&self, offset: usize) -> u64 {
        bytemuck::pod_read_unaligned(&self.get(offset, 8))
    }

    fn atomic(&self, offset: usize) -> &AtomicU32 {
        assert!(offset + 4 <= self.len() && offset.is_multiple_of(4));
        // SAFETY: as above.
        unsafe { AtomicU32::from_ptr(self.0.as_mut_ptr().add(offset).cast()) }
    }
}

/// A NIC with one registered window, at iova 0.
pub(crate) struct Node {
    pub(crate) region: MemoryRegion,
    pub(crate) nic: Arc<Nic>,
    pub(crate) control: softnic::Nic,
    pub(crate) window: Pages,
}

pub(crate) fn open(api: &Api, device: &str, options: &str) -> (Arc<Nic>, softnic::Nic) {
    let choice = Choice { filter: device.parse().unwrap(), devx: true, ..Choice::default() };
    let tuning = Tuning {
        max_rd_atomic: 4,
        max_dest_rd_atomic: 4,
        ack_timeout: 24,
        retries: 6,
        service_level: 3,
    };
    let (nic, mut controls) =
        softnic::with(options.parse().unwrap(), || Nic::open(api, &choice, tuning).unwrap());
    assert_eq!(controls.len(), 1);
    (nic, controls.remove(0))
}

pub(crate) fn register(
    nic: &Arc<Nic>,
    pages: &Pages,
    ordering: Ordering,
) -> std::io::Result<MemoryRegion> {
    // SAFETY: the tests drop regions before their pages.
    unsafe {
        MemoryRegion::new(nic, Source::Address(pages.address()), 0..pages.len() as u64, ordering)
    }
}

impl Node {
    pub(crate) fn new(device: &str, options: &str) -> Self {
        Self::on(open(softnic::api(), device, options), Pages::new(4 << 20))
    }

    pub(crate) fn on((nic, control): (Arc<Nic>, softnic::Nic), window: Pages) -> Self {
        Self { region: register(&nic, &window, Ordering::Strict).unwrap(), nic, control, window }
    }

    pub(crate) fn said(&self, words: &str) {
        let errors = self.control.errors();
        assert!(errors.iter().any(|error| error.contains(words)), "no `{words}` in {errors:?}");
    }
}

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
            ah_attr: self.node.nic.path_to(peer, 106),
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
            assert_eq!(self.modify(to, state, mask), 0, "{:?}", softnic::last_refusal());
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
        assert_eq!(self.post(posts), 0, "{:?}", softnic::last_refusal());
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

pub(crate) type Slot = [u8; 64];
pub(crate) const NOP: u8 = 0x00;
pub(crate) const WRITE: u8 = 0x08;
pub(crate) const READ: u8 = 0x10;
pub(crate) const ADD: u8 = 0x12;
pub(crate) const DUMP: u8 = 0x23;
pub(crate) const FENCE: u8 = 0x40;

/// A DEVX queue pair. Its pages hold the requests, the completions and the records.
pub(crate) struct Queue<'a> {
    pub(crate) pair: QueuePair,
    uar: Arc<Uar>,
    pub(crate) pages: Pages,
    node: &'a Node,
    pub(crate) written: usize,
}

impl<'a> Queue<'a> {
    pub(crate) const DEPTH: usize = 64;
    pub(crate) const BYTES: usize = 3 * 4096;

    pub(crate) fn new(node: &'a Node, pages: Pages) -> std::io::Result<Self> {
        pages.put(4096, &[0xff; 4096]);
        // SAFETY: the pages are dropped after the queue pair.
        let memory =
            unsafe { Umem::new(&node.nic, Source::Address(pages.address()), Self::BYTES) }?;
        let (uar, records, depth) = (Uar::new(&node.nic)?, memory.clone(), Self::DEPTH as u32);
        let rings = Rings {
            depth,
            memory,
            requests: 0,
            completions: 4096,
            records,
            record: 8192,
            uar: uar.clone(),
        };
        Ok(Self { pair: QueuePair::new(&node.nic, rings)?, uar, pages, node, written: 0 })
    }

    pub(crate) fn connected(a: &'a Node, b: &'a Node) -> (Self, Self) {
        Self::connected_in(a, b, Pages::new)
    }

    pub(crate) fn connected_in(
        a: &'a Node,
        b: &'a Node,
        pages: fn(usize) -> Pages,
    ) -> (Self, Self) {
        let [first, second] = [a, b].map(|node| Self::new(node, pages(Self::BYTES)).unwrap());
        first.pair.connect(&b.nic.address, second.pair.endpoint, 106).unwrap();
        second.pair.connect(&a.nic.address, first.pair.endpoint, 106).unwrap();
        (first, second)
    }

    /// The next slot's request, between the same offset of both windows. An add adds 1.
    pub(crate) fn request(&self, opcode: u8, peer: &Node, offset: u64, bytes: u32) -> Slot {
        let wide = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let remote = [offset, wide(peer.region.remote_key(), 0)];
        let data = [wide(bytes, self.node.region.local_key()), offset];
        let segments: &[[u64; 2]] = match opcode {
            NOP => &[],
            DUMP => &[data],
            ADD => &[remote, [1, 0], data],
            _ => &[remote, data],
        };
        let index = (self.written as u32 & 0xffff) << 8 | u32::from(opcode);
        let control =
            [wide(index, self.pair.endpoint.number << 8 | (1 + segments.len() as u32)), 8 << 32];
        let mut words = control.iter().chain(segments.as_flattened());
        bytemuck::cast([0; 8].map(|_| words.next().map_or(0, |word| word.to_be())))
    }

    pub(crate) fn write(&mut self, slot: Slot) {
        self.pages.put(self.written % Self::DEPTH * 64, &slot);
        self.written += 1;
    }

    pub(crate) fn push(&mut self, opcode: u8, peer: &Node, offset: u64, bytes: u32) {
        self.write(self.request(opcode, peer, offset, bytes));
    }

    pub(crate) fn doorbell(&self, count: usize) -> [u8; 8] {
        let words = [(count as u32 & 0xffff) << 8, self.pair.endpoint.number << 8];
        bytemuck::cast(words.map(u32::to_be))
    }

    pub(crate) fn ring_with(&self, record: usize, doorbell: [u8; 8]) {
        self.pages.atomic(8192 + 4).store((record as u32 & 0xffff).to_be(), SeqCst);
        // SAFETY: the UAR is allocated.
        let register = unsafe { AtomicU64::from_ptr(self.uar.doorbell() as *mut u64) };
        register.store(u64::from_ne_bytes(doorbell), SeqCst);
    }

    pub(crate) fn ring(&self) {
        self.ring_with(self.written, self.doorbell(self.written));
    }

    /// The syndrome of a request that has completed, or 0.
    pub(crate) fn outcome(&self, position: usize) -> Option<u8> {
        let at = 4096 + position % Self::DEPTH * 64;
        let [high, low, _, op_own] = self.pages.atomic(at + 60).load(SeqCst).to_ne_bytes();
        if op_own >> 4 == 15 || usize::from(op_own & 1) != position / Self::DEPTH % 2 {
            return None;
        }
        let entry = self.pages.get(at, 60);
        assert_eq!(u16::from_be_bytes([high, low]), position as u16);
        assert_eq!(entry[57..], self.pair.endpoint.number.to_be_bytes()[1..]);
        assert!(matches!(op_own >> 4, 0 | 13));
        Some(if op_own >> 4 == 0 { 0 } else { entry[55] })
    }

    /// How the last `count` requests end.
    pub(crate) fn last(&self, count: usize) -> Vec<u8> {
        (self.written - count..self.written).map(|at| eventually(|| self.outcome(at))).collect()
    }
}

pub(crate) fn noise(bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(bytes as u64).fill(&mut data);
    data
}
