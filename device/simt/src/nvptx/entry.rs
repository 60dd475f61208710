//! The GPU's half of `#[kernel]`.

/// One variant of a kernel.
#[doc(hidden)]
#[macro_export]
#[allow_internal_unstable(abi_ptx)]
macro_rules! entry_point {
    ($function:ident, $symbol:literal, $routes:ident) => {
        #[unsafe(export_name = $symbol)]
        #[allow(improper_ctypes_definitions, improper_gpu_kernel_arg)]
        unsafe extern "ptx-kernel" fn $function(params: __Params) {
            // SAFETY: the host launches the variant that fits the devcomm.
            unsafe { __run(params, $crate::Routes::$routes) }
        }
    };
}

/// Makes a PTX entry point for each of the [`Routes`](crate::Routes). The CPU's macro of this name
/// makes the launcher.
#[macro_export]
macro_rules! kernel {
    (
        $(#[$attr:meta])* $vis:vis [$($unsafe:tt)?] fn $name:ident($($arg:ident: $ty:ty),*);
        symbols: [$direct:literal, $proxy:literal, $gdaki:literal], statement: $statement:literal,
        code: $code:expr, stated: $stated:expr, limits: $limits:expr, header: $header:ty, enter: $enter:path,
        $body:item
    ) => {
        $(#[$attr])*
        #[allow(dead_code, clippy::too_many_arguments)]
        $vis $($unsafe)? fn $name() {
            $body

            #[repr(C)]
            struct __Params {
                __header: $header,
                $($arg: $ty),*
            }

            // warpwire-build takes this out of the module. Rust has no way to write the limits into PTX.
            #[unsafe(export_name = $statement)]
            static __STATEMENT: [u64; 3] = {
                let limits = $limits;
                let fingerprint = $crate::fingerprint!(__Params { $($arg: $ty),* }).within(limits);
                [fingerprint.0, limits.max_threads as u64, limits.min_blocks as u64]
            };

            #[inline(always)]
            unsafe fn __run(params: __Params, routes: $crate::Routes) {
                // SAFETY: the host launches a kernel with the header of a live devcomm.
                unsafe {
                    $enter(params.__header, routes, #[inline(always)] |block, comm| {
                        __body(block, comm, $(params.$arg),*)
                    })
                }
            }

            $crate::entry_point!(__direct, $direct, Direct);
            $crate::entry_point!(__proxy, $proxy, Proxy);
            $crate::entry_point!(__gdaki, $gdaki, Gdaki);
        }
    };
}

/// Defines what each PTX module holds once: its version, and the handler that turns a panic into a
/// call of `$on_panic(location, message)`.
#[macro_export]
macro_rules! runtime {
    (version: $version:expr, on_panic: $on_panic:path) => {
        #[unsafe(export_name = "warpwire_abi_version")]
        static VERSION: u32 = $version;

        #[panic_handler]
        #[inline(always)]
        fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
            $on_panic(info.location(), info.message().as_str())
        }
    };
}
