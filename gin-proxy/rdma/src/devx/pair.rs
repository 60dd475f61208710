//! A reliable queue pair with its completion queue. It sends, and its peer needs no receive queue.

use std::io;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use warpwire_abi::mlx5::MAX_MESSAGE_BYTES;

use super::fields::*;
use super::{Command, Object, Uar, Umem};
use crate::{Address, Nic, done, entry, made, sys};

const NO_RECEIVE_QUEUE: u8 = 3;
const DEFAULT_TIMESTAMPS: u8 = 1;
const MIGRATED: u8 = 3;
/// InfiniBand's own atomics, of 8 bytes.
const STANDARD_ATOMICS: u8 = 1;
/// In `opt_param_mask`: the command sets remote reads, atomics and writes.
const ACCESS_OPTIONS: u8 = 0b1110;
/// RoCE v2's source ports are this and above.
const FIRST_UDP_PORT: u32 = 0xc000;

/// Where a queue pair's parts go.
pub struct Rings {
    /// Slots in each ring: a power of two.
    pub depth: u32,
    /// Holds both rings.
    pub memory: Arc<Umem>,
    /// The offset of the requests, on a page.
    pub requests: u64,
    /// The offset of the completions, on a page. They are marked invalid.
    pub completions: u64,
    /// Holds both doorbell records.
    pub records: Arc<Umem>,
    /// The offset of [`Self::RECORDS_BYTES`] zeroed bytes, which start with the queue pair's record.
    pub record: u64,
    /// The doorbell.
    pub uar: Arc<Uar>,
}

impl Rings {
    /// A cache line for each record.
    pub const RECORDS_BYTES: u64 = 128;
}

/// What the other end needs to know of a queue pair.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Endpoint {
    /// Its number.
    pub number: u32,
    /// The sequence number of its first packet.
    first_packet: u32,
}

/// A queue pair. Once it is dropped, the NIC touches its rings no more.
pub struct QueuePair {
    pair: Object,
    _completions: Object,
    _rings: Rings,
    /// For its peer.
    pub endpoint: Endpoint,
}

impl QueuePair {
    /// Makes one, and takes it to the INIT state.
    pub fn new(nic: &Arc<Nic>, rings: Rings) -> io::Result<Self> {
        // Kernels never tell the NIC how far they have read: a slot is reused only after its completion.
        let completions = Command::new("CREATE_CQ", 0x400)
            .with(CQ_IGNORE_OVERRUN, true)
            .with(CQ_LOG_SIZE, rings.depth.ilog2())
            .with(CQ_UAR, rings.uar.page())
            .with(CQ_EVENT_QUEUE, event_queue(nic)?)
            .with(CQ_RING_VALID, true)
            .with(CQ_RING_UMEM, rings.memory.id())
            .with(CQ_RING_OFFSET, rings.completions)
            .with(CQ_RECORD_VALID, true)
            .with(CQ_RECORD_UMEM, rings.records.id())
            .with(CQ_RECORD_OFFSET, rings.record + Rings::RECORDS_BYTES / 2)
            .create(nic, NEW_CQ)?;
        let pair = Command::new("CREATE_QP", 0x500)
            .with(DOMAIN, domain_number(nic)?)
            .with(QP_UAR, rings.uar.page())
            .with(SEND_CQ, completions.number)
            .with(LOG_SQ_SIZE, rings.depth.ilog2())
            .with(RQ_TYPE, NO_RECEIVE_QUEUE)
            .with(QP_RING_VALID, true)
            .with(QP_RING_UMEM, rings.memory.id())
            .with(QP_RING_OFFSET, rings.requests)
            .with(QP_RECORD_VALID, true)
            .with(QP_RECORD_UMEM, rings.records.id())
            .with(QP_RECORD_OFFSET, rings.record);
        // A NIC with only a real-time clock refuses the oldest format, and an old NIC all others.
        let pair = pair.clone().create(nic, NEW_QP).or_else(|first| {
            pair.with(TIMESTAMPS, DEFAULT_TIMESTAMPS).create(nic, NEW_QP).map_err(|_| first)
        })?;
        let init = Command::new("RST2INIT_QP", 0x502)
            .with(QP, pair.number)
            .with(PORT, nic.port.number)
            .with(PARTITION, nic.partition_index);
        with_access(init.with(MIGRATION, MIGRATED)).modify(&pair)?;
        // So that a late packet of an earlier pair with this number is not taken for ours.
        let endpoint = Endpoint { number: pair.number, first_packet: fastrand::u32(..1 << 24) };
        Ok(Self { pair, _completions: completions, _rings: rings, endpoint })
    }

    /// Takes it through RTR to RTS. It must not send until its peer has done the same.
    pub fn connect(&self, peer: &Address, theirs: Endpoint, class: Option<u8>) -> io::Result<()> {
        let (nic, number) = (&self.pair.nic, self.pair.number);
        let receive = Command::new("INIT2RTR_QP", 0x503)
            .with(QP, number)
            .with(OPTIONS, ACCESS_OPTIONS)
            .with(MTU, nic.mtu_to(peer))
            .with(LOG_MAX_MESSAGE, MAX_MESSAGE_BYTES.ilog2())
            .with(REMOTE_QP, theirs.number)
            .with(RECEIVE_PSN, theirs.first_packet)
            .with(RNR_TIMER, 12_u8)
            .with(LOG_READS_ANSWERED, nic.tuning.max_dest_rd_atomic.ilog2())
            .with(PORT, nic.port.number);
        let flow = number.wrapping_mul(0x9e37) ^ theirs.number;
        with_path(with_access(receive), nic, peer, class, flow)?.modify(&self.pair)?;
        Command::new("RTR2RTS_QP", 0x504)
            .with(QP, number)
            .with(SEND_PSN, self.endpoint.first_packet)
            .with(ACK_TIMEOUT, nic.tuning.ack_timeout)
            .with(RETRIES, nic.tuning.retries)
            .with(RNR_RETRIES, nic.tuning.retries)
            .with(LOG_READS_SENT, nic.reads_to(peer).ilog2())
            .modify(&self.pair)
    }

    /// Stops it for good. Its requests complete as flushed, now and later.
    pub fn halt(&self) -> io::Result<()> {
        Command::new("2ERR_QP", 0x507).with(QP, self.pair.number).modify_briefly(&self.pair)
    }
}

fn with_access(command: Command) -> Command {
    let command = command.with(REMOTE_READS, true).with(REMOTE_WRITES, true);
    command.with(REMOTE_ATOMICS, true).with(ATOMIC_MODE, STANDARD_ATOMICS)
}

/// Switches spread RoCE's queue pairs over their links by `flow`.
fn with_path(
    command: Command,
    nic: &Nic,
    peer: &Address,
    class: Option<u8>,
    flow: u32,
) -> io::Result<Command> {
    let path = nic.path_to(peer, class);
    let traffic_class = path.grh.traffic_class;
    let command = match path.is_global {
        0 => command,
        _ => command
            .with(REMOTE_GID, u128::from_be_bytes(peer.gid))
            .with(GID_INDEX, path.grh.sgid_index)
            .with(HOP_LIMIT, path.grh.hop_limit),
    };
    if nic.address.ethernet == 0 {
        let command = command.with(REMOTE_LID, path.dlid).with(SERVICE_LEVEL, path.sl);
        return Ok(command.with(GLOBAL, path.is_global).with(TRAFFIC_CLASS, traffic_class));
    }
    let [a, b, low @ ..] = next_hop(nic, path)?;
    Ok(command
        .with(MAC_HIGH, u16::from_be_bytes([a, b]))
        .with(MAC_LOW, u32::from_be_bytes(low))
        .with(PRIORITY, path.sl & 7)
        .with(DSCP, traffic_class >> 2)
        .with(UDP_PORT, FIRST_UDP_PORT | flow & 0x3fff))
}

/// The MAC address that the kernel resolves for an address handle.
fn next_hop(nic: &Nic, mut path: sys::ibv_ah_attr) -> io::Result<[u8; 6]> {
    let (api, mut found, mut object) =
        (nic.api(), sys::mlx5dv_ah::default(), sys::mlx5dv_obj::default());
    let (create, destroy) = (entry!(api, ibv_create_ah)?, entry!(api, ibv_destroy_ah)?);
    let describe = entry!(api, mlx5dv_init_obj)?;
    // SAFETY: the domain is live, and the handle's vector is read before the handle is destroyed.
    unsafe {
        let handle = made("ibv_create_ah", create(nic.domain(), &raw mut path))?.as_ptr();
        (object.ah.in_, object.ah.out) = (handle, &raw mut found);
        let described =
            done("mlx5dv_init_obj", describe(&raw mut object, sys::MLX5DV_OBJ_AH.into()));
        let mac = described.map(|()| (*found.av).rmac);
        destroy(handle);
        mac
    }
}

fn domain_number(nic: &Nic) -> io::Result<u32> {
    let (mut found, mut object) = (sys::mlx5dv_pd::default(), sys::mlx5dv_obj::default());
    (object.pd.in_, object.pd.out) = (nic.domain(), &raw mut found);
    // SAFETY: the domain is live.
    let status =
        unsafe { entry!(nic.api(), mlx5dv_init_obj)?(&raw mut object, sys::MLX5DV_OBJ_PD.into()) };
    done("mlx5dv_init_obj", status).map(|()| found.pdn)
}

/// A completion queue has to name one, though it is never armed.
fn event_queue(nic: &Nic) -> io::Result<u32> {
    let mut number = 0;
    // SAFETY: the context is open.
    let status =
        unsafe { entry!(nic.api(), mlx5dv_devx_query_eqn)?(nic.context(), 0, &raw mut number) };
    done("mlx5dv_devx_query_eqn", status).map(|()| number)
}
