//! Puts, gets and signals in stream order.

use std::ffi::{c_int, c_void};

use warpwire::{Buffer, Communicator, Result, Rma, Stream, Window};
use warpwire_capi_common::handles::Handles;
use warpwire_capi_common::memory::buffer;
use warpwire_capi_common::pointers::{Out, below};

use crate::comm::{COMMS, warpwire_comm_t};
use crate::status::{enter, warpwire_status_t};
use crate::stream::{self, warpwire_stream_t};
use crate::window::{self, warpwire_window_t};

static RMAS: Handles<warpwire_rma_t> = Handles::new("rma");

/// One-sided calls for programs that write no kernel. Its puts, gets, signals and barriers run in the order in which
/// they were made, on whatever streams.
pub struct warpwire_rma_t {
    rma: Rma,
    comm: Communicator,
}

/// A place in a peer's part of a window.
#[repr(C)]
pub struct warpwire_remote_t {
    pub peer: c_int,
    pub window: *mut warpwire_window_t,
    /// In bytes.
    pub offset: usize,
}

fn with_peer(
    rma: *mut warpwire_rma_t,
    stream: *mut warpwire_stream_t,
    peer: c_int,
    call: impl FnOnce(&warpwire_rma_t, &Stream, usize) -> Result<()>,
) -> warpwire_status_t {
    enter(|| {
        let rma = RMAS.get(rma)?;
        stream::on(stream, |stream| call(&rma, stream, below("peer", peer, rma.comm.size())?))
    })
}

unsafe fn sides(
    rma: &warpwire_rma_t,
    remote: &warpwire_remote_t,
    local: *const c_void,
    bytes: usize,
) -> Result<(Window<u8>, Buffer<u8>)> {
    Ok((
        window::part(remote.window, remote.offset, bytes)?,
        buffer(&rma.comm, "local", local, bytes)?,
    ))
}

/// Collective: creates it, with this many signals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_rma_create(
    comm: *mut warpwire_comm_t,
    signals: usize,
    rma: *mut *mut warpwire_rma_t,
) -> warpwire_status_t {
    enter(|| {
        let (out, comm) = (Out::new("rma", rma)?, COMMS.get(comm)?.comm.clone());
        out.set(
            RMAS.insert(warpwire_rma_t {
                rma: Rma::builder().signals(signals).build(&comm)?,
                comm,
            }),
        );
        Ok(())
    })
}

/// Ends the handle. The calls in flight go on.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_rma_destroy(rma: *mut warpwire_rma_t) -> warpwire_status_t {
    enter(|| RMAS.remove(rma).map(drop))
}

/// Enqueues a put, like nvshmemx_putmem_on_stream. The peer sees the data after a later signal or barrier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_put(
    rma: *mut warpwire_rma_t,
    stream: *mut warpwire_stream_t,
    to: warpwire_remote_t,
    local: *const c_void,
    bytes: usize,
) -> warpwire_status_t {
    with_peer(rma, stream, to.peer, |rma, stream, peer| {
        let (to, from) = sides(rma, &to, local, bytes)?;
        rma.rma.put(stream, peer, &to, &from)
    })
}

/// Enqueues a put and then a signal, like ncclPutSignal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_put_signal(
    rma: *mut warpwire_rma_t,
    stream: *mut warpwire_stream_t,
    to: warpwire_remote_t,
    local: *const c_void,
    bytes: usize,
    signal: usize,
) -> warpwire_status_t {
    with_peer(rma, stream, to.peer, |rma, stream, peer| {
        let (to, from) = sides(rma, &to, local, bytes)?;
        rma.rma.put_signal(stream, peer, &to, &from, signal)
    })
}

/// Enqueues a get, like nvshmemx_getmem_on_stream. Later work on the stream can read `local`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_get(
    rma: *mut warpwire_rma_t,
    stream: *mut warpwire_stream_t,
    local: *mut c_void,
    from: warpwire_remote_t,
    bytes: usize,
) -> warpwire_status_t {
    with_peer(rma, stream, from.peer, |rma, stream, peer| {
        let (from, to) = sides(rma, &from, local, bytes)?;
        rma.rma.get(stream, peer, &to, &from)
    })
}

/// Enqueues an increment of `signal` on `peer`, like ncclSignal. It arrives after the earlier puts to that peer.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_signal(
    rma: *mut warpwire_rma_t,
    stream: *mut warpwire_stream_t,
    peer: c_int,
    signal: usize,
) -> warpwire_status_t {
    with_peer(rma, stream, peer, |rma, stream, peer| rma.rma.signal(stream, peer, signal))
}

/// Blocks the stream until `peer` has sent `signal` `count` more times than earlier waits have consumed, like
/// ncclWaitSignal.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_wait_signal(
    rma: *mut warpwire_rma_t,
    stream: *mut warpwire_stream_t,
    peer: c_int,
    signal: usize,
    count: u64,
) -> warpwire_status_t {
    with_peer(rma, stream, peer, |rma, stream, peer| {
        rma.rma.wait_signal(stream, [peer], signal, count)
    })
}

/// Collective: blocks the stream until all ranks have come this far and their puts to this one have landed, like
/// nvshmemx_barrier_all_on_stream.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_rma_barrier(
    rma: *mut warpwire_rma_t,
    stream: *mut warpwire_stream_t,
) -> warpwire_status_t {
    enter(|| stream::on(stream, |stream| RMAS.get(rma)?.rma.barrier(stream)))
}
