//! Passing the library's own structs to its kernels.

/// Implements `Arg` for a host struct that owns buffers and windows, so that a kernel receives it as the struct
/// with the same fields in the caller's `kernels` module.
macro_rules! bind_fields {
    ($name:ident $fields:tt) => { bind_fields!(&$name => $name $fields); };
    ($owner:ty => $name:ident { $($field:ident),* }) => {
        // SAFETY: the kernels' structs are `repr(C)`, and each field is bound with `holds`.
        unsafe impl $crate::Arg<kernels::$name> for $owner {
            unsafe fn bind(self, holds: &mut $crate::Holds) -> kernels::$name {
                // SAFETY: the caller uses the result, and so its fields, only as a parameter of the call that
                // `holds` belongs to.
                unsafe { kernels::$name { $($field: self.$field.bind(holds)),* } }
            }
        }
    };
}
pub(crate) use bind_fields;
