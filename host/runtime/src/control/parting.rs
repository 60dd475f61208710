//! Delays a rank's leaving until its work in flight is over, since that work may still send what peers wait for.

use std::any::Any;
use std::sync::Weak;
use std::time::Duration;

use parking_lot::Mutex;
use warpwire_bootstrap::Link;

const NAP: Duration = Duration::from_millis(5);

/// Keeps `leases` alive, on a thread of its own, for as long as `is_ahead` says that work is pending.
pub(crate) fn outlast(leases: impl Send + 'static, is_ahead: impl Fn() -> bool + Send + 'static) {
    if is_ahead() {
        let thread = std::thread::Builder::new().name("warpwire-parting".into());
        let _ = thread.spawn(move || {
            while is_ahead() {
                std::thread::sleep(NAP);
            }
            drop(leases);
        });
    }
}

/// Calls that the caller's own graphs can replay.
pub(crate) trait Replays: Send + Sync {
    /// Returns whether a replay has been launched and has not finished.
    fn are_ahead(&self) -> bool;
}

/// A rank's calls in the caller's own graphs, which are replayed on streams that we never see.
#[derive(Default)]
pub(crate) struct CallersGraphs(Mutex<Vec<Captured>>);

type Captured = (Weak<dyn Replays>, Box<dyn Any + Send>);

impl CallersGraphs {
    pub(crate) fn add(&self, replays: Weak<dyn Replays>, link: &Link) {
        let mut all = self.0.lock();
        all.retain(|(other, _)| other.strong_count() > 0 && !other.ptr_eq(&replays));
        all.push((replays, Box::new(link.lease())));
    }
}

impl Drop for CallersGraphs {
    fn drop(&mut self) {
        let (replays, leases): (Vec<_>, Vec<_>) = self.0.get_mut().drain(..).unzip();
        outlast(leases, move || {
            replays.iter().filter_map(Weak::upgrade).any(|one| one.are_ahead())
        });
    }
}
