//! Finds the ports of an RDMA route, and opens them.

use std::ffi::CStr;
use std::io;
use std::path::Path;
use std::sync::Arc;

use warpwire_bootstrap::{Result, error};
use warpwire_rdma::sys::Api;
use warpwire_rdma::{Assignment, Choice, Gpus, Nic, Port, Tuning};
use warpwire_softnic as softnic;

use crate::cuda::{Gpu, cu};
use crate::device::Device;
use crate::rank::Rank;
use crate::route::Route;
use crate::settings::{self, Settings};

/// A rank's own port, and the means to open its machine's others.
pub(crate) struct LocalPorts {
    pub(super) own: Arc<Nic>,
    pub(super) assignment: Assignment,
    pub(super) usable: Vec<Port>,
    opener: Opener,
}

struct Opener {
    api: Api,
    choice: Choice,
    tuning: Tuning,
    options: softnic::Options,
}

impl LocalPorts {
    /// There are none unless `route` has a NIC.
    pub(crate) fn find(rank: &Rank, route: Route) -> Result<Option<Self>> {
        if !route.is_verbs() && !route.is_gdaki() {
            return Ok(None);
        }
        let settings = &rank.settings;
        let choice = Choice {
            filter: settings.read(&settings::NICS)?.unwrap_or_default(),
            gid_index: settings.read(&settings::GID_INDEX)?.map(|index| index as u8),
            partition: settings.read(&settings::PKEY)?,
            devx: route.is_gdaki(),
        };
        let (api, tuning) = (library(settings, route, rank.device)?, tuning(settings, route)?);
        let options: softnic::Options = settings.read(&settings::SOFTNIC)?.unwrap_or_default();
        let usable = softnic::with(options.clone(), || Port::usable(&api, &choice))
            .0
            .map_err(unavailable)?;
        let gpus = if route.is_soft() { None } else { gpus(rank)? };
        let assignment = Assignment::new(&usable, gpus.as_ref(), turn(rank));
        let opener = Opener { api, choice, tuning, options };
        let own = opener.open(&assignment.first)?;
        tracing::debug!(rank = rank.control.link.rank, %own, gid = own.gid_index, "opened a NIC");
        Ok(Some(Self { own, assignment, usable, opener }))
    }

    pub(super) fn open(&self, port: &Port) -> Result<Arc<Nic>> {
        self.opener.open(port)
    }
}

impl Opener {
    fn open(&self, port: &Port) -> Result<Arc<Nic>> {
        let open = || Nic::open(&self.api, port, &self.choice, self.tuning);
        softnic::with(self.options.clone(), open).0.map_err(unavailable)
    }
}

/// The machine's GPUs, if the rank has one and sysfs shows that.
pub(super) fn gpus(rank: &Rank) -> Result<Option<Gpus>> {
    Ok(rank.device.gpu().map(bus_id).transpose()?.and_then(|id| Gpus::read(Path::new("/sys"), &id)))
}

/// The rank's place on its machine, for when sysfs does not show its GPU. It is the same in every communicator of a
/// launcher's process.
pub(super) fn turn(rank: &Rank) -> usize {
    let (topology, me) = (&rank.topology, rank.control.link.rank);
    let local_rank = |rank: usize| topology.places[rank].local_rank;
    let before =
        topology.sharers.iter().filter(|&&other| other < me && local_rank(other) == local_rank(me));
    local_rank(me).or(rank.device.gpu().map(|gpu| gpu.info.ordinal)).unwrap_or(0) + before.count()
}

/// The verbs route recovers by itself after a few seconds of retries. GDAKI has only the NIC's, for 34 s.
fn tuning(settings: &Settings, route: Route) -> Result<Tuning> {
    let byte = |setting| settings.value::<usize>(setting).map(|value| value as u8);
    let (ack_timeout, retries) = if route.is_gdaki() { (20, 7) } else { (17, 6) };
    Ok(Tuning {
        max_rd_atomic: byte(&settings::MAX_RD_ATOMIC)?,
        max_dest_rd_atomic: byte(&settings::MAX_DEST_RD_ATOMIC)?,
        ack_timeout: settings.read(&settings::RDMA_TIMEOUT)?.unwrap_or(ack_timeout) as u8,
        retries: settings.read(&settings::RDMA_RETRIES)?.unwrap_or(retries) as u8,
        service_level: settings.read(&settings::SERVICE_LEVEL)?.map(|level| level as u8),
        traffic_class: byte(&settings::TRAFFIC_CLASS)?,
    })
}

pub(super) fn unavailable(cause: io::Error) -> warpwire_bootstrap::Error {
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
    let with_mlx5 = api.with_mlx5(&settings.value(&settings::MLX5_LIBRARY)?).map_err(unavailable);
    // The verbs route wants it only for out-of-order queue pairs.
    with_mlx5.or_else(|cause| if route.is_verbs() { Ok(api) } else { Err(cause) })
}

/// The GPU's name in sysfs.
fn bus_id(gpu: &Gpu) -> Result<String> {
    let mut id = [0_u8; 32];
    // SAFETY: the length leaves the last NUL alone.
    unsafe { cu!(cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), 31, gpu.info.handle)) }?;
    Ok(CStr::from_bytes_until_nul(&id).unwrap_or_default().to_string_lossy().to_lowercase())
}
