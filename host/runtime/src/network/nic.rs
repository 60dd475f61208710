//! Opens the NIC of an RDMA route.

use std::ffi::CStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use warpwire_bootstrap::{Result, error};
use warpwire_rdma::sys::Api;
use warpwire_rdma::{Choice, Nic, Tuning};
use warpwire_softnic as softnic;

use crate::cuda::{Gpu, cu};
use crate::device::Device;
use crate::rank::Rank;
use crate::route::Route;
use crate::settings::{self, Settings};

/// This rank's NIC, if `route` has one.
pub(crate) fn open(rank: &Rank, route: Route) -> Result<Option<Arc<Nic>>> {
    if !route.is_verbs() && !route.is_gdaki() {
        return Ok(None);
    }
    let (settings, places, me) = (&rank.settings, &rank.topology.places, rank.control.link.rank);
    let before = places[..me].iter().filter(|place| place.machine == places[me].machine).count();
    let choice = Choice {
        filter: settings.read(&settings::NICS)?.unwrap_or_default(),
        gid_index: settings.read(&settings::GID_INDEX)?.map(|index| index as u8),
        near: rank.device.gpu().map_or(Ok(None), sysfs_folder)?,
        // The two software NICs are on different fabrics.
        turn: if route.is_soft() { 0 } else { before },
        devx: route.is_gdaki(),
    };
    let byte = |setting| settings.value::<usize>(setting).map(|value| value as u8);
    let tuning = Tuning {
        max_rd_atomic: byte(&settings::MAX_RD_ATOMIC)?,
        max_dest_rd_atomic: byte(&settings::MAX_DEST_RD_ATOMIC)?,
        ack_timeout: byte(&settings::RDMA_TIMEOUT)?,
        retries: byte(&settings::RDMA_RETRIES)?,
        service_level: byte(&settings::SERVICE_LEVEL)?,
    };
    let api = library(settings, route, rank.device)?;
    let options = settings.read(&settings::SOFTNIC)?.unwrap_or_default();
    let nic = softnic::with(options, || Nic::open(&api, &choice, tuning)).0.map_err(unavailable)?;
    tracing::debug!(rank = me, %nic, gid = nic.gid_index, "opened a NIC");
    Ok(Some(nic))
}

fn unavailable(cause: io::Error) -> warpwire_bootstrap::Error {
    error!(Unavailable, source: cause, "{cause}")
}

fn library(settings: &Settings, route: Route, device: Device) -> Result<Api> {
    if route.is_soft() {
        if let Device::Cuda(gpu) = device {
            super::softnic::attach(gpu)?;
        }
        return Ok(*softnic::api());
    }
    let api = Api::verbs(&settings.value(&settings::VERBS_LIBRARY)?).map_err(unavailable)?;
    if route.is_verbs() {
        return Ok(api);
    }
    api.with_mlx5(&settings.value(&settings::MLX5_LIBRARY)?).map_err(unavailable)
}

/// Returns the GPU's folder in sysfs, whose path names the PCIe bridges above it. A container may not show it.
fn sysfs_folder(gpu: &Gpu) -> Result<Option<PathBuf>> {
    let mut id = [0_u8; 32];
    // SAFETY: the length leaves the last NUL alone.
    unsafe { cu!(cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), 31, gpu.info.handle)) }?;
    let id = CStr::from_bytes_until_nul(&id).unwrap_or_default().to_string_lossy().to_lowercase();
    Ok(Path::new("/sys/bus/pci/devices").join(id).canonicalize().ok())
}
