//! A wait for a signal that has ended, and what the program has since done on the strength of it.
//!
//! An add that is issued after a wait has ended could have come sooner, unless it follows that wait. It would then have
//! taken the place of another add. So a race can show long after both of its accesses.

use parking_lot::Mutex;

use crate::access::{Access, Knows};
use crate::finding::{Checked, Pair};
use crate::known::{Known, Plane, Planes};
use crate::progress::Stamp;

pub(crate) struct Wait {
    pub(crate) access: Access,
    pub(crate) least: u64,
    /// Whether the thread knows the signal's very value.
    pub(crate) exact: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The last add that could have ended the wait, and what the wait guarantees in spite of that.
    rival: Option<(Access, Known)>,
    /// The latest for each block whose access had to come first.
    reliances: Vec<Reliance>,
}

/// Two accesses that only the wait orders.
pub(crate) struct Reliance {
    pub(crate) pair: Pair,
    /// What the later one knew of the earlier one's stream apart from the wait.
    pub(crate) before: Planes,
}

struct Either<'a>(&'a Reliance, &'a Known);

impl Knows for Either<'_> {
    fn covers(&self, plane: Plane, stamp: &Stamp) -> bool {
        let Self(Reliance { pair, before }, assured) = self;
        let is_same = stamp.stream == pair.accesses[0].origin.stamp.stream;
        let lanes = if is_same { before.missing(plane, stamp) } else { stamp.lanes };
        lanes == 0 || assured.covers(plane, &Stamp { lanes, ..*stamp })
    }
}

impl Wait {
    pub(crate) fn new(access: Access, least: u64, exact: bool) -> Self {
        Self { access, least, exact, state: Mutex::default() }
    }

    pub(crate) fn rely(&self, reliance: Reliance) -> Checked {
        let mut state = self.state.lock();
        if let Some((rival, assured)) = &state.rival {
            self.judge(&reliance, rival, assured)?;
        }
        let earlier = |reliance: &Reliance| {
            let origin = &reliance.pair.accesses[0].origin;
            (
                (origin.stamp.stream, origin.stamp.block, origin.action),
                (origin.stamp.launch, origin.stamp.tick),
            )
        };
        let (source, time) = earlier(&reliance);
        match state.reliances.iter_mut().find(|other| earlier(other).0 == source) {
            Some(other) if earlier(other).1 < time => *other = reliance,
            Some(_) => {}
            None => state.reliances.push(reliance),
        }
        Ok(())
    }

    /// Now that `rival` could have ended it, the wait guarantees only `assured`.
    pub(crate) fn contest(&self, rival: &Access, assured: Known) -> Checked {
        let mut state = self.state.lock();
        state.reliances.iter().try_for_each(|reliance| self.judge(reliance, rival, &assured))?;
        state.rival = Some((rival.clone(), assured));
        Ok(())
    }

    fn judge(&self, reliance: &Reliance, rival: &Access, assured: &Known) -> Checked {
        match reliance.pair.accesses[0].is_over(&Either(reliance, assured)) {
            true => Ok(()),
            false => Err(reliance.pair.lacking(format_args!(
                "only a wait for a signal to reach {} orders them: {}\n  \
                 but another add can end that wait instead: {}\n  \
                 a signal covers only the puts of the adds that it is sure to include (rule 2). Give each sender or round \
                 its own signal, or keep senders from running ahead",
                self.least,
                self.access.who(),
                rival.who()
            ))),
        }
    }
}
