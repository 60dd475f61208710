//! What a kernel's parameters are, for a host that was not compiled with it and for comparing two builds.

use core::any::type_name;
use core::marker::PhantomData;

use crate::layout::Fingerprint;

/// What a host must pass for a parameter.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Its bytes.
    Plain,
    /// Local memory.
    Span,
    /// A window.
    View,
    /// A window whose sizes can differ by rank.
    UnevenView,
    /// A struct with addresses in it, which only its own crate can make.
    Opaque,
}

/// A parameter's kind, and the type of its elements or of itself.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    /// What is passed.
    pub kind: Kind,
    /// The type's name.
    pub name: fn() -> &'static str,
    /// Its size.
    pub size: usize,
    /// Its alignment.
    pub align: usize,
    /// Its layout.
    pub layout: Fingerprint,
}

impl Form {
    /// A parameter of `kind` that is, or holds, `T`.
    pub const fn of<T>(kind: Kind) -> Self {
        Self {
            kind,
            name: type_name::<T>,
            size: size_of::<T>(),
            align: align_of::<T>(),
            layout: Fingerprint::of::<T>(),
        }
    }

    /// A struct `T` with `#[derive(Param)]`.
    pub const fn with_fields<T>(layout: Fingerprint) -> Self {
        Self { layout, ..Self::of::<T>(Kind::Opaque) }
    }
}

/// A type that knows how it is passed.
///
/// A struct that is `Pod` has this already, so `#[derive(Param)]` gives it the `UNUSED` one.
pub trait Passable<const UNUSED: bool = false> {
    /// How.
    const FORM: Form;
}

impl<T: bytemuck::Pod> Passable for T {
    const FORM: Form = Form::of::<T>(Kind::Plain);
}

/// `Probe::<T>::FORM` is that of any type: the inherent constant where it applies, or else [`Otherwise`]'s.
pub struct Probe<T>(PhantomData<T>);

impl<T: Passable> Probe<T> {
    /// The type's own form.
    pub const FORM: Form = T::FORM;
}

impl<T: bytemuck::Pod> Probe<T> {
    /// The type is plain data.
    pub const IS_POD: bool = true;
}

/// See [`Probe`].
pub trait Otherwise {
    /// The type is not plain data.
    const IS_POD: bool = false;
    /// An opaque form.
    const FORM: Form;
}

impl<T> Otherwise for Probe<T> {
    const FORM: Form = Form::of::<T>(Kind::Opaque);
}
