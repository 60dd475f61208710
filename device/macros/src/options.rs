//! The options of `#[kernel]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::Parser;
use syn::{AngleBracketedGenericArguments, Expr, Result, Token};

#[derive(Default)]
pub(crate) struct Options {
    /// Fields of a `Limits`, each with its comma.
    limits: TokenStream,
    pub(crate) instances: Vec<AngleBracketedGenericArguments>,
    pub(crate) emulator_only: bool,
}

impl Options {
    pub(crate) fn parse(tokens: proc_macro::TokenStream) -> Result<Self> {
        let mut options = Self::default();
        let parser = syn::meta::parser(|option| {
            let name = option.path.require_ident()?;
            match name.to_string().as_str() {
                "max_threads" | "min_blocks" | "barriers_per_block" | "signals_per_block" => {
                    let value: Expr = option.value()?.parse()?;
                    options.limits.extend(quote!(#name: #value,));
                }
                "never_waits" => options.limits.extend(quote!(#name: true,)),
                "emulator_only" => options.emulator_only = true,
                "instances" => {
                    let list;
                    syn::parenthesized!(list in option.input);
                    options
                        .instances
                        .extend(list.parse_terminated(|input| input.parse(), Token![,])?);
                }
                _ => {
                    return Err(option.error(
                        "unknown option; there are max_threads, min_blocks, barriers_per_block, \
                         signals_per_block, never_waits, instances and emulator_only",
                    ));
                }
            }
            Ok(())
        });
        parser.parse(tokens)?;
        Ok(options)
    }

    /// A constant expression.
    pub(crate) fn limits(&self) -> TokenStream {
        let (fields, limits) = (&self.limits, quote!(::warpwire_device::__private::Limits));
        quote!(#limits { #fields ..#limits::DEFAULT }.checked())
    }
}
