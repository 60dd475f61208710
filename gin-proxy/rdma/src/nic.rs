//! An open port of an RDMA device.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::{fmt, io};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use super::choice::{Choice, PartitionKey};
use super::device::{DeviceContext, DeviceList, unavailable};
use super::{Port, made};
use crate::entry;
use crate::sys::{self, Api};

/// How queue pairs behave.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The most reads and adds that a queue pair has in flight; at least one.
    pub max_rd_atomic: u8,
    /// The most that it answers at once; at least one.
    pub max_dest_rd_atomic: u8,
    /// A packet is sent again after 4.096 µs times two to the power of this.
    pub ack_timeout: u8,
    /// How often. Some devices take 7 to mean for ever.
    pub retries: u8,
    /// InfiniBand's service level. On RoCE, its low three bits are the Ethernet priority. It overrides a queue pair's class.
    pub service_level: Option<u8>,
    /// The traffic class of queue pairs that name none.
    pub traffic_class: u8,
}

/// What a peer needs to know of a port.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Address {
    /// Its global address.
    pub gid: [u8; 16],
    /// Its address within an InfiniBand subnet.
    pub lid: u16,
    /// Its `ibv_mtu`.
    pub mtu: u8,
    /// Its `max_dest_rd_atomic`.
    pub reads: u8,
    /// Whether it is RoCE.
    pub ethernet: u8,
    /// Whether it has to be reached by its GID.
    pub global: u8,
}

/// A port, with a protection domain.
pub struct Nic {
    domain: NonNull<sys::ibv_pd>,
    context: DeviceContext,
    /// Which it is.
    pub port: Port,
    /// Its partition, on InfiniBand.
    pub partition: Option<PartitionKey>,
    /// The index of that in its table.
    pub partition_index: u16,
    /// The index of the GID in `address`.
    pub gid_index: u8,
    /// What peers need to know.
    pub address: Address,
    /// What was asked for, within the device's limits.
    pub tuning: Tuning,
    /// The most bytes in one request.
    pub max_message_bytes: u32,
    /// The most requests in a send queue.
    pub max_depth: u32,
    pub(super) dedicated_uars: AtomicUsize,
    pub(super) reported: Mutex<Vec<&'static str>>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Nic {}
// SAFETY: as above.
unsafe impl Sync for Nic {}

impl Nic {
    /// Opens one of the [usable](Port::usable) ports.
    pub fn open(api: &Api, port: &Port, choice: &Choice, tuning: Tuning) -> io::Result<Arc<Self>> {
        let list = DeviceList::new(api)?;
        let found = list.devices()?.into_iter().find(|(_, name)| *name == port.device);
        let (device, _) = found.ok_or_else(|| unavailable(format!("{} is gone", port.device)))?;
        let context = DeviceContext::open(api, device, choice.devx)?;
        let (limits, state) = (context.limits()?, context.port(port.number)?);
        let (gid_index, gid) = context.gid(port.number, &state, choice.gid_index)?;
        let (partition_index, partition) =
            context.partition(port.number, &state, choice.partition)?;
        let within = |asked: u8, most: i32| asked.min(most.clamp(1, 255) as u8);
        let tuning = Tuning {
            max_rd_atomic: within(tuning.max_rd_atomic, limits.max_qp_init_rd_atom),
            max_dest_rd_atomic: within(tuning.max_dest_rd_atomic, limits.max_qp_rd_atom),
            ..tuning
        };
        let ethernet = port.ethernet;
        let address = Address {
            gid,
            lid: state.lid,
            mtu: state.active_mtu as u8,
            reads: tuning.max_dest_rd_atomic,
            ethernet: ethernet.into(),
            global: (ethernet || state.flags & sys::IBV_QPF_GRH_REQUIRED != 0).into(),
        };
        // SAFETY: the context is open.
        let domain =
            made("ibv_alloc_pd", unsafe { entry!(api, ibv_alloc_pd)?(context.1.as_ptr()) })?;
        let (max_message_bytes, max_depth) = (state.max_msg_sz, limits.max_qp_wr as u32);
        Ok(Arc::new(Self {
            domain,
            context,
            port: port.clone(),
            partition,
            partition_index,
            gid_index,
            address,
            tuning,
            max_message_bytes,
            max_depth,
            dedicated_uars: AtomicUsize::new(0),
            reported: Mutex::default(),
        }))
    }

    /// The functions that drive it.
    pub fn api(&self) -> &Api {
        &self.context.0
    }

    /// The device's context.
    pub fn context(&self) -> *mut sys::ibv_context {
        self.context.1.as_ptr()
    }

    /// The protection domain.
    pub fn domain(&self) -> *mut sys::ibv_pd {
        self.domain.as_ptr()
    }

    /// Whether the port is up just now.
    pub fn is_up(&self) -> bool {
        self.context.port(self.port.number).is_ok_and(|port| port.state == sys::IBV_PORT_ACTIVE)
    }

    /// The `ibv_mtu` that both ends can take.
    pub fn mtu_to(&self, peer: &Address) -> u8 {
        self.address.mtu.min(peer.mtu)
    }

    /// How many reads and adds can be in flight to `peer`.
    pub fn reads_to(&self, peer: &Address) -> u8 {
        self.tuning.max_rd_atomic.min(peer.reads)
    }

    /// The path to `peer`. Within an InfiniBand subnet its LID is enough, and packets have no traffic class. So there a
    /// `class` that can be a service level is one, as in NCCL.
    pub fn path_to(&self, peer: &Address, class: Option<u8>) -> sys::ibv_ah_attr {
        let service_level = class.filter(|class| !self.port.ethernet && *class < 16);
        let global =
            self.address.global | peer.global != 0 || self.address.gid[..8] != peer.gid[..8];
        let route = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: peer.gid },
            flow_label: 0,
            sgid_index: self.gid_index,
            hop_limit: 255,
            traffic_class: class.unwrap_or(self.tuning.traffic_class),
        };
        sys::ibv_ah_attr {
            grh: if global { route } else { sys::ibv_global_route::default() },
            dlid: peer.lid,
            sl: self.tuning.service_level.or(service_level).unwrap_or(0),
            is_global: global.into(),
            port_num: self.port.number,
            ..Default::default()
        }
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        // SAFETY: as for the context, which is closed next.
        self.api().ibv_dealloc_pd.map(|free| unsafe { free(self.domain()) });
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.port.fmt(f)
    }
}
