//! Tests of the way from Rust to PTX. They need cargo, rust-src and the checkout, but no GPU.

mod ptx;
mod template;
