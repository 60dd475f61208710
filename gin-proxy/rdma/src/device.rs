//! The machine's RDMA devices, and what they say of themselves.

use std::ffi::CStr;
use std::io;
use std::ptr::NonNull;

use super::choice::{PartitionKey, merit};
use super::{done, made};
use crate::entry;
use crate::sys::{self, Api};

/// A device's context, which is closed on drop.
pub(super) struct DeviceContext(pub(super) Api, pub(super) NonNull<sys::ibv_context>);

pub(super) struct DeviceList(Api, *mut *mut sys::ibv_device, usize);

pub(super) fn unavailable(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, why.into())
}

impl DeviceContext {
    pub(super) fn open(api: &Api, device: *mut sys::ibv_device, devx: bool) -> io::Result<Self> {
        // SAFETY: the device is from a list that has not been freed.
        let context = unsafe {
            if !devx {
                made("ibv_open_device", entry!(api, ibv_open_device)?(device))?
            } else if entry!(api, mlx5dv_is_supported)?(device) {
                let mut wish = sys::mlx5dv_context_attr {
                    flags: sys::MLX5DV_CONTEXT_FLAGS_DEVX,
                    comp_mask: 0,
                };
                made(
                    "opening it with DEVX",
                    entry!(api, mlx5dv_open_device)?(device, &raw mut wish),
                )?
            } else {
                return Err(unavailable("it is not an mlx5 device"));
            }
        };
        Ok(Self(*api, context))
    }

    pub(super) fn limits(&self) -> io::Result<sys::ibv_device_attr> {
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the context is open.
        let status = unsafe { entry!(self.0, ibv_query_device)?(self.1.as_ptr(), &raw mut limits) };
        done("ibv_query_device", status).map(|()| limits)
    }

    pub(super) fn port(&self, port: u8) -> io::Result<sys::ibv_port_attr> {
        let mut state = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and the exported function fills the start of the struct.
        let status = unsafe {
            entry!(self.0, ibv_query_port)?(self.1.as_ptr(), port, (&raw mut state).cast())
        };
        done("ibv_query_port", status).map(|()| state)
    }

    /// The GID that was named, or else the first of the best.
    pub(super) fn gid(
        &self,
        port: u8,
        state: &sys::ibv_port_attr,
        named: Option<u8>,
    ) -> io::Result<(u8, [u8; 16])> {
        let query = entry!(self.0, _ibv_query_gid_ex)?;
        let look = |index: u8| {
            let mut entry = sys::ibv_gid_entry::default();
            // SAFETY: the context is open, the size is the entry's, and any bytes are a GID.
            unsafe {
                let status = query(
                    self.1.as_ptr(),
                    port.into(),
                    index.into(),
                    &raw mut entry,
                    0,
                    size_of_val(&entry),
                );
                let merit = merit(entry.gid_type, entry.gid.raw).filter(|_| status == 0)?;
                Some((merit, index, entry.gid.raw))
            }
        };
        let last = state.gid_tbl_len.clamp(1, 256) - 1;
        let indices = named.map_or(0..=last as u8, |named| named..=named);
        let best = indices.rev().filter_map(look).max_by_key(|(merit, ..)| *merit);
        best.map(|(_, index, gid)| (index, gid)).ok_or_else(|| match named {
            Some(index) => {
                unavailable(format!("without an InfiniBand or RoCE v2 GID at index {index}"))
            }
            None => unavailable("without a RoCE v2 GID"),
        })
    }

    /// The partition that was named, or else the first in which the port is a full member, and its index. RoCE has none.
    pub(super) fn partition(
        &self,
        port: u8,
        state: &sys::ibv_port_attr,
        named: Option<PartitionKey>,
    ) -> io::Result<(u16, Option<PartitionKey>)> {
        if state.link_layer == sys::IBV_LINK_LAYER_ETHERNET {
            return Ok((0, None));
        }
        let query = entry!(self.0, ibv_query_pkey)?;
        for index in 0..state.pkey_tbl_len {
            let mut entry = 0;
            // SAFETY: the context is open.
            done("ibv_query_pkey", unsafe {
                query(self.1.as_ptr(), port, index.into(), &raw mut entry)
            })?;
            if PartitionKey::admits(named, u16::from_be(entry)) {
                return Ok((index, PartitionKey::of(u16::from_be(entry))));
            }
        }
        Err(unavailable(match named {
            Some(key) => format!("no full member of partition {key}"),
            None => "no full member of any partition".to_owned(),
        }))
    }
}

impl DeviceList {
    pub(super) fn new(api: &Api) -> io::Result<Self> {
        let mut count = 0;
        // SAFETY: it takes only a place for the count.
        let list = unsafe { entry!(api, ibv_get_device_list)?(&raw mut count) };
        match made("ibv_get_device_list", list) {
            Ok(_) => Ok(Self(*api, list, count as usize)),
            // The kernel has no RDMA support.
            Err(cause) if cause.kind() == io::ErrorKind::Unsupported => Ok(Self(*api, list, 0)),
            Err(cause) => Err(cause),
        }
    }

    /// Each device, with its name.
    pub(super) fn devices(&self) -> io::Result<Vec<(*mut sys::ibv_device, String)>> {
        let name_of = entry!(self.0, ibv_get_device_name)?;
        // SAFETY: the list has that many, and keeps its devices, whose names end in NUL.
        let named = |index| unsafe {
            let device = *self.1.add(index);
            (device, CStr::from_ptr(name_of(device)).to_string_lossy().into_owned())
        };
        Ok((0..self.2).map(named).collect())
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if let (Some(free), false) = (self.0.ibv_free_device_list, self.1.is_null()) {
            // SAFETY: the list is ours. Open contexts outlive it.
            unsafe { free(self.1) };
        }
    }
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        // SAFETY: all that was made on it held the `Nic`, and is gone.
        self.0.ibv_close_device.map(|close| unsafe { close(self.1.as_ptr()) });
    }
}
