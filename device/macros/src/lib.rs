//! `#[kernel]` and `#[derive(Param)]`.
//!
//! This crate is internal: use them through `warpwire-device`, which documents them.

mod code;
mod generic;
mod kernel;
mod options;
mod param;

use proc_macro::TokenStream;
use syn::Error;

#[allow(missing_docs, reason = "documented where it is re-exported")]
#[proc_macro_derive(Param)]
pub fn param(item: TokenStream) -> TokenStream {
    param::expand(item).unwrap_or_else(Error::into_compile_error).into()
}

#[allow(missing_docs, reason = "documented where it is re-exported")]
#[proc_macro_attribute]
pub fn kernel(options: TokenStream, item: TokenStream) -> TokenStream {
    kernel::expand(options, item).unwrap_or_else(Error::into_compile_error).into()
}
