//! Where the program has made the call that is under way, for the race checker's reports.

use std::cell::Cell;
use std::panic::Location;

use warpwire_simt::observer::Site;

thread_local! {
    static OUTERMOST: Cell<Option<&'static Location<'static>>> = const { Cell::new(None) };
}

/// While it lives, launches and copies are put down to the place where the outermost one was made.
#[must_use]
pub struct Caller {
    is_outermost: bool,
}

impl Caller {
    /// Notes the place from which the calling function, which tracks its caller, was called.
    #[inline]
    #[track_caller]
    pub fn note() -> Self {
        let before = OUTERMOST.get();
        OUTERMOST.set(before.or(Some(Location::caller())));
        Self { is_outermost: before.is_none() }
    }

    #[track_caller]
    pub(crate) fn site() -> Site {
        Site::of(OUTERMOST.get().unwrap_or(Location::caller()))
    }
}

impl Drop for Caller {
    #[inline]
    fn drop(&mut self) {
        if self.is_outermost {
            OUTERMOST.set(None);
        }
    }
}
