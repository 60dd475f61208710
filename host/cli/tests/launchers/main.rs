//! Starts the real `warpwire` binary as other launchers do, across network namespaces, and on
//! stand-ins for the CUDA driver.
//!
//! These tests use the emulator alone. They need a C compiler, Open MPI, iproute2 and util-linux, which
//! `scripts/test` installs, and a kernel that lets this user make user namespaces.

mod drivers;
mod job;
mod namespaces;
mod one_host;
#[allow(dead_code, reason = "shared with the other test binary, which uses the rest")]
#[path = "../cli/process.rs"]
mod process;
mod secrets;
