//! What a CPU thread needs to write a device's registers.

use std::sync::atomic::{Ordering, fence};

/// Orders stores to memory and to a device's registers. Fences between CPUs do not cover those.
pub fn device_fence() {
    fence(Ordering::SeqCst);
    // SAFETY: a fence touches no memory.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => std::arch::asm!("sfence", options(nostack, preserves_flags)),
            target_arch = "aarch64" => std::arch::asm!("dsb st", options(nostack, preserves_flags)),
        }
    }
}
