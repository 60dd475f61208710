//! Tests of the way from Rust to PTX, and of the manual. They need cargo, rust-src and the checkout, but no GPU.

mod metrics;
mod ptx;
mod settings;
mod template;
