//! The caller's memory, and memory that is allocated for it.

use std::collections::BTreeMap;
use std::ffi::c_void;

use parking_lot::Mutex;
use warpwire::{Buffer, Communicator, Result};
use warpwire_bootstrap::{ensure, error};
use warpwire_runtime::memory::Allocation;

static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

/// Allocates memory that can be registered as a window, on the GPU with this ordinal or else on the emulator. For
/// zero bytes it returns null.
pub fn allocate(gpu: Option<usize>, bytes: usize) -> Result<*mut c_void> {
    if bytes == 0 {
        return Ok(std::ptr::null_mut());
    }
    let allocation = Allocation::new(gpu, bytes)?;
    let start = allocation.as_ptr();
    ALLOCATIONS.lock().insert(start.addr(), allocation);
    Ok(start.cast())
}

/// Frees what [`allocate`] has returned.
pub fn free(start: *mut c_void) -> Result<()> {
    let found = ALLOCATIONS.lock().remove(&start.addr());
    ensure!(
        found.is_some() || start.is_null(),
        "{start:?} was not allocated here, or has been freed"
    );
    Ok(())
}

/// Returns the size of `count` elements of `size` bytes each.
pub fn bytes_of(count: usize, size: usize) -> Result<usize> {
    let bytes = count.checked_mul(size).filter(|bytes| *bytes < 1 << 48);
    bytes.ok_or_else(|| error!(Invalid, "a count of {count} exceeds the address space"))
}

/// Wraps the argument called `name`, which can be null if it has no bytes.
///
/// # Safety
/// `start` is null, or as for [`Buffer::from_raw_parts`].
pub unsafe fn buffer(
    comm: &Communicator,
    name: &str,
    start: *const c_void,
    bytes: usize,
) -> Result<Buffer<u8>> {
    ensure!(!start.is_null() || bytes == 0, "`{name}` is null");
    let start =
        if bytes == 0 { std::ptr::without_provenance_mut(256) } else { start.cast_mut().cast() };
    // SAFETY: the caller guarantees that the bytes are valid, and none is touched if there are none.
    unsafe { Buffer::from_raw_parts(comm, start, bytes) }
}
