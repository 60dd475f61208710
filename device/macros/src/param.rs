//! `#[derive(Param)]`: the layout of a struct that a kernel takes, and the host's twin of it.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::punctuated::Punctuated;
use syn::{
    Attribute, Data, DataStruct, DeriveInput, Error, Fields, FieldsNamed, Generics, Ident, Meta,
    Result, Token,
};

pub(crate) fn expand(input: proc_macro::TokenStream) -> Result<TokenStream> {
    let DeriveInput { attrs, vis, ident: name, generics, data, .. } = syn::parse(input)?;
    let Data::Struct(DataStruct { fields: Fields::Named(fields), .. }) = data else {
        return Err(Error::new_spanned(name, "a `Param` is a struct with named fields"));
    };
    if !attrs.iter().any(is_repr_c) {
        let advice = "a `Param` needs `#[repr(C)]`, so that the host and the GPU lay it out alike";
        return Err(Error::new_spanned(name, advice));
    }

    let twin = format_ident!("{name}Arg");
    let help = format!("What the host passes for a [`{name}`]: an argument for each field.");
    let args: Vec<_> = (0..fields.named.len()).map(|index| format_ident!("A{index}")).collect();
    let names: Vec<_> = fields.named.iter().map(|field| &field.ident).collect();
    let declarations = fields.named.iter().zip(&args).map(|(field, arg)| {
        let (vis, name) = (&field.vis, &field.ident);
        let docs = field.attrs.iter().filter(|attr| attr.path().is_ident("doc"));
        quote!(#(#docs)* #vis #name: #arg)
    });

    let simt = quote!(::warpwire_device::__private::simt);
    let mut all = generics.clone();
    for (field, arg) in fields.named.iter().zip(&args) {
        let taken = &field.ty;
        all.params.push(syn::parse_quote!(#arg: #simt::launcher::Arg<#taken>));
    }
    let ((all, _, bounds), (_, own, _)) = (all.split_for_impl(), generics.split_for_impl());
    let passable = passable(&name, generics.clone(), &fields);

    // Sound, since the struct is `repr(C)` and each field is bound with the caller's `holds`.
    Ok(quote! {
        #passable

        #simt::host_only! {
            #[doc = #help]
            #[derive(Clone, Copy, Debug)]
            #[allow(dead_code)]
            #vis struct #twin<#(#args),*> { #(#declarations),* }

            unsafe impl #all #simt::launcher::Arg<#name #own> for #twin<#(#args),*> #bounds {
                unsafe fn bind(self, holds: &mut #simt::launcher::Holds) -> #name #own {
                    unsafe { #name { #(#names: #simt::launcher::Arg::bind(self.#names, holds)),* } }
                }
            }
        }
    })
}

/// Describes the struct's layout, through all of its fields.
fn passable(name: &Ident, mut generics: Generics, fields: &FieldsNamed) -> TokenStream {
    let simt = quote!(::warpwire_device::__private::simt);
    let names = fields.named.iter().map(|field| &field.ident);
    let types: Vec<_> = fields.named.iter().map(|field| &field.ty).collect();
    let is_pod = generics.params.is_empty().then(|| {
        quote!({
            #[allow(unused_imports)]
            use #simt::form::Otherwise as _;
            #simt::form::Probe::<#name>::IS_POD
        })
    });
    let bounds = &mut generics.make_where_clause().predicates;
    // The compiler accepts a bound that never holds only if it has a `for`.
    for ty in &types {
        bounds.push(syn::parse_quote!(for<'__any> #ty: #simt::form::Passable));
    }
    let (declared, own, bounds) = generics.split_for_impl();
    quote! {
        impl #declared #simt::form::Passable<#is_pod> for #name #own #bounds {
            const FORM: #simt::form::Form =
                #simt::form::Form::with_fields::<Self>(#simt::fingerprint!(Self { #(#names: #types),* }));
        }
    }
}

fn is_repr_c(attr: &Attribute) -> bool {
    let hints = || attr.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
    attr.path().is_ident("repr")
        && hints().is_ok_and(|hints| hints.iter().any(|hint| hint.path().is_ident("C")))
}
