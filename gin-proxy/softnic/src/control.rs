//! A test's hold on the NICs that the code under test opens.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use warpwire_rdma::sys::ibv_context;

use super::nic::Shared;
use super::options::{Fault, Options};
use super::table;

thread_local! {
    static SCOPE: RefCell<Option<(Options, Vec<Nic>)>> = const { RefCell::new(None) };
}

/// Calls `open`. The NICs that it opens on this thread have `options` in place of
/// `WARPWIRE_SOFTNIC`. Those that it leaves open are returned, in the order of their opening.
pub fn with<T>(options: Options, open: impl FnOnce() -> T) -> (T, Vec<Nic>) {
    struct Restore(Option<(Options, Vec<Nic>)>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SCOPE.set(self.0.take());
        }
    }
    let mut outer = Restore(SCOPE.replace(Some((options, Vec::new()))));
    let value = open();
    let mut nics = SCOPE.take().map(|(_, nics)| nics).unwrap_or_default();
    nics.retain(|nic| nic.0.lock().waker.is_some());
    outer.0.iter_mut().for_each(|(_, all)| all.extend_from_slice(&nics));
    (value, nics)
}

/// The options of a NIC that this thread opens now.
pub(super) fn options() -> Result<Options, String> {
    let from_env = Options::from_env();
    SCOPE.with_borrow(|scope| match scope {
        // Whoever gave these has read the variable too, and knows more words for its default.
        Some((options, _)) => {
            Ok(Options { log: options.log || from_env.is_ok_and(|env| env.log), ..options.clone() })
        }
        None => from_env,
    })
}

pub(super) fn opened(shared: &Arc<Shared>) {
    SCOPE.with_borrow_mut(|scope| {
        scope.iter_mut().for_each(|(_, nics)| nics.push(Nic(shared.clone())));
    });
}

/// An opened software NIC. Once it is closed, only its records remain.
#[derive(Clone)]
pub struct Nic(Arc<Shared>);

impl Nic {
    /// The NIC behind a context.
    ///
    /// # Safety
    /// The context is open, and came from [`api`](super::api).
    pub unsafe fn of(context: *mut ibv_context) -> Self {
        // SAFETY: as the caller promises.
        Self(unsafe { table::shared(context) }.clone())
    }

    /// Takes the port up or down.
    pub fn set_port(&self, up: bool) {
        self.0.change(|state| state.set_port(up));
    }

    /// Makes `fault` befall a work request, once `after` more have been started.
    pub fn inject(&self, after: u64, fault: Fault) {
        self.0.change(|state| state.faults.add(after, fault));
    }

    /// How many work requests it has started.
    pub fn requests(&self) -> u64 {
        self.0.lock().faults.requests
    }

    /// How many queue pairs it has.
    pub fn queue_pairs(&self) -> usize {
        self.0.lock().qps.len()
    }

    /// How many UARs it has given out that nobody else may share.
    pub fn dedicated_uars(&self) -> usize {
        self.0.lock().dedicated_uars.len()
    }

    /// The reason for each call that it refused, and for each error that it found.
    pub fn errors(&self) -> Vec<String> {
        self.0.lock().log.errors.clone()
    }

    /// The traffic classes of its connected queue pairs; on InfiniBand, their service levels.
    pub fn traffic_classes(&self) -> BTreeSet<u8> {
        let state = self.0.lock();
        state.qps.values().filter(|qp| qp.peer.lid != 0).map(|qp| qp.peer.class).collect()
    }

    /// Their Ethernet priorities.
    pub fn priorities(&self) -> BTreeSet<u8> {
        let state = self.0.lock();
        state.qps.values().filter(|qp| qp.peer.lid != 0).map(|qp| qp.peer.priority).collect()
    }
}
