//! Keeps panics on the Rust side.

use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};

use warpwire::Result;
use warpwire_bootstrap::error;

/// Runs `work`, and turns its panic into an error. That has the kind of a kernel's panic.
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let text = owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        Err(error!(Kernel, "warpwire panicked, which is a bug: {text}"))
    })
}

/// Returns `text` as a C string, with any NUL in it spelt out.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("no NUL is left")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_with_its_text() {
        let number = std::hint::black_box(7);
        let errors = [catch::<()>(|| panic!("fixed")), catch(|| panic!("number {number}"))];
        let [fixed, formatted] = errors.map(|outcome| outcome.unwrap_err().to_string());
        assert!(fixed.ends_with("fixed") && formatted.ends_with("number 7"), "{fixed} {formatted}");
    }
}
