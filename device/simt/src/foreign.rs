//! Calls from *foreign* kernels, which are written in other languages.
//!
//! Such a kernel never runs `thread::enter`, and its shared memory is its own. So the GPU's build with the feature
//! `foreign` has no state for a block, and each call carries its own. In the other build, that takes no register.

/// Whether this is the GPU's build for foreign kernels. The emulator serves both kinds.
pub const ONLY_FOREIGN: bool = cfg!(all(target_arch = "nvptx64", feature = "foreign"));

/// A foreign kernel's context and the address of its call's site, or nothing for a kernel of ours.
#[derive(Clone, Copy)]
pub struct Foreign(Word, Word);

#[cfg(all(target_arch = "nvptx64", not(feature = "foreign")))]
type Word = ();
#[cfg(any(not(target_arch = "nvptx64"), feature = "foreign"))]
type Word = u64;

#[cfg(all(target_arch = "nvptx64", not(feature = "foreign")))]
impl Foreign {
    /// For a kernel of ours.
    pub const NONE: Self = Self((), ());

    /// Returns the context and the site.
    #[inline(always)]
    pub fn get(self) -> Option<(u64, u64)> {
        None
    }
}

#[cfg(any(not(target_arch = "nvptx64"), feature = "foreign"))]
impl Foreign {
    /// For a kernel of ours.
    pub const NONE: Self = Self(0, 0);

    /// Neither is zero.
    #[inline(always)]
    pub fn new(context: u64, site: u64) -> Self {
        Self(context, site)
    }

    /// Returns the context and the site.
    #[inline(always)]
    pub fn get(self) -> Option<(u64, u64)> {
        (ONLY_FOREIGN || self.0 != 0).then_some((self.0, self.1))
    }
}
