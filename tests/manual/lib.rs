//! Each page of the manual documents a module here, so `cargo test --doc` runs its samples.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
