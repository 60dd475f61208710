//! Loads a cubin or PTX into the current context.

use std::ffi::{CStr, CString, c_void};

use sys::CUfunction_attribute::*;
use sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
use warpwire_bootstrap::{ErrorCode, OrCannot, Result, error, reword};

use super::{GpuInfo, Handle, cu, cu_get, sys};

pub(super) type Module = Handle<sys::CUmod_st>;

#[derive(Clone, Copy)]
pub(crate) struct Function {
    pub(crate) handle: Handle<sys::CUfunc_st>,
    /// The shared memory that it has whatever the launch asks for.
    pub(crate) static_shared_bytes: usize,
    pub(crate) registers: usize,
}

/// Fails if `outcome` is a lack of GPU memory, which can pass. Any other outcome of a load is final.
pub(super) fn unless_out_of_memory<T>(outcome: Result<T>) -> Result<Result<T>> {
    const OUT_OF_MEMORY: ErrorCode =
        ErrorCode::Cuda(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32);
    match outcome {
        Err(error) if error.code() == Some(OUT_OF_MEMORY) => Err(error),
        outcome => Ok(outcome),
    }
}

/// The driver loads a function's code only once it is asked for that function.
pub(super) fn load_cubin(cubin: &[u8]) -> Result<Module> {
    // SAFETY: the image is whole, and aligned.
    checked(unsafe { cu_get!(cuModuleLoadData(cubin.as_ptr().cast())) }?)
}

/// Has the driver compile these `entries` of `ptx`, and no others. It keeps the result in its cache on disk.
pub(super) fn compile(ptx: &[u8], entries: &[&str], gpu: &GpuInfo) -> Result<Module> {
    let ptx = with_only(str::from_utf8(ptx).cannot("read the PTX")?, entries);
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
    checked(module.map_err(|cause| reword(cause, |cause| format!("{cause}: {log}")))?)
}

fn with_only(ptx: &str, entries: &[&str]) -> String {
    // While a kernel is being left out: its open braces. Inline PTX can bring its own.
    let mut depth: Option<usize> = None;
    let kept = ptx.split_inclusive('\n').filter(|line| {
        let entry = line.strip_prefix(".visible .entry ").and_then(|rest| rest.split('(').next());
        if entry.is_some_and(|entry| !entries.contains(&entry)) {
            depth = Some(0);
        }
        let Some(open) = depth else { return true };
        let (opens, closes) = (line.matches('{').count(), line.matches('}').count());
        depth = Some((open + opens).saturating_sub(closes)).filter(|open| *open > 0 || closes == 0);
        false
    });
    kept.collect()
}

/// Refuses a module of another version of warpwire.
fn checked(module: sys::CUmodule) -> Result<Module> {
    let mut version = 0_u32;
    // SAFETY: the symbol is a `u32` in every version.
    unsafe {
        let symbol = warpwire_abi::VERSION_SYMBOL.as_ptr();
        let address = cu_get!(cuModuleGetGlobal_v2(std::ptr::null_mut(), module, symbol))?;
        cu!(cuMemcpyDtoH_v2((&raw mut version).cast(), address, size_of::<u32>()))?;
    }
    let ours = warpwire_abi::VERSION;
    match version == ours {
        true => Ok(Handle(module)),
        false => Err(error!(Mismatch, "its layouts have version {version}, and the host's {ours}")),
    }
}

pub(super) fn load_function(module: Module, symbol: &str, gpu: &GpuInfo) -> Result<Function> {
    let symbol = CString::new(symbol).cannot("name the kernel")?;
    // SAFETY: the module is loaded, and stays so.
    unsafe {
        let handle = cu_get!(cuModuleGetFunction(module.0, symbol.as_ptr()))?;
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
        Ok(Function { handle: Handle(handle), static_shared_bytes: fixed as usize, registers })
    }
}

#[cfg(test)]
mod tests {
    use warpwire_simt::launcher::LINKED;

    use super::with_only;

    fn entries(ptx: &str) -> Vec<&str> {
        let lines = ptx.lines().filter_map(|line| line.strip_prefix(".visible .entry "));
        lines.map(|rest| rest.trim_end_matches('(')).collect()
    }

    #[test]
    fn each_of_the_librarys_kernels_can_be_cut_out_of_its_ptx() {
        assert!(LINKED.len() > 10, "the library's kernels are not linked");
        let mut images =
            LINKED[0].code.unwrap().images().iter().filter(|image| image.cubin_sm == 0);
        let ptx = str::from_utf8(images.next_back().unwrap().bytes()).unwrap();
        let helpers = |text: &str| text.matches("\n.func ").count();
        for (turn, kernel) in LINKED.iter().enumerate() {
            let symbol = kernel.symbols[turn % 3];
            let text = with_only(ptx, &[symbol]);
            assert_eq!((entries(&text), helpers(&text)), (vec![symbol], helpers(ptx)));
            assert_eq!(text.matches('{').count(), text.matches('}').count());
        }
    }

    #[test]
    fn only_the_other_kernels_are_left_out() {
        let entry =
            |name| format!(".visible .entry {name}(\n)\n{{\n\t{{\nld {{a, b}};\n}}\nret;\n}}\n");
        let (names, rest) = (["k", "k_proxy", "l"], ".func f()\n{\n}\n");
        for name in names {
            assert_eq!(with_only(&(names.map(entry).concat() + rest), &[name]), entry(name) + rest);
        }
    }
}
