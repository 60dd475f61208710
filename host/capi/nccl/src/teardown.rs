//! The ends of a communicator.

use std::ffi::c_int;
use std::sync::{Arc, Once, mpsc};
use std::time::Duration;

use warpwire::Result;
use warpwire_bootstrap::error;
use warpwire_capi_common::boundary::catch;
use warpwire_capi_common::pointers::below;
use warpwire_runtime::layer;

use crate::comm::{self, COMMS, Comm};
use crate::entry::Status;
use crate::group;
use crate::rank::{Phase, Rank};
use crate::types::Handle;

/// How long an abort waits for its kernels to end. They may be queued behind those of the next one to be aborted.
const ABORTING: Duration = Duration::from_secs(1);

/// Whether an operation is in flight, or another thread is in a call.
fn is_in_use(rank: &Arc<Rank>, holders: usize) -> bool {
    Arc::strong_count(rank) > holders || rank.is_busy()
}

/// A forked child must not touch its parent's locks or GPU.
fn is_inherited(rank: &Rank) -> bool {
    layer::link(&rank.comm).is_err()
}

/// Programs often abort in place of destroying. So an idle rank just leaves, which does not fail peers that are
/// still finishing. One that has a devcomm may have kernels in flight that we cannot see.
fn abort(rank: Arc<Rank>) -> Result<()> {
    if is_in_use(&rank, 1) || !rank.devcomms().is_empty() {
        rank.comm.abort("it called ncclCommAbort");
        let (done, ended) = mpsc::channel::<()>();
        group::spawn(move || {
            rank.drain();
            drop((rank, done));
        })?;
        let _ = ended.recv_timeout(ABORTING);
    }
    Ok(())
}

/// Has idle ranks leave at exit, so that a program need not destroy its communicators. If the exit status is not
/// 0, the peers hear that they have failed.
pub(crate) fn leave_at_exit() {
    extern "C" fn leave() {
        let _ = catch(|| {
            warpwire_bootstrap::exiting(false);
            let is_idle = |comm: &&Arc<Comm>| {
                comm.rank_now().is_some_and(|rank| !is_inherited(&rank) && !is_in_use(&rank, 2))
            };
            COMMS.all().iter().filter(is_idle).for_each(|comm| drop(comm.close()));
            Ok(())
        });
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the library is never unloaded.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(leave) });
}

/// Ends `handle`, and has `end` take its rank. Even for a non-blocking communicator, the call waits for that.
fn close(handle: Handle, waits_for_jobs: bool, end: fn(Arc<Rank>) -> Result<()>) -> Result<Status> {
    if handle.is_null() {
        return Ok(Status::Success);
    }
    group::task(|| {
        let (comm, handle) = (COMMS.get(handle)?, handle.addr());
        Ok((Comm::new(true), move || {
            if waits_for_jobs {
                // Until the rank is idle, another thread may have to abort it. The error comes again below.
                let _ = comm.rank().map(|rank| is_inherited(&rank) || rank.finish().is_ok());
            }
            let _ = COMMS.remove(handle as Handle);
            match comm.close() {
                Some(rank) if is_inherited(&rank) => {
                    std::mem::forget(rank);
                    Ok(())
                }
                rank => rank.map_or(Ok(()), end),
            }
        }))
    })
}

calls!(
    fn ncclCommFinalize(comm: Handle) -> Result<Status> {
        if comm.is_null() {
            return Ok(Status::Success);
        }
        group::task(|| {
            let (comm, rank) = comm::find(comm)?;
            if matches!(*rank.phase.lock(), Phase::Finalized | Phase::Revoked) {
                rank.check_active()?;
            }
            Ok((comm, move || {
                *rank.phase.lock() = Phase::Finalized;
                rank.finish()
            }))
        })
    }

    fn ncclCommDestroy(comm: Handle) -> Result<Status> {
        close(comm, true, |rank| {
            if *rank.phase.lock() == Phase::Revoked { Ok(()) } else { rank.check_own() }
        })
    }

    fn ncclCommAbort(comm: Handle) -> Result<Status> {
        close(comm, false, abort)
    }

    fn ncclCommRevoke(comm: Handle, flags: c_int) -> Result<Status> {
        if comm.is_null() {
            return Ok(Status::Success);
        }
        group::task(|| {
            below("revokeFlags", flags, 1)?;
            let comm = COMMS.get(comm)?;
            let rank = comm
                .rank_now()
                .ok_or_else(|| error!(Invalid, "the communicator is not connected"))?;
            if matches!(*rank.phase.lock(), Phase::Finalized | Phase::Revoked) {
                return Err(error!(Invalid, "the communicator has been finalized or revoked"));
            }
            Ok((comm, move || {
                *rank.phase.lock() = Phase::Revoked;
                // The communicator itself stays whole, so that it can be split.
                let devcomms = rank.devcomms();
                if is_in_use(&rank, 2) || !devcomms.is_empty() {
                    devcomms.iter().for_each(|one| one.devcomm.abort("it called ncclCommRevoke"));
                    rank.collectives.abort("it called ncclCommRevoke");
                    rank.rma.abort("it called ncclCommRevoke");
                    rank.drain();
                }
                Ok(())
            }))
        })
    }
);
