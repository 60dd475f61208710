//! What `libwarpwire` and `libnccl.so.2` have in common. Neither imports the other, so that neither exports the
//! other's symbols.
//!
//! This crate is internal.

pub mod boundary;
pub mod collective;
pub mod handles;
pub mod logging;
pub mod memory;
pub mod pointers;
pub mod windows;
