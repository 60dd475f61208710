//! The ways to take part of a [`Span`](crate::Span) or a [`View`](crate::View).

/// Defines them for a type that has `len()`, and a `part(start, len)` that checks nothing.
macro_rules! ranges {
    () => {
        /// Returns whether there are no elements.
        #[inline(always)]
        pub fn is_empty(self) -> bool {
            self.len() == 0
        }

        /// Returns the elements in `range`. Stops the thread if that is out of bounds.
        #[inline(always)]
        #[track_caller]
        pub fn slice(self, range: impl core::ops::RangeBounds<usize>) -> Self {
            use core::ops::Bound::{Excluded, Included, Unbounded};
            let start = match range.start_bound() {
                Included(&start) => start,
                Excluded(&before) => before.saturating_add(1),
                Unbounded => 0,
            };
            let end = match range.end_bound() {
                Included(&last) => last.saturating_add(1),
                Excluded(&end) => end,
                Unbounded => self.len(),
            };
            if start > end || end > self.len() {
                stop!("range {}..{} is out of bounds: the length is {}", start, end, self.len());
            }
            self.part(start, end - start)
        }

        /// Returns a slice of the one element at `index`. Stops the thread if that is out of bounds.
        #[inline(always)]
        #[track_caller]
        pub fn at(self, index: usize) -> Self {
            if index >= self.len() {
                stop!("index {} is out of bounds: the length is {}", index, self.len());
            }
            self.part(index, 1)
        }

        /// Returns row `index`, taking the elements as rows of `width`. Stops the thread if that is out of
        /// bounds.
        #[inline(always)]
        #[track_caller]
        pub fn row(self, index: usize, width: usize) -> Self {
            if (index as u128 + 1) * width as u128 > self.len() as u128 {
                stop!(
                    "row {} of width {} is out of bounds: the length is {}",
                    index,
                    width,
                    self.len()
                );
            }
            self.part(index * width, width)
        }

        /// Splits the elements into one equal chunk for each member of `team`, and returns that of `peer`.
        /// Stops the thread if the team's size does not divide the length, or if `peer` is not a member.
        #[inline(always)]
        #[track_caller]
        pub fn chunk(self, peer: crate::Peer, team: crate::Team) -> Self {
            let width = self.len() / team.size().max(1);
            if width * team.size() != self.len() {
                stop!("{} elements do not divide among a team of {}", self.len(), team.size());
            }
            match team.index_of(peer) {
                Some(index) => self.part(index * width, width),
                None => stop!("rank {} is not in the team", peer.rank()),
            }
        }

        /// Splits the elements into contiguous shares, one for each block of the grid or for each warp, tile or
        /// thread of the block, and returns that of `part`. Shares are multiples of 128 bytes, which keeps them
        /// aligned, so the last ones can be short or empty.
        #[inline(always)]
        pub fn share_of(self, part: impl crate::Part) -> Self {
            let grain = 128 >> size_of::<T>().trailing_zeros().min(7);
            let share = self.len().div_ceil(part.count().max(1)).div_ceil(grain) * grain;
            let start = (part.index() * share).min(self.len());
            self.part(start, share.min(self.len() - start))
        }
    };
}
pub(super) use ranges;
