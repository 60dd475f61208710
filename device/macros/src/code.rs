//! Finds a kernel's GPU code. The first kernel of a crate has that built.

use std::env;
use std::sync::OnceLock;

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, Ident, Result};
use warpwire_build::{Library, PLAN, Plan};

const OUTSIDE: &str = "only a package's library is compiled for the GPU, and without `cfg(test)`. Move this kernel \
                       there, or write `#[kernel(emulator_only)]`";

/// What a kernel's launcher knows of its GPU code.
pub(crate) struct Code {
    /// A `Result<&'static Code, &'static str>`.
    pub(crate) code: TokenStream,
    /// An `Option<u64>`: the fingerprint that the GPU's build states.
    pub(crate) fingerprint: TokenStream,
    /// What the crate needs once.
    pub(crate) items: TokenStream,
}

impl Code {
    pub(crate) fn missing(reason: &str) -> Self {
        let code = quote!(::core::result::Result::Err(#reason));
        Self { code, fingerprint: quote!(::core::option::Option::None), items: quote!() }
    }

    /// That of the kernel `name`, which makes its statement in the variable `statement`.
    pub(crate) fn find(name: &Ident, statement: &str) -> Result<Self> {
        static BUILT: OnceLock<std::result::Result<Library, String>> = OnceLock::new();

        // Cargo sets one of these for programs, examples, integration tests and benchmarks.
        if ["CARGO_BIN_NAME", "CARGO_TARGET_TMPDIR"].iter().any(|name| env::var_os(name).is_some())
        {
            return Err(Error::new_spanned(name, OUTSIDE));
        }
        let plan = env::var(PLAN).map_err(|_| {
            Error::new_spanned(
                name,
                "a crate with kernels needs a build.rs that calls warpwire_build::compile()",
            )
        })?;
        let Some(plan) = Plan::parse(&plan).filter(|_| makes_code()) else {
            let reason = env::var("WARPWIRE_PTX_MISSING");
            return Ok(Self::missing(
                reason.as_deref().unwrap_or("it is not in a package's library"),
            ));
        };
        let mut items = quote!();
        let built = BUILT.get_or_init(|| {
            let built = plan.build();
            items = built.as_ref().map_or_else(|cause| late_error(cause), link);
            built
        });
        let Ok(Library { symbol, fingerprints, .. }) = built else {
            return Ok(Self { items, ..Self::missing("") });
        };
        let fingerprint =
            fingerprints.get(statement).ok_or_else(|| Error::new_spanned(name, OUTSIDE))?;
        // Sound, since the library holds that, and it never changes.
        let code = quote!({
            unsafe extern "C" {
                #[link_name = #symbol]
                safe static CODE: ::warpwire_device::__private::simt::code::Code;
            }
            ::core::result::Result::Ok(&CODE)
        });
        Ok(Self { code, fingerprint: quote!(::core::option::Option::Some(#fingerprint)), items })
    }
}

/// False in an editor and in rustdoc, which ask for no output, and under `cargo check`, which asks for metadata alone.
/// A compiler cache asks for the sources alone, and has to learn of the GPU's too.
fn makes_code() -> bool {
    env::args_os().any(|argument| {
        let argument = argument.to_string_lossy();
        let only_checks = argument.contains("metadata") && !argument.contains("link");
        (argument.starts_with("--emit") && !only_checks) || argument.starts_with('@')
    })
}

/// Links the library, and makes the crate depend on all that it was built from.
fn link(Library { symbol, sources, .. }: &Library) -> TokenStream {
    let sources = sources.iter().map(|file| file.to_string_lossy());
    quote! {
        #[link(name = #symbol, kind = "static")]
        unsafe extern "C" {}
        const _: usize = ::core::env!(#PLAN).len() #(+ ::core::include_bytes!(#sources).len())*;
    }
}

/// An error that the compiler meets only as it makes code. So a mistake that the host's build has too is reported once,
/// in the ordinary way.
fn late_error(message: &str) -> TokenStream {
    quote! {
        const _: () = {
            fn build_for_the_gpu<T>() {
                const { ::core::panic!("{}", #message) }
            }
            #[used]
            static FAILURE: fn() = build_for_the_gpu::<()>;
        };
    }
}
