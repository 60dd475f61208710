//! Whatever a `cfg` can change about a parameter changes its fingerprint. `tests/toolchain` has a
//! build that is refused for that.

use std::collections::HashSet;

use warpwire_device::__private::simt::form::{Kind, Passable};
use warpwire_device::prelude::*;
use warpwire_device::{Pod, UnevenView, Zeroable};

#[derive(Clone, Copy, Param)]
#[repr(C)]
struct Outer<T> {
    count: u32,
    inner: T,
}

/// The fingerprint of a struct with these fields, two structs down.
macro_rules! nested {
    ($(#[$attr:meta])? { $($field:ident: $ty:ty),* }) => {{
        #[derive(Clone, Copy, Param)]
        #[repr(C)]
        $(#[$attr])?
        struct Inner { $($field: $ty),* }

        #[derive(Clone, Copy, Param)]
        #[repr(C)]
        struct Middle { inner: Inner }

        Outer::<Middle>::FORM.layout.0
    }};
}

#[test]
fn each_difference_in_a_nested_struct_shows() {
    let all = [
        nested!({ tag: u32, to: Span<f32>, from: Span<f32> }),
        nested!({ tag: u32, debug: u64, to: Span<f32>, from: Span<f32> }),
        // None of the next five changes the size.
        nested!({ debug: u32, tag: u32, to: Span<f32>, from: Span<f32> }),
        nested!({ tag: u64, to: Span<f32>, from: Span<f32> }),
        nested!({ tag: u32, from: Span<f32>, to: Span<f32> }),
        nested!({ tag: u32, to: Span<f64>, from: Span<f32> }),
        nested!({ tag: u32, to: [u64; 2], from: Span<f32> }),
        nested!(#[repr(align(16))] { tag: u32, to: Span<f32>, from: Span<f32> }),
        nested!({ to: View<u64> }),
        nested!({ to: UnevenView<u64> }),
        nested!({ to: Outer<Span<f32>> }),
        nested!({ to: Outer<Span<f64>> }),
    ];
    assert_eq!(HashSet::from(all).len(), all.len(), "{all:x?}");
    assert_eq!(all[0], nested!({ tag: u32, to: Span<f32>, from: Span<f32> }));
}

#[test]
fn only_the_same_fingerprint_is_agreed_with() {
    let layout = Outer::<Span<f32>>::FORM.layout;
    assert!(layout.agrees_with(Some(layout.0)));
    assert!(!layout.agrees_with(Some(Outer::<Span<f64>>::FORM.layout.0)));
}

#[test]
fn a_struct_can_be_both_plain_data_and_a_param() {
    #[derive(Clone, Copy, Param)]
    #[repr(C)]
    struct Both {
        value: u32,
    }
    // SAFETY: one number.
    unsafe impl Zeroable for Both {}
    // SAFETY: as above.
    unsafe impl Pod for Both {}

    assert_eq!(<Both as Passable>::FORM.kind, Kind::Plain);
}
