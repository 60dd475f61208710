//! Puts, gets and signals in stream order.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use warpwire::{Buffer, Communicator, Pages, Result, Rma, Stream, WaitOutcome, Window};
use warpwire_bootstrap::error;
use warpwire_capi_common::handles::Handles;
use warpwire_capi_common::memory::buffer;
use warpwire_capi_common::pointers::{Out, below, slice};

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

/// The pages that one call moves: for each i, page `local_pages[i]` on this rank and page `remote_pages[i]` on the peer.
/// Pages count from each side's offset. The lists are in host memory, and are copied by the call.
#[repr(C)]
pub struct warpwire_pages_t {
    /// This rank's side.
    pub window: *mut warpwire_window_t,
    /// In bytes.
    pub offset: usize,
    pub page_bytes: usize,
    pub count: usize,
    pub local_pages: *const u64,
    pub remote_pages: *const u64,
}

/// One sender's signal.
#[repr(C)]
pub struct warpwire_awaited_t {
    pub peer: c_int,
    pub signal: usize,
}

/// Returns this rank's side, and then the peer's, each with its list.
unsafe fn paged_sides<'a>(
    remote: &warpwire_remote_t,
    pages: &warpwire_pages_t,
) -> Result<[(Window<u8>, &'a [u64]); 2]> {
    let ours = window::whole(pages.window)?.slice(pages.offset..)?;
    let theirs = window::whole(remote.window)?.slice(remote.offset..)?;
    Ok([
        (ours, slice("local_pages", pages.local_pages, pages.count)?),
        (theirs, slice("remote_pages", pages.remote_pages, pages.count)?),
    ])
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

/// Enqueues a put of a list of pages, in one launch. The peer sees them after a later signal or barrier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_put_pages(
    rma: *mut warpwire_rma_t,
    stream: *mut warpwire_stream_t,
    to: warpwire_remote_t,
    pages: warpwire_pages_t,
) -> warpwire_status_t {
    with_peer(rma, stream, to.peer, |rma, stream, peer| {
        let [from, to] = paged_sides(&to, &pages)?;
        let pages = Pages::new(pages.page_bytes, to.1, from.1);
        rma.rma.put_pages(stream, peer, &to.0, &from.0, pages, None)
    })
}

/// Enqueues a get of a list of pages, in one launch. Later work on the stream can read them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_get_pages(
    rma: *mut warpwire_rma_t,
    stream: *mut warpwire_stream_t,
    pages: warpwire_pages_t,
    from: warpwire_remote_t,
) -> warpwire_status_t {
    with_peer(rma, stream, from.peer, |rma, stream, peer| {
        let [to, from] = paged_sides(&from, &pages)?;
        rma.rma.get_pages(stream, peer, &to.0, &from.0, Pages::new(pages.page_bytes, to.1, from.1))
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

/// Gives how many times `peer` has sent `signal`, less what waits have consumed. It consumes nothing, and waits for no
/// peer and none of your streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_poll_signal(
    rma: *mut warpwire_rma_t,
    peer: c_int,
    signal: usize,
    count: *mut u64,
) -> warpwire_status_t {
    enter(|| {
        let (out, rma) = (Out::new("count", count)?, RMAS.get(rma)?);
        out.set(rma.rma.poll_signal(below("peer", peer, rma.comm.size())?, signal)?);
        Ok(())
    })
}

/// Blocks this thread until one of the `len` `signals` has come `count` times, consumes those, and gives its position.
/// After `timeout_ms`, which can be zero, it gives -1. If nothing has come and a sender is gone, it gives that one's
/// position, and returns WARPWIRE_PEER_FAILED. Neither poisons the rma.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_wait_any(
    rma: *mut warpwire_rma_t,
    signals: *const warpwire_awaited_t,
    len: usize,
    count: u64,
    timeout_ms: u64,
    index: *mut c_int,
) -> warpwire_status_t {
    enter(|| {
        let (out, rma) = (Out::new("index", index)?, RMAS.get(rma)?);
        out.set(-1);
        let signals = slice("signals", signals, len)?.iter();
        let signals =
            signals.map(|one| Ok((below("peer", one.peer, rma.comm.size())?, one.signal)));
        let signals = signals.collect::<Result<Vec<_>>>()?;
        match rma.rma.wait_any(&signals, count, Duration::from_millis(timeout_ms))? {
            WaitOutcome::Signal(index) => out.set(index as c_int),
            WaitOutcome::PeerGone(index) => {
                out.set(index as c_int);
                return Err(error!(PeerFailed, "rank {} has failed or left", signals[index].0));
            }
            _ => {}
        }
        Ok(())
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
