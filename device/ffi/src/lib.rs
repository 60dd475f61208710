//! The device API as C functions, for kernels in Triton and CUDA C++. `include/warpwire/functions.h` declares and
//! documents them.
//!
//! This crate is internal. Each function only checks its arguments, and makes the call that a Rust kernel would.
#![no_std]
#![allow(
    missing_docs,
    clippy::missing_safety_doc,
    reason = "the header has the comments, and says what a kernel must pass"
)]
#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "a function is unsafe as a whole: its views and strings are live, as the header demands"
)]
#![allow(clippy::too_many_arguments, reason = "Triton can pass only scalars")]

/// Exports a function that takes a devcomm, a site and these words. Its symbol has the version in it, so that code
/// which was compiled for another does not link.
macro_rules! function {
    ($name:ident $($suffix:ident)?, |$call:ident $(, $arg:ident)* $(,)?| $body:expr) => {
        #[unsafe(export_name = concat!(
            "warpwire", warpwire_abi::version!(), "_", stringify!($name) $(, "_", stringify!($suffix))?
        ))]
        #[inline(always)]
        #[allow(unused_attributes, reason = "the IR keeps `inline`, for Triton")]
        pub unsafe extern "C" fn $name(
            resources: u64,
            shape0: u64,
            shape1: u64,
            timeout_ns: u64,
            site: u64,
            $($arg: u64),*
        ) -> u64 {
            let shape = warpwire_abi::foreign::Shape(shape0, shape1);
            warpwire_device::foreign::Call::new(resources, shape, timeout_ns, site).run(
                #[inline(always)]
                |$call| $body,
            )
        }
    };
}

/// A module that has this variable was linked with these functions.
#[unsafe(export_name = concat!("warpwire", warpwire_abi::version!(), "_version"))]
pub static VERSION: u32 = warpwire_abi::VERSION;

pub mod flags;

mod arguments;
mod collective;
mod single;

pub use collective::{block, thread, warp};
pub use single::*;
