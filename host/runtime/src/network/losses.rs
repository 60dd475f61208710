//! Passes on what a route finds out about its peers.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::control::Control;

/// A peer, and the cause unless it simply closed its connection.
type Loss = (usize, Option<String>);

/// Where a route reports the peers that it cannot reach.
#[derive(Clone)]
pub(crate) struct Losses {
    control: Weak<Control>,
    /// While the route is on trial, losses are kept here, since another route may yet reach those peers.
    held: Arc<Mutex<Option<Vec<Loss>>>>,
}

impl Losses {
    pub(crate) fn new(control: &Arc<Control>, tentative: bool) -> Self {
        Self {
            control: Arc::downgrade(control),
            held: Arc::new(Mutex::new(tentative.then(Vec::new))),
        }
    }

    pub(crate) fn lose(&self, peer: usize, cause: Option<&str>) {
        match &mut *self.held.lock() {
            Some(held) => held.push((peer, cause.map(str::to_owned))),
            None => {
                self.control.upgrade().iter().for_each(|control| control.link.lose(peer, cause))
            }
        }
    }

    pub(crate) fn is_tentative(&self) -> bool {
        self.held.lock().is_some()
    }

    /// Ends the route's trial, and reports the losses that were kept back.
    pub(crate) fn confirm(&self) {
        let held = self.held.lock().take();
        held.into_iter().flatten().for_each(|(peer, cause)| self.lose(peer, cause.as_deref()));
    }
}
