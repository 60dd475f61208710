//! The clock of every deadline in a kernel. It stands still while the host's process is suspended.
//!
//! A GPU's kernels run on meanwhile, and the emulator's would see its clock jump. So the host
//! publishes its own running time several times a second, and this clock follows the machine's for at
//! most [`LONGEST_GAP_NS`] after it last saw that change.

use core::mem::offset_of;

use warpwire_abi::{Clock, LONGEST_GAP_NS, Layout, Status};
use warpwire_simt::{ON_GPU, thread};

use crate::caller::Caller;
use crate::{Atomic, Ordering, Scope};

/// At most one thread reads the host's running time, which is in host memory, in each period of this length.
const LOOK_EVERY_NS: u64 = 1 << 22;
/// The emulator orders every access. It would take a release for progress, and so not sleep in a long wait.
const RELEASE: Ordering = if ON_GPU { Ordering::Release } else { Ordering::Relaxed };

/// Returns how long a wait has lasted. The caller starts `started` at zero, and leaves it to this function.
#[inline(always)]
pub(crate) fn waited_ns(caller: Caller, started: &mut u64) -> u64 {
    let now = running_ns(caller);
    if *started == 0 {
        *started = now;
    }
    now.saturating_sub(*started)
}

/// The time, or zero while the host is not known to be running.
#[cold]
#[inline(never)]
fn running_ns(caller: Caller) -> u64 {
    let comm = caller.comm();
    let word = |field: usize| comm.word::<u64>(Layout::CLOCK + field as u32, Scope::Gpu);
    let (skipped, ceiling) = (word(offset_of!(Clock, skipped)), word(offset_of!(Clock, ceiling)));
    let (looked, turn) = (word(offset_of!(Clock, looked)), thread::now_ns() / LOOK_EVERY_NS);
    if looked.load(Ordering::Relaxed) < turn && looked.fetch_max(turn, Ordering::Relaxed) < turn {
        let at = comm.header.status + offset_of!(Status, running_ns) as u64;
        // SAFETY: the word lies in the status, which outlives the launch.
        let host = unsafe { Atomic::<u64>::global(at, Scope::System) }.load(Ordering::Relaxed);
        let before = word(offset_of!(Clock, host)).fetch_max(host, Ordering::Relaxed);
        if before < host {
            // If no thread has read the host's time for long, count what the host says it ran in between.
            let most =
                ceiling.load(Ordering::Acquire) + (host - before).saturating_sub(LONGEST_GAP_NS);
            let real = thread::now_ns();
            let now = real.saturating_sub(skipped.load(Ordering::Relaxed)).min(most);
            skipped.fetch_max(real - now, Ordering::Relaxed);
            ceiling.fetch_max(now + LONGEST_GAP_NS, RELEASE);
        }
    }
    // This acquires the update above, so that a new ceiling never meets an old `skipped`.
    let most = ceiling.load(Ordering::Acquire);
    let now = thread::now_ns().saturating_sub(skipped.load(Ordering::Relaxed));
    if now <= most { now | 1 } else { 0 }
}
