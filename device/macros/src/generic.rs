//! Generic kernels. The GPU's build cannot see what the host launches, so the attribute lists the instances.
//!
//! Each becomes an ordinary kernel, in a scope where the generic parameters are aliases and constants. The launcher
//! finds it through a hidden trait, which `()` implements for the instances' arguments.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::{AngleBracketedGenericArguments, Error, GenericParam, Generics, Ident, ItemFn, Result};

use crate::kernel::{Declaration, parameters, unsafety};

pub(crate) fn expand(declaration: &Declaration, function: ItemFn) -> Result<TokenStream> {
    let ItemFn { attrs, vis, sig, .. } = &function;
    let (name, instances) = (&sig.ident, &declaration.options.instances);
    if instances.is_empty() {
        let advice = "a generic kernel lists its instances, as in `#[kernel(instances(<f32, 4>, <Bf16, 8>))]`";
        return Err(Error::new_spanned(&sig.generics, advice));
    }
    let (args, types): (Vec<_>, Vec<_>) = parameters(&function)?.into_iter().unzip();
    let (simt, unsafety) = (quote!(::warpwire_device::__private::simt), unsafety(&function));
    let signature =
        quote!((#(#args: impl #simt::launcher::Arg<#types>),*) -> #simt::launcher::Call);
    let (instance, (declared, own, bounds)) =
        (format_ident!("__{name}_instance"), sig.generics.split_for_impl());

    let mut kernels = TokenStream::new();
    for arguments in instances {
        let (aliases, mut body) = (aliases(&sig.generics, arguments)?, function.clone());
        let kernel = instance_name(name, arguments);
        (body.sig.ident, body.sig.generics, body.vis) =
            (kernel.clone(), Generics::default(), syn::Visibility::Inherited);
        body.attrs.retain(|attr| !attr.path().is_ident("doc"));
        let items = declaration.kernel(body)?;
        kernels.extend(quote! {
            const _: () = {
                #aliases
                #items
                #simt::host_only! {
                    impl #instance #own for () {
                        #unsafety fn call #signature {
                            #unsafety { #kernel(#(#args),*) }
                        }
                    }
                }
            };
        });
    }
    let (predicates, message) = (
        bounds.iter().flat_map(|bounds| &bounds.predicates),
        format!("kernel `{name}` has no instance with these generic arguments"),
    );
    Ok(quote! {
        #kernels

        // On the GPU nothing else has the bounds, whose imports would count as unused.
        const _: () = {
            #[allow(dead_code)]
            fn bounded #declared () #bounds {}
        };

        #simt::host_only! {
            #[doc(hidden)]
            #[allow(non_camel_case_types, clippy::too_many_arguments, clippy::missing_safety_doc)]
            #[diagnostic::on_unimplemented(message = #message, note = "list it in the kernel's `instances(..)`")]
            #vis trait #instance #declared #bounds {
                #unsafety fn call #signature;
            }

            #(#attrs)*
            #[allow(clippy::too_many_arguments)]
            #vis #unsafety fn #name #declared #signature where (): #instance #own, #(#predicates),* {
                #unsafety { <() as #instance #own>::call(#(#args),*) }
            }
        }
    })
}

/// Gives each generic parameter its argument.
fn aliases(generics: &Generics, arguments: &AngleBracketedGenericArguments) -> Result<TokenStream> {
    if generics.params.len() != arguments.args.len() {
        let message = format!("the kernel has {} generic parameter(s)", generics.params.len());
        return Err(Error::new_spanned(arguments, message));
    }
    let alias = |(parameter, argument)| match parameter {
        &GenericParam::Type(syn::TypeParam { ref ident, .. }) => {
            Ok(quote!(type #ident = #argument;))
        }
        GenericParam::Const(syn::ConstParam { ident, ty, .. }) => {
            Ok(quote!(const #ident: #ty = #argument;))
        }
        GenericParam::Lifetime(_) => {
            Err(Error::new_spanned(parameter, "a kernel has no lifetimes"))
        }
    };
    generics.params.iter().zip(&arguments.args).map(alias).collect()
}

/// `scale_bf16_8` for `scale` and `<Bf16, 8>`. Reports, Python and C know the instance by this.
fn instance_name(name: &Ident, arguments: &AngleBracketedGenericArguments) -> Ident {
    let text = arguments.args.to_token_stream().to_string().to_lowercase().replace('-', "minus ");
    let words =
        Vec::from_iter(text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()));
    format_ident!("{name}_{}", words.join("_"), span = Span::call_site())
}
