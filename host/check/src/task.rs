//! What a report needs to know of a launch, a copy or a call on the host, which may be long over.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use warpwire_simt::observer::Site;

pub(crate) struct Task {
    pub(crate) rank: usize,
    /// Where the program made the call.
    pub(crate) caller: Site,
    /// None for a copy.
    pub(crate) kernel: Option<KernelTask>,
}

impl Task {
    pub(crate) fn is_the_librarys(&self) -> bool {
        self.kernel.as_ref().is_some_and(|kernel| kernel.call.is_some())
    }
}

pub(crate) struct KernelTask {
    pub(crate) name: &'static str,
    /// The library's call that it serves.
    pub(crate) call: Option<&'static str>,
    /// Its devcomm, its path, and how often this rank has launched that there. Ranks that run it together agree.
    pub(crate) turn: (u32, &'static str, u64),
    /// The windows among its parameters, in order.
    pub(crate) views: Vec<WindowName>,
    /// Those, and the windows that its buffers lie in.
    pub(crate) windows: Vec<u32>,
    /// The peers whose part of each view it has accessed, each with the first place that did.
    pub(crate) reached: Mutex<Vec<(usize, usize, Site)>>,
    /// Whether its devcomm is poisoned on any rank.
    pub(crate) poisoned: Arc<AtomicBool>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct WindowName {
    pub(crate) id: u32,
    pub(crate) name: Arc<str>,
}
