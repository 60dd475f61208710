//! What one rank does in either mode: holding its share of the tokens, timing, and gathering `y`.

use std::ops::Range;

use anyhow::Result;
use warpwire::{Bf16, Buffer, Communicator, Pod, Stream};

use super::tokens::Sizes;
use crate::setup::Setup;
use crate::timing;

/// The NaN that fills results beforehand, so that an element which was never written fails its check.
pub(super) const POISON: Bf16 = Bf16::from_bits(0x7fc0);

/// How much is timed.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) iters: usize,
    /// Calls in a graph: a multiple of the sets.
    pub(super) calls: usize,
    flying_start: bool,
}

impl Pace {
    pub(super) fn new(setup: &Setup, iters: Option<usize>, sizes: Sizes, sets: usize) -> Self {
        if !setup.is_fast() {
            let iters = iters.unwrap_or(if setup.emulated() { 1 } else { 3 });
            return Self { iters, calls: sets, flying_start: false };
        }
        // Short calls share the cost of starting a graph. Long ones need not.
        let moved = 2 * sizes.tokens * sizes.topk * sizes.hidden;
        let calls = ((1 << 30) / moved.max(1)).clamp(1, 24).next_multiple_of(sets);
        Self { iters: iters.unwrap_or(200), calls, flying_start: true }
    }
}

pub(super) struct Job<'a> {
    pub(super) comm: &'a Communicator,
    pub(super) sizes: Sizes,
    /// The tokens of this rank.
    pub(super) tokens: Range<usize>,
    pub(super) stream: Stream,
}

impl<'a> Job<'a> {
    pub(super) fn new(comm: &'a Communicator, sizes: Sizes) -> Result<Self> {
        Ok(Self { comm, sizes, tokens: sizes.tokens_of(comm.rank()), stream: comm.stream()? })
    }

    /// This rank's elements of a matrix with a row for each token.
    pub(super) fn share(&self, width: usize) -> Range<usize> {
        self.tokens.start * width..self.tokens.end * width
    }

    pub(super) fn poison<T: Pod>(&self, buffer: &Buffer<T>, value: T) -> warpwire::Result<()> {
        self.stream.write(buffer, &vec![value; buffer.len()])
    }

    /// Collective: the seconds that one `call` takes on the slowest rank, in a graph that takes the
    /// sets in turn.
    pub(super) fn time<Set>(
        &self,
        pace: Pace,
        sets: &mut [Set],
        call: impl Fn(&mut Set) -> warpwire::Result<()>,
    ) -> Result<f64> {
        let Self { comm, stream, .. } = self;
        let mut turns = (0..sets.len()).cycle().take(pace.calls);
        let graph = stream.capture(|| turns.try_for_each(|turn| call(&mut sets[turn])))?;
        let replay = || stream.replay(&graph);
        let seconds = timing::median(pace.iters, || {
            comm.barrier()?;
            Ok(if pace.flying_start {
                timing::flying_start(stream, replay)
            } else {
                stream.time(replay)
            }?)
        })?;
        timing::slowest(comm, seconds / pace.calls as f64)
    }

    /// Collective: all of `y` on rank 0, and nothing on the others.
    pub(super) fn gather_y(&self, y: &Buffer<Bf16>) -> Result<Vec<Bf16>> {
        // Elements in one all-gather, well within its limit.
        const AT_ONCE: usize = 8 << 20;
        let (sizes, mine) = (self.sizes, self.stream.read(y)?);
        let (piece, mut parts) = (AT_ONCE / sizes.ranks, vec![Vec::new(); sizes.ranks]);
        let mut pieces = mine.chunks(piece);
        for _ in 0..(sizes.tokens_of(0).len() * sizes.hidden).div_ceil(piece) {
            let gathered = self.comm.all_gather(pieces.next().unwrap_or_default())?;
            if self.comm.rank() == 0 {
                parts.iter_mut().zip(gathered).for_each(|(part, more)| part.extend(more));
            }
        }
        Ok(parts.concat())
    }
}
