//! `warpwire._native`: the host crate in terms of bytes and addresses.
//!
//! It trusts its caller, the Python package, to pass only valid addresses and to keep their memory
//! alive. `warpwire/_native.pyi` lists what is here.

mod collectives;
mod comm;
mod connect;
mod dlpack;
mod error;
mod factor;
mod kernels;
mod memory;
mod moe;
mod norm;
mod prefill;
mod request;
mod rma;
mod segments;
mod stream;
mod tensors;
mod waiting;

use std::ffi::OsString;

use pyo3::prelude::*;

#[cfg(feature = "wheel")]
const _: () = assert!(
    warpwire::__private::HAS_PTX,
    "a wheel must hold the GPU's code, which needs rust-src: run `rustup component add rust-src`"
);

/// Runs the `warpwire` command.
#[pyfunction]
fn main(py: Python<'_>, args: Vec<OsString>) -> u8 {
    // SAFETY: the entry point calls this before any thread has started.
    py.detach(|| unsafe { warpwire_cli::main(args.into_iter()) })
}

/// Seconds on the clock of deadlines.
#[pyfunction]
fn running_time() -> f64 {
    warpwire_task::clock::Instant::now().since_origin().as_secs_f64()
}

#[pymodule(gil_used = false)]
mod _native {
    #[pymodule_export]
    use super::{
        collectives::Collectives,
        comm::{Comm, Invitation, exiting, mailbox_exists, settings},
        connect::{connect, has_gpu, job_variables, join},
        kernels::{DevComm, Kernel, link},
        main,
        memory::{Buffer, Window},
        moe::{Moe, Plan, Sent, moe_bytes},
        norm::FusedNorm,
        prefill::{Prefill, Routing},
        request::Request,
        rma::Rma,
        running_time,
        segments::{offer_segment, segment_functions},
        stream::{Point, Sequence, Stream},
        tensors::TensorReader,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const DEVICE_VERSION: u32 = warpwire_runtime::foreign::VERSION;
}
