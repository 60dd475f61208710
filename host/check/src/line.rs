//! The latest accesses to one line of memory.

use std::sync::Arc;

use crate::access::{Action, Class, Knows, Origin, scope_between};
use crate::clock::View;
use crate::progress::lanes_between;

pub(crate) const LINE: usize = 256;
/// A longer list forgets its oldest read.
const MOST_RECORDS: usize = 1024;

/// The offsets of a first and a last byte in a line.
pub(crate) type Extent = (u8, u8);

/// The part of a warp's access that lies in one line. Its lanes have either the same bytes or consecutive ones.
#[derive(Clone)]
pub(crate) struct Record {
    pub(crate) origin: Arc<Origin>,
    lanes: u32,
    /// Where lane 0's bytes start, or would.
    base: i16,
    /// One less than the number of each lane's bytes.
    rest: u8,
    is_consecutive: bool,
}

impl Record {
    fn new(origin: &Arc<Origin>, lanes: u32, (first, last): Extent) -> Self {
        Self {
            origin: origin.clone(),
            lanes,
            base: first.into(),
            rest: last - first,
            is_consecutive: false,
        }
    }

    fn size(&self) -> i32 {
        i32::from(self.rest) + 1
    }

    /// The bytes of the first of `lanes`, which it has.
    pub(crate) fn extent(&self, lanes: u32) -> Extent {
        let lane = if self.is_consecutive { lanes.trailing_zeros() as i32 } else { 0 };
        let first = (i32::from(self.base) + lane * self.size()) as u8;
        (first, first + self.rest)
    }

    /// The lanes whose bytes start from `first` to `last`.
    fn starting(&self, first: i32, last: i32) -> u32 {
        let (first, last, size) =
            (first - i32::from(self.base), last - i32::from(self.base), self.size());
        match self.is_consecutive {
            true => {
                self.lanes
                    & lanes_between((first + size - 1).div_euclid(size), last.div_euclid(size) + 1)
            }
            false if first <= 0 && 0 <= last => self.lanes,
            false => 0,
        }
    }

    /// The lanes that have any of these bytes.
    pub(crate) fn touching(&self, (first, last): Extent) -> u32 {
        self.starting(i32::from(first) - i32::from(self.rest), last.into())
    }

    /// The lanes that have no others.
    fn within(&self, (first, last): Extent) -> u32 {
        self.starting(first.into(), i32::from(last) - i32::from(self.rest))
    }

    /// Whether it and `new`, which overlap, must be ordered.
    pub(crate) fn conflicts(&self, new: &Origin, extent: Extent) -> bool {
        let class = self.origin.class;
        if !class.writes() && !new.class.writes() {
            return false;
        }
        let (Some(one), Some(other)) = (class.scope(), new.class.scope()) else { return true };
        match (class, new.class) {
            _ if self.extent(self.touching(extent)) != extent => true,
            _ if (self.origin.action == Action::RemoteAtomic)
                != (new.action == Action::RemoteAtomic) =>
            {
                true
            }
            (Class::Word, Class::Word) => !self.is_spent(new),
            (Class::Word, Class::AtomicWrite(_)) | (Class::AtomicWrite(_), Class::Word) => true,
            _ => (one as u8).min(other as u8) < scope_between(&self.origin.stamp, &new.stamp) as u8,
        }
    }

    /// For two `put_value`s: this one has been seen, so the other may be its answer, or both store the same.
    fn is_spent(&self, new: &Origin) -> bool {
        let value = |origin: &Origin| origin.word().map(|word| word.value);
        self.origin.witnesses().is_some_and(|witnesses| !witnesses.is_empty())
            || value(&self.origin) == value(new)
    }

    /// Whether all that would race with `lanes` races with `new` too, which covers their bytes and is no plain write.
    fn yields_to(&self, lanes: u32, new: &Origin, view: &View<'_>) -> bool {
        let is_weaker = match (self.origin.class, new.class) {
            _ if (self.origin.action == Action::RemoteAtomic)
                != (new.action == Action::RemoteAtomic) =>
            {
                false
            }
            (Class::Word, Class::Word) => return true,
            (Class::Read | Class::AtomicRead(_), Class::Read) => true,
            (Class::AtomicRead(scope), Class::AtomicWrite(other)) => scope == other,
            (old, new) => old == new,
        };
        let ends_first = || match (&self.origin.ending, &new.ending) {
            (Some(old), Some(new))
                if new.planes[0].is_some() && new.witnesses.iter().all(Option::is_none) =>
            {
                old.planes == new.planes && view.has_passed(&self.origin.stamp_of(lanes))
            }
            _ => false,
        };
        is_weaker && (self.origin.is_over(lanes, view) || ends_first())
    }

    /// Takes in one more lane of the same access, if its bytes fit the pattern.
    fn absorb(&mut self, lane: u32, (first, last): Extent) -> bool {
        if last - first != self.rest {
            return false;
        }
        let base_of =
            |lane: u32, first: u8| i32::from(first) - lane.trailing_zeros() as i32 * self.size();
        let own = self.extent(self.lanes).0;
        if self.is_consecutive || own != first {
            let base = base_of(lane, first);
            let can_be_consecutive = self.is_consecutive || self.lanes.is_power_of_two();
            if !can_be_consecutive
                || self.origin.class.scope().is_some()
                || base != base_of(self.lanes, own)
            {
                return false;
            }
            (self.base, self.is_consecutive) = (base as i16, true);
        }
        self.lanes |= lane;
        true
    }
}

#[derive(Default)]
pub(crate) struct Line(Vec<Record>);

impl Line {
    pub(crate) fn records(&self) -> &[Record] {
        &self.0
    }

    /// Adds an access that races with none here, and drops what it makes needless.
    pub(crate) fn record(&mut self, extent: Extent, origin: &Arc<Origin>, view: &View<'_>) {
        if origin.class == Class::Write {
            self.erase(extent);
        } else {
            self.0.retain_mut(|old| {
                let lanes = if Arc::ptr_eq(&old.origin, origin) { 0 } else { old.within(extent) };
                if lanes != 0 && old.yields_to(lanes, origin, view) {
                    old.lanes &= !lanes;
                }
                old.lanes != 0
            });
        }
        self.add(origin, view.me.lanes, extent);
    }

    fn add(&mut self, origin: &Arc<Origin>, lane: u32, extent: Extent) {
        let records = &mut self.0;
        if records
            .iter_mut()
            .any(|old| Arc::ptr_eq(&old.origin, origin) && old.absorb(lane, extent))
        {
            return;
        }
        if records.len() >= MOST_RECORDS {
            records
                .iter()
                .position(|old| !old.origin.class.writes())
                .map(|oldest| records.remove(oldest));
        }
        // Most lines have one or two records, and there are very many lines.
        if records.len() == records.capacity() {
            records.reserve_exact(1 + records.len() / 2);
        }
        records.push(Record::new(origin, lane, extent));
    }

    fn erase(&mut self, extent @ (first, last): Extent) {
        let mut remains = Vec::new();
        self.0.retain_mut(|old| {
            let touched = old.touching(extent);
            let mut cut = touched & !old.within(extent);
            while cut != 0 {
                let lanes = if old.is_consecutive { cut & cut.wrapping_neg() } else { cut };
                let (start, end) = old.extent(lanes);
                remains.extend(
                    (start < first).then(|| Record::new(&old.origin, lanes, (start, first - 1))),
                );
                remains
                    .extend((end > last).then(|| Record::new(&old.origin, lanes, (last + 1, end))));
                cut &= !lanes;
            }
            old.lanes &= !touched;
            old.lanes != 0
        });
        self.0.append(&mut remains);
    }
}

#[cfg(test)]
mod tests {
    use warpwire_simt::observer::Site;

    use super::*;
    use crate::access::Action;
    use crate::progress::{Stamp, StreamId};
    use crate::task::Task;

    #[test]
    fn each_byte_keeps_exactly_the_lanes_that_have_had_it_since_it_was_erased() {
        let (site, stream) =
            (Site::of(std::panic::Location::caller()), StreamId { host: 0, number: 1 });
        let origin = Arc::new(Origin {
            task: Arc::new(Task { rank: 0, caller: site, kernel: None }),
            stamp: Stamp { stream, launch: 0, block: 0, warp: 0, lanes: 1, tick: 1 },
            site,
            action: Action::Plain,
            class: Class::Read,
            ending: None,
        });
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut line, mut expected) = (Line::default(), [0_u32; LINE]);
            let (size, base) = (random.i32(1..=24), random.i32(-200..200));
            for _ in 0..60 {
                let (lane, start) = (random.i32(0..32), random.u8(..));
                let first = [base + lane * size, base + lane * size, base][random.usize(..3)];
                if random.u8(..8) == 0 {
                    let end = start.saturating_add(random.u8(..40));
                    line.erase((start, end));
                    expected[start.into()..=end.into()].fill(0);
                } else if let (Ok(first), Ok(last)) =
                    (u8::try_from(first), u8::try_from(first + size - 1))
                {
                    line.add(&origin, 1 << lane, (first, last));
                    expected[first.into()..=last.into()]
                        .iter_mut()
                        .for_each(|lanes| *lanes |= 1 << lane);
                }
            }
            let lanes = |at| line.0.iter().fold(0, |lanes, old| lanes | old.touching((at, at)));
            assert_eq!(Vec::from_iter((0..=255).map(lanes)), expected, "seed {seed}");
        }
    }
}
