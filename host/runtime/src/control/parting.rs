//! Delays a rank's leaving until its work in flight is over, since that work may still send what peers wait for.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

const NAP: Duration = Duration::from_millis(5);

/// Work that can go on after the handles that enqueued it are dropped.
pub(crate) trait Pending: Send + Sync {
    /// Returns whether some of it has been launched and has not finished.
    fn is_ahead(&self) -> bool;
}

/// A rank's work that no stream of ours will wait for.
#[derive(Default)]
pub(crate) struct Unattended {
    /// Calls in the caller's own graphs, which are replayed on streams that we never see.
    replays: Mutex<Vec<Weak<dyn Pending>>>,
    /// What was left on streams when they were dropped.
    abandoned: Mutex<Vec<Arc<dyn Pending>>>,
}

impl Unattended {
    pub(crate) fn add_replays(&self, replays: Weak<dyn Pending>) {
        let mut all = self.replays.lock();
        all.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&replays));
        all.push(replays);
    }

    pub(crate) fn add_abandoned(&self, work: Arc<dyn Pending>) {
        let mut all = self.abandoned.lock();
        all.push(work);
        all.retain(|work| work.is_ahead());
    }

    /// Drops `needs` once all this work is over: now, or else on a thread of its own.
    pub(crate) fn outlast(&self, needs: impl Send + 'static) {
        let replays = std::mem::take(&mut *self.replays.lock());
        let abandoned = std::mem::take(&mut *self.abandoned.lock());
        let is_ahead = move || {
            let replays = replays.iter().filter_map(Weak::upgrade);
            replays.chain(abandoned.iter().cloned()).any(|work| work.is_ahead())
        };
        if is_ahead() {
            let thread = std::thread::Builder::new().name("warpwire-parting".into());
            let _ = thread.spawn(move || {
                while is_ahead() {
                    std::thread::sleep(NAP);
                }
                drop(needs);
            });
        }
    }
}
