//! Listing, opening and asking devices.

use std::ffi::{c_char, c_int};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::LazyLock;

use warpwire_rdma::sys::*;

use super::{OpenedDevice, Public, pointer, post, release, shared};
use crate::address::{DEVICES, Fabric, GID_TABLE_LEN};
use crate::control;
use crate::devx::LOG_MOST_CQES;
use crate::memory::PAGE;
use crate::nic::Opened;
use crate::queue::{LOG_LONGEST_MESSAGE, LOG_MOST_SLOTS, MOST_READS};
use crate::refusal::{Refusal, Result, refusal, require};

const LOG_MOST_QUEUES: u32 = 17;
const LINK_LAYER_INFINIBAND: u8 = 1;
const PHYSICALLY_DISABLED: u8 = 3;
const PHYSICALLY_UP: u8 = 5;

static ALL: LazyLock<[ibv_device; DEVICES]> = LazyLock::new(|| {
    std::array::from_fn(|index| ibv_device {
        node_type: IBV_NODE_CA,
        transport_type: IBV_TRANSPORT_IB,
        name: text(&format!("softnic{index}")),
        ..Default::default()
    })
});

fn text<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).map_or(0, |byte| *byte as c_char))
}

pub(super) fn index_of(device: *mut ibv_device) -> Option<usize> {
    ALL.iter().position(|known| std::ptr::eq(device, known))
}

/// It ends with null.
type List = [*mut ibv_device; DEVICES + 1];

pub(super) unsafe extern "C" fn list(count: *mut c_int) -> *mut *mut ibv_device {
    // Opening one reports options that are wrong.
    let ports = control::options().ok().and_then(|options| options.ports).unwrap_or(1);
    let listed = &ALL[..ports * Fabric::ALL.len()];
    if let Some(count) = count.as_mut() {
        *count = listed.len() as c_int;
    }
    let entry = |index: usize| {
        listed.get(index).map_or(null_mut(), |one| std::ptr::from_ref(one).cast_mut())
    };
    Box::into_raw(Box::<List>::new(std::array::from_fn(entry))).cast()
}

pub(super) unsafe extern "C" fn free_list(list: *mut *mut ibv_device) {
    drop(Box::from_raw(list.cast::<List>()));
}

pub(super) unsafe extern "C" fn name(device: *mut ibv_device) -> *const c_char {
    (*device).name.as_ptr()
}

pub(super) extern "C" fn open(device: *mut ibv_device) -> *mut ibv_context {
    pointer(open_with(device, false))
}

pub(super) fn open_with(device: *mut ibv_device, devx: bool) -> Result<*mut ibv_context> {
    let index = index_of(device).ok_or_else(|| refusal!(ENODEV, "it is no software NIC"))?;
    let options = control::options().map_err(|why| refusal!(EINVAL, "{why}"))?;
    let opened = Opened::new(index, options)?;
    control::opened(&opened.shared);
    let context = ibv_context {
        device,
        ops: ibv_context_ops {
            poll_cq: Some(post::poll_cq),
            post_send: Some(post::post_send),
            post_recv: Some(post::post_recv),
            ..Default::default()
        },
        cmd_fd: -1,
        async_fd: opened.async_fd.as_raw_fd(),
        num_comp_vectors: 1,
        ..Default::default()
    };
    Ok(context.hand_out(&opened.shared.clone(), OpenedDevice { _opened: opened, devx }))
}

pub(super) unsafe extern "C" fn close(context: *mut ibv_context) -> c_int {
    release(context, Ok(()))
}

pub(super) unsafe extern "C" fn query(
    context: *mut ibv_context,
    attributes: *mut ibv_device_attr,
) -> c_int {
    let guid = (0x0077_77ff_fe01_0000 | u64::from(shared(context).lock().lid)).to_be();
    attributes.write(ibv_device_attr {
        fw_ver: text(env!("CARGO_PKG_VERSION")),
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: u64::MAX,
        page_size_cap: !(PAGE - 1),
        max_qp: 1 << LOG_MOST_QUEUES,
        max_qp_wr: 1 << LOG_MOST_SLOTS,
        max_sge: 1,
        max_sge_rd: 1,
        max_cq: 1 << LOG_MOST_QUEUES,
        max_cqe: (1 << LOG_MOST_CQES) - 1,
        max_mr: 1 << 22,
        max_pd: 1 << 22,
        max_ah: c_int::MAX,
        max_qp_rd_atom: MOST_READS as c_int,
        max_qp_init_rd_atom: MOST_READS as c_int,
        max_res_rd_atom: (MOST_READS << LOG_MOST_QUEUES) as c_int,
        atomic_cap: IBV_ATOMIC_HCA,
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..Default::default()
    });
    0
}

pub(super) unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attributes: *mut _compat_ibv_port_attr,
) -> c_int {
    if port != 1 {
        return refusal!(EINVAL, "there is no port {port}").report();
    }
    let state = shared(context).lock();
    let (roce, up) = (state.fabric == Fabric::Roce, state.port.up && !state.port.dark);
    attributes.cast::<ibv_port_attr>().write(ibv_port_attr {
        state: if up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
        phys_state: if up { PHYSICALLY_UP } else { PHYSICALLY_DISABLED },
        max_mtu: IBV_MTU_4096,
        active_mtu: state.fabric.active_mtu(),
        gid_tbl_len: GID_TABLE_LEN as c_int,
        max_msg_sz: 1 << LOG_LONGEST_MESSAGE,
        pkey_tbl_len: state.options.partitions(state.fabric).len() as u16,
        lid: if roce { 0 } else { state.lid },
        // One lane of 2.5 Gb/s, the least that can be said.
        active_width: 1,
        active_speed: 1,
        link_layer: if roce { IBV_LINK_LAYER_ETHERNET } else { LINK_LAYER_INFINIBAND },
        flags: if roce { IBV_QPF_GRH_REQUIRED } else { 0 },
        ..Default::default()
    });
    0
}

pub(super) unsafe extern "C" fn query_gid(
    context: *mut ibv_context,
    port_num: u32,
    gid_index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
    entry_bytes: usize,
) -> c_int {
    let state = shared(context).lock();
    let query = || {
        require!(port_num == 1 && gid_index < GID_TABLE_LEN, "no GID {gid_index} of {port_num}");
        require!(flags == 0 && entry_bytes >= size_of::<ibv_gid_entry>(), "bad flags or size");
        let found = state.fabric.gid(state.lid, gid_index);
        // That is an answer, so it leaves no reason behind.
        let Some((raw, gid_type)) = found else { return Ok(libc::ENODATA) };
        let (gid, ndev_ifindex) = (ibv_gid { raw }, (state.fabric == Fabric::Roce).into());
        entry.write(ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex });
        Ok(0)
    };
    query().unwrap_or_else(Refusal::report)
}

pub(super) unsafe extern "C" fn query_partition(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    key: *mut u16,
) -> c_int {
    let state = shared(context).lock();
    match state.options.partitions(state.fabric).get(index as usize).filter(|_| port == 1) {
        Some(entry) => key.write(entry.to_be()),
        None => return refusal!(EINVAL, "no partition key {index} of {port}").report(),
    }
    0
}

/// Unlike its namesake it does not wait, and it names no queue pair.
pub(super) unsafe extern "C" fn next_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    let Some(event_type) = shared(context).lock().events.take() else { return -1 };
    event.write(ibv_async_event { event_type, ..Default::default() });
    (*event).element.port_num = 1;
    0
}

pub(super) extern "C" fn acknowledge_event(_: *mut ibv_async_event) {}
