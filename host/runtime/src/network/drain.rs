//! Waiting until what kernels have posted is complete.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use warpwire_bootstrap::{Result, error};
use warpwire_task::clock;

use super::Network;

impl Network {
    /// A devcomm with this many contexts has one on each engine.
    pub(crate) fn engine_count(&self) -> usize {
        self.engines.len().max(1)
    }

    /// Waits until every operation that a kernel has posted so far is complete.
    pub(crate) fn drain(&self, patience: Duration) -> Result<()> {
        let (guard, dropped) = mpsc::channel::<()>();
        let guard = Arc::new(guard);
        self.engines.iter().for_each(|engine| engine.handle().after_posted(guard.clone()));
        self.gdaki.iter().for_each(|gdaki| gdaki.drain().after_posted(guard.clone()));
        drop(guard);
        let over = |left| dropped.recv_timeout(left) != Err(RecvTimeoutError::Timeout);
        match clock::within(patience, over) {
            false => Err(error!(
                Timeout,
                "puts or gets are still on the network after {:.1} s",
                patience.as_secs_f64()
            )),
            true => Ok(()),
        }
    }
}
