//! How a worker whose lanes all wait gives its core back.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::block::Activity;

/// An answer can come this soon, and a system call would delay seeing it.
const SPINNING: Duration = Duration::from_micros(20);
/// A peer on another core answers within this many rounds.
const ALERT_ROUNDS: u32 = 500;
const SHORT_NAP: Duration = Duration::from_micros(50);
/// A long wait naps once in this many rounds, which are enough for each lane to finish a poll.
const ROUNDS_PER_NAP: u32 = 16;
/// It then naps for at most this share of the time that it has waited.
const SHARE: u32 = 32;
/// And at most this long: the first, or up to the second if many lanes make the rounds costly.
const LONGEST_NAP: (Duration, Duration) = (Duration::from_millis(8), Duration::from_millis(32));

thread_local! {
    static PUBLISHED: Cell<bool> = const { Cell::new(false) };
}

/// Notes that a lane has done something that others may wait for. That tells one long wait from a
/// run of short ones.
#[inline]
pub(crate) fn published() {
    PUBLISHED.set(true);
}

#[derive(Default)]
pub(super) struct Idler {
    idle_rounds: u32,
    reading_rounds: u32,
    /// Since when the lanes have only paused and read.
    waiting_since: Option<Instant>,
    /// The rounds since the last long nap, and when that ended.
    rounds_awake: u32,
    woke: Option<Instant>,
}

impl Idler {
    /// Follows each round.
    pub(super) fn after(&mut self, activity: Activity) {
        if PUBLISHED.take() {
            self.waiting_since = None;
        }
        self.rounds_awake = self.rounds_awake.saturating_add(1);
        match activity {
            Activity::Polling => {}
            Activity::Paused => self.rest(),
            Activity::Reading => {
                (self.idle_rounds, self.reading_rounds) = (0, self.reading_rounds.wrapping_add(1));
                // Every put reads some atomics too. A yield costs a whole time slice on a busy machine, so a
                // rank that yielded for each would starve behind the many that wait for it.
                if self.reading_rounds.is_multiple_of(32) {
                    std::thread::yield_now();
                }
            }
            Activity::Working => *self = Self::default(),
        }
    }

    fn rest(&mut self) {
        let now = Instant::now();
        let waited = now - *self.waiting_since.get_or_insert(now);
        if waited < SPINNING {
            return;
        }
        self.idle_rounds = self.idle_rounds.saturating_add(1);
        let nap = waited / SHARE;
        if nap < SHORT_NAP * ROUNDS_PER_NAP {
            self.woke = None;
            match self.idle_rounds {
                ..ALERT_ROUNDS => std::thread::yield_now(),
                _ => std::thread::sleep(SHORT_NAP),
            }
        } else if self.rounds_awake >= ROUNDS_PER_NAP {
            let awake = self.woke.map_or(Duration::ZERO, |woke| now - woke);
            std::thread::sleep(nap.min((awake * SHARE).clamp(LONGEST_NAP.0, LONGEST_NAP.1)));
            (self.rounds_awake, self.woke) = (0, Some(Instant::now()));
        }
    }
}
