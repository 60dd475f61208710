//! Protection domains, memory regions and address handles.

use std::ffi::{c_int, c_uint, c_void};

use warpwire_rdma::sys::*;

use super::{Public, behind, pointer, release, shared};
use crate::address::{self, Fabric, Global, Path};
use crate::memory::{Place, Region};
use crate::options::Options;
use crate::refusal::{Result, refusal, require};

impl Public for ibv_pd {
    /// Its number, which is not its `handle`.
    type Own = u32;
}

impl Public for ibv_mr {
    type Own = u32;
}

impl Public for ibv_ah {
    type Own = mlx5_wqe_av;
}

pub(super) unsafe extern "C" fn allocate(context: *mut ibv_context) -> *mut ibv_pd {
    let shared = shared(context);
    pointer(shared.call(|state| {
        let number = state.number()?;
        state.pds.insert(number);
        Ok(ibv_pd { context, handle: 0 }.hand_out(shared, number))
    }))
}

pub(super) unsafe extern "C" fn free(pd: *mut ibv_pd) -> c_int {
    let (shared, &number) = behind(pd);
    let destroyed = shared.call(|state| {
        let regions = state.regions.0.values().any(|region| region.pd == number);
        let used = regions || state.qps.values().any(|qp| qp.pd == number);
        require!(EBUSY: !used, "PD {number:#x} still has a region or a QP");
        state.pds.remove(&number);
        Ok(())
    });
    release(pd, destroyed)
}

/// Finds memory without the NIC's lock, since that can call a GPU's driver.
pub(super) unsafe fn locate(
    context: *mut ibv_context,
    find: impl FnOnce(&Options) -> Result<Place>,
) -> Result<Place> {
    let options = shared(context).lock().options.clone();
    find(&options)
}

unsafe fn add_region(pd: *mut ibv_pd, place: Result<Place>, iova: u64, flags: u32) -> *mut ibv_mr {
    let (shared, &domain) = behind(pd);
    pointer(shared.call(|state| {
        let (place, number) = (place?, state.number()?);
        let (lkey, rkey) =
            state.regions.insert(number, Region { pd: domain, place, iova, flags })?;
        let (context, addr, length) = ((*pd).context, place.address as _, place.bytes as usize);
        Ok(ibv_mr { context, pd, addr, length, handle: 0, lkey, rkey }.hand_out(shared, number))
    }))
}

pub(super) unsafe extern "C" fn register(
    pd: *mut ibv_pd,
    address: *mut c_void,
    bytes: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    let find = |options: &Options| Place::at_address(options, address as u64, bytes as u64);
    add_region(pd, locate((*pd).context, find), iova, flags)
}

pub(super) unsafe extern "C" fn register_dmabuf(
    pd: *mut ibv_pd,
    offset: u64,
    bytes: usize,
    iova: u64,
    fd: c_int,
    flags: c_int,
) -> *mut ibv_mr {
    let find = |options: &Options| Place::in_dmabuf(options, fd, offset, bytes as u64);
    add_region(pd, locate((*pd).context, find), iova, flags.cast_unsigned())
}

pub(super) unsafe extern "C" fn deregister(region: *mut ibv_mr) -> c_int {
    let (shared, number) = behind(region);
    shared.change(|state| {
        state.bus.land_all();
        if let Err(cause) = state.bus.run() {
            state.log.error(cause);
        }
        state.regions.0.remove(number);
    });
    release(region, Ok(()))
}

/// The peer's LID, and the traffic class or service level.
pub(super) fn destination(fabric: Fabric, attributes: &ibv_ah_attr) -> Result<(u16, u8)> {
    let ibv_ah_attr { grh, dlid, sl, is_global, port_num, .. } = *attributes;
    require!(port_num == 1, "the path leaves by port {port_num}");
    require!(sl < 16, "there is no service level {sl}");
    let global = (is_global != 0).then(|| Global {
        // SAFETY: every member of the union is plain bytes.
        gid: unsafe { grh.dgid.raw },
        source_index: grh.sgid_index.into(),
        hop_limit: grh.hop_limit,
    });
    let lid = fabric.resolve(&Path { lid: dlid, global })?;
    Ok((lid, if fabric == Fabric::Roce { grh.traffic_class } else { sl }))
}

pub(super) unsafe extern "C" fn create_ah(
    pd: *mut ibv_pd,
    attributes: *mut ibv_ah_attr,
) -> *mut ibv_ah {
    let shared = behind(pd).0;
    pointer(shared.call(|state| {
        let attributes = attributes.as_ref().ok_or_else(|| refusal!(EINVAL, "no attributes"))?;
        let (lid, grh) = (destination(state.fabric, attributes)?.0, attributes.grh);
        let mut vector = mlx5_wqe_av {
            tclass: grh.traffic_class,
            hop_limit: grh.hop_limit,
            rgid: grh.dgid.raw,
            ..Default::default()
        };
        match state.fabric {
            // For RoCE v2, `rlid` holds a UDP source port.
            Fabric::Roce => {
                (vector.rmac, vector.rlid) = (address::mac(lid), (lid | 0xc000).to_be())
            }
            Fabric::InfiniBand => (vector.rlid, vector.stat_rate_sl) = (lid.to_be(), attributes.sl),
        }
        Ok(ibv_ah { context: (*pd).context, pd, handle: 0 }.hand_out(shared, vector))
    }))
}

pub(super) unsafe extern "C" fn destroy_ah(handle: *mut ibv_ah) -> c_int {
    release(handle, Ok(()))
}
