//! Tests of the way from Rust to PTX, of the layering, and of the manual. They need
//! cargo, rust-src and the checkout, but no GPU.

mod checkout;
mod header;
mod imports;
mod links;
mod metrics;
mod modules;
mod ptx;
mod settings;
mod template;
