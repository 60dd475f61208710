//! Chaos mode: delays and reorders all that the contract allows.
//!
//! Each transfer is cut in two and its signal set apart, and each part is held back for a random
//! time. Only a signal's own promise limits the order. Half of the writes wait with their sources
//! unread. The others are *detached*: they are copied and complete at once, and so arrive after a flush.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::BorrowedFd;
use std::sync::Weak;
use std::time::{Duration, Instant};

use warpwire_abi::{Addition, Place};
use warpwire_simt::racy;
use warpwire_task::Waker;

use super::{Event, Opcode, Token, Transport, Work};

/// In the batch of a token that stands for one detached work.
const DETACHED: u64 = 1 << 63;
/// The most bytes that detached writes hold at once.
const MOST_COPIED: u64 = 64 << 20;

/// A batch, or a detached work, that is under way.
#[derive(Default)]
struct Open {
    /// Its parts that have not completed.
    parts: usize,
    /// A peer that failed a read.
    failed: Option<u32>,
    /// The source of a detached write.
    copy: Vec<u8>,
}

/// Wraps a transport whose additions follow everything that was posted before them.
pub struct Chaos<T> {
    /// Dropped before the copies that it may be reading.
    inner: T,
    random: fastrand::Rng,
    /// By the time of release, and then by the order of posting.
    held: BTreeMap<(Instant, u64), (Token, Work)>,
    posted: u64,
    /// For each context and peer, when the last of its writes and additions is released.
    horizons: HashMap<(u64, u32), Instant>,
    open: HashMap<Token, Open>,
    /// The bytes of the copies in `open`.
    copied: u64,
    /// While one of these lives, nothing is detached.
    guards: Vec<Weak<dyn Send + Sync>>,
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
            copied: 0,
            guards: Vec::new(),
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
        self.open.entry(token).or_default().parts += 1;
        release
    }

    /// Returns `work` with the token under which it is held: that of its batch, or at random one of its own.
    ///
    /// # Safety
    /// The source of a write is valid.
    unsafe fn maybe_detach(&mut self, token: Token, work: Work) -> (Token, Work) {
        let can = match work.opcode {
            Opcode::ReadToStaging(_) | Opcode::ReadToWindow(_) | Opcode::Atomic(_) => false,
            // A counter's tick is such an addition, and a flush waits for it.
            Opcode::None => work.add.is_some_and(|add| !add.weak),
            Opcode::Value(_) => true,
            Opcode::Write(_) => self.copied + work.bytes <= MOST_COPIED,
        };
        if !(can && self.guards.is_empty() && self.inner.sends_any_memory() && self.random.bool()) {
            return (token, work);
        }
        let token = Token { batch: DETACHED | self.posted, ..token };
        let Opcode::Write(source) = work.opcode else { return (token, work) };
        let copy = &mut self.open.entry(token).or_default().copy;
        copy.resize(work.bytes as usize, 0);
        // SAFETY: the caller guarantees the source, and the copy is as long.
        unsafe { racy::copy(copy.as_mut_ptr(), source as *const u8, copy.len()) };
        self.copied += work.bytes;
        (token, Work { opcode: Opcode::Write(copy.as_ptr() as u64), ..work })
    }

    /// Posts, in their order, the parts that are held until `time` or less. Says whether there were any.
    fn release(&mut self, time: Instant) -> bool {
        let before = self.held.len();
        while let Some(due) = self.held.first_entry().filter(|first| first.key().0 <= time) {
            let (token, work) = due.remove();
            // SAFETY: a batch's own event waits for all its parts, and a copy is kept as long.
            unsafe { self.inner.post(token, &[work]) };
        }
        self.held.len() < before
    }

    /// A transfer's two parts, or the one if it has to arrive whole.
    fn cut(&mut self, work: Work) -> Vec<Work> {
        let at = self.random.u64(..=work.bytes);
        let rest = match work.opcode {
            Opcode::None => return Vec::new(),
            Opcode::Value(_) | Opcode::Atomic(_) => return vec![work],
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
        self.guards.retain(|guard| guard.strong_count() > 0);
        for &work in batch {
            // SAFETY: the caller guarantees the batch's addresses.
            let (token, work) = unsafe { self.maybe_detach(token, work) };
            let parts = self.cut(Work { add: None, ..work });
            let earlier = self.horizons.get(&(token.context, work.peer)).copied().unwrap_or(now);
            let start = if matches!(work.opcode, Opcode::Atomic(_)) { earlier } else { now };
            let mut last =
                parts.into_iter().map(|part| self.hold(start, token, part)).max().unwrap_or(now);
            if work.opcode.fetches() {
                continue;
            }
            if let Some(add) = work.add {
                let not_before = if add.weak { last } else { last.max(earlier) };
                let add = Some(Addition { weak: false, ..add });
                last = self.hold(
                    not_before,
                    token,
                    Work { opcode: Opcode::None, bytes: 0, add, ..work },
                );
            }
            self.horizons.insert((token.context, work.peer), earlier.max(last));
        }
        if !self.open.contains_key(&token) {
            self.events.push(Event::Done(token));
        }
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        let mut progress = !self.events.is_empty() | self.release(Instant::now());
        events.append(&mut self.events);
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
            let Some(open) = self.open.get_mut(&token) else { continue };
            (open.parts, open.failed) = (open.parts - 1, open.failed.or(failed));
            if open.parts > 0 {
                continue;
            }
            if token.batch & DETACHED == 0 {
                let failed = open.failed.map(|peer| Event::ReadFailed(token, peer));
                events.push(failed.unwrap_or(Event::Done(token)));
            }
            self.copied -= open.copy.len() as u64;
            self.open.remove(&token);
        }
        progress
    }

    fn expedite(&mut self, guard: Weak<dyn Send + Sync>) {
        if let Some((&(last, _), _)) = self.held.last_key_value() {
            self.release(last);
        }
        self.inner.expedite(guard.clone());
        self.guards.push(guard);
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
