//! Loads every kernel of the program into a GPU.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::panic::resume_unwind;

use sys::CUfunction_attribute::*;
use sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
use warpwire_simt::launcher::{Kernel, LINKED};

use super::{Gpu, GpuInfo, Handle, cu, cu_get, sys};
use crate::Result;
use crate::error::{Context, error};

#[derive(Clone, Copy)]
pub(crate) struct Function {
    pub(crate) handle: Handle<sys::CUfunc_st>,
    pub(crate) max_shared_bytes: usize,
}

/// By first symbol. A kernel that could not be loaded keeps its error until somebody launches it.
pub(crate) struct Modules(HashMap<&'static str, Result<Function>>);

impl Modules {
    /// Loads one variant of each kernel. The driver compiles a module on one thread, at up to a
    /// second for a kernel, so the kernels are dealt into a module for each core.
    pub(super) fn load(gpu: &Gpu, network: bool) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut crates: HashMap<&str, Vec<&Kernel>> = HashMap::new();
        LINKED.iter().for_each(|kernel| crates.entry(kernel.ptx).or_default().push(kernel));
        let mut hands = Vec::new();
        for (ptx, mut kernels) in crates {
            let (common, entries) = split(ptx);
            let entry = |kernel: &Kernel| {
                entries.get(kernel.symbols[usize::from(network)]).copied().unwrap_or_default()
            };
            kernels.sort_by_key(|kernel| (Reverse(entry(kernel).len()), kernel.symbols));
            let mut dealt = vec![(common, Vec::new()); cores.min(kernels.len())];
            for kernel in kernels {
                if let Some((text, hand)) = dealt.iter_mut().min_by_key(|(text, _)| text.len()) {
                    text.push_str(entry(kernel));
                    hand.push(kernel);
                }
            }
            hands.extend(dealt);
        }
        let load = |(text, kernels): (String, Vec<&Kernel>)| {
            let current = gpu.enter();
            let module =
                current.as_ref().map_err(Clone::clone).and_then(|_| load_module(text, &gpu.info));
            let function = |kernel: &Kernel| {
                load_function(module.clone()?, kernel.symbols[usize::from(network)], &gpu.info)
            };
            kernels
                .into_iter()
                .map(|kernel| (kernel.symbols[0], function(kernel)))
                .collect::<Vec<_>>()
        };
        Self(std::thread::scope(|scope| {
            let threads: Vec<_> =
                hands.into_iter().map(|hand| scope.spawn(|| load(hand))).collect();
            threads
                .into_iter()
                .flat_map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
                .collect()
        }))
    }

    pub(super) fn function(&self, kernel: &Kernel) -> Result<Function> {
        let function = self.0.get(kernel.symbols[0]).cloned();
        let function = function
            .unwrap_or_else(|| Err(error!(Unavailable, "it was not linked into this program")));
        function.map_err(|cause| {
            error!(Unavailable, "kernel `{}` cannot run on the GPU: {cause}", kernel.name)
        })
    }
}

/// A module's kernels by symbol, and all else in it.
fn split(ptx: &str) -> (String, HashMap<&str, &str>) {
    const ENTRY: &str = ".visible .entry ";
    let (mut common, mut entries, mut rest) =
        (String::new(), HashMap::new(), ptx.trim_end_matches('\0'));
    while let Some(start) = rest.find(ENTRY) {
        let end = rest[start..].find("\n}\n").map_or(rest.len(), |length| start + length + 3);
        entries.extend(
            rest[start + ENTRY.len()..].split('(').next().map(|symbol| (symbol, &rest[start..end])),
        );
        common.push_str(&rest[..start]);
        rest = &rest[end..];
    }
    (common + rest, entries)
}

fn load_module(ptx: String, gpu: &GpuInfo) -> Result<sys::CUmodule> {
    let Some(target) = ptx.lines().find_map(|line| line.strip_prefix(".target sm_")) else {
        // warpwire-build left its reason in place of the module.
        return Err(error!(Unavailable, "{ptx}"));
    };
    let (major, minor) = gpu.capability;
    if target.parse().is_ok_and(|target: u32| target > major * 10 + minor) {
        return Err(error!(
            Unavailable,
            "it was built for sm_{target}, and the GPU is sm_{major}{minor}; \
             from sm_80 on, build with WARPWIRE_ARCH=sm_80"
        ));
    }

    let ptx = CString::new(ptx).cannot("pass the PTX on")?;
    let mut log = [0_u8; 4096];
    let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values =
        [log.as_mut_ptr().cast::<c_void>(), std::ptr::without_provenance_mut(log.len() - 1)];
    // SAFETY: the options and their values agree.
    let module = unsafe {
        cu_get!(cuModuleLoadDataEx(
            ptx.as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr()
        ))
    };
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    let module = module.map_err(|cause| error!(System, "{cause}: {log}"))?;

    let mut version = 0_u32;
    // SAFETY: the symbol is a `u32` in every version.
    unsafe {
        let symbol = warpwire_abi::VERSION_SYMBOL.as_ptr();
        let address = cu_get!(cuModuleGetGlobal_v2(std::ptr::null_mut(), module, symbol))?;
        cu!(cuMemcpyDtoH_v2((&raw mut version).cast(), address, size_of::<u32>()))?;
    }
    if version != warpwire_abi::VERSION {
        return Err(error!(
            Mismatch,
            "its layouts have version {version}, and the host's {}",
            warpwire_abi::VERSION
        ));
    }
    Ok(module)
}

fn load_function(module: sys::CUmodule, symbol: &str, gpu: &GpuInfo) -> Result<Function> {
    let symbol = CString::new(symbol).cannot("name the kernel")?;
    // SAFETY: the module is loaded, and stays so.
    unsafe {
        let handle = cu_get!(cuModuleGetFunction(module, symbol.as_ptr())).map_err(|cause| {
            error!(Unavailable, "only kernels in a package's library are compiled to PTX ({cause})")
        })?;
        let fixed = cu_get!(cuFuncGetAttribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle))?;
        let max_shared_bytes = gpu.max_shared_bytes - fixed as usize;
        cu!(cuFuncSetAttribute(
            handle,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            max_shared_bytes as i32
        ))?;
        Ok(Function { handle: Handle(handle), max_shared_bytes })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn kernels_are_set_apart_from_the_rest() {
        let entry = |name| format!(".visible .entry {name}(\n)\n{{\n\t{{\n\t}}\n}}\n");
        let (head, function) = (".target sm_90\n", ".func f()\n{\n}\n");
        let ptx = format!("{head}{}{function}{}\0", entry("a"), entry("b"));
        let (common, entries) = super::split(&ptx);
        assert_eq!(common, format!("{head}{function}"));
        assert_eq!(entries, [("a", &*entry("a")), ("b", &*entry("b"))].into());
    }
}
