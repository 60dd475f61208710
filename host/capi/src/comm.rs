//! Connecting, and what a communicator says about itself.

use std::ffi::{c_char, c_int};

use warpwire::{Builder, Communicator, Job, MAX_RANKS, Result};
use warpwire_bootstrap::error;
use warpwire_capi_common::handles::Handles;
use warpwire_capi_common::logging;
use warpwire_capi_common::pointers::{Out, below, give, slice, text};
use warpwire_capi_common::windows::Symmetric;
use warpwire_runtime::lifecycle::meeting::{self, Meeting};
use warpwire_runtime::settings::timeout_of;

use crate::status::{enter, lend_text, warpwire_status_t};

pub(crate) static COMMS: Handles<warpwire_comm_t> = Handles::new("communicator");

/// One rank's handle to its group of ranks, like ncclComm_t.
pub struct warpwire_comm_t {
    pub(crate) comm: Communicator,
    pub(crate) symmetric: Symmetric,
}

/// Where ranks meet, like ncclUniqueId. It serves for one communicator.
#[repr(C)]
pub struct warpwire_id_t {
    pub bytes: [u8; 128],
}

/// A value for the setting called `name`, such as "WARPWIRE_TIMEOUT_MS". It overrides the environment's.
#[repr(C)]
pub struct warpwire_setting_t {
    pub name: *const c_char,
    pub value: *const c_char,
}

/// How to connect. Zeros, or a null pointer to it, give the defaults.
#[repr(C)]
pub struct warpwire_options_t {
    pub settings: *const warpwire_setting_t,
    pub setting_count: usize,
    /// The CUDA device to use. If this is null, the launcher's local rank picks one, or else a machine's ranks take
    /// its GPUs in turn.
    pub gpu: *const c_int,
}

pub(crate) fn hand_out(comm: Communicator) -> *mut warpwire_comm_t {
    COMMS.insert(warpwire_comm_t { comm, symmetric: Symmetric::default() })
}

unsafe fn builder(options: *const warpwire_options_t) -> Result<Builder> {
    logging::start(None, None)?;
    let mut builder = Builder::default();
    let Some(options) = options.as_ref() else { return Ok(builder) };
    for setting in slice("settings", options.settings, options.setting_count)? {
        builder = builder.set(text("name", setting.name)?, text("value", setting.value)?);
    }
    options
        .gpu
        .as_ref()
        .map_or(Ok(builder.clone()), |&gpu| Ok(builder.gpu(below("gpu", gpu, usize::MAX)?)))
}

/// Makes an id, like ncclGetUniqueId. Pass its bytes to all ranks. This process must live
/// until they have connected, and need not be one of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_id_create(
    id: *mut warpwire_id_t,
    options: *const warpwire_options_t,
) -> warpwire_status_t {
    enter(|| {
        Out::new("id", id)?
            .set(warpwire_id_t { bytes: meeting::unique_id(&builder(options)?.settings())? });
        Ok(())
    })
}

/// Collective: connects as rank `rank` of `size` that have `id`, like ncclCommInitRankConfig.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_comm_connect(
    comm: *mut *mut warpwire_comm_t,
    id: *const warpwire_id_t,
    rank: c_int,
    size: c_int,
    options: *const warpwire_options_t,
) -> warpwire_status_t {
    enter(|| {
        let (out, id, builder) =
            (Out::new("comm", comm)?, &slice("id", id, 1)?[0], builder(options)?);
        let size = below("size", size, MAX_RANKS + 1)?;
        let meeting = Meeting::new(
            &builder,
            &id.bytes,
            (below("rank", rank, size)?, size),
            timeout_of(&builder.settings())?,
        )?;
        out.set(hand_out(meeting.connect()?));
        Ok(())
    })
}

/// Collective: joins the job that `warpwire run`, torchrun, mpirun or srun has started, like nvshmem_init. Without
/// a launcher, the process is the only rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_comm_join(
    comm: *mut *mut warpwire_comm_t,
    options: *const warpwire_options_t,
) -> warpwire_status_t {
    enter(|| {
        let (out, builder) = (Out::new("comm", comm)?, builder(options)?);
        let job = Job::from_env()?.unwrap_or_else(|| Job::new(0, 1, "127.0.0.1:0", ""));
        out.set(hand_out(builder.join(&job)?));
        Ok(())
    })
}

/// Ends the handle, like ncclCommDestroy. The rank leaves once all that was made from it has been destroyed too.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_comm_destroy(comm: *mut warpwire_comm_t) -> warpwire_status_t {
    enter(|| COMMS.remove(comm).map(drop))
}

/// Gives this rank's number, like ncclCommUserRank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_comm_rank(
    comm: *mut warpwire_comm_t,
    rank: *mut c_int,
) -> warpwire_status_t {
    enter(|| give("rank", rank, COMMS.get(comm)?.comm.rank() as c_int))
}

/// Gives the number of ranks, like ncclCommCount.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_comm_size(
    comm: *mut warpwire_comm_t,
    size: *mut c_int,
) -> warpwire_status_t {
    enter(|| give("size", size, COMMS.get(comm)?.comm.size() as c_int))
}

/// Gives this rank's CUDA device, like ncclCommCuDevice, or -1 on the emulator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_comm_gpu(
    comm: *mut warpwire_comm_t,
    gpu: *mut c_int,
) -> warpwire_status_t {
    enter(|| give("gpu", gpu, COMMS.get(comm)?.comm.gpu().map_or(-1, |gpu| gpu.ordinal as c_int)))
}

/// Gives the name of the route to `peer`, such as "direct" or "tcp". It lasts until this thread's next call that
/// gives a text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_comm_route(
    comm: *mut warpwire_comm_t,
    peer: c_int,
    route: *mut *const c_char,
) -> warpwire_status_t {
    enter(|| {
        let (out, comm) = (Out::new("route", route)?, COMMS.get(comm)?);
        let route = usize::try_from(peer).ok().and_then(|peer| comm.comm.route(peer));
        out.set(lend_text(
            &route.ok_or_else(|| error!(Invalid, "there is no rank {peer}"))?.to_string(),
        ));
        Ok(())
    })
}

/// Collective: blocks the calling thread until every rank has called it, like MPI_Barrier. It waits for no stream.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_comm_barrier(comm: *mut warpwire_comm_t) -> warpwire_status_t {
    enter(|| COMMS.get(comm)?.comm.barrier())
}
