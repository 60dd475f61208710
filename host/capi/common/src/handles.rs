//! The handles that C gets. Each is a number that is never used again, so that a stale one, or one of another
//! type, is found out and not followed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::RwLock;
use warpwire::{Error, Result};
use warpwire_bootstrap::error;

/// Handles look like aligned addresses, since callers may keep flags in their low bits.
const STEP: usize = 256;

/// The live objects of one type.
pub struct Handles<T> {
    noun: &'static str,
    live: RwLock<BTreeMap<usize, Arc<T>>>,
}

impl<T> Handles<T> {
    /// Returns an empty table, of what errors call a `noun`.
    pub const fn new(noun: &'static str) -> Self {
        Self { noun, live: RwLock::new(BTreeMap::new()) }
    }

    /// Returns a new handle to `object`.
    pub fn insert<H>(&self, object: impl Into<Arc<T>>) -> *mut H {
        static NEXT: AtomicUsize = AtomicUsize::new(STEP);
        self.insert_at(NEXT.fetch_add(STEP, Ordering::Relaxed), object)
    }

    /// Makes `number` a handle to `object`, for one that kernels follow as an address. Those can come again.
    pub fn insert_at<H>(&self, number: usize, object: impl Into<Arc<T>>) -> *mut H {
        self.live.write().insert(number, object.into());
        std::ptr::without_provenance_mut(number)
    }

    /// Returns the object of `handle`, which stays alive meanwhile even if another thread removes it.
    pub fn get<H>(&self, handle: *mut H) -> Result<Arc<T>> {
        self.live.read().get(&handle.addr()).cloned().ok_or_else(|| self.refuse(handle))
    }

    /// Ends the handle, and returns its object.
    pub fn remove<H>(&self, handle: *mut H) -> Result<Arc<T>> {
        self.live.write().remove(&handle.addr()).ok_or_else(|| self.refuse(handle))
    }

    /// Ends the handles of the objects that `is_over`, and returns those.
    pub fn remove_if(&self, is_over: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        self.live.write().extract_if(.., |_, object| is_over(object)).map(|(_, one)| one).collect()
    }

    /// Returns all live objects.
    pub fn all(&self) -> Vec<Arc<T>> {
        self.live.read().values().cloned().collect()
    }

    fn refuse<H>(&self, handle: *mut H) -> Error {
        match handle.is_null() {
            true => error!(Invalid, "the {} is null", self.noun),
            false => error!(Invalid, "{handle:?} is no {}, or has been destroyed", self.noun),
        }
    }
}
