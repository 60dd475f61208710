//! An access: who made it, of what kind it is, and what shows that it is over.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use warpwire_simt::Scope;
use warpwire_simt::observer::Site;

use crate::known::{Known, Plane};
use crate::progress::Stamp;
use crate::task::Task;

/// The call that makes an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Plain,
    Copy,
    Atomic,
    RemoteAtomic,
    Bulk,
    Put {
        context: u32,
    },
    Get {
        context: u32,
    },
    /// An add to a signal, or a counter's tick.
    Add,
    Set,
    Reset,
    Wait,
    /// The use of a context's queue, which counts as an atomic whose scope is what `shared_by` has promised.
    Queue {
        context: u32,
    },
    /// An arrival, which counts as a write to the barrier's state.
    Barrier {
        index: u32,
    },
}

/// What an access can race with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Read,
    Write,
    AtomicRead(Scope),
    AtomicWrite(Scope),
    /// The one store of a `put_value`. Atomic loads may race with it, but a NIC's store is not atomic with updates.
    Word,
}

impl Class {
    pub(crate) fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::AtomicRead(_))
    }

    pub(crate) fn scope(self) -> Option<Scope> {
        match self {
            Self::AtomicRead(scope) | Self::AtomicWrite(scope) => Some(scope),
            Self::Word => Some(Scope::System),
            Self::Read | Self::Write => None,
        }
    }
}

/// The narrowest scope that has the threads of both stamps.
pub(crate) fn scope_between(one: &Stamp, other: &Stamp) -> Scope {
    match one.stream.host == other.stream.host {
        true if one.same_block(other) => Scope::Block,
        true => Scope::Gpu,
        false => Scope::System,
    }
}

/// The threads that have seen one single operation end: by its weak signal, its counter's tick, or its value.
#[derive(Default)]
pub(crate) struct Witnesses {
    stamps: Mutex<Vec<Stamp>>,
    /// Stands in for these once the operation's signal has forgotten it.
    pub(crate) heir: OnceLock<Arc<Witnesses>>,
}

impl Witnesses {
    pub(crate) fn is_empty(&self) -> bool {
        self.stamps.lock().is_empty()
    }

    /// Adds `stamp`, unless its thread already knows of a witness.
    pub(crate) fn add(&self, stamp: Stamp, knows: &impl Knows) {
        if !self.any(knows) {
            self.stamps.lock().push(stamp);
        }
    }

    fn any(&self, knows: &impl Knows) -> bool {
        self.stamps.lock().iter().rev().any(|stamp| knows.has_passed(stamp))
            || self.heir.get().is_some_and(|heir| heir.any(knows))
    }
}

/// Any one of these shows that an asynchronous access is over.
#[derive(Clone, Default)]
pub(crate) struct Ending {
    pub(crate) planes: [Option<Plane>; 2],
    pub(crate) witnesses: [Option<Arc<Witnesses>>; 2],
    pub(crate) word: Option<Word>,
}

/// What a thread learns when it loads the value of a `put_value`.
#[derive(Clone)]
pub(crate) struct Word {
    pub(crate) value: u64,
    /// What came before the sender's launch.
    pub(crate) begun: Known,
    /// What the sender's last fence had released, if the thread acquires.
    pub(crate) released: Known,
}

/// What the lanes of a warp that make an access at one place and time have in common.
pub(crate) struct Origin {
    pub(crate) task: Arc<Task>,
    /// Its lanes mean nothing.
    pub(crate) stamp: Stamp,
    pub(crate) site: Site,
    pub(crate) action: Action,
    pub(crate) class: Class,
    /// None if it is over when its call returns.
    pub(crate) ending: Option<Box<Ending>>,
}

#[derive(Clone)]
pub(crate) struct Access {
    pub(crate) origin: Arc<Origin>,
    pub(crate) lanes: u32,
}

/// A thread's knowledge, or a clock's.
pub(crate) trait Knows {
    fn covers(&self, plane: Plane, stamp: &Stamp) -> bool;

    /// Whether that moment is past, whether or not its stores are visible.
    fn has_passed(&self, stamp: &Stamp) -> bool {
        self.covers(Plane::Issued, stamp) || self.covers(Plane::Unfenced, stamp)
    }
}

impl Knows for Known {
    fn covers(&self, plane: Plane, stamp: &Stamp) -> bool {
        Known::covers(self, plane, stamp)
    }
}

impl Origin {
    pub(crate) fn stamp_of(&self, lanes: u32) -> Stamp {
        Stamp { lanes, ..self.stamp }
    }

    /// Whether the access of `lanes` is known to be over.
    pub(crate) fn is_over(&self, lanes: u32, knows: &impl Knows) -> bool {
        let stamp = self.stamp_of(lanes);
        match &self.ending {
            None if self.class.writes()
                && !matches!(self.action, Action::Queue { .. } | Action::Barrier { .. }) =>
            {
                knows.covers(Plane::Issued, &stamp)
            }
            None => knows.has_passed(&stamp),
            Some(ending) => {
                ending.planes.iter().flatten().any(|plane| knows.covers(*plane, &stamp))
                    || ending.witnesses.iter().flatten().any(|witnesses| witnesses.any(knows))
            }
        }
    }

    /// Whether it is a transfer of a poisoned devcomm, which can never be shown to have ended.
    pub(crate) fn is_orphan(&self) -> bool {
        let kernel = self.task.kernel.as_ref().filter(|_| self.ending.is_some());
        kernel.is_some_and(|kernel| kernel.poisoned.load(Ordering::Relaxed))
    }

    pub(crate) fn word(&self) -> Option<&Word> {
        self.ending.as_ref()?.word.as_ref()
    }

    /// Those of its arrival, or of its tick.
    pub(crate) fn witnesses(&self) -> Option<&Arc<Witnesses>> {
        self.ending.as_ref()?.witnesses[0].as_ref()
    }
}

impl Access {
    pub(crate) fn stamp(&self) -> Stamp {
        self.origin.stamp_of(self.lanes)
    }

    pub(crate) fn is_over(&self, knows: &impl Knows) -> bool {
        self.origin.is_over(self.lanes, knows)
    }
}
