//! `#[kernel]`: takes the function apart for `warpwire_simt`'s macro, which differs between the CPU and the GPU.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::{Error, FnArg, Ident, ItemFn, Pat, Result, Safety, Type};

use crate::code::Code;
use crate::generic;
use crate::options::Options;

/// What a kernel has in common with the other instances of its function.
pub(crate) struct Declaration {
    pub(crate) options: Options,
    hash: u32,
}

pub(crate) fn expand(
    options: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> Result<TokenStream> {
    let declaration = Declaration { options: Options::parse(options)?, hash: hash(&item) };
    let function: ItemFn = syn::parse(item)?;
    let items =
        match function.sig.generics.params.is_empty() && declaration.options.instances.is_empty() {
            true => declaration.kernel(function)?,
            false => generic::expand(&declaration, function)?,
        };
    Ok(match declaration.options.emulator_only {
        true => quote!(::warpwire_device::__private::simt::host_only! { #items }),
        false => items,
    })
}

impl Declaration {
    /// `body` is not generic.
    pub(crate) fn kernel(&self, mut body: ItemFn) -> Result<TokenStream> {
        let (args, types): (Vec<_>, Vec<_>) = parameters(&body)?.into_iter().unzip();
        let name = std::mem::replace(&mut body.sig.ident, Ident::new("__body", Span::call_site()));
        let vis = std::mem::replace(&mut body.vis, syn::Visibility::Inherited);
        let (attrs, unsafety) = (std::mem::take(&mut body.attrs), unsafety(&body));

        let stem = name.to_string().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let stem = format!("{stem}_{:08x}", self.hash);
        let [direct, proxy, gdaki] =
            ["direct", "proxy", "gdaki"].map(|routes| format!("{stem}_{routes}"));
        let (statement, limits) = (format!("warpwire_kernel_{stem}"), self.options.limits());
        let Code { code, fingerprint, items } = match self.options.emulator_only {
            true => Code::missing("it is declared `emulator_only`"),
            false => Code::find(&name, &statement)?,
        };
        Ok(quote! {
            #items

            ::warpwire_device::__private::kernel! {
                #(#attrs)* #vis [#unsafety] fn #name(#(#args: #types),*);
                symbols: [#direct, #proxy, #gdaki],
                statement: #statement,
                code: #code,
                stated: #fingerprint,
                limits: #limits,
                header: ::warpwire_device::__private::CommHeader,
                enter: ::warpwire_device::__private::enter,
                #[inline(always)] #body
            }
        })
    }
}

pub(crate) fn unsafety(function: &ItemFn) -> Option<TokenStream> {
    matches!(function.sig.safety, Safety::Unsafe(_)).then(|| quote!(unsafe))
}

/// The parameters that the launcher takes: all but the block and the devcomm.
pub(crate) fn parameters(function: &ItemFn) -> Result<Vec<(Ident, Type)>> {
    let signature = &function.sig;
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
fn hash(item: &proc_macro::TokenStream) -> u32 {
    let site = proc_macro::Span::call_site();
    let mut hasher = DefaultHasher::new();
    (item.to_string(), Path::new(&site.file()).file_name(), site.line()).hash(&mut hasher);
    hasher.finish() as u32
}
