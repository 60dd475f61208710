//! The vectors of a row that a thread takes at once. A row has one block, so only this hides their latency.

use core::iter::successors;

use bytemuck::{Pod, bytes_of, bytes_of_mut};
use warpwire_device::prelude::*;

use crate::collectives::vectors::{clip, load, store, unrolled};

pub(super) const BATCH: usize = 4;

pub(super) type Batch = [Vec16; BATCH];

/// A thread's batch of a row's vectors. Past the end of a row, loads give zeros and stores do nothing.
#[derive(Clone, Copy)]
pub(super) struct Columns {
    first: u32,
    step: u32,
}

impl Columns {
    #[inline(always)]
    pub(super) fn first(block: Block) -> Self {
        Self { first: block.thread_rank() as u32, step: block.size() as u32 }
    }

    #[inline(always)]
    pub(super) fn after(self) -> Self {
        Self { first: self.at(BATCH) as u32, ..self }
    }

    #[inline(always)]
    pub(super) fn before(self) -> Option<Self> {
        self.first.checked_sub(BATCH as u32 * self.step).map(|first| Self { first, ..self })
    }

    /// The thread's batches in a row of `vectors`.
    #[inline(always)]
    pub(super) fn of(block: Block, vectors: usize) -> impl Iterator<Item = Self> {
        successors(Some(Self::first(block)), |it| Some(it.after()))
            .take_while(move |it| it.first < vectors as u32)
    }

    #[inline(always)]
    pub(super) fn at(self, index: usize) -> usize {
        (self.first + index as u32 * self.step) as usize
    }

    /// Gives the position in the batch, and the element, of each column that `row` has.
    #[inline(always)]
    pub(super) fn each<T: Pod>(self, row: Span<T>, mut visit: impl FnMut(usize, Span<T>)) {
        unrolled!(|j in 0 1 2 3| {
            if self.at(j) < row.len() {
                visit(j, row.at(self.at(j)));
            }
        });
    }

    /// The columns for a loop that stays rolled. Unrolled, the rare cases would take most of the registers.
    #[inline(always)]
    fn rolled(self) -> impl Iterator<Item = usize> {
        let (step, end) = (self.step as usize, self.at(BATCH));
        successors(Some(self.at(0)), move |at| Some(at + step)).take_while(move |at| *at < end)
    }

    #[inline(always)]
    pub(super) fn load(self, row: Span<u8>) -> Batch {
        let mut batch = Batch::default();
        match row.cast() {
            Some(row) => self.each(
                row,
                #[inline(always)]
                |j, vector| batch[j] = vector.load(0),
            ),
            None => {
                for at in self.rolled() {
                    batch = [batch[1], batch[2], batch[3], load(row, at)];
                }
            }
        }
        batch
    }

    /// Stores elements of up to 16 bytes.
    #[inline(always)]
    pub(super) fn store<T: Pod>(self, row: Span<u8>, mut batch: [T; BATCH]) {
        match row.cast() {
            Some(row) => self.each(
                row,
                #[inline(always)]
                |j, element| element.store(0, batch[j]),
            ),
            None => {
                for at in self.rolled() {
                    let mut vector = Vec16::default();
                    bytes_of_mut(&mut vector)[..size_of::<T>()]
                        .copy_from_slice(bytes_of(&batch[0]));
                    store(clip(row, at * size_of::<T>()..(at + 1) * size_of::<T>()), 0, vector);
                    batch = [batch[1], batch[2], batch[3], batch[0]];
                }
            }
        }
    }
}
