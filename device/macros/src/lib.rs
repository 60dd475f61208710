//! `#[kernel]` and `#[derive(Param)]`.
//!
//! This crate is internal: use them through `warpwire-device`, which documents them.

mod param;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use proc_macro::TokenStream;
use proc_macro2::Span;
use quote::{format_ident, quote};
use syn::parse::Parser;
use syn::{Error, FnArg, Ident, ItemFn, LitInt, Pat, Result, Safety, Type};

struct Limits {
    max_threads: usize,
    barriers_per_block: usize,
    signals_per_block: usize,
    never_waits: bool,
}

#[allow(missing_docs, reason = "documented where it is re-exported")]
#[proc_macro_derive(Param)]
pub fn param(item: TokenStream) -> TokenStream {
    param::expand(item).unwrap_or_else(Error::into_compile_error).into()
}

#[allow(missing_docs, reason = "documented where it is re-exported")]
#[proc_macro_attribute]
pub fn kernel(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(options, item).unwrap_or_else(Error::into_compile_error).into()
}

fn expand(options: TokenStream, item: TokenStream) -> Result<proc_macro2::TokenStream> {
    let Limits { max_threads, barriers_per_block, signals_per_block, never_waits } =
        limits(options)?;
    let fingerprint = fingerprint(&item);
    let mut body: ItemFn = syn::parse(item)?;
    let (args, types): (Vec<_>, Vec<_>) = parameters(&body)?.into_iter().unzip();

    let name = std::mem::replace(&mut body.sig.ident, Ident::new("__body", Span::call_site()));
    let vis = std::mem::replace(&mut body.vis, syn::Visibility::Inherited);
    let attrs = std::mem::take(&mut body.attrs);
    let unsafety = matches!(body.sig.safety, Safety::Unsafe(_)).then(|| quote!(unsafe));
    // warpwire-build reads the suffix, since Rust has no way to write PTX's `.maxntid`.
    let stem = name.to_string().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let [direct, proxy, gdaki] = ["direct", "proxy", "gdaki"]
        .map(|routes| format!("{stem}_{fingerprint:08x}_{routes}_t{max_threads}"));
    let layout = format!("warpwire_layout_{stem}_{fingerprint:08x}");

    Ok(quote! {
        ::warpwire_device::__private::kernel! {
            #(#attrs)* #vis [#unsafety] fn #name(#(#args: #types),*);
            symbols: [#direct, #proxy, #gdaki],
            layout: #layout,
            limits: ::warpwire_device::__private::Limits {
                max_threads: #max_threads,
                barriers_per_block: #barriers_per_block,
                signals_per_block: #signals_per_block,
                never_waits: #never_waits,
            },
            header: ::warpwire_device::__private::CommHeader,
            enter: ::warpwire_device::__private::enter,
            #[inline(always)] #body
        }
    })
}

fn limits(options: TokenStream) -> Result<Limits> {
    let mut limits = Limits {
        max_threads: 1024,
        barriers_per_block: 0,
        signals_per_block: 0,
        never_waits: false,
    };
    let parser = syn::meta::parser(|option| {
        let number = || option.value()?.parse::<LitInt>()?.base10_parse::<usize>();
        match option.path.require_ident()?.to_string().as_str() {
            "max_threads" => match number()? {
                threads @ 32..=1024 if threads.is_multiple_of(32) => limits.max_threads = threads,
                _ => return Err(option.error("max_threads is a multiple of 32, up to 1024")),
            },
            "barriers_per_block" => limits.barriers_per_block = number()?,
            "signals_per_block" => limits.signals_per_block = number()?,
            "never_waits" => limits.never_waits = true,
            _ => {
                let known = "max_threads, barriers_per_block, signals_per_block and never_waits";
                return Err(option.error(format!("unknown option; there are {known}")));
            }
        }
        Ok(())
    });
    parser.parse(options)?;
    Ok(limits)
}

/// The parameters that the launcher takes: all but the block and the devcomm.
fn parameters(function: &ItemFn) -> Result<Vec<(Ident, Type)>> {
    let signature = &function.sig;
    if !signature.generics.params.is_empty() {
        let advice = "a kernel cannot be generic; call a generic function from it";
        return Err(Error::new_spanned(&signature.generics, advice));
    }
    if signature.inputs.len() < 2 {
        let advice = "a kernel's first two parameters are a `Block` and a `DevComm`";
        return Err(Error::new_spanned(&signature.ident, advice));
    }
    let named = signature.inputs.iter().enumerate().skip(2).map(|(position, input)| {
        let FnArg::Typed(input) = input else {
            return Err(Error::new_spanned(input, "a kernel cannot take `self`"));
        };
        let name = match &*input.pat {
            Pat::Ident(pattern) => pattern.ident.clone(),
            _ => format_ident!("arg{position}"),
        };
        Ok((name, (*input.ty).clone()))
    });
    named.collect()
}

/// Tells apart kernels of one name, and is the same in the host's build and the GPU's. Those see
/// the file under different folders, so only its name counts.
fn fingerprint(item: &TokenStream) -> u32 {
    let site = proc_macro::Span::call_site();
    let mut hasher = DefaultHasher::new();
    (item.to_string(), Path::new(&site.file()).file_name(), site.line()).hash(&mut hasher);
    hasher.finish() as u32
}
