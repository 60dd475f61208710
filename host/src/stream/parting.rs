//! Work that outlasts its stream. Its rank may leave meanwhile, and peers must still wait for it.

use std::any::Any;
use std::time::Duration;

use parking_lot::Mutex;

use super::mark::End;
use super::sequence::Replays;
use super::{Queue, Stream};
use crate::bootstrap::Link;

const NAP: Duration = Duration::from_millis(5);

/// Keeps `leases` for as long as some work `is_ahead`.
fn outlast(leases: impl Send + 'static, is_ahead: impl Fn() -> bool + Send + 'static) {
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

impl Drop for Stream {
    fn drop(&mut self) {
        let links = self.used.get_mut().iter().map(|devcomm| &devcomm.comm.0.control.link);
        let leases: Vec<_> = links.filter_map(|link| link.lease()).collect();
        if leases.is_empty() {
            return;
        }
        match &self.queue {
            Queue::Cpu(queue) => drop(queue.keep(leases)),
            Queue::Cuda(queue) => {
                if let Ok(Some(end)) = End::of(queue) {
                    outlast(leases, move || end.is_reached().is_ok_and(|reached| !reached));
                }
            }
        }
    }
}

/// A rank's calls in the caller's own graphs, which are replayed on streams that we never see.
#[derive(Default)]
pub(crate) struct CallersGraphs(Mutex<Vec<(Replays, Box<dyn Any + Send>)>>);

impl CallersGraphs {
    pub(super) fn add(&self, replays: Replays, link: &Link) {
        let mut all = self.0.lock();
        all.retain(|(other, _)| other.is_alive() && *other != replays);
        all.push((replays, Box::new(link.lease())));
    }
}

impl Drop for CallersGraphs {
    fn drop(&mut self) {
        let (replays, leases): (Vec<_>, Vec<_>) = self.0.get_mut().drain(..).unzip();
        outlast(leases, move || replays.iter().any(Replays::are_ahead));
    }
}
