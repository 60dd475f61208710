//! A signal or a counter on one rank: its adds, and which of them a wait is sure to include.
//!
//! A wait for a value includes an add only if all the others that could come without it fall short of that value. What
//! has in fact arrived plays no part, so the answer does not depend on the route or on timing.
//!
//! A set is ordered with all adds, and begins a new period. A wait counts within the first period that could have ended it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::access::{Access, Knows, Witnesses};
use crate::clock::{Clock, View};
use crate::finding::{Checked, compare_windows};
use crate::known::{Join, Known};
use crate::progress::StreamId;
use crate::wait::Wait;

/// How many of its latest adds a signal tells apart. Every wait is taken to include the older ones.
const REMEMBERED: usize = 256;

pub(crate) struct Add {
    pub(crate) access: Access,
    pub(crate) value: u64,
    /// What a wait that includes it learns.
    pub(crate) carried: Known,
}

#[derive(Default)]
pub(crate) struct Signal {
    adds: VecDeque<Add>,
    /// The sum of the older adds, what they carried, and who has waited since.
    older: (u64, Known, Arc<Witnesses>),
    /// The last wait of each leader.
    waits: HashMap<(StreamId, u32, u32), Arc<Wait>>,
    pub(crate) reset: Option<Access>,
    /// The set that began this period, whose value and puts count as older adds; and the earlier periods.
    set: Option<Access>,
    past: VecDeque<Signal>,
}

impl Signal {
    pub(crate) fn after_reset(reset: Access) -> Self {
        Self { reset: Some(reset), ..Self::default() }
    }

    /// An add or a set that is not known to have arrived.
    pub(crate) fn in_flight(&self, knows: &impl Knows) -> Option<&Access> {
        let mut adds = self.adds.iter().map(|add| &add.access);
        adds.find(|add| !add.is_over(knows) && !add.origin.is_orphan())
            .or_else(|| self.set_in_flight(knows))
    }

    pub(crate) fn set_in_flight(&self, knows: &impl Knows) -> Option<&Access> {
        self.set.as_ref().filter(|set| !set.is_over(knows) && !set.origin.is_orphan())
    }

    pub(crate) fn set(&mut self, Add { access, value, carried }: Add) {
        let (older, reset, past) =
            ((value, carried, Arc::default()), self.reset.take(), std::mem::take(&mut self.past));
        let ended = std::mem::replace(
            self,
            Self { older, reset, set: Some(access), past, ..Self::default() },
        );
        if self.past.len() == REMEMBERED {
            self.past.pop_front();
        }
        self.past.push_back(ended);
    }

    fn could_end(&self, wait: &Wait) -> bool {
        let (start, added) =
            (self.older.0, self.adds.iter().fold(0_u64, |sum, add| sum.wrapping_add(add.value)));
        match wait.exact {
            true => wait.least.wrapping_sub(start) <= added,
            false => start.wrapping_add(added).wrapping_sub(wait.least).cast_signed() >= 0,
        }
    }

    pub(crate) fn add(&mut self, add: Add) -> Checked {
        if self.adds.len() == REMEMBERED
            && let Some(Add { access, value, carried }) = self.adds.pop_front()
        {
            let (sum, known, witnesses) = &mut self.older;
            (*sum, *known) = (sum.wrapping_add(value), known.join(&carried));
            access.origin.witnesses().map(|own| own.heir.set(witnesses.clone()));
        }
        self.adds.push_back(add);
        let add = &self.adds[self.adds.len() - 1];
        for wait in self.waits.values() {
            let could_end = |add: &Add| !add.carried.has_passed(&wait.access.stamp());
            if could_end(add) {
                let adds = Vec::from_iter(self.adds.iter().filter(|add| could_end(add)));
                wait.contest(&add.access, self.assured(wait, &adds, |_| Ok(()))?)?;
            }
        }
        Ok(())
    }

    /// Returns what the thread of `view` learns as its wait ends.
    pub(crate) fn reach(&mut self, wait: Wait, view: &View<'_>) -> Checked<Clock> {
        let has_begun = |period: &Self| period.set_in_flight(view).is_none();
        if !has_begun(self) {
            let current = self.past.iter().rposition(has_begun).unwrap_or(0);
            if let Some(period) =
                self.past.range_mut(current..).find(|period| period.could_end(&wait))
            {
                return period.reach(wait, view);
            }
        }
        let leader = (view.me.stream, view.me.block, view.me.thread());
        // A thread that polls mostly sees what it has seen before.
        let repeats = |last: &Arc<Wait>| {
            last.access.stamp().same_launch(&view.me)
                && (last.least, last.exact) == (wait.least, wait.exact)
        };
        if self.waits.get(&leader).is_some_and(repeats) {
            return Ok(Clock::default());
        }
        if self.adds.len() == REMEMBERED {
            self.older.2.add(view.me, view);
        }
        let known = self.assured(&wait, &Vec::from_iter(&self.adds), |add| {
            add.access.origin.witnesses().inspect(|witnesses| witnesses.add(view.me, view));
            compare_windows(&wait.access.origin.task, &add.access.origin.task)
        })?;
        let wait = Arc::new(wait);
        self.waits.insert(leader, wait.clone());
        Ok(Clock::owed_to(&wait, known))
    }

    /// Returns what `wait` guarantees if these are the `adds`, and calls `include` on those that bring something new.
    fn assured(
        &self,
        wait: &Wait,
        adds: &[&Add],
        mut include: impl FnMut(&Add) -> Checked,
    ) -> Checked<Known> {
        let total = adds.iter().fold(self.older.0, |total, add| total.wrapping_add(add.value));
        let spare = total.wrapping_sub(wait.least);
        // Adds that subtract, or that a reader tells apart by their values, prove more than counting can.
        let is_coded =
            |add: &&Add| add.value.cast_signed() < 0 || (wait.exact && add.value != adds[0].value);
        let includes_all = spare.cast_signed() <= 0 || adds.iter().any(is_coded);
        let mut known = self.older.1.clone();
        for (index, add) in adds.iter().enumerate().rev() {
            if add.access.is_over(&known) {
                continue;
            }
            let mut followers =
                adds[index + 1..].iter().rev().filter(|later| add.access.is_over(&later.carried));
            let mut lost = add.value;
            while !includes_all
                && lost <= spare
                && let Some(follower) = followers.next()
            {
                lost = lost.saturating_add(follower.value);
            }
            if includes_all || lost > spare {
                include(add)?;
                known = known.join(&add.carried);
            }
        }
        Ok(known)
    }
}
