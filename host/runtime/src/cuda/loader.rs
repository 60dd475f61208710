//! The kernels that a GPU has loaded.
//!
//! Loading a module waits for every running kernel of the process, and loading one more function of a module
//! puts all later work, on every stream, behind those kernels. If one of them waits for that work, neither
//! ends. So kernels are loaded while the GPU is idle, and `crate::loading` picks the moments.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use warpwire_bootstrap::{Result, error};
use warpwire_simt::Routes;
use warpwire_simt::code::Code;
use warpwire_simt::launcher::Kernel;
use warpwire_task::clock::Instant;

use super::images::Target;
use super::module::{self, Module};
use super::{Function, Gpu, GpuInfo, retire};

/// How long a first launch waits for the GPU to go idle, if its kernel could not be loaded before.
const PATIENCE_AT_LAUNCH: Duration = Duration::from_secs(10);

pub(super) struct Loader {
    target: Target,
    /// By the kernel's address and the routes. One that could not be loaded keeps its error for its launch.
    functions: RwLock<HashMap<(usize, usize), Result<Function>>>,
    /// By the cubin's address. It is locked throughout a load.
    modules: Mutex<HashMap<usize, Result<Module>>>,
}

fn key(kernel: &Kernel, routes: Routes) -> (usize, usize) {
    (std::ptr::from_ref(kernel).addr(), routes as usize)
}

impl Loader {
    pub(super) fn new(gpu: &GpuInfo) -> Result<Self> {
        Ok(Self {
            target: Target::of(gpu)?,
            functions: RwLock::default(),
            modules: Mutex::default(),
        })
    }
}

impl Gpu {
    /// Those of `kernels` that are not loaded yet.
    pub(crate) fn missing(
        &self,
        kernels: &[&'static Kernel],
        routes: Routes,
    ) -> Vec<&'static Kernel> {
        let loaded = self.loader.functions.read();
        kernels
            .iter()
            .copied()
            .filter(|kernel| !loaded.contains_key(&key(kernel, routes)))
            .collect()
    }

    /// Whether loading `kernel` takes the driver's compiler, and so seconds instead of milliseconds.
    pub(crate) fn must_compile(&self, kernel: &Kernel, routes: Routes) -> bool {
        kernel.code.is_ok_and(|code| self.loader.target.cubin(code.images(), routes).is_none())
    }

    /// Loads `kernels` once the GPU is idle, unless that takes longer than `patience`. Says whether they are loaded.
    pub(crate) fn load_when_idle(
        &self,
        kernels: &[&'static Kernel],
        routes: Routes,
        patience: Duration,
    ) -> bool {
        let began = Instant::now();
        // Another thread may load them meanwhile, and launch one.
        while !self.missing(kernels, routes).is_empty() {
            if !retire::is_busy(self) {
                self.load(kernels, routes);
            } else if began.elapsed() > patience {
                return false;
            } else {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        true
    }

    /// Loads `kernels` now, whatever is running.
    pub(crate) fn load(&self, kernels: &[&'static Kernel], routes: Routes) {
        let mut modules = self.loader.modules.lock();
        let mut missing = self.missing(kernels, routes);
        missing.sort_by_key(|kernel| key(kernel, routes));
        missing.dedup_by_key(|kernel| key(kernel, routes));
        let code_of = |kernel: &Kernel| kernel.code.ok().map(std::ptr::from_ref);
        while let Some(&first) = missing.first() {
            let of_crate =
                Vec::from_iter(missing.extract_if(.., |one| code_of(one) == code_of(first)));
            let symbols = Vec::from_iter(of_crate.iter().map(|one| one.symbols[routes as usize]));
            let current = self.enter();
            let module = current.as_ref().map_err(Clone::clone).and_then(|_| {
                let code = first.code.map_err(|why| error!(Unavailable, "{why}"))?;
                self.module(&mut modules, code, &symbols, routes)
            });
            for (kernel, symbol) in of_crate.into_iter().zip(symbols) {
                let function = module
                    .clone()
                    .and_then(|module| module::load_function(module, symbol, &self.info));
                let function = function.map_err(|cause| {
                    error!(Unavailable, source: cause, "kernel `{}` cannot run on {self}: {cause}", kernel.name)
                });
                tracing::debug!(
                    kernel = kernel.path,
                    ?routes,
                    loaded = function.is_ok(),
                    "loading"
                );
                self.loader.functions.write().insert(key(kernel, routes), function);
            }
        }
    }

    fn module(
        &self,
        modules: &mut HashMap<usize, Result<Module>>,
        code: &Code,
        symbols: &[&str],
        routes: Routes,
    ) -> Result<Module> {
        let target = self.loader.target;
        if let Some(cubin) = target.cubin(code.images(), routes) {
            let load = || {
                tracing::debug!(sm = cubin.cubin_sm, "loading a cubin");
                module::load_cubin(cubin.bytes())
            };
            match modules.entry(cubin.bytes().as_ptr().addr()).or_insert_with(load) {
                Ok(module) => return Ok(*module),
                Err(cause) => {
                    tracing::warn!(%cause, "the driver refuses the cubin, and gets PTX instead")
                }
            }
        }
        let ptx = target.ptx(code.images()).ok_or_else(|| {
            let (major, minor) = self.info.capability;
            error!(
                Unavailable,
                "its crate was built for sm_90 alone, and this needs sm_80 code (the GPU is sm_{major}{minor}); \
                 build it without `Build::arch` or WARPWIRE_ARCH"
            )
        })?;
        tracing::debug!(sm = ptx.ptx_sm, kernels = symbols.len(), "compiling PTX");
        module::compile(ptx.bytes(), symbols, &self.info)
    }

    pub(crate) fn function(&self, kernel: &'static Kernel, routes: Routes) -> Result<Function> {
        loop {
            if let Some(function) = self.loader.functions.read().get(&key(kernel, routes)) {
                return function.clone();
            }
            if !self.load_when_idle(&[kernel], routes, PATIENCE_AT_LAUNCH) {
                return Err(error!(
                    Timeout,
                    "kernel `{}` is not loaded yet, and CUDA cannot load it while another kernel is running, \
                     as one has been for {PATIENCE_AT_LAUNCH:?}. Set the call up before launching a kernel that \
                     waits for it, or set CUDA_MODULE_LOADING=EAGER to load all kernels at connect",
                    kernel.name
                ));
            }
        }
    }
}
