//! The progress kernel, which serves the receive ring while no other kernel does.

use warpwire_device::now_ns;
use warpwire_device::prelude::*;

/// Threads in the progress kernel's one block: enough to take the largest delivery.
pub const THREADS: usize = 256;

/// The kernel ends after this long without work.
const IDLE_NS: u64 = 300_000;
/// The kernel ends after this long in any case, since freeing GPU memory waits for every kernel.
const LIFE_NS: u64 = 5_000_000;

/// Serves the receive ring for a short while.
#[kernel(max_threads = 256)]
pub fn progress(block: Block, comm: DevComm) -> Result<()> {
    let born = now_ns();
    let mut busy = born;
    loop {
        let (worked, now) = (comm.progress(block), now_ns());
        if worked {
            busy = now;
        }
        if block.any(now - busy > IDLE_NS || now - born > LIFE_NS) {
            return Ok(());
        }
    }
}
