//! The end of a process that closes its communicators before it knows its exit status.
//!
//! Python's exit handlers are not told the status. So the links that are dropped from then on stay connected, and
//! an `on_exit` handler, which is told the status, reports a failure on them.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use parking_lot::Mutex;
use warpwire_task::fork::PerProcess;

use super::news::Shared;
use crate::wire::DepartureKind;

#[derive(Default)]
struct Exit {
    links: Vec<Arc<Shared>>,
    failed: bool,
}

static EXIT: PerProcess<Mutex<Option<Exit>>> = PerProcess::new();

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Says that the process is about to exit. If its status is not 0, the peers of the communicators that
/// are dropped from now on hear that it has failed. With `failed`, a status of 0 becomes 1.
pub fn exiting(failed: bool) {
    let mut exit = EXIT.get().lock();
    if exit.is_none() {
        // SAFETY: the handler ignores its argument, and Python never unloads a module.
        unsafe { on_exit(conclude, std::ptr::null_mut()) };
    }
    exit.get_or_insert_default().failed |= failed;
}

/// Keeps `link` if the process is exiting, and says whether it is.
pub(super) fn keeps(link: &Arc<Shared>) -> bool {
    EXIT.get().lock().as_mut().map(|exit| exit.links.push(link.clone())).is_some()
}

extern "C" fn conclude(given: c_int, _: *mut c_void) {
    let Some(Exit { links, failed }) = EXIT.get().lock().take() else { return };
    let status = if given & 0xff == 0 { c_int::from(failed) } else { given & 0xff };
    if status != 0 {
        let how = DepartureKind::Failed(format!("it exited with status {status}"));
        links.iter().for_each(|link| link.say_farewell(how.clone()));
    }
    if status != given & 0xff {
        // SAFETY: these take no memory of ours, and `exit` cannot be called again from its handler.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(status);
        }
    }
}
