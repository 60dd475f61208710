//! `libnccl.so.2`: every function of NCCL's headers, on warpwire. `docs/nccl.md` says what differs.
#![allow(non_snake_case, reason = "the names are NCCL's")]
#![allow(clippy::too_many_arguments, reason = "the signatures are NCCL's")]
#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "an entry point is unsafe as a whole: its caller keeps to what nccl.h says of each pointer"
)]

// Each module imports only those before it.
#[macro_use]
mod entry;

mod types;

mod environment;

mod options;

mod rank;

mod comm;

mod launch;

mod group;

mod collectives;
mod devcomm;
mod device_api;
mod init;
mod memory;
mod one_sided;
mod params;
mod queries;
mod regroup;
mod teardown;
