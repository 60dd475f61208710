//! What a forked child can do with the handles that it has inherited: nothing but drop them.

use std::mem::forget;

use warpwire_proxy::fork::Process;

use crate::error::ensure;
use crate::{Communicator, DevComm, Result, Window};

/// Refuses a caller that is a forked child of `maker`.
#[inline]
pub(crate) fn refuse_child(maker: Process) -> Result<()> {
    ensure!(
        !maker.is_ancestor(),
        "this process is a forked child, and the communicator belongs to its parent; \
         connect a new one here"
    );
    Ok(())
}

// A child frees nothing of its parent's. That would wait for threads that it does not have, and take
// memory away from the parent's NIC.

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.0.control.link.is_inherited() {
            forget(self.0.clone());
        }
    }
}

impl Drop for DevComm {
    fn drop(&mut self) {
        if self.comm.0.control.link.is_inherited() {
            forget(self.resources.clone());
        }
    }
}

impl<T> Drop for Window<T> {
    fn drop(&mut self) {
        if self.comm.0.control.link.is_inherited() {
            forget(self.registration.clone());
        }
    }
}
