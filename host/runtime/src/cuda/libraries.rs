//! The kernels of the shared libraries that the process has opened.

use parking_lot::Mutex;
use warpwire_simt::launcher::Kernel;
use warpwire_simt::library::{Exports, Field};

type Kernels = &'static [(Kernel, Vec<Field>)];

pub(crate) fn kernels(exports: &'static Exports) -> Kernels {
    static LOADED: Mutex<Vec<(&'static Exports, Kernels)>> = Mutex::new(Vec::new());
    let mut loaded = LOADED.lock();
    if let Some((_, kernels)) = loaded.iter().find(|(other, _)| std::ptr::eq(*other, exports)) {
        return kernels;
    }
    let kernels = Vec::leak(exports.kernels().collect());
    loaded.push((exports, kernels));
    kernels
}
