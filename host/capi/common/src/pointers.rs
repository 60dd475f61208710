//! The pointers and numbers that C passes.

use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::ptr::NonNull;

use warpwire::Result;
use warpwire_bootstrap::{ensure, error};

/// Where a call puts a result. It is checked before the call does anything.
pub struct Out<T>(NonNull<T>);

// SAFETY: `new`'s caller guarantees that the place stays valid, and what is written there is plain data.
unsafe impl<T> Send for Out<T> {}

impl<T> Out<T> {
    /// Takes the argument called `name`, and refuses it if it is null.
    ///
    /// # Safety
    /// `place` is null, or valid for writes as long as the result lives.
    pub unsafe fn new(name: &str, place: *mut T) -> Result<Self> {
        NonNull::new(place).map(Self).ok_or_else(|| error!(Invalid, "`{name}` is null"))
    }

    /// Writes the result, for which another thread may be polling.
    pub fn set(&self, value: T) {
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        // SAFETY: `new`'s caller guaranteed that the place is valid.
        unsafe { self.0.write_volatile(value) }
    }
}

/// Writes the only result of a query to the argument called `name`, and refuses that if it is null.
///
/// # Safety
/// `place` is null, or valid for writes.
pub unsafe fn give<T>(name: &str, place: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller guarantees that the place is valid.
    unsafe { Out::new(name, place) }.map(|out| out.set(value))
}

/// Returns the `len` elements of the argument called `name`, which can be null if there are none.
///
/// # Safety
/// `start` is null, or valid for reads of `len` elements during `'a`.
pub unsafe fn slice<'a, T>(name: &str, start: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    ensure!(!start.is_null(), "`{name}` is null");
    // SAFETY: the caller guarantees that the elements are there.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

/// Returns the text of the argument called `name`.
///
/// # Safety
/// `start` is null, or a C string that lasts for `'a`.
pub unsafe fn text<'a>(name: &str, start: *const c_char) -> Result<&'a str> {
    ensure!(!start.is_null(), "`{name}` is null");
    // SAFETY: the caller guarantees that it is a C string.
    let text = unsafe { CStr::from_ptr(start) }.to_str();
    text.map_err(|cause| error!(Invalid, "`{name}` is not UTF-8: {cause}"))
}

/// Returns the argument called `name`, if it is from 0 up to, but not including, `end`.
pub fn below<N: Copy + Display + TryInto<usize>>(
    name: &str,
    number: N,
    end: usize,
) -> Result<usize> {
    let fitting = number.try_into().ok().filter(|number| *number < end);
    fitting.ok_or_else(|| {
        error!(Invalid, "`{name}` is {number}, and must be at least 0 and less than {end}")
    })
}
