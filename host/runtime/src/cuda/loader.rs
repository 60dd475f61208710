//! The kernels that a GPU has loaded.
//!
//! Loading a module waits for every running kernel of the process, and loading one more function of a module
//! puts all later work, on every stream, behind those kernels. If one of them waits for that work, neither
//! ends. So kernels are loaded while the GPU is idle, and `crate::loading` picks the moments.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use warpwire_bootstrap::{Result, error, reword};
use warpwire_simt::Routes;
use warpwire_simt::code::Code;
use warpwire_simt::launcher::Kernel;
use warpwire_task::clock::Instant;

use super::cubins::Cubins;
use super::images::Target;
use super::module::{self, Module};
use super::{Function, Gpu, GpuInfo, retire};

/// How long a first launch waits for the GPU to go idle, if its kernel could not be loaded before.
const PATIENCE_AT_LAUNCH: Duration = Duration::from_secs(10);

pub(super) struct Loader {
    target: Target,
    /// By the kernel's address and the routes. One that the GPU cannot run keeps its error for its launch.
    functions: RwLock<HashMap<(usize, usize), Result<Function>>>,
    cubins: Cubins,
    /// Held throughout a load.
    loading: Mutex<()>,
}

fn key(kernel: &Kernel, routes: Routes) -> (usize, usize) {
    (std::ptr::from_ref(kernel).addr(), routes as usize)
}

impl Loader {
    pub(super) fn new(gpu: &GpuInfo) -> Result<Self> {
        Ok(Self {
            target: Target::of(gpu)?,
            functions: RwLock::default(),
            cubins: Cubins::default(),
            loading: Mutex::default(),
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
        let Loader { target, cubins, .. } = &self.loader;
        let cubin = kernel.code.map(|code| target.cubin(code.images(), routes));
        cubin.is_ok_and(|cubin| cubin.is_none_or(|cubin| cubins.is_refused(cubin)))
    }

    /// Offers the driver the cubins of `kernels` if the GPU is idle, so that `must_compile` knows of a refusal.
    pub(crate) fn try_cubins(&self, kernels: &[&'static Kernel], routes: Routes) -> Result<()> {
        let missing = self.missing(kernels, routes);
        if missing.is_empty() || retire::is_busy(self) {
            return Ok(());
        }
        let _current = self.enter()?;
        let mut codes = missing.iter().filter_map(|kernel| kernel.code.ok());
        codes.try_for_each(|code| self.cubin_module(code, routes).map(drop))
    }

    /// Loads `kernels` once the GPU is idle, unless that takes longer than `patience`. Says whether they are loaded.
    pub(crate) fn load_when_idle(
        &self,
        kernels: &[&'static Kernel],
        routes: Routes,
        patience: Duration,
    ) -> Result<bool> {
        let began = Instant::now();
        // Another thread may load them meanwhile, and launch one.
        while !self.missing(kernels, routes).is_empty() {
            if !retire::is_busy(self) {
                self.load(kernels, routes)?;
            } else if began.elapsed() > patience {
                return Ok(false);
            } else {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        Ok(true)
    }

    /// Loads `kernels` now, whatever is running. If that fails for lack of memory, it can be tried again.
    pub(crate) fn load(&self, kernels: &[&'static Kernel], routes: Routes) -> Result<()> {
        let _loading = self.loader.loading.lock();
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
                self.module(code, &symbols, routes)
            });
            // All are kept or none, since kernels that are compiled apart would not share their statics.
            let functions = of_crate.into_iter().map(|kernel| {
                Ok((key(kernel, routes), self.load_function(module.clone(), kernel, routes)?))
            });
            let functions: Vec<_> = functions.collect::<Result<_>>()?;
            self.loader.functions.write().extend(functions);
        }
        Ok(())
    }

    /// Returns what every launch of `kernel` will get, or else the lack of memory.
    fn load_function(
        &self,
        module: Result<Module>,
        kernel: &Kernel,
        routes: Routes,
    ) -> Result<Result<Function>> {
        let (name, symbol) = (kernel.name, kernel.symbols[routes as usize]);
        let function = module.and_then(|module| module::load_function(module, symbol, &self.info));
        tracing::debug!(kernel = kernel.path, ?routes, loaded = function.is_ok(), "loading");
        let function = module::unless_out_of_memory(function).map_err(|cause| {
            reword(cause, |cause| format!("{self} has no memory to load kernel `{name}`: {cause}"))
        })?;
        Ok(function.map_err(|cause| {
            error!(Unavailable, source: cause, "kernel `{name}` cannot run on {self}: {cause}")
        }))
    }

    fn cubin_module(&self, code: &Code, routes: Routes) -> Result<Option<Module>> {
        let cubin = self.loader.target.cubin(code.images(), routes);
        cubin.map_or(Ok(None), |cubin| self.loader.cubins.module(cubin, module::load_cubin))
    }

    fn module(&self, code: &Code, symbols: &[&str], routes: Routes) -> Result<Module> {
        if let Some(module) = self.cubin_module(code, routes)? {
            return Ok(module);
        }
        let ptx = self.loader.target.ptx(code.images()).ok_or_else(|| {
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
            if !self.load_when_idle(&[kernel], routes, PATIENCE_AT_LAUNCH)? {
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
