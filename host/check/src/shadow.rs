//! The latest accesses to each byte of some memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use crate::access::{Access, Class, Origin};
use crate::clock::View;
use crate::finding::{BULK_ORDER, Checked, Label, Pair};
use crate::line::{Extent, LINE, Line, Record};
use crate::release::Sequence;
use crate::signal::Signal;
use crate::wait::Reliance;

/// Each chunk of lines has a lock.
const CHUNK: usize = 64 * LINE;

/// What the checker knows of one allocation, or of one rank's part of a window.
pub struct Shadow {
    pub(crate) label: Label,
    /// The window that it is part of.
    pub(crate) window: Option<u32>,
    pub(crate) bytes: usize,
    chunks: Box<[OnceLock<Box<Mutex<Chunk>>>]>,
    /// By offset.
    signals: Mutex<BTreeMap<usize, Signal>>,
    has_signals: AtomicBool,
}

pub(crate) struct Chunk {
    lines: [Line; CHUNK / LINE],
    /// The words that atomics have written, by their offsets in the memory.
    pub(crate) sequences: BTreeMap<usize, Sequence>,
}

/// The offsets of the first and the last of `bytes` in each line, with the line's own offset.
fn lines(bytes: Range<usize>) -> impl Iterator<Item = (usize, Extent)> {
    (bytes.start / LINE..bytes.end.div_ceil(LINE)).map(move |line| {
        let start = line * LINE;
        (
            start,
            (bytes.start.saturating_sub(start) as u8, ((bytes.end - start).min(LINE) - 1) as u8),
        )
    })
}

impl Shadow {
    /// Returns the shadow of `bytes` bytes that nothing has accessed.
    pub fn new(label: Label, bytes: usize) -> Self {
        let chunks = (0..bytes.div_ceil(CHUNK)).map(|_| OnceLock::new()).collect();
        Self {
            label,
            window: None,
            bytes,
            chunks,
            signals: Mutex::default(),
            has_signals: false.into(),
        }
    }

    /// Forgets all accesses, once none can be under way.
    pub fn clear(&self) {
        self.chunks.iter().filter_map(OnceLock::get).for_each(|chunk| *chunk.lock() = Chunk::new());
        self.signals.lock().clear();
    }

    /// The chunk of `offset`, which is in range.
    pub(crate) fn chunk(&self, offset: usize) -> MutexGuard<'_, Chunk> {
        self.chunks[offset / CHUNK].get_or_init(|| Box::new(Chunk::new().into())).lock()
    }

    pub(crate) fn with_signal<T>(&self, offset: usize, work: impl FnOnce(&mut Signal) -> T) -> T {
        self.has_signals.store(true, Ordering::Relaxed);
        work(self.signals.lock().entry(offset).or_default())
    }

    /// Checks `origin`'s access to `bytes` by the thread of `view`, and records it.
    pub(crate) fn access(
        &self,
        bytes: Range<usize>,
        origin: &Arc<Origin>,
        view: &View<'_>,
    ) -> Checked {
        let (mut start, end) = (bytes.start, bytes.end.min(self.bytes));
        if origin.class == Class::Write && start < end && self.has_signals.load(Ordering::Relaxed) {
            self.signals.lock().extract_if(start..end, |_, _| true).for_each(drop);
        }
        while start < end {
            let stop = end.min((start / CHUNK + 1) * CHUNK);
            self.access_within(&mut self.chunk(start), start..stop, origin, view)?;
            start = stop;
        }
        Ok(())
    }

    /// Does the same within a chunk that the caller has locked.
    pub(crate) fn access_within(
        &self,
        chunk: &mut Chunk,
        bytes: Range<usize>,
        origin: &Arc<Origin>,
        view: &View<'_>,
    ) -> Checked {
        // A long access meets the same earlier one in line after line.
        let mut passed = (std::ptr::null(), 0);
        for (start, extent) in lines(bytes.clone()) {
            for old in chunk.line(start).records() {
                let lanes = old.touching(extent);
                if lanes == 0
                    || passed == (Arc::as_ptr(&old.origin), lanes)
                    || !old.conflicts(origin, extent)
                {
                    continue;
                }
                let pair = || {
                    self.pair(chunk, (old, lanes), start.max(bytes.start)..bytes.end, origin, view)
                };
                if old.origin.is_over(lanes, view) {
                    if let Some(doubt) = view.owes(&old.origin, lanes) {
                        doubt.wait.rely(Reliance { pair: pair(), before: doubt.before.clone() })?;
                    }
                } else if !old.origin.is_orphan() {
                    return Err(match view.driver {
                        Some(driver) if old.origin.is_over(lanes, driver) => {
                            pair().lacking(BULK_ORDER)
                        }
                        driver => pair().race(driver.unwrap_or(view)),
                    });
                }
                passed = (Arc::as_ptr(&old.origin), lanes);
            }
            chunk.lines[start % CHUNK / LINE].record(extent, origin, view);
        }
        if origin.class == Class::Write && !chunk.sequences.is_empty() {
            chunk.sequences.extract_if(bytes, |_, _| true).for_each(drop);
        }
        Ok(())
    }

    /// Some `lanes` of `old` and the new access, with the first run of `bytes` that both have.
    fn pair(
        &self,
        chunk: &Chunk,
        (old, lanes): (&Record, u32),
        bytes: Range<usize>,
        new: &Arc<Origin>,
        view: &View<'_>,
    ) -> Pair {
        let lacks = |lane: &u32| lanes & lane != 0 && !old.origin.is_over(*lane, view);
        let lanes = (0..u32::BITS).map(|lane| 1 << lane).find(lacks).unwrap_or(lanes);
        let (line, (first, last)) = (bytes.start - bytes.start % LINE, old.extent(lanes));
        let mut end = line + usize::from(last) + 1;
        let goes_on = |next: &&Record| {
            next.touching((0, 0)) & lanes == lanes && Arc::ptr_eq(&next.origin, &old.origin)
        };
        while end < bytes.end
            && end.is_multiple_of(LINE)
            && let Some(next) = chunk.line(end).records().iter().find(goes_on)
        {
            end += usize::from(next.extent(lanes).1) + 1;
        }
        Pair {
            accesses: [
                Access { origin: old.origin.clone(), lanes },
                Access { origin: new.clone(), lanes: view.me.lanes },
            ],
            label: self.label.clone(),
            bytes: bytes.start.max(line + usize::from(first))..bytes.end.min(end),
        }
    }
}

impl Chunk {
    fn new() -> Self {
        Self { lines: std::array::from_fn(|_| Line::default()), sequences: BTreeMap::new() }
    }

    fn line(&self, offset: usize) -> &Line {
        &self.lines[offset % CHUNK / LINE]
    }

    /// The `put_value` that has stored `value` at `offset`, if one may have.
    pub(crate) fn put_of(&self, offset: usize, value: u64) -> Option<&Arc<Origin>> {
        let at = (offset % LINE) as u8;
        let is_it = |old: &&Record| {
            old.origin.word().is_some_and(|word| word.value == value)
                && old.touching((at, at)) != 0
                && old.extent(1).0 == at
        };
        self.line(offset).records().iter().find(is_it).map(|old| &old.origin)
    }
}
