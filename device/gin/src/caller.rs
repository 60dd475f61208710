//! What code that has no [`DevComm`] at hand knows of the kernel that it runs in.

use warpwire_abi::foreign::Site;
use warpwire_abi::{CommHeader, Layout};
use warpwire_simt::foreign::Foreign;
use warpwire_simt::{Routes, mem, thread};

use crate::{Atomic, DevComm, Ordering, Scope};

/// A kernel of ours keeps all this in its block's shared memory. A foreign kernel passes it to each call.
#[derive(Clone, Copy)]
pub(crate) struct Caller(pub(crate) Foreign);

impl Caller {
    /// A kernel that [`enter`](crate::entry::enter) has started.
    pub(crate) const OURS: Self = Self(Foreign::NONE);

    /// The address of the devcomm's resource block.
    #[inline(always)]
    pub(crate) fn resources(self) -> u64 {
        self.0.get().map_or_else(thread::context, |(resources, _)| resources)
    }

    /// Returns the devcomm, for functions that are not inlined. It claims the proxy route, so the
    /// caller must be on that route or not depend on the route.
    #[inline(always)]
    pub(crate) fn comm(self) -> DevComm {
        // SAFETY: the resource block starts with the header.
        let header = unsafe { *(self.resources() as *const CommHeader) };
        DevComm { caller: self, ..DevComm::new(header, Routes::Proxy) }
    }

    /// Where a foreign kernel makes its call.
    #[inline(always)]
    pub(crate) fn site(self) -> Option<Site> {
        // SAFETY: the kernel passes the address of a site, which outlives the call.
        let [kernel, file, line] = unsafe { mem::load(self.0.get()?.1 as *const [u64; 3]) };
        Some(Site { kernel, file, line })
    }

    /// Whether a thread of the block has faulted. In a foreign kernel, any thread on the devcomm counts, so
    /// that the launches behind a fault send no signal either.
    #[inline(always)]
    pub(crate) fn faulted(self) -> bool {
        let Some((resources, _)) = self.0.get() else { return thread::block_faulted() };
        let at = resources + u64::from(Layout::POISON);
        // SAFETY: the word lies in the resource block, which outlives the launch.
        unsafe { Atomic::<u32>::global(at, Scope::Gpu) }.load(Ordering::Relaxed) != 0
    }
}
