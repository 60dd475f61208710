//! What a thread knows, and which parts of that it owes to a [`Wait`] alone.

use std::sync::Arc;

use crate::access::{Knows, Origin};
use crate::known::{Join, Known, Plane, Planes};
use crate::progress::{Progress, Stamp, StreamId};
use crate::wait::Wait;

#[derive(Clone, Default)]
pub(crate) struct Clock {
    pub(crate) known: Known,
    /// By stream.
    doubts: Arc<[Doubt]>,
}

/// Without `wait`, no more than `before` would be known of `stream`.
#[derive(Clone)]
pub(crate) struct Doubt {
    stream: StreamId,
    pub(crate) wait: Arc<Wait>,
    pub(crate) before: Planes,
}

impl From<Known> for Clock {
    fn from(known: Known) -> Self {
        Self { known, doubts: Arc::default() }
    }
}

impl Clock {
    /// Returns what `wait` has taught.
    pub(crate) fn owed_to(wait: &Arc<Wait>, known: Known) -> Self {
        let doubt = |&(stream, _): &(StreamId, _)| Doubt {
            stream,
            wait: wait.clone(),
            before: Planes::default(),
        };
        Self { doubts: known.entries().iter().map(doubt).collect(), known }
    }

    fn doubt(&self, stream: StreamId) -> Option<&Doubt> {
        self.doubts
            .binary_search_by_key(&stream, |doubt| doubt.stream)
            .ok()
            .map(|at| &self.doubts[at])
    }

    fn has_doubts(&self, doubts: &[Doubt]) -> bool {
        let same = |(one, other): (&Doubt, &Doubt)| {
            one.stream == other.stream
                && Arc::ptr_eq(&one.wait, &other.wait)
                && one.before.is(&other.before)
        };
        self.doubts.len() == doubts.len() && self.doubts.iter().zip(doubts).all(same)
    }

    /// The doubt that is left about `stream` once both clocks are joined, which makes `both`. Of two, only one is kept.
    fn joint_doubt(&self, other: &Self, stream: StreamId, both: &Planes) -> Option<Doubt> {
        let (kept, rest) = match (self.doubt(stream), other.doubt(stream)) {
            (Some(one), Some(twin)) if Arc::ptr_eq(&one.wait, &twin.wait) => {
                (one, Some(&twin.before))
            }
            (Some(one), theirs) if theirs.is_none() || self.known.get(stream)?.is(both) => {
                (one, other.known.get(stream))
            }
            (_, theirs) => (theirs?, self.known.get(stream)),
        };
        let before = rest.map_or_else(|| kept.before.clone(), |rest| kept.before.join(rest));
        (!before.join(both).is(&before)).then(|| Doubt { stream, wait: kept.wait.clone(), before })
    }
}

impl Join for Clock {
    fn join(&self, other: &Self) -> Self {
        if self.is(other) || other.known.entries().is_empty() {
            return self.clone();
        }
        let known = self.known.join(&other.known);
        if self.doubts.is_empty() && other.doubts.is_empty() {
            return known.into();
        }
        let doubt = |(stream, both): &(StreamId, Planes)| match self.doubt(*stream) {
            own if other.known.get(*stream).is_none() => own.cloned(),
            _ => self.joint_doubt(other, *stream, both),
        };
        let doubts = Vec::from_iter(known.entries().iter().filter_map(doubt));
        let same = [self, other].into_iter().find(|clock| clock.has_doubts(&doubts));
        Self { known, doubts: same.map_or_else(|| doubts.into(), |clock| clock.doubts.clone()) }
    }

    fn is(&self, other: &Self) -> bool {
        self.known.is(&other.known)
            && (Arc::ptr_eq(&self.doubts, &other.doubts)
                || (self.doubts.is_empty() && other.doubts.is_empty()))
    }
}

/// All that one thread knows.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(crate) me: Stamp,
    pub(crate) clock: &'a Clock,
    /// What it knows of its block from the groups that it has synchronised with. That changes too often for a clock.
    pub(crate) near: Option<&'a Progress>,
    /// If this is the view of a thread's copy engine, the thread's own, which can be ahead.
    pub(crate) driver: Option<&'a View<'a>>,
}

impl<'a> View<'a> {
    /// The lanes of `stamp` that only the clock can know of.
    fn far(&self, plane: Plane, stamp: &Stamp) -> Stamp {
        let mut far = *stamp;
        if let (Plane::Issued, Some(near), true) = (plane, self.near, stamp.same_block(&self.me)) {
            far.lanes &= if stamp.warp == self.me.warp { !self.me.lanes } else { u32::MAX };
            far.lanes = near.missing(&far);
        }
        far
    }

    /// For an access that is over: the wait without which it would not be known to be.
    pub(crate) fn owes(&self, origin: &Origin, lanes: u32) -> Option<&'a Doubt> {
        struct Without<'a>(&'a View<'a>, &'a Doubt);

        impl Knows for Without<'_> {
            fn covers(&self, plane: Plane, stamp: &Stamp) -> bool {
                let Self(view, doubt) = self;
                match stamp.stream == doubt.stream {
                    true => doubt.before.missing(plane, &view.far(plane, stamp)) == 0,
                    false => view.covers(plane, stamp),
                }
            }
        }

        self.clock
            .doubt(origin.stamp.stream)
            .filter(|doubt| !origin.is_over(lanes, &Without(self, doubt)))
    }
}

impl Knows for View<'_> {
    fn covers(&self, plane: Plane, stamp: &Stamp) -> bool {
        let far = self.far(plane, stamp);
        far.lanes == 0 || self.clock.known.covers(plane, &far)
    }
}
