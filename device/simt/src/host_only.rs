//! Items that only the host's build of a crate has.

/// Keeps its items on the CPU.
#[cfg(not(target_arch = "nvptx64"))]
#[macro_export]
macro_rules! host_only {
    ($($item:item)*) => { $($item)* };
}

/// Drops its items on the GPU.
#[cfg(target_arch = "nvptx64")]
#[macro_export]
macro_rules! host_only {
    ($($item:item)*) => {};
}
