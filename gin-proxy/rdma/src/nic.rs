//! An open port of an RDMA device.

use std::ffi::CStr;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

use bytemuck::{Pod, Zeroable};

use super::choice::Choice;
use super::device::{DeviceContext, DeviceList, unavailable};
use super::made;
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
    /// InfiniBand's service level. On RoCE, its low three bits are the Ethernet priority.
    pub service_level: u8,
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
    /// The device's name.
    pub name: String,
    /// The port's number.
    pub port: u8,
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
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Nic {}
// SAFETY: as above.
unsafe impl Sync for Nic {}

/// A port that would do.
struct Candidate {
    device: *mut sys::ibv_device,
    name: String,
    port: u8,
}

impl Nic {
    /// Opens the nearest port that `choice` admits and that is up. The error says what is wrong with
    /// each.
    pub fn open(api: &Api, choice: &Choice, tuning: Tuning) -> io::Result<Arc<Self>> {
        let list = DeviceList::new(api)?;
        let (mut usable, mut faults) = (Vec::new(), Vec::new());
        for &device in list.devices() {
            // SAFETY: the list keeps its devices, whose strings end in NUL.
            let (name, folder) = unsafe {
                let name = CStr::from_ptr(entry!(api, ibv_get_device_name)?(device));
                (name.to_string_lossy(), CStr::from_ptr((*device).ibdev_path.as_ptr()))
            };
            match survey(api, device, &name, choice) {
                Err(cause) => faults.push(format!("{name}: {cause}")),
                Ok(ports) => {
                    let folder =
                        Path::new(&*folder.to_string_lossy()).join("device").canonicalize();
                    let nearness = folder.map_or((0, false), |folder| choice.nearness(&folder));
                    let candidate = |port| Candidate { device, name: name.to_string(), port };
                    usable.extend(ports.into_iter().map(|port| (nearness, candidate(port))));
                }
            }
        }
        usable.sort_by(|(_, a), (_, b)| (&a.name, a.port).cmp(&(&b.name, b.port)));
        match choice.pick(usable) {
            Some(candidate) => Self::on(api, candidate, choice, tuning).map(Arc::new),
            None if faults.is_empty() => Err(unavailable("this machine has no RDMA device")),
            None => Err(unavailable(format!("no RDMA port will do ({})", faults.join("; ")))),
        }
    }

    fn on(api: &Api, candidate: Candidate, choice: &Choice, tuning: Tuning) -> io::Result<Self> {
        let Candidate { device, name, port } = candidate;
        let context = DeviceContext::open(api, device, choice.devx)?;
        let (limits, state) = (context.limits()?, context.port(port)?);
        let (gid_index, gid) = context.gid(port, &state, choice.gid_index)?;
        let within = |asked: u8, most: i32| asked.min(most.clamp(1, 255) as u8);
        let tuning = Tuning {
            max_rd_atomic: within(tuning.max_rd_atomic, limits.max_qp_init_rd_atom),
            max_dest_rd_atomic: within(tuning.max_dest_rd_atomic, limits.max_qp_rd_atom),
            ..tuning
        };
        let ethernet = state.link_layer == sys::IBV_LINK_LAYER_ETHERNET;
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
        Ok(Self {
            domain,
            context,
            name,
            port,
            gid_index,
            address,
            tuning,
            max_message_bytes,
            max_depth,
        })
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
        self.context.port(self.port).is_ok_and(|port| port.state == sys::IBV_PORT_ACTIVE)
    }

    /// The `ibv_mtu` that both ends can take.
    pub fn mtu_to(&self, peer: &Address) -> u8 {
        self.address.mtu.min(peer.mtu)
    }

    /// How many reads and adds can be in flight to `peer`.
    pub fn reads_to(&self, peer: &Address) -> u8 {
        self.tuning.max_rd_atomic.min(peer.reads)
    }

    /// The path to `peer`. Within an InfiniBand subnet, its LID is enough.
    pub fn path_to(&self, peer: &Address, traffic_class: u8) -> sys::ibv_ah_attr {
        let global =
            self.address.global | peer.global != 0 || self.address.gid[..8] != peer.gid[..8];
        let route = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: peer.gid },
            flow_label: 0,
            sgid_index: self.gid_index,
            hop_limit: 255,
            traffic_class,
        };
        sys::ibv_ah_attr {
            grh: if global { route } else { sys::ibv_global_route::default() },
            dlid: peer.lid,
            sl: self.tuning.service_level,
            is_global: global.into(),
            port_num: self.port,
            ..Default::default()
        }
    }
}

/// The ports of a device that would do; at least one.
fn survey(
    api: &Api,
    device: *mut sys::ibv_device,
    name: &str,
    choice: &Choice,
) -> io::Result<Vec<u8>> {
    const FILTERED: &str = "left out by WARPWIRE_NICS";
    if !choice.filter.admits(name, None) {
        return Err(unavailable(FILTERED));
    }
    let context = DeviceContext::open(api, device, choice.devx)?;
    let limits = context.limits()?;
    if limits.atomic_cap == sys::IBV_ATOMIC_NONE {
        return Err(unavailable("it has no atomic operations"));
    }
    let (mut ports, mut faults) = (Vec::new(), Vec::new());
    for port in 1..=limits.phys_port_cnt {
        let verdict = context.port(port).and_then(|state| match state.state {
            _ if !choice.filter.admits(name, Some(port)) => Err(unavailable(FILTERED)),
            sys::IBV_PORT_ACTIVE => context.gid(port, &state, choice.gid_index),
            _ => Err(unavailable("down")),
        });
        match verdict {
            Ok(_) => ports.push(port),
            Err(cause) => faults.push(format!("port {port} is {cause}")),
        }
    }
    if ports.is_empty() { Err(unavailable(faults.join(", "))) } else { Ok(ports) }
}

impl Drop for Nic {
    fn drop(&mut self) {
        // SAFETY: as for the context, which is closed next.
        self.api().ibv_dealloc_pd.map(|free| unsafe { free(self.domain()) });
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.port)
    }
}
