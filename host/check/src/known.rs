//! Vector clocks. They never change, and share all that they can, so that most comparisons are of addresses.

use std::cmp::Ordering;
use std::sync::Arc;

use crate::progress::{Progress, Stamp, StreamId};

/// Something that can be known of the calls and accesses up to a stamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Plane {
    /// They have been issued, and the plain accesses are visible.
    Issued,
    /// They have been issued, but a `released` context has skipped the fence that would make stores visible.
    Unfenced,
    /// The transfers on this context have been flushed.
    Flushed { devcomm: u32, context: u16 },
    /// Its puts and signals to `peer` have arrived.
    Arrived { devcomm: u32, context: u16, peer: u16 },
}

pub(crate) trait Join: Clone {
    /// Returns what either knows. That is `self` itself if it knows all, and else `other` if that does.
    fn join(&self, other: &Self) -> Self;
    fn is(&self, other: &Self) -> bool;
}

impl Join for Arc<Progress> {
    fn join(&self, other: &Self) -> Self {
        match self.launch.cmp(&other.launch) {
            Ordering::Less => other.clone(),
            Ordering::Equal if !self.is(other) => {
                let both = self.merged(other);
                [self, other]
                    .into_iter()
                    .find(|one| ***one == both)
                    .cloned()
                    .unwrap_or_else(|| both.into())
            }
            _ => self.clone(),
        }
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(self, other)
    }
}

/// A sorted map.
#[derive(Clone)]
pub(crate) struct Map<K, V>(Arc<[(K, V)]>);

/// What is known of one stream.
pub(crate) type Planes = Map<Plane, Arc<Progress>>;

/// What is known of all.
pub(crate) type Known = Map<StreamId, Planes>;

impl<K, V> Default for Map<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

/// The keys are in order.
impl<K, V> FromIterator<(K, V)> for Map<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}

impl<K: Ord + Copy, V> Map<K, V> {
    pub(crate) fn get(&self, key: K) -> Option<&V> {
        self.0.binary_search_by_key(&key, |entry| entry.0).ok().map(|at| &self.0[at].1)
    }

    pub(crate) fn entries(&self) -> &[(K, V)] {
        &self.0
    }
}

impl<K: Ord + Copy, V: Join> Join for Map<K, V> {
    fn join(&self, other: &Self) -> Self {
        if self.is(other) || other.0.is_empty() {
            return self.clone();
        }
        // Only what `other` adds is copied at first, since that is mostly nothing.
        let (mut own, mut news, mut is_other) = (self.0.iter().peekable(), Vec::new(), true);
        for (key, theirs) in other.0.iter() {
            while own.next_if(|(own, _)| own < key).is_some() {
                is_other = false;
            }
            match own.next_if(|(own, _)| own == key) {
                Some((_, ours)) if ours.is(theirs) => {}
                Some((_, ours)) => {
                    let both = ours.join(theirs);
                    is_other &= both.is(theirs);
                    news.extend((!both.is(ours)).then_some((*key, both)));
                }
                None => news.push((*key, theirs.clone())),
            }
        }
        if news.is_empty() {
            return self.clone();
        }
        if is_other && own.peek().is_none() {
            return other.clone();
        }
        news.extend_from_slice(&self.0);
        news.sort_by_key(|entry| entry.0);
        news.dedup_by_key(|entry| entry.0);
        Self(news.into())
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self.0.is_empty() && other.0.is_empty())
    }
}

impl Planes {
    /// Returns the lanes of `stamp` of which `plane` is not known.
    pub(crate) fn missing(&self, plane: Plane, stamp: &Stamp) -> u32 {
        self.get(plane).map_or(stamp.lanes, |progress| progress.missing(stamp))
    }
}

impl Known {
    pub(crate) fn of(stream: StreamId, plane: Plane, progress: Progress) -> Self {
        Self::from_iter([(stream, Planes::from_iter([(plane, progress.into())]))])
    }

    pub(crate) fn covers(&self, plane: Plane, stamp: &Stamp) -> bool {
        self.get(stamp.stream).is_some_and(|planes| planes.missing(plane, stamp) == 0)
    }

    /// Returns a clock that knows each of `planes`, which are in order, of all that this knows `host` to have issued.
    pub(crate) fn projected(&self, host: u32, planes: impl Iterator<Item = Plane> + Clone) -> Self {
        let own = self.0.iter().filter(|(stream, _)| stream.host == host && stream.number > 0);
        own.filter_map(|(stream, known)| {
            let issued = [Plane::Issued, Plane::Unfenced]
                .into_iter()
                .filter_map(|plane| known.get(plane).cloned());
            let issued = issued.reduce(|one, other| one.join(&other))?;
            Some((*stream, planes.clone().map(|plane| (plane, issued.clone())).collect()))
        })
        .collect()
    }
}
