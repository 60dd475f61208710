//! What all ranks of a job share of a window or a devcomm.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::access::Access;
use crate::clock::Clock;
use crate::finding::Label;
use crate::line::LINE;
use crate::shadow::Shadow;
use crate::task::WindowName;

/// Returns a number that nothing else in the process has.
pub(crate) fn new_id() -> u32 {
    static MADE: AtomicU32 = AtomicU32::new(0);
    MADE.fetch_add(1, Ordering::Relaxed)
}

/// Lets the ranks of a collective call find what the first of them has made.
pub(crate) struct Registry<K, T>(Mutex<BTreeMap<K, Weak<T>>>);

impl<K: Ord, T> Registry<K, T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub(crate) fn share(&self, key: K, make: impl FnOnce() -> T) -> Arc<T> {
        let mut all = self.0.lock();
        all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let made = Arc::new(make());
            all.retain(|_, other| other.strong_count() > 0);
            all.insert(key, Arc::downgrade(&made));
            made
        })
    }
}

/// A window.
pub struct Window {
    pub(crate) name: WindowName,
    pub(crate) parts: Vec<Arc<Shadow>>,
}

impl Window {
    pub(crate) fn new(name: &str, element: usize, sizes: &[usize]) -> Self {
        let name = WindowName { id: new_id(), name: name.into() };
        let part = |(rank, &bytes)| {
            let mut shadow =
                Shadow::new(Label::Window { name: name.name.clone(), rank, element }, bytes);
            shadow.window = Some(name.id);
            Arc::new(shadow)
        };
        Self { parts: sizes.iter().enumerate().map(part).collect(), name }
    }

    /// Returns the shadow of `rank`'s part.
    pub fn part(&self, rank: usize) -> &Arc<Shadow> {
        &self.parts[rank]
    }
}

/// One rank's arrival at a barrier, as one member will learn of it.
pub(crate) struct Arrival {
    pub(crate) access: Access,
    pub(crate) contexts: [u32; 2],
    pub(crate) carried: Clock,
}

/// A barrier's kind and index, a rank that arrives, and one that waits.
pub(crate) type Pairing = [u32; 4];

/// A devcomm.
pub struct DevComm {
    pub(crate) id: u32,
    /// For each rank: its signals and counters at their own offsets, and stand-ins for its queues and barriers.
    pub(crate) parts: Vec<Shadow>,
    pub(crate) arrivals: Mutex<HashMap<Pairing, VecDeque<Arrival>>>,
    /// How often each rank has launched each kernel.
    pub(crate) launches: Mutex<HashMap<(usize, &'static str), u64>>,
    pub(crate) poisoned: Arc<AtomicBool>,
    contexts: usize,
}

/// Keeps the stand-ins of two queues out of each other's lists.
const QUEUE_STRIDE: usize = LINE;
const BARRIER_KINDS: usize = 4;

impl DevComm {
    pub(crate) fn new(ranks: usize, contexts: usize, barriers: usize) -> Self {
        let bytes = contexts * QUEUE_STRIDE + barriers * BARRIER_KINDS * ranks;
        Self {
            id: new_id(),
            parts: (0..ranks).map(|_| Shadow::new(Label::DevComm, bytes)).collect(),
            arrivals: Mutex::default(),
            launches: Mutex::default(),
            poisoned: Arc::default(),
            contexts,
        }
    }

    /// Notes that a rank has poisoned it.
    pub fn poison(&self) {
        self.poisoned.store(true, Ordering::Relaxed);
    }

    pub(crate) fn queue(&self, context: u32) -> usize {
        context as usize * QUEUE_STRIDE
    }

    pub(crate) fn barrier(&self, kind: u32, index: u32, peer: u32) -> usize {
        self.contexts * QUEUE_STRIDE
            + (index as usize * BARRIER_KINDS + kind as usize) * self.parts.len()
            + peer as usize
    }
}
