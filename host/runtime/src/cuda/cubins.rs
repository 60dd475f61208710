//! The cubins that a GPU's driver has loaded, and those that it has refused.

use std::collections::HashMap;

use parking_lot::{Mutex, RwLock};
use warpwire_bootstrap::Result;
use warpwire_simt::code::Image;

use super::module::{Module, unless_out_of_memory};

#[derive(Default)]
pub(super) struct Cubins {
    /// By the cubin's address. One that was refused has no module.
    tried: RwLock<HashMap<usize, Option<Module>>>,
    /// Held while one is tried, so that it is loaded once and questions need not wait.
    trying: Mutex<()>,
}

fn key(cubin: &Image) -> usize {
    cubin.bytes().as_ptr().addr()
}

impl Cubins {
    /// Whether the driver has refused `cubin`, or is likely to because it has refused another.
    pub(super) fn is_refused(&self, cubin: &Image) -> bool {
        let tried = self.tried.read();
        tried.get(&key(cubin)).map_or_else(|| tried.values().any(Option::is_none), Option::is_none)
    }

    /// Returns the module that `load` makes of `cubin`, or `None` if the driver refuses it. It fails only for lack
    /// of memory, and can then be called again.
    pub(super) fn module(
        &self,
        cubin: &Image,
        load: impl FnOnce(&[u8]) -> Result<Module>,
    ) -> Result<Option<Module>> {
        let _trying = self.trying.lock();
        if let Some(module) = self.tried.read().get(&key(cubin)) {
            return Ok(*module);
        }
        tracing::debug!(sm = cubin.cubin_sm, "loading a cubin");
        let module = unless_out_of_memory(load(cubin.bytes()))?
            .inspect_err(|cause| {
                tracing::warn!(%cause, "the driver refuses the cubin, and gets PTX instead");
            })
            .ok();
        self.tried.write().insert(key(cubin), module);
        Ok(module)
    }
}

#[cfg(test)]
mod tests {
    use warpwire_bootstrap::{ErrorCode, error, with_code};
    use warpwire_simt::Routes;

    use super::*;
    use crate::cuda::Handle;

    const MODULE: Module = Handle(std::ptr::dangling_mut());

    fn three_cubins() -> [Image; 3] {
        static BYTES: [u8; 3] = [0; 3];
        [0, 1, 2].map(|at| Image::new([90, 90, 12], Routes::Direct, &BYTES[at..]))
    }

    fn fail(code: u32) -> Result<Module> {
        Err(with_code(error!(System, "cuModuleLoadData failed"), ErrorCode::Cuda(code)))
    }

    #[test]
    fn a_refusal_is_known_before_the_next_load() {
        let (cubins, [good, bad, untried]) = (Cubins::default(), three_cubins());
        assert!(cubins.module(&good, |_| Ok(MODULE)).unwrap() == Some(MODULE));
        assert!(!cubins.is_refused(&untried));
        assert!(cubins.module(&bad, |_| fail(209)).unwrap().is_none());
        assert_eq!([&good, &bad, &untried].map(|one| cubins.is_refused(one)), [false, true, true]);
        for (cubin, module) in [(&good, Some(MODULE)), (&bad, None)] {
            assert!(cubins.module(cubin, |_| panic!("it is tried twice")).unwrap() == module);
        }
    }

    #[test]
    fn a_lack_of_memory_is_no_refusal() {
        let (cubins, [cubin, ..]) = (Cubins::default(), three_cubins());
        let failed = cubins.module(&cubin, |_| fail(2)).err();
        assert_eq!(failed.and_then(|error| error.code()), Some(ErrorCode::Cuda(2)));
        assert!(!cubins.is_refused(&cubin));
        assert!(cubins.module(&cubin, |_| Ok(MODULE)).unwrap() == Some(MODULE));
    }
}
