//! What a kernel's parameters are, for a host that was not compiled with it.

use core::any::type_name;
use core::marker::PhantomData;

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
}

impl Form {
    /// A parameter of `kind` that is, or holds, `T`.
    pub const fn of<T>(kind: Kind) -> Self {
        Self { kind, name: type_name::<T>, size: size_of::<T>(), align: align_of::<T>() }
    }
}

/// A type that any host can pass.
pub trait Passable {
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

/// See [`Probe`].
pub trait Otherwise {
    /// An opaque form.
    const FORM: Form;
}

impl<T> Otherwise for Probe<T> {
    const FORM: Form = Form::of::<T>(Kind::Opaque);
}
