//! Completion queues and RC queue pairs.

use std::io;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::time::Duration;

use warpwire_abi::AtomicUpdate;
use warpwire_rdma::{Address, Nic, done, entry, made, sys};
use warpwire_task::clock::Instant;

use super::request::{Keyed, Request, Verb};
use crate::transport::atomic_at;

/// The most requests that are posted with one call, and completions that are taken with one.
pub(super) const CHAIN: usize = 64;

pub(super) struct Completions {
    queue: NonNull<sys::ibv_cq>,
    nic: Arc<Nic>,
    /// The index of that among the rank's ports.
    port: usize,
    /// Whether its queue pairs let their writes land in any order.
    out_of_order: bool,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Completions {}
// SAFETY: as above.
unsafe impl Sync for Completions {}

impl Completions {
    pub(super) fn new(
        nics: &[Arc<Nic>],
        (port, out_of_order): (usize, bool),
        entries: usize,
    ) -> io::Result<Arc<Self>> {
        let nic = &nics[port];
        let create = entry!(nic.api(), ibv_create_cq)?;
        // SAFETY: the context is open.
        let queue = unsafe { create(nic.context(), entries as i32, null_mut(), null_mut(), 0) };
        Ok(Arc::new(Self {
            queue: made("ibv_create_cq", queue)?,
            nic: nic.clone(),
            port,
            out_of_order,
        }))
    }

    /// Calls `each` with the id and the status of every completion that has come.
    #[inline]
    pub(super) fn poll(&self, mut each: impl FnMut(u64, u32)) -> io::Result<()> {
        let mut entries = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; CHAIN];
        loop {
            // SAFETY: the context is open, and there is room for that many.
            let count = unsafe {
                let poll = entry!((*self.nic.context()).ops, poll_cq)?;
                poll(self.queue.as_ptr(), CHAIN as i32, entries.as_mut_ptr().cast())
            };
            let count =
                usize::try_from(count).map_err(|_| io::Error::other("ibv_poll_cq failed"))?;
            for entry in entries[..count].iter().map(MaybeUninit::as_ptr) {
                // SAFETY: every completion has these two fields, even one of an error.
                unsafe { each((*entry).wr_id, (*entry).status) };
            }
            if count < CHAIN {
                return Ok(());
            }
        }
    }

    /// Sleeps until the first completion, and returns its status, or that of a timeout if none has come when it is `due`.
    pub(super) fn wait(&self, due: Instant) -> io::Result<u32> {
        let mut outcome = None;
        loop {
            self.poll(|_, status| outcome = outcome.or(Some(status)))?;
            match outcome {
                Some(status) => return Ok(status),
                None if due.remaining().is_zero() => return Ok(sys::IBV_WC_RESP_TIMEOUT_ERR),
                None => std::thread::sleep(Duration::from_micros(50)),
            }
        }
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        // SAFETY: its queue pairs held it, so they are gone.
        self.nic.api().ibv_destroy_cq.map(|destroy| unsafe { destroy(self.queue.as_ptr()) });
    }
}

/// The other end of a queue pair.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub(super) address: Address,
    pub(super) end: End,
    pub(super) class: Option<u8>,
    /// The exponent of the acknowledgement's timeout, and the retries, in place of the NIC's.
    pub(super) patience: Option<(u8, u8)>,
}

/// Names a queue pair among its rank's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct End {
    pub(super) port: u8,
    pub(super) number: u32,
}

pub(super) struct QueuePair {
    pair: NonNull<sys::ibv_qp>,
    completions: Arc<Completions>,
    /// The most requests that are posted and not known to be complete.
    pub(super) depth: usize,
    path: Option<Path>,
    /// The path's, in bytes.
    pub(super) mtu: u32,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// `completions` has room for `depth` more entries, since an error completes every request.
    pub(super) fn new(completions: &Arc<Completions>, depth: usize) -> io::Result<Self> {
        let (nic, queue) = (&completions.nic, completions.queue.as_ptr());
        let cap = sys::ibv_qp_cap {
            max_send_wr: depth as u32,
            max_send_sge: 1,
            max_inline_data: 8,
            ..Default::default()
        };
        let (send_cq, recv_cq, qp_type) = (queue, queue, sys::IBV_QPT_RC);
        let pair = if completions.out_of_order {
            let (pd, comp_mask) = (nic.domain(), sys::IBV_QP_INIT_ATTR_PD);
            let mut wishes = sys::ibv_qp_init_attr_ex {
                send_cq,
                recv_cq,
                cap,
                qp_type,
                comp_mask,
                pd,
                ..Default::default()
            };
            let mut flags = sys::mlx5dv_qp_init_attr {
                comp_mask: sys::MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into(),
                create_flags: sys::MLX5DV_QP_CREATE_OOO_DP,
                ..Default::default()
            };
            let create = entry!(nic.api(), mlx5dv_create_qp)?;
            // SAFETY: the domain and the completion queue outlive it.
            made("mlx5dv_create_qp", unsafe {
                create(nic.context(), &raw mut wishes, &raw mut flags)
            })
        } else {
            let mut wishes =
                sys::ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, ..Default::default() };
            // SAFETY: as above.
            made("ibv_create_qp", unsafe {
                entry!(nic.api(), ibv_create_qp)?(nic.domain(), &raw mut wishes)
            })
        };
        let (pair, completions) = (pair?, completions.clone());
        Ok(Self { pair, completions, depth, path: None, mtu: 0 })
    }

    pub(super) fn nic(&self) -> &Nic {
        &self.completions.nic
    }

    pub(super) fn port(&self) -> usize {
        self.completions.port
    }

    pub(super) fn end(&self) -> End {
        // SAFETY: the queue pair exists.
        End { port: self.port() as u8, number: unsafe { self.pair.as_ref() }.qp_num }
    }

    /// The other end, once it has been connected.
    pub(super) fn other_end(&self) -> Option<End> {
        self.path.map(|path| path.end)
    }

    /// After a reset: takes a new queue pair, at the port of `completions`.
    pub(super) fn move_to(&mut self, completions: &Arc<Completions>) -> io::Result<()> {
        let mut moved = Self::new(completions, self.depth)?;
        (moved.path, moved.mtu) = (self.path, self.mtu);
        *self = moved;
        Ok(())
    }

    /// After a reset: notes that the other end has moved.
    pub(super) fn follow(&mut self, address: Address, end: End) {
        self.path = self.path.map(|path| Path { address, end, ..path });
    }

    fn enter(&self, state: u32, mask: u32, attributes: sys::ibv_qp_attr) -> io::Result<()> {
        let mut attributes = sys::ibv_qp_attr { qp_state: state, ..attributes };
        let (modify, mask) = (entry!(self.nic().api(), ibv_modify_qp)?, sys::IBV_QP_STATE | mask);
        // SAFETY: the queue pair exists.
        done("ibv_modify_qp", unsafe {
            modify(self.pair.as_ptr(), &raw mut attributes, mask as i32)
        })
    }

    /// Takes it from its first state to the one in which it sends. `ours` and `theirs` are the
    /// first PSNs of the two ends.
    pub(super) fn connect(&mut self, path: Path, ours: u32, theirs: u32) -> io::Result<()> {
        let mtu = self.nic().mtu_to(&path.address);
        (self.path, self.mtu) = (Some(path), 128 << mtu);
        let nic = self.nic();
        let (timeout, retry_cnt) =
            path.patience.unwrap_or((nic.tuning.ack_timeout, nic.tuning.retries));
        let all = sys::ibv_qp_attr {
            port_num: nic.port.number,
            pkey_index: nic.partition_index,
            qp_access_flags: sys::IBV_ACCESS_REMOTE_WRITE
                | sys::IBV_ACCESS_REMOTE_READ
                | sys::IBV_ACCESS_REMOTE_ATOMIC,
            ah_attr: nic.path_to(&path.address, path.class),
            path_mtu: mtu.into(),
            dest_qp_num: path.end.number,
            rq_psn: theirs,
            max_dest_rd_atomic: nic.tuning.max_dest_rd_atomic,
            sq_psn: ours,
            timeout,
            retry_cnt,
            max_rd_atomic: nic.reads_to(&path.address),
            ..Default::default()
        };
        let port = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        let peer = sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN;
        let responder =
            sys::IBV_QP_RQ_PSN | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER;
        let retries = sys::IBV_QP_TIMEOUT | sys::IBV_QP_RETRY_CNT | sys::IBV_QP_RNR_RETRY;
        let requester = sys::IBV_QP_SQ_PSN | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(sys::IBV_QPS_INIT, port, all)?;
        self.enter(sys::IBV_QPS_RTR, peer | responder, all)?;
        self.enter(sys::IBV_QPS_RTS, retries | requester, all)
    }

    /// Connects it again after a [`reset`](Self::reset). If that fails, it can be tried again.
    pub(super) fn reconnect(&mut self, ours: u32, theirs: u32) -> io::Result<()> {
        let path = self.path.filter(|_| self.nic().is_up());
        let path = path.ok_or_else(|| io::Error::other("the port is down"))?;
        self.connect(path, ours, theirs).inspect_err(|_| self.reset())
    }

    /// Stops both directions. Should that fail, so does [`expected_psn`](Self::expected_psn).
    pub(super) fn halt(&self) {
        let _ = self.enter(sys::IBV_QPS_ERR, 0, Default::default());
    }

    /// Drops all its requests. It fails only on a device that is lost, and so touches no memory.
    pub(super) fn reset(&self) {
        let _ = self.enter(sys::IBV_QPS_RESET, 0, Default::default());
    }

    /// After a halt: the PSN of the first packet that it has not executed.
    pub(super) fn expected_psn(&self) -> io::Result<u32> {
        let (mut state, mut wishes) =
            (sys::ibv_qp_attr::default(), sys::ibv_qp_init_attr::default());
        let (query, mask) =
            (entry!(self.nic().api(), ibv_query_qp)?, sys::IBV_QP_STATE | sys::IBV_QP_RQ_PSN);
        // SAFETY: the queue pair exists.
        done("ibv_query_qp", unsafe {
            query(self.pair.as_ptr(), &raw mut state, mask as i32, &raw mut wishes)
        })?;
        let halted = state.qp_state == sys::IBV_QPS_ERR;
        halted
            .then_some(state.rq_psn & 0xff_ffff)
            .ok_or_else(|| io::Error::other("it has not halted"))
    }

    /// Posts 1 to [`CHAIN`] requests, and asks for a completion of the last. They are numbered in the
    /// low half of their ids, up to `last_id`. Adds leave their results in `sink`.
    ///
    /// # Safety
    /// Their local memory stays valid until they complete, or until a reset.
    #[inline]
    pub(super) unsafe fn post<'a>(
        &self,
        requests: impl ExactSizeIterator<Item = &'a Request>,
        last_id: u64,
        sink: Keyed,
    ) -> io::Result<()> {
        let mut chain =
            [const { MaybeUninit::<(sys::ibv_send_wr, sys::ibv_sge)>::uninit() }; CHAIN];
        let (first, count) =
            (chain.as_mut_ptr().cast::<(sys::ibv_send_wr, sys::ibv_sge)>(), requests.len());
        assert!((1..=CHAIN).contains(&count));
        let (here, there) = (self.port(), self.path.map_or(0, |path| usize::from(path.end.port)));
        for (index, Request { verb, remote, bytes, .. }) in requests.enumerate() {
            let update = match *verb {
                Verb::Add(value) => Some(AtomicUpdate::Add(value)),
                Verb::Load(_) => Some(AtomicUpdate::Add(0)),
                // SAFETY: the caller guarantees the request's memory, which the NIC knows by the CPU's address.
                Verb::Atomic(staged) => Some(unsafe { atomic_at(staged.address) }),
                _ => None,
            };
            let (opcode, local, mut send_flags) = match verb {
                Verb::Write(from) => (sys::IBV_WR_RDMA_WRITE, *from, 0),
                Verb::Inline(value) => {
                    let from = Keyed { address: std::ptr::from_ref(value) as u64, ..sink };
                    (sys::IBV_WR_RDMA_WRITE, from, sys::IBV_SEND_INLINE)
                }
                Verb::Read(to) => (sys::IBV_WR_RDMA_READ, *to, 0),
                Verb::Confirm => (sys::IBV_WR_RDMA_READ, sink, 0),
                Verb::Add(_) => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, sink, 0),
                Verb::Atomic(to) | Verb::Load(to) => match update {
                    Some(AtomicUpdate::Add(_)) => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, *to, 0),
                    Some(AtomicUpdate::CompareSwap(..)) => (sys::IBV_WR_ATOMIC_CMP_AND_SWP, *to, 0),
                    _ => return Err(io::Error::other("a NIC has no swap")),
                },
            };
            let behind = count - 1 - index;
            if behind == 0 {
                send_flags |= sys::IBV_SEND_SIGNALED;
            }
            let wr_id =
                last_id >> 32 << 32 | u64::from((last_id as u32).wrapping_sub(behind as u32));
            // SAFETY: this entry and, unless it is the last, the next lie in `chain`.
            unsafe {
                let at = first.add(index);
                let (next, sg_list) = (
                    if behind > 0 { &raw mut (*at.add(1)).0 } else { null_mut() },
                    &raw mut (*at).1,
                );
                let mut request = sys::ibv_send_wr {
                    wr_id,
                    next,
                    sg_list,
                    num_sge: 1,
                    opcode,
                    send_flags,
                    ..Default::default()
                };
                let (target, address, key) = (&mut request.wr, remote.address, remote.keys[there]);
                match update {
                    Some(update) => {
                        let atomic = &mut target.atomic;
                        (atomic.remote_addr, atomic.rkey) = (address, key);
                        (atomic.compare_add, atomic.swap) = match update {
                            AtomicUpdate::CompareSwap(expected, value) => (expected, value),
                            AtomicUpdate::Add(value) | AtomicUpdate::Swap(value) => (value, 0),
                        };
                    }
                    None => (target.rdma.remote_addr, target.rdma.rkey) = (address, key),
                }
                at.write((
                    request,
                    sys::ibv_sge { addr: local.address, length: *bytes, lkey: local.keys[here] },
                ));
            }
        }
        // SAFETY: the chain is whole, and the caller guarantees that the requests' local memory stays valid
        // until they complete.
        done("ibv_post_send", unsafe {
            let post = entry!((*self.nic().context()).ops, post_send)?;
            post(self.pair.as_ptr(), &raw mut (*first).0, &mut null_mut())
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the queue pair is ours.
        self.nic().api().ibv_destroy_qp.map(|destroy| unsafe { destroy(self.pair.as_ptr()) });
    }
}

/// In place of a completion's status: the two ends could not agree on what has landed.
pub(super) const UNSETTLED: u32 = u32::MAX;

/// A completion's status, in words.
pub(super) fn explain(status: u32) -> String {
    let words = match status {
        UNSETTLED => return "its NIC does not tell which requests it had executed".into(),
        sys::IBV_WC_RETRY_EXC_ERR | sys::IBV_WC_RESP_TIMEOUT_ERR => "no acknowledgement came",
        sys::IBV_WC_WR_FLUSH_ERR | sys::IBV_WC_LOC_QP_OP_ERR => "the queue pair stopped",
        sys::IBV_WC_LOC_LEN_ERR => "a request was too long",
        sys::IBV_WC_LOC_PROT_ERR | sys::IBV_WC_LOC_ACCESS_ERR => {
            "the sender's memory was not accessible"
        }
        sys::IBV_WC_REM_ACCESS_ERR => "the target's memory was not accessible",
        sys::IBV_WC_REM_INV_REQ_ERR => "the target found a request invalid",
        sys::IBV_WC_REM_OP_ERR | sys::IBV_WC_REM_ABORT_ERR => {
            "the target could not carry out a request"
        }
        sys::IBV_WC_BAD_RESP_ERR => "the target's answer made no sense",
        _ => "the device failed",
    };
    format!("{words}, status {status}")
}
