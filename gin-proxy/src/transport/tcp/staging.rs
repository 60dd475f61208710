//! Hands out pieces of a substream's pinned memory. They come back in any order.

use std::sync::Arc;

use parking_lot::Mutex;

const PAGE: usize = 1024;

struct Pages {
    taken: Vec<bool>,
    /// Where the next search starts.
    next: usize,
}

pub(super) struct Pool {
    address: u64,
    pages: Arc<Mutex<Pages>>,
}

/// Goes back to its pool when dropped.
pub(crate) struct Lease {
    /// Equal to the `like` that was asked for, modulo 16.
    pub(crate) address: u64,
    range: std::ops::Range<usize>,
    pages: Arc<Mutex<Pages>>,
}

impl Pool {
    pub(super) fn new(address: u64, bytes: usize) -> Self {
        Self {
            address,
            pages: Arc::new(Mutex::new(Pages { taken: vec![false; bytes / PAGE], next: 0 })),
        }
    }

    /// Room for `bytes`, aligned like the address `like` so that the GPU can copy 16 at a time.
    pub(super) fn lease(&self, bytes: usize, like: u64) -> Option<Lease> {
        let count = (bytes + like as usize % 16).div_ceil(PAGE).max(1);
        let mut pages = self.pages.lock();
        let search = |mut start: usize| loop {
            match pages.taken.get(start..start + count)?.iter().rposition(|taken| *taken) {
                Some(last) => start += last + 1,
                None => return Some(start),
            }
        };
        let start = search(pages.next).or_else(|| search(0))?;
        pages.taken[start..start + count].fill(true);
        pages.next = start + count;
        let address = self.address + (start * PAGE) as u64 + like % 16;
        Some(Lease { address, range: start..start + count, pages: self.pages.clone() })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pages.lock().taken[self.range.clone()].fill(false);
    }
}
