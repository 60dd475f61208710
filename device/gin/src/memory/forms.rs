//! How the kinds of memory are passed to a kernel that was loaded from a library.

use warpwire_simt::form::{Form, Kind, Passable};

use crate::{Span, UnevenView, View};

impl<T> Passable for Span<T> {
    const FORM: Form = Form::of::<T>(Kind::Span);
}

impl<T> Passable for View<T> {
    const FORM: Form = Form::of::<T>(Kind::View);
}

impl<T> Passable for UnevenView<T> {
    const FORM: Form = Form::of::<T>(Kind::UnevenView);
}
