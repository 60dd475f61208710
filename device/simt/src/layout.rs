//! Fingerprints of how kernel parameters are laid out.
//!
//! A crate is compiled twice, and the two builds can differ in any `cfg`. The GPU's states a fingerprint
//! for each kernel, warpwire-build hands that to the host's, and that does not compile unless its own
//! is the same.

use crate::Limits;
use crate::form::Form;

/// A hash of a type's size and alignment, and of the name, place and form of each field that is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    /// Begins that of `T`.
    pub const fn of<T>() -> Self {
        Self(0xcbf2_9ce4_8422_2325).with(size_of::<T>() as u64).with(align_of::<T>() as u64)
    }

    /// Adds a field.
    pub const fn field(mut self, name: &str, offset: usize, form: Form) -> Self {
        let mut at = 0;
        while at < name.len() {
            self = self.with(name.as_bytes()[at] as u64);
            at += 1;
        }
        self.with(offset as u64).with(form.kind as u64).with(form.layout.0)
    }

    const fn with(self, word: u64) -> Self {
        let mixed = (self.0 ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self(mixed ^ mixed >> 29)
    }

    /// Adds the limits that the GPU's code is built for.
    pub const fn within(self, limits: Limits) -> Self {
        self.with(limits.max_threads as u64).with(limits.min_blocks as u64)
    }

    /// Whether this is what the GPU's build `stated`. It states nothing for a kernel that it has not compiled, and
    /// that cannot be launched on a GPU.
    pub const fn agrees_with(self, stated: Option<u64>) -> bool {
        !matches!(stated, Some(gpu) if gpu != self.0)
    }
}

/// The [`Fingerprint`] of a struct with these fields.
#[macro_export]
macro_rules! fingerprint {
    ($struct:ty { $($field:ident: $ty:ty),* }) => {{
        #[allow(unused_imports)]
        use $crate::form::Otherwise as _;
        $crate::layout::Fingerprint::of::<$struct>()$(.field(
            ::core::stringify!($field),
            ::core::mem::offset_of!($struct, $field),
            $crate::form::Probe::<$ty>::FORM,
        ))*
    }};
}
