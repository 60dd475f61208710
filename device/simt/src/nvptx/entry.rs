//! The GPU's half of `#[kernel]`.

/// Makes two PTX entry points, without and with the network routes, so that a job of direct peers
/// pays no register for those. The CPU's macro of this name makes the launcher.
#[macro_export]
#[allow_internal_unstable(abi_ptx)]
macro_rules! kernel {
    (
        $(#[$attr:meta])* $vis:vis fn $name:ident($($arg:ident: $ty:ty),*);
        symbols: [$direct:literal, $network:literal], limits: $limits:expr, header: $header:ty, enter: $enter:path,
        $body:item
    ) => {
        $(#[$attr])*
        #[allow(dead_code, clippy::too_many_arguments)]
        $vis fn $name() {
            $body

            #[repr(C)]
            struct __Params {
                __header: $header,
                $($arg: $ty),*
            }

            #[inline(always)]
            unsafe fn __run(params: __Params, network: bool) {
                // SAFETY: the host launches a kernel with the header of a live devcomm.
                unsafe {
                    $enter(params.__header, network, #[inline(always)] |block, comm| {
                        __body(block, comm, $(params.$arg),*)
                    })
                }
            }

            #[unsafe(export_name = $direct)]
            #[allow(improper_ctypes_definitions, improper_gpu_kernel_arg)]
            unsafe extern "ptx-kernel" fn __direct(params: __Params) {
                // SAFETY: as above.
                unsafe { __run(params, false) }
            }

            #[unsafe(export_name = $network)]
            #[allow(improper_ctypes_definitions, improper_gpu_kernel_arg)]
            unsafe extern "ptx-kernel" fn __network(params: __Params) {
                // SAFETY: as above.
                unsafe { __run(params, true) }
            }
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
