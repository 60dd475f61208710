//! Each page of the manual documents a module here, so `cargo test --doc` runs its samples.
#![allow(missing_docs, reason = "the page explains its kernel")]

include!(concat!(env!("OUT_DIR"), "/first_kernel.rs"));

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
