//! Loads the kernels of the program, or of a library, into a GPU.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};

use sys::CUfunction_attribute::*;
use sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
use warpwire_bootstrap::{OrCannot, Result, error};
use warpwire_simt::Routes;
use warpwire_simt::launcher::Kernel;

use super::{Gpu, GpuInfo, Handle, cu, cu_get, sys};

#[derive(Clone, Copy)]
pub(crate) struct Function {
    pub(crate) handle: Handle<sys::CUfunc_st>,
    pub(crate) max_shared_bytes: usize,
    pub(crate) registers: usize,
}

/// By first symbol. A kernel that could not be loaded keeps its error until somebody launches it.
pub(crate) struct Modules(HashMap<&'static str, Result<Function>>);

impl Modules {
    /// Loads one variant of each kernel.
    pub(super) fn load(
        gpu: &Gpu,
        routes: Routes,
        kernels: impl Iterator<Item = &'static Kernel>,
    ) -> Self {
        let (current, mut modules) = (gpu.enter(), HashMap::new());
        let mut load = |kernel: &Kernel| {
            current.as_ref().map_err(Clone::clone)?;
            let module = modules
                .entry(kernel.ptx)
                .or_insert_with(|| load_module(variant(kernel.ptx, routes), &gpu.info));
            load_function(module.clone()?, kernel.symbols[routes as usize], &gpu.info)
        };
        Self(kernels.map(|kernel| (kernel.symbols[0], load(kernel))).collect())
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

/// The module without its kernels' other variants, which would multiply the driver's work.
fn variant(ptx: &str, routes: Routes) -> String {
    let wanted = ["direct", "proxy", "gdaki"][routes as usize];
    // While a kernel is being left out: its open braces. Inline PTX can bring its own.
    let mut depth: Option<usize> = None;
    let kept = ptx.trim_end_matches('\0').split_inclusive('\n').filter(|line| {
        if line.starts_with(".visible .entry ") && line.rsplit('_').nth(1) != Some(wanted) {
            depth = Some(0);
        }
        let Some(open) = depth else { return true };
        let (opens, closes) = (line.matches('{').count(), line.matches('}').count());
        depth = Some((open + opens).saturating_sub(closes)).filter(|open| *open > 0 || closes == 0);
        false
    });
    kept.collect()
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
    // The last option, new in CUDA 13, compiles on all cores. A kernel can take seconds.
    const SPLIT_COMPILE: u32 = 34;
    let mut options =
        [CU_JIT_ERROR_LOG_BUFFER as u32, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES as u32, SPLIT_COMPILE];
    let number = std::ptr::without_provenance_mut::<c_void>;
    let mut values = [log.as_mut_ptr().cast(), number(log.len() - 1), number(0)];
    let count = if gpu.driver.0 >= 13 { 3 } else { 2 };
    // SAFETY: the options are C enums, and agree with their values.
    let module = unsafe {
        cu_get!(cuModuleLoadDataEx(
            ptx.as_ptr().cast(),
            count,
            options.as_mut_ptr().cast(),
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
        // A launch that needs more stack than the context has would wait for the GPU to go idle.
        let stack =
            cu_get!(cuFuncGetAttribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, handle))? as usize;
        if stack > cu_get!(cuCtxGetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE))? {
            cu!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, stack))?;
        }
        let fixed = cu_get!(cuFuncGetAttribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle))?;
        let max_shared_bytes = gpu.max_shared_bytes - fixed as usize;
        cu!(cuFuncSetAttribute(
            handle,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            max_shared_bytes as i32
        ))?;
        let registers = cu_get!(cuFuncGetAttribute(CU_FUNC_ATTRIBUTE_NUM_REGS, handle))? as usize;
        Ok(Function { handle: Handle(handle), max_shared_bytes, registers })
    }
}

#[cfg(test)]
mod tests {
    use super::Routes;

    const ALL: [(Routes, &str); 3] =
        [(Routes::Direct, "direct"), (Routes::Proxy, "proxy"), (Routes::Gdaki, "gdaki")];

    #[test]
    fn the_variants_of_real_modules_lose_only_whole_kernels() {
        let ptx = warpwire_simt::launcher::LINKED[0].ptx;
        for (routes, name) in ALL {
            let text = super::variant(ptx, routes);
            let entries: Vec<_> =
                text.lines().filter(|line| line.starts_with(".visible .entry ")).collect();
            assert_eq!(entries.len(), ptx.matches(".visible .entry ").count() / 3);
            assert_eq!(text.matches('{').count(), text.matches('}').count());
            assert!(entries.iter().all(|line| line.contains(&format!("_{name}_t"))));
        }
    }

    #[test]
    fn a_variant_keeps_all_but_the_other_kernels() {
        let entry = |routes| {
            format!(".visible .entry k_0a_{routes}_t32(\n)\n{{\n\t{{\nld {{a, b}};\n}}\nret;\n}}\n")
        };
        let (entries, rest) = (ALL.map(|(_, name)| entry(name)).concat(), ".func f()\n{\n}\n");
        for (routes, name) in ALL {
            assert_eq!(super::variant(&format!("{entries}{rest}\0"), routes), entry(name) + rest);
        }
    }
}
