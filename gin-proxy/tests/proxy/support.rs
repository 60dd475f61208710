//! Memory that a test shares with the proxy, and a transport that only takes notes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use warpwire_abi::{Addition, Place};
use warpwire_proxy::transport::{Event, Token, Work};
use warpwire_proxy::{Region, Transport};

/// Only a hang takes this long.
pub(crate) const HANG: Duration = Duration::from_secs(30);

#[track_caller]
pub(crate) fn until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < HANG, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(20));
    }
}

pub(crate) fn at(window: u32, offset: u64) -> Place {
    Place { window, offset }
}

pub(crate) fn strong(at: Place, value: u64) -> Option<Addition> {
    Some(Addition { at, value, weak: false })
}

pub(crate) fn weak(at: Place, value: u64) -> Option<Addition> {
    Some(Addition { at, value, weak: true })
}

pub(crate) fn noise(seed: u64, bytes: u64) -> Vec<u8> {
    let mut noise = vec![0; bytes as usize];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    noise
}

/// Zeroed bytes, aligned to 256.
pub(crate) struct Memory {
    pub(crate) address: u64,
    pub(crate) bytes: u64,
    _words: Vec<u64>,
}

impl Memory {
    pub(crate) fn new(bytes: u64) -> Arc<Self> {
        let mut words = vec![0; bytes as usize / 8 + 33];
        let address = (words.as_mut_ptr() as u64).next_multiple_of(256);
        Arc::new(Self { address, bytes, _words: words })
    }

    pub(crate) fn word(&self, offset: u64) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.bytes);
        // SAFETY: the word is ours, and aligned.
        unsafe { AtomicU64::from_ptr((self.address + offset) as *mut u64) }
    }

    pub(crate) fn load(&self, offset: u64) -> u64 {
        self.word(offset).load(Ordering::Acquire)
    }

    pub(crate) fn read(&self, offset: u64, bytes: u64) -> Vec<u8> {
        assert!(offset + bytes <= self.bytes);
        // SAFETY: the range is ours, and tests read only what the proxy has finished with.
        unsafe { std::slice::from_raw_parts((self.address + offset) as *const u8, bytes as usize) }
            .to_vec()
    }

    pub(crate) fn write(&self, offset: u64, data: &[u8]) {
        assert!(offset + data.len() as u64 <= self.bytes);
        // SAFETY: as above.
        unsafe { ((self.address + offset) as *mut u8).copy_from(data.as_ptr(), data.len()) };
    }

    pub(crate) fn region(self: &Arc<Self>, open: Range<u64>) -> Region {
        assert!(open.end <= self.bytes);
        // SAFETY: the range is ours, and the region holds us.
        unsafe { Region::new(self.address, open, self.clone()) }
    }
}

#[derive(Default)]
pub(crate) struct Notes {
    pub(crate) batches: Vec<(Token, Vec<Work>)>,
    /// What the next poll reports.
    pub(crate) events: Vec<Event>,
    /// Whether batches complete by themselves.
    pub(crate) flowing: bool,
    pub(crate) on_poll: Option<Box<dyn FnMut() + Send>>,
}

#[derive(Clone, Default)]
pub(crate) struct Recorder(pub(crate) Arc<Mutex<Notes>>);

impl Recorder {
    pub(crate) fn work(&self) -> Vec<Work> {
        self.0.lock().batches.iter().flat_map(|(_, work)| work).copied().collect()
    }

    pub(crate) fn tokens(&self) -> Vec<Token> {
        self.0.lock().batches.iter().map(|(token, _)| *token).collect()
    }

    pub(crate) fn report(&self, event: Event) {
        self.0.lock().events.push(event);
    }

    /// Completes the batches so far, none of which has completed, and all later ones.
    pub(crate) fn flow(&self) {
        let Notes { batches, events, flowing, .. } = &mut *self.0.lock();
        events.extend(batches.iter().map(|(token, _)| Event::Done(*token)));
        *flowing = true;
    }
}

impl Transport for Recorder {
    unsafe fn post(&mut self, token: Token, batch: &[Work]) {
        let mut notes = self.0.lock();
        notes.batches.push((token, batch.to_vec()));
        if notes.flowing {
            notes.events.push(Event::Done(token));
        }
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        let mut notes = self.0.lock();
        if let Some(hook) = &mut notes.on_poll {
            hook();
        }
        let any = !notes.events.is_empty();
        events.append(&mut notes.events);
        any
    }
}
