//! What atomics and fences release, and to whom.

use warpwire_simt::Scope;

use crate::access::scope_between;
use crate::clock::Clock;
use crate::known::{Join, Known};
use crate::progress::Stamp;

pub(crate) const SCOPES: [Scope; 3] = [Scope::Block, Scope::Gpu, Scope::System];

/// A clock for each of the [`SCOPES`].
pub(crate) type Scoped = [Clock; 3];

/// The scopes up to `widest`.
pub(crate) fn within(widest: Scope) -> impl Iterator<Item = usize> {
    0..=widest as usize
}

/// What a thread's fences have left for its relaxed atomics. A group that synchronises pools these, so that the fence
/// and the atomic can be different threads'.
#[derive(Clone, Default)]
pub(crate) struct Fences {
    /// What a later write releases.
    pub(crate) released: Scoped,
    /// What a later fence of that scope acquires.
    pub(crate) pending: Scoped,
}

impl Fences {
    pub(crate) fn join(&self, other: &Self) -> Self {
        let both =
            |one: &Scoped, other: &Scoped| std::array::from_fn(|at| one[at].join(&other[at]));
        Self {
            released: both(&self.released, &other.released),
            pending: both(&self.pending, &other.pending),
        }
    }
}

/// The release sequence of one word: its last atomic store, and the updates since.
#[derive(Default)]
pub(crate) struct Sequence {
    /// What came before the writers' launches. Any thread that sees a kernel's write knows that it has begun.
    pub(crate) begun: Known,
    /// What has been released within each scope around some writer.
    released: Vec<(Scope, Stamp, Clock)>,
}

impl Sequence {
    pub(crate) fn release(&mut self, writer: Stamp, clocks: &Scoped) {
        self.released.retain(|(scope, other, _)| {
            *scope != Scope::Block || other.stream != writer.stream || other.launch == writer.launch
        });
        for (scope, clock) in
            SCOPES.into_iter().zip(clocks).filter(|(_, clock)| !clock.known.entries().is_empty())
        {
            match self.released.iter_mut().find(|entry| entry.0 == scope && reaches(entry, &writer))
            {
                Some((.., all)) => *all = all.join(clock),
                None => self.released.push((scope, writer, clock.clone())),
            }
        }
    }

    /// What `reader` can acquire, each with the scope that it takes.
    pub(crate) fn offers(&self, reader: Stamp) -> impl Iterator<Item = (Scope, &Clock)> {
        self.released
            .iter()
            .filter(move |entry| reaches(entry, &reader))
            .map(|(scope, _, clock)| (*scope, clock))
    }
}

fn reaches((scope, writer, _): &(Scope, Stamp, Clock), other: &Stamp) -> bool {
    scope_between(writer, other) as u8 <= *scope as u8
}
