//! Moves rows between direct ranks with no fence, since each 8-byte word shows by itself that it has arrived. None
//! travels as zero, and the receiver sets it to zero again.

use warpwire_device::prelude::*;

use super::Rows;
use super::columns::{BATCH, Batch, Columns};
use crate::collectives::vectors::{clip, unrolled};

/// A batch as it travels.
type Words = [[u64; 2]; BATCH];

/// Each word travels inverted. The one that would be zero is four NaNs, and becomes four others.
#[inline(always)]
pub(super) fn send(columns: Columns, slot: Span<Vec16>, batch: Batch) {
    columns.each(
        slot,
        #[inline(always)]
        |j, place| {
            let [low, high]: [u64; 2] = bytemuck::cast(batch[j]);
            place.store_words(0, [(!low).max(1), (!high).max(1)]);
        },
    );
}

#[inline(always)]
fn decode([a, b, c, d]: Words) -> Batch {
    let vector = |[low, high]: [u64; 2]| bytemuck::cast([!low, !high]);
    [vector(a), vector(b), vector(c), vector(d)]
}

#[inline(always)]
fn is_whole([a, b, c, d]: Words) -> bool {
    let has = |[low, high]: [u64; 2]| (low != 0) & (high != 0);
    has(a) & has(b) & has(c) & has(d)
}

/// One bank of a block's slots.
pub(super) struct Inbox {
    pub(super) comm: DevComm,
    pub(super) slots: Span<Vec16>,
    pub(super) width: usize,
    pub(super) vectors: usize,
}

impl Inbox {
    /// Waits for the peers' batches, three at a time, clears their slots, and adds them and `own` up in rank order.
    #[inline(always)]
    pub(super) fn sum(&self, rows: &Rows, columns: Columns, own: Batch) -> Result<Batch> {
        let (me, peers) = (self.comm.world().me().rank(), self.comm.world().size() - 1);
        let (mut totals, mut first) = ([[-0.0; 8]; BATCH], 0);
        while first < peers {
            let queue = loop {
                let queue = [
                    self.peek(columns, first),
                    self.peek(columns, first + 1),
                    self.peek(columns, first + 2),
                ];
                if is_whole(queue[0]) & is_whole(queue[1]) & is_whole(queue[2]) {
                    break queue;
                }
                self.await_words(columns, first)?;
            };
            unrolled!(|i in 0 1 2| {
                if first + i < peers {
                    if first + i == me {
                        rows.accumulate(&mut totals, own);
                    }
                    rows.accumulate(&mut totals, decode(queue[i]));
                    // Here the stores overlap the rest of the norm.
                    columns.each(self.slot(first + i), #[inline(always)] |_, place| place.store_words(0, [0; 2]));
                }
            });
            first += 3;
        }
        if me == peers {
            rows.accumulate(&mut totals, own);
        }
        let [a, b, c, d] = totals;
        Ok([rows.narrow(a), rows.narrow(b), rows.narrow(c), rows.narrow(d)])
    }

    #[inline(always)]
    fn peek(&self, columns: Columns, peer: usize) -> Words {
        let mut words = [[u64::MAX; 2]; BATCH];
        columns.each(
            self.slot(peer),
            #[inline(always)]
            |j, place| words[j] = place.load_words(0),
        );
        words
    }

    /// Waits for the batches of the peers from `first` on.
    #[inline(always)]
    fn await_words(&self, columns: Columns, first: usize) -> Result<()> {
        for peer in first..self.comm.world().size() - 1 {
            self.comm.wait_until(
                "waiting for the rest of a peer's row",
                #[inline(always)]
                || is_whole(self.peek(columns, peer)).then_some(()),
            )?;
        }
        Ok(())
    }

    /// The vectors that the `peer`th of the other ranks sends. Past the last, there are none.
    #[inline(always)]
    fn slot(&self, peer: usize) -> Span<Vec16> {
        let start = (peer + usize::from(peer >= self.comm.world().me().rank())) * self.width;
        clip(self.slots, start..start + self.vectors)
    }
}
