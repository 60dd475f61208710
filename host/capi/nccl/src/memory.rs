//! Allocating and registering memory, and suspending a communicator's.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use warpwire::{Builder, Result, Window, WindowSet};
use warpwire_bootstrap::{ensure, error};
use warpwire_capi_common::handles::Handles;
use warpwire_capi_common::memory::{allocate, free};
use warpwire_capi_common::pointers::{Out, below};
use warpwire_capi_common::windows::Placed;
use warpwire_runtime::lifecycle::builder::current_gpu;

use crate::entry::Status;
use crate::rank::{Owner, Phase, Rank, Registered, WINDOWS};
use crate::types::Handle;
use crate::{comm, group};

/// `NCCL_WIN_COLL_SYMMETRIC`: all ranks give collectives the same offsets in the window.
const SYMMETRIC: c_int = 1;
/// `NCCL_SUSPEND_MEM`.
const SUSPEND_MEMORY: c_int = 1;

/// Collectives take any buffer as it is, so registering one only makes a handle.
static BUFFERS: Handles<Owner> = Handles::new("registered buffer");

pub(crate) fn window_of(rank: &Rank, handle: Handle) -> Result<Arc<Registered>> {
    let window = WINDOWS.get(handle)?;
    ensure!(window.owner == rank.owner(), "the window belongs to another communicator");
    Ok(window)
}

calls!(
    fn ncclMemAlloc(start: *mut *mut c_void, bytes: usize) -> Result<()> {
        Out::new("ptr", start)?.set(allocate(current_gpu(&Builder::default())?, bytes)?);
        Ok(())
    }

    fn ncclMemFree(start: *mut c_void) -> Result<()> {
        free(start)
    }

    fn ncclCommRegister(
        comm: Handle,
        _start: *mut c_void,
        _bytes: usize,
        handle: *mut Handle,
    ) -> Result<()> {
        Out::new("handle", handle)?.set(BUFFERS.insert(comm::find(comm)?.1.owner()));
        Ok(())
    }

    fn ncclCommDeregister(comm: Handle, handle: Handle) -> Result<()> {
        let owner = comm::find(comm)?.1.owner();
        if !handle.is_null() {
            ensure!(
                *BUFFERS.get(handle)? == owner,
                "the buffer is registered with another communicator"
            );
            BUFFERS.remove(handle)?;
        }
        Ok(())
    }

    fn ncclCommWindowRegister(
        comm: Handle,
        start: *mut c_void,
        bytes: usize,
        window: *mut Handle,
        flags: c_int,
    ) -> Result<Status> {
        group::task(|| {
            let (out, (comm, rank)) = (Out::new("win", window)?, comm::find(comm)?);
            out.set(std::ptr::null_mut());
            rank.check_active()?;
            let addresses = start.addr()..start.addr().saturating_add(bytes);
            Ok((comm, move || {
                rank.await_ranks("ncclCommWindowRegister")?;
                let builder =
                    Window::builder(if flags & SYMMETRIC == 0 { "plain" } else { "symmetric" })
                        .uneven();
                let window = builder.register(&rank.comm, addresses.start as *mut u8, bytes)?;
                let placed = Arc::new(Placed { window, addresses });
                if flags & SYMMETRIC != 0 {
                    rank.symmetric.add(placed.clone());
                }
                out.set(rank.register(placed)?);
                Ok(())
            }))
        })
    }

    fn ncclCommWindowDeregister(comm: Handle, window: Handle) -> Result<()> {
        let (_, rank) = comm::find(comm)?;
        if !window.is_null() {
            rank.symmetric.remove(&window_of(&rank, window)?.placed);
            WINDOWS.remove(window)?;
        }
        Ok(())
    }

    fn ncclWinGetUserPtr(comm: Handle, window: Handle, start: *mut *mut c_void) -> Result<()> {
        let registered = window_of(&comm::find(comm)?.1, window)?;
        Out::new("outUserPtr", start)?.set(registered.placed.addresses.start as *mut _);
        Ok(())
    }

    fn ncclCommSuspend(comm: Handle, flags: c_int) -> Result<Status> {
        group::task(|| {
            let (comm, rank) = comm::find(comm)?;
            rank.check_active()?;
            below("flags", flags, 2)?;
            Ok((comm, move || {
                if flags & SUSPEND_MEMORY != 0 {
                    rank.finish()?;
                    rank.await_ranks("ncclCommSuspend")?;
                    rank.scratch.1.lock().take();
                    WindowSet::new().keep_all(&rank.comm).suspend()?;
                    *rank.phase.lock() = Phase::Suspended;
                }
                Ok(())
            }))
        })
    }

    fn ncclCommResume(comm: Handle) -> Result<Status> {
        group::task(|| {
            let (comm, rank) = comm::find(comm)?;
            if *rank.phase.lock() != Phase::Suspended {
                return Err(error!(Unavailable, "the communicator is not suspended"));
            }
            Ok((comm, move || {
                rank.await_ranks("ncclCommResume")?;
                WindowSet::new().keep_all(&rank.comm).resume()?;
                *rank.phase.lock() = Phase::Active;
                Ok(())
            }))
        })
    }

    fn ncclCommMemStats(comm: Handle, which: c_int, value: *mut u64) -> Result<()> {
        let (out, (_, rank)) = (Out::new("value", value)?, comm::find(comm)?);
        let (windows, scratch) =
            (rank.comm.window_memory(), rank.scratch.1.lock().as_ref().map_or(0, |one| one.len()));
        let suspendable = windows.device + windows.suspended + scratch;
        let is_suspended = *rank.phase.lock() == Phase::Suspended;
        let lasting = warpwire_runtime::layer::devcomm_bytes(&rank.comm);
        let all = [suspendable, is_suspended.into(), lasting, suspendable + lasting];
        out.set(all[below("stat", which, all.len())?] as u64);
        Ok(())
    }
);
