//! Chaos mode: delays and reorders all that the contract allows.
//!
//! Each transfer is cut in two and its signal set apart, and each part is held back for a random
//! time, with its source unread. Only a signal's own promise limits the order.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use warpwire_abi::{Addition, Place};
use warpwire_task::Waker;

use super::{Event, Opcode, Token, Transport, Work};

/// Wraps a transport whose additions follow everything that was posted before them.
pub struct Chaos<T> {
    inner: T,
    random: fastrand::Rng,
    /// By the time of release, and then by the order of posting.
    held: BTreeMap<(Instant, u64), (Token, Work)>,
    posted: u64,
    /// For each context and peer, when the last of its writes and additions is released.
    horizons: HashMap<(u64, u32), Instant>,
    /// For each batch, its parts that have not completed, and a peer that failed a read.
    open: HashMap<Token, (usize, Option<u32>)>,
    events: Vec<Event>,
}

impl<T: Transport> Chaos<T> {
    /// `seed` chooses the delays.
    pub fn new(inner: T, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            inner,
            random,
            held: BTreeMap::new(),
            posted: 0,
            horizons: HashMap::new(),
            open: HashMap::new(),
            events: Vec::new(),
        }
    }

    /// Mostly short, so that jobs still finish; now and then longer than a whole round of a kernel.
    fn delay(&mut self) -> Duration {
        let longest = match self.random.u8(..10) {
            0..5 => 20,
            5..9 => 400,
            _ => 4000,
        };
        Duration::from_micros(self.random.u64(..longest))
    }

    fn hold(&mut self, not_before: Instant, token: Token, work: Work) -> Instant {
        let release = not_before + self.delay();
        self.posted += 1;
        self.held.insert((release, self.posted), (token, work));
        self.open.entry(token).or_default().0 += 1;
        release
    }

    /// A transfer's two parts, or the one if it has to arrive whole.
    fn cut(&mut self, work: Work) -> Vec<Work> {
        let at = self.random.u64(..=work.bytes);
        let rest = match work.opcode {
            Opcode::None => return Vec::new(),
            Opcode::Value(_) => return vec![work],
            Opcode::Write(address) => Opcode::Write(address + at),
            Opcode::ReadToStaging(address) => Opcode::ReadToStaging(address + at),
            Opcode::ReadToWindow(address) => Opcode::ReadToWindow(address + at),
        };
        let remote = Place { offset: work.remote.offset + at, ..work.remote };
        vec![
            Work { bytes: at, ..work },
            Work { opcode: rest, remote, bytes: work.bytes - at, ..work },
        ]
    }
}

impl<T: Transport> Transport for Chaos<T> {
    unsafe fn post(&mut self, token: Token, batch: &[Work]) {
        let now = Instant::now();
        self.horizons.retain(|_, horizon| *horizon > now);
        for work in batch {
            let parts = self.cut(Work { add: None, ..*work });
            let mut last =
                parts.into_iter().map(|part| self.hold(now, token, part)).max().unwrap_or(now);
            if matches!(work.opcode, Opcode::ReadToStaging(_) | Opcode::ReadToWindow(_)) {
                continue;
            }
            let earlier = self.horizons.get(&(token.context, work.peer)).copied().unwrap_or(now);
            if let Some(add) = work.add {
                let not_before = if add.weak { last } else { last.max(earlier) };
                let add = Some(Addition { weak: false, ..add });
                last = self.hold(
                    not_before,
                    token,
                    Work { opcode: Opcode::None, bytes: 0, add, ..*work },
                );
            }
            self.horizons.insert((token.context, work.peer), earlier.max(last));
        }
        if !self.open.contains_key(&token) {
            self.events.push(Event::Done(token));
        }
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        let (now, mut progress) = (Instant::now(), !self.events.is_empty());
        events.append(&mut self.events);
        while let Some(due) = self.held.first_entry().filter(|first| first.key().0 <= now) {
            let (token, work) = due.remove();
            // SAFETY: the batch's own event waits for all its parts.
            unsafe { self.inner.post(token, &[work]) };
            progress = true;
        }
        let mut inner = Vec::new();
        progress |= self.inner.poll(&mut inner);
        for event in inner {
            let (token, failed) = match event {
                Event::Done(token) => (token, None),
                Event::ReadFailed(token, peer) => (token, Some(peer)),
                Event::Lost(..) => {
                    events.push(event);
                    continue;
                }
            };
            let Some((left, failure)) = self.open.get_mut(&token) else { continue };
            (*left, *failure) = (*left - 1, failure.or(failed));
            if *left == 0 {
                events.push(
                    failure.map_or(Event::Done(token), |peer| Event::ReadFailed(token, peer)),
                );
                self.open.remove(&token);
            }
        }
        progress
    }

    fn set_waker(&mut self, waker: Waker) {
        self.inner.set_waker(waker);
    }

    fn open(&mut self, context: u64, devcomm: u32, index: u32) {
        self.inner.open(context, devcomm, index);
    }

    fn ticks(&self) -> bool {
        self.inner.ticks()
    }

    fn patience(&self) -> Duration {
        self.inner.patience()
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.inner.readiness()
    }

    fn is_watching(&self) -> bool {
        self.inner.is_watching()
    }

    fn has_work(&mut self) -> bool {
        self.inner.has_work()
    }

    fn next_timer(&self) -> Option<Duration> {
        self.held
            .keys()
            .next()
            .map(|(release, _)| release.saturating_duration_since(Instant::now()))
    }

    fn close(&mut self) -> bool {
        self.held.is_empty() && self.inner.close()
    }
}
