//! Lists the windows or devcomms that a rank still has, without keeping them alive.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use warpwire_bootstrap::Token;

/// Those of this process, each with its rank, oldest first.
pub(crate) struct Live<T>(Mutex<Vec<(Token, Weak<T>)>>);

impl<T> Live<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub(crate) fn add(&self, rank: Token, resource: &Arc<T>) {
        let mut all = self.0.lock();
        all.retain(|(_, other)| other.strong_count() > 0);
        all.push((rank, Arc::downgrade(resource)));
    }

    pub(crate) fn of(&self, rank: Token) -> Vec<Arc<T>> {
        self.0.lock().iter().filter(|one| one.0 == rank).filter_map(|one| one.1.upgrade()).collect()
    }
}
