//! The GPU's half of `#[kernel]`.

/// Makes a PTX entry point. The CPU's macro of this name makes the launcher.
#[macro_export]
#[allow_internal_unstable(abi_ptx)]
macro_rules! kernel {
    (
        $(#[$attr:meta])* $vis:vis fn $name:ident($($arg:ident: $ty:ty),*);
        symbol: $symbol:literal, limits: $limits:expr, header: $header:ty, enter: $enter:path,
        $body:item
    ) => {
        $(#[$attr])*
        #[allow(dead_code)]
        $vis fn $name() {
            $body

            #[repr(C)]
            struct __Params {
                __header: $header,
                $($arg: $ty),*
            }

            #[unsafe(export_name = $symbol)]
            #[allow(improper_ctypes_definitions, improper_gpu_kernel_arg)]
            unsafe extern "ptx-kernel" fn __entry(params: __Params) {
                // SAFETY: the host launches this with the header of a live devcomm.
                unsafe { $enter(params.__header, #[inline(always)] |block, comm| __body(block, comm, $(params.$arg),*)) }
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
