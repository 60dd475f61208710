//! Failing, and making a communicator from another.

use std::ffi::{c_char, c_int};

use warpwire::{MAX_RANKS, Result};
use warpwire_bootstrap::ensure;
use warpwire_capi_common::pointers::{Out, below, slice, text};
use warpwire_runtime::lifecycle::meeting::Meeting;

use crate::comm::{COMMS, hand_out, warpwire_comm_t, warpwire_id_t};
use crate::status::{enter, warpwire_status_t};

/// Returns the first failure that is known so far, without waiting, like ncclCommGetAsyncError.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_comm_check(comm: *mut warpwire_comm_t) -> warpwire_status_t {
    enter(|| COMMS.get(comm)?.comm.check())
}

/// Ends all waits, here and on the peers, with an error that gives `reason`, like ncclCommRevoke. The communicator
/// can then only be shrunk or destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_comm_abort(
    comm: *mut warpwire_comm_t,
    reason: *const c_char,
) -> warpwire_status_t {
    enter(|| {
        COMMS.get(comm)?.comm.abort(text("reason", reason)?);
        Ok(())
    })
}

/// Gives 1 if `rank` has died or aborted, as far as this rank has heard, and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_comm_has_failed(
    comm: *mut warpwire_comm_t,
    rank: c_int,
    failed: *mut c_int,
) -> warpwire_status_t {
    enter(|| {
        let (out, comm) = (Out::new("failed", failed)?, COMMS.get(comm)?);
        out.set(comm.comm.failed_ranks().contains(&below("rank", rank, comm.comm.size())?).into());
        Ok(())
    })
}

/// Collective: makes a communicator for each `colour`, with its ranks in the order of `key`, like ncclCommSplit. A
/// rank with a negative colour gets null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_comm_split(
    comm: *mut warpwire_comm_t,
    colour: c_int,
    key: c_int,
    child: *mut *mut warpwire_comm_t,
) -> warpwire_status_t {
    enter(|| {
        let out = Out::new("child", child)?;
        let child = COMMS.get(comm)?.comm.split(colour.try_into().ok(), key.into())?;
        out.set(child.map_or(std::ptr::null_mut(), hand_out));
        Ok(())
    })
}

/// Collective among the survivors: aborts `comm`, and makes a communicator of the ranks that call this, like
/// ncclCommShrink with NCCL_SHRINK_ABORT. Silent ranks are awaited until the timeout, unless `without` lists them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_comm_shrink(
    comm: *mut warpwire_comm_t,
    without: *const c_int,
    count: usize,
    child: *mut *mut warpwire_comm_t,
) -> warpwire_status_t {
    enter(|| {
        let (out, comm) = (Out::new("child", child)?, COMMS.get(comm)?);
        let without = slice("without", without, count)?
            .iter()
            .map(|&rank| below("without", rank, comm.comm.size()));
        out.set(hand_out(comm.comm.shrink(&without.collect::<Result<Vec<_>>>()?)?));
        Ok(())
    })
}

/// Collective: makes a communicator of `size` ranks, in which those of `comm` keep their numbers, like ncclCommGrow.
/// The new ranks call warpwire_comm_connect with the same `id`. `comm` goes on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_comm_grow(
    comm: *mut warpwire_comm_t,
    id: *const warpwire_id_t,
    size: c_int,
    grown: *mut *mut warpwire_comm_t,
) -> warpwire_status_t {
    enter(|| {
        let (out, id, comm) =
            (Out::new("grown", grown)?, &slice("id", id, 1)?[0], COMMS.get(comm)?);
        let (comm, size) = (&comm.comm, below("size", size, MAX_RANKS + 1)?);
        ensure!(
            size >= comm.size(),
            "`size` is {size}, and the communicator has {} already",
            comm.size()
        );
        let meeting = Meeting::from_parent(
            comm,
            (0..comm.size()).collect(),
            &id.bytes,
            (comm.rank(), size),
            comm.timeout(),
        )?;
        out.set(hand_out(meeting.connect()?));
        Ok(())
    })
}
