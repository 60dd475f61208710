//! Windows.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use warpwire::{Communicator, Location, Result, Window, WindowBuilder, WindowSet};
use warpwire_bootstrap::ensure;
use warpwire_capi_common::handles::Handles;
use warpwire_capi_common::pointers::{Out, give, text};
use warpwire_capi_common::windows::{Placed, addresses};

use crate::comm::{COMMS, warpwire_comm_t};
use crate::status::{enter, warpwire_status_t};

static WINDOWS: Handles<warpwire_window_t> = Handles::new("window");

/// A window's flag: all ranks give collectives the same offsets in it, so peers write straight into the outputs.
pub const WARPWIRE_WINDOW_SYMMETRIC: u32 = 1;
/// A window's flag: its size can differ by rank.
pub const WARPWIRE_WINDOW_UNEVEN: u32 = 2;

/// Memory that peers can put to and get from, like ncclWindow_t.
pub struct warpwire_window_t {
    placed: Arc<Placed>,
    comm: Arc<warpwire_comm_t>,
}

/// Returns `bytes` bytes of the window, from `offset`.
pub(crate) fn part(
    window: *mut warpwire_window_t,
    offset: usize,
    bytes: usize,
) -> Result<Window<u8>> {
    WINDOWS.get(window)?.placed.window.slice(offset..offset.saturating_add(bytes))
}

pub(crate) fn whole(window: *mut warpwire_window_t) -> Result<Window<u8>> {
    Ok(WINDOWS.get(window)?.placed.window.clone())
}

unsafe fn make(
    (comm, name, flags): (*mut warpwire_comm_t, *const c_char, u32),
    out: *mut *mut warpwire_window_t,
    new: impl FnOnce(WindowBuilder<u8>, &Communicator) -> Result<Placed>,
) -> Result<()> {
    let (out, comm, builder) =
        (Out::new("window", out)?, COMMS.get(comm)?, Window::builder(text("name", name)?));
    ensure!(
        flags & !(WARPWIRE_WINDOW_SYMMETRIC | WARPWIRE_WINDOW_UNEVEN) == 0,
        "`flags` is {flags}, with an unknown bit"
    );
    let builder = if flags & WARPWIRE_WINDOW_UNEVEN == 0 { builder } else { builder.uneven() };
    let placed = Arc::new(new(builder, &comm.comm)?);
    if flags & WARPWIRE_WINDOW_SYMMETRIC != 0 {
        comm.symmetric.add(placed.clone());
    }
    out.set(WINDOWS.insert(warpwire_window_t { placed, comm }));
    Ok(())
}

/// Ends the handle, and returns the window.
fn take(window: *mut warpwire_window_t) -> Result<Window<u8>> {
    let window = WINDOWS.remove(window)?;
    window.comm.symmetric.remove(&window.placed);
    Ok(window.placed.window.clone())
}

/// Collective: allocates a zeroed window, like nvshmem_calloc. The ranks compare `name`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_window_create(
    comm: *mut warpwire_comm_t,
    name: *const c_char,
    bytes: usize,
    flags: u32,
    window: *mut *mut warpwire_window_t,
) -> warpwire_status_t {
    enter(|| {
        make((comm, name, flags), window, |builder, comm| {
            let window = builder.segment(Location::Device, bytes).build(comm)?;
            Ok(Placed { addresses: addresses(&window.local()), window })
        })
    })
}

/// Collective: makes a window of memory from cudaMalloc, warpwire_mem_alloc or cuMemMap, aligned to 256 bytes, like
/// ncclCommWindowRegister. Peers can write it until warpwire_window_close has returned, or they are all gone, so do not
/// free it sooner. Several communicators can register the same memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_window_register(
    comm: *mut warpwire_comm_t,
    name: *const c_char,
    memory: *mut c_void,
    bytes: usize,
    flags: u32,
    window: *mut *mut warpwire_window_t,
) -> warpwire_status_t {
    enter(|| {
        make((comm, name, flags), window, |builder, comm| {
            let window = builder.register(comm, memory.cast(), bytes)?;
            Ok(Placed { addresses: memory.addr()..memory.addr() + bytes, window })
        })
    })
}

/// Gives the device address of this rank's part, like ncclWinGetUserPtr.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_window_pointer(
    window: *mut warpwire_window_t,
    memory: *mut *mut c_void,
) -> warpwire_status_t {
    enter(|| give("memory", memory, WINDOWS.get(window)?.placed.addresses.start as *mut _))
}

/// Collective: gives the window a multicast address, for the multimem calls of kernels, and says whether that worked.
/// If not, those calls reach each direct peer by itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_window_multimem(
    window: *mut warpwire_window_t,
    has_it: *mut c_int,
) -> warpwire_status_t {
    enter(|| give("has_it", has_it, WINDOWS.get(window)?.placed.window.multimem()?.into()))
}

/// Collective: ends the handle on all ranks together, like nvshmem_free. Registered memory is yours again after it.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_window_close(window: *mut warpwire_window_t) -> warpwire_status_t {
    enter(|| take(window)?.close())
}

/// Ends the handle on this rank alone, like ncclCommWindowDeregister. Peers' puts still land in its memory.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_window_destroy(window: *mut warpwire_window_t) -> warpwire_status_t {
    enter(|| take(window).map(drop))
}

/// Collective: frees the device memory of all windows but the registered ones, and keeps their contents on the
/// host, like ncclCommSuspend. Their addresses must not be used until warpwire_comm_resume.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_comm_suspend(comm: *mut warpwire_comm_t) -> warpwire_status_t {
    enter(|| WindowSet::new().keep_all(&COMMS.get(comm)?.comm).suspend())
}

/// Collective: restores the windows at their old addresses, like ncclCommResume.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_comm_resume(comm: *mut warpwire_comm_t) -> warpwire_status_t {
    enter(|| WindowSet::new().keep_all(&COMMS.get(comm)?.comm).resume())
}
