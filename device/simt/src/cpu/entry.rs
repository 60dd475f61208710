//! The CPU's half of `#[kernel]`.

/// Makes a typed launcher, and the entry point for the emulator. The GPU's macro of this name
/// makes the PTX entry point, with the same parameter block.
#[macro_export]
macro_rules! kernel {
    (
        $(#[$attr:meta])* $vis:vis [$($unsafe:tt)?] fn $name:ident($($arg:ident: $ty:ty),*);
        symbols: [$direct:literal, $proxy:literal, $gdaki:literal], statement: $statement:literal,
        code: $code:expr, stated: $stated:expr, limits: $limits:expr, header: $header:ty, enter: $enter:path,
        $body:item
    ) => {
        $(#[$attr])*
        #[allow(clippy::too_many_arguments)]
        $vis $($unsafe)? fn $name($($arg: impl $crate::launcher::Arg<$ty>),*) -> $crate::launcher::Call {
            $body

            #[repr(C)]
            #[derive(Clone, Copy)]
            struct __Params {
                __header: ::core::mem::MaybeUninit<$header>,
                $($arg: $ty),*
            }

            const _: () = ::core::assert!(
                $crate::fingerprint!(__Params { $($arg: $ty),* }).within($limits).agrees_with($stated),
                ::core::concat!(
                    "the parameters of kernel `", ::core::stringify!($name), "` are laid out differently ",
                    "for the host and for the GPU, or its limits differ. Look for a `cfg` on a type, field or constant: ",
                    "the GPU's build has another target, and never has `debug_assertions` or `test`"
                )
            );

            unsafe fn __entry(params: *const u8, routes: $crate::Routes) {
                // SAFETY: the host passes the block made below, with the header of a live devcomm.
                // If the kernel is unsafe, so is the launcher, whose caller has met the kernel's safety
                // conditions.
                unsafe {
                    let params = params.cast::<__Params>().read_unaligned();
                    $enter(params.__header.assume_init(), routes, |block, comm| __body(block, comm, $(params.$arg),*))
                }
            }

            #[$crate::launcher::linkme::distributed_slice($crate::launcher::LINKED)]
            #[linkme(crate = $crate::launcher::linkme)]
            static __KERNEL: $crate::launcher::Kernel = $crate::launcher::Kernel {
                name: ::core::stringify!($name),
                symbols: [$direct, $proxy, $gdaki],
                path: ::core::concat!(::core::module_path!(), "::", ::core::stringify!($name)),
                code: $code,
                limits: $limits,
                bytes: ::core::mem::size_of::<__Params>(),
                parameters: {
                    #[allow(unused_imports)]
                    use $crate::form::{Otherwise as _, Probe as __Probe};
                    &[$((::core::stringify!($arg), ::core::mem::offset_of!(__Params, $arg), __Probe::<$ty>::FORM)),*]
                },
                emulate: $crate::launcher::Emulate::Linked(__entry),
            };

            #[allow(unused_mut)]
            let mut holds = $crate::launcher::Holds::default();
            // SAFETY: the bound values go only into the call that also takes `holds`.
            unsafe {
                let params = __Params {
                    __header: ::core::mem::MaybeUninit::zeroed(),
                    $($arg: $crate::launcher::Arg::bind($arg, &mut holds)),*
                };
                $crate::launcher::Call::new(&__KERNEL, params, holds)
            }
        }
    };
}

/// Defines what each program or library holds once. The emulator catches panics itself.
#[macro_export]
macro_rules! runtime {
    (version: $version:expr, on_panic: $on_panic:path) => {
        #[unsafe(export_name = "warpwire_exports")]
        static EXPORTS: $crate::library::Exports = $crate::library::Exports::new($version);

        const _: fn(Option<&core::panic::Location<'_>>, Option<&str>) -> ! = $on_panic;
    };
}
