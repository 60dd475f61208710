//! Drives the real `warpwire` binary.
//!
//! The tests need no checkout: `WARPWIRE_TEST_BIN` names the binary if it has moved, and
//! `WARPWIRE_DEVICE` chooses the device.

mod bad_input;
mod bench;
mod certify;
mod compare;
mod descendants;
mod doctor;
mod hosts;
mod launcher;
mod layer;
mod moe;
mod params;
mod prefill;
mod process;
mod races;
mod soak;
mod tune;
mod unordered;
