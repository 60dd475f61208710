//! Streams, and memory that no peer can reach.

use std::ffi::c_void;
use std::time::Duration;

use parking_lot::Mutex;
use warpwire::{Communicator, Result, Stream};
use warpwire_bootstrap::ensure;
use warpwire_capi_common::handles::Handles;
use warpwire_capi_common::memory::{allocate, buffer, free};
use warpwire_capi_common::pointers::{Out, slice};
use warpwire_runtime::stream::mark::mark;

use crate::comm::{COMMS, warpwire_comm_t};
use crate::status::{enter, warpwire_status_t};

static STREAMS: Handles<warpwire_stream_t> = Handles::new("stream");

/// `cudaStreamPerThread`.
const PER_THREAD: usize = 2;

/// A queue of calls that run in order, on a GPU or on the emulator.
pub struct warpwire_stream_t {
    stream: Mutex<Stream>,
    comm: Communicator,
}

pub(crate) fn on(
    stream: *mut warpwire_stream_t,
    enqueue: impl FnOnce(&Stream) -> Result<()>,
) -> Result<()> {
    enqueue(&STREAMS.get(stream)?.stream.lock())
}

unsafe fn make(
    comm: *mut warpwire_comm_t,
    out: *mut *mut warpwire_stream_t,
    new: impl FnOnce(&Communicator) -> Result<Stream>,
) -> Result<()> {
    let (out, comm) = (Out::new("stream", out)?, COMMS.get(comm)?.comm.clone());
    out.set(STREAMS.insert(warpwire_stream_t { stream: Mutex::new(new(&comm)?), comm }));
    Ok(())
}

/// Creates a stream on the rank's GPU, or on the emulator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_stream_create(
    comm: *mut warpwire_comm_t,
    stream: *mut *mut warpwire_stream_t,
) -> warpwire_status_t {
    enter(|| make(comm, stream, Communicator::stream))
}

/// Wraps a cudaStream_t, which must outlive the result. Calls on it can be captured in your CUDA graphs. A kernel
/// that fails blocks it, and ends the process unless warpwire_stream_synchronize collects the error within a second.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_stream_wrap(
    comm: *mut warpwire_comm_t,
    cuda_stream: *mut c_void,
    stream: *mut *mut warpwire_stream_t,
) -> warpwire_status_t {
    enter(|| {
        ensure!(
            cuda_stream.addr() != PER_THREAD,
            "the per-thread default stream cannot be wrapped"
        );
        make(comm, stream, |comm| Stream::from_raw(comm, cuda_stream))
    })
}

/// Ends the handle. The calls in flight go on.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_stream_destroy(stream: *mut warpwire_stream_t) -> warpwire_status_t {
    enter(|| STREAMS.remove(stream).map(drop))
}

/// Waits for the stream, like cudaStreamSynchronize, and returns the first fault among its calls.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_stream_synchronize(stream: *mut warpwire_stream_t) -> warpwire_status_t {
    enter(|| {
        // Other threads can enqueue meanwhile.
        let mut end = mark(&STREAMS.get(stream)?.stream.lock())?;
        while !end.wait(Duration::from_secs(60))? {}
        Ok(())
    })
}

/// Waits for the stream, and copies from the device to the host, like cudaMemcpy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_stream_read(
    stream: *mut warpwire_stream_t,
    host: *mut c_void,
    device: *const c_void,
    bytes: usize,
) -> warpwire_status_t {
    enter(|| {
        let stream = STREAMS.get(stream)?;
        ensure!(!host.is_null() || bytes == 0, "`host` is null");
        let data = stream.stream.lock().read(&buffer(&stream.comm, "device", device, bytes)?)?;
        host.cast::<u8>().copy_from_nonoverlapping(data.as_ptr(), bytes);
        Ok(())
    })
}

/// Waits for the stream, and copies from the host to the device, like cudaMemcpy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_stream_write(
    stream: *mut warpwire_stream_t,
    device: *mut c_void,
    host: *const c_void,
    bytes: usize,
) -> warpwire_status_t {
    enter(|| {
        let stream = STREAMS.get(stream)?;
        let (to, from) =
            (buffer(&stream.comm, "device", device, bytes)?, slice("host", host.cast(), bytes)?);
        stream.stream.lock().write(&to, from)
    })
}

/// Allocates zeroed memory on the rank's device, which can be registered as a window, like ncclMemAlloc. On a GPU it
/// takes whole pages of 2 MiB; the calls take memory from cudaMalloc too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_mem_alloc(
    comm: *mut warpwire_comm_t,
    bytes: usize,
    memory: *mut *mut c_void,
) -> warpwire_status_t {
    enter(|| {
        let out = Out::new("memory", memory)?;
        allocate(COMMS.get(comm)?.comm.gpu().map(|gpu| gpu.ordinal), bytes).map(|new| out.set(new))
    })
}

/// Frees memory from warpwire_mem_alloc, like ncclMemFree. No call in flight may use it.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_mem_free(memory: *mut c_void) -> warpwire_status_t {
    enter(|| free(memory))
}
