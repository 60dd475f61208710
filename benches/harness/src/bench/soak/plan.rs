//! Stream-ordered calls on parts of a window and of a buffer, with guards between the parts.

use std::ops::Range;

use anyhow::{Context, Result};
use fastrand::Rng;
use warpwire::{Buffer, Communicator, Operand, Stream, Window};

use super::{Totals, compare};

/// The most calls in a step. Each takes up to three parts.
pub(super) const MOST_CALLS: usize = 4;
/// A guard has this many bytes, or fewer than twice as many.
const GUARD: usize = 16;

pub(super) struct Arena<'a> {
    pub(super) comm: &'a Communicator,
    /// The parts of a step can have three times as many bytes in all.
    pub(super) longest: usize,
    window: Window<u8>,
    buffer: Buffer<u8>,
}

impl<'a> Arena<'a> {
    /// Collective.
    pub(super) fn new(comm: &'a Communicator, longest: usize) -> Result<Self> {
        // Pages that were touched only later would pass for growth.
        let zeroes = vec![0; 3 * longest + (3 * MOST_CALLS + 1) * 3 * GUARD];
        let (window, buffer) = (comm.window("arena", zeroes.len())?, comm.buffer_from(&zeroes)?);
        comm.stream()?.write(&window.local(), &zeroes)?;
        Ok(Self { comm, longest, window, buffer })
    }

    fn local(&self, side: Side) -> Buffer<u8> {
        if side == Side::Window { self.window.local() } else { self.buffer.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Side {
    Window,
    Buffer,
}

/// The same bytes of each rank's arena.
#[derive(Clone, Debug)]
pub(super) struct Part {
    pub(super) side: Side,
    bytes: Range<usize>,
}

type Call<'a> = Box<dyn Fn(&Stream) -> warpwire::Result<()> + 'a>;

/// One step: its calls, and what they must make of every rank's arena.
pub(super) struct SoakPlan<'a> {
    arena: &'a Arena<'a>,
    pub(super) rng: Rng,
    /// Each side of this rank.
    before: [Vec<u8>; 2],
    /// Each side of each rank.
    after: Vec<[Vec<u8>; 2]>,
    calls: Vec<(String, Call<'a>)>,
    moved_bytes: usize,
}

impl<'a> SoakPlan<'a> {
    pub(super) fn new(arena: &'a Arena<'a>, rng: &mut Rng) -> Self {
        let (before, after) = (Default::default(), vec![Default::default(); arena.comm.size()]);
        Self { arena, rng: rng.fork(), before, after, calls: Vec::new(), moved_bytes: 0 }
    }

    pub(super) fn any_side(&mut self) -> Side {
        if self.rng.bool() { Side::Window } else { Side::Buffer }
    }

    /// A guard and then `len` bytes, all random. Those start at a multiple of `align`, up to 16.
    pub(super) fn part(&mut self, side: Side, len: usize, align: usize) -> Part {
        let skew = if self.rng.bool() { self.rng.usize(..GUARD) / align * align } else { 0 };
        let old = self.before[side as usize].len();
        let start = old.next_multiple_of(GUARD) + GUARD + skew;
        for sides in &mut self.after {
            sides[side as usize].resize(start + len, 0);
            self.rng.fill(&mut sides[side as usize][old..]);
        }
        let mine = &self.after[self.arena.comm.rank()][side as usize];
        self.before[side as usize].extend_from_slice(&mine[old..]);
        Part { side, bytes: start..start + len }
    }

    /// What `part` of `rank` holds after the calls so far.
    pub(super) fn holds(&mut self, rank: usize, part: &Part) -> &mut [u8] {
        &mut self.after[rank][part.side as usize][part.bytes.clone()]
    }

    /// What `part` of each rank holds after the calls so far.
    pub(super) fn all_hold(&mut self, part: &Part) -> Vec<Vec<u8>> {
        (0..self.after.len()).map(|rank| self.holds(rank, part).to_vec()).collect()
    }

    pub(super) fn buffer(&self, part: &Part) -> warpwire::Result<Buffer<u8>> {
        self.arena.local(part.side).slice(part.bytes.clone())
    }

    pub(super) fn window(&self, part: &Part) -> warpwire::Result<Window<u8>> {
        self.arena.window.slice(part.bytes.clone())
    }

    pub(super) fn operand(&self, part: &Part) -> warpwire::Result<Operand> {
        Ok(match part.side {
            Side::Window => Operand::from(&self.window(part)?),
            Side::Buffer => Operand::from(&self.buffer(part)?),
        })
    }

    pub(super) fn add(
        &mut self,
        name: String,
        moved_bytes: usize,
        call: impl Fn(&Stream) -> warpwire::Result<()> + 'a,
    ) {
        self.moved_bytes += moved_bytes;
        self.calls.push((name, Box::new(call)));
    }

    /// Collective: makes the calls with no pause between them, at times as a graph, and checks the
    /// parts and the guards.
    pub(super) fn run(mut self) -> Result<Totals> {
        const SIDES: [Side; 2] = [Side::Window, Side::Buffer];
        let (comm, stream) = (self.arena.comm, self.arena.comm.stream()?);
        let mut used = Vec::new();
        for side in SIDES {
            let end = self.part(side, 0, 1).bytes.end;
            used.push(self.arena.local(side).slice(..end)?);
            stream.write(&used[side as usize], &self.before[side as usize])?;
        }
        let as_graph = self.rng.u8(..4) == 0;
        let enqueue = || self.calls.iter().try_for_each(|(_, call)| call(&stream));
        let checked = || {
            if as_graph {
                let graph = stream.capture(enqueue)?;
                super::together(comm, &stream, || stream.replay(&graph))?;
            } else {
                super::together(comm, &stream, enqueue)?;
            }
            SIDES.into_iter().try_for_each(|side| {
                let found = stream.read(&used[side as usize])?;
                compare(&format!("the {side:?}"), &found, &self.after[comm.rank()][side as usize])
            })
        };
        checked().with_context(|| {
            let names = Vec::from_iter(self.calls.iter().map(|(name, _)| &name[..])).join("; ");
            format!("{names}{}", if as_graph { "; as a graph" } else { "" })
        })?;
        Ok(Totals {
            operations: self.calls.len(),
            moved_bytes: self.moved_bytes,
            checked_bytes: used.iter().map(Buffer::len).sum(),
        })
    }
}

impl std::fmt::Display for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} {:?}", self.side, self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use warpwire::DeviceKind;

    use super::*;

    #[test]
    fn a_copy_must_be_made_and_must_keep_to_its_part() {
        let copy = |len: usize| {
            Communicator::builder().device(DeviceKind::Cpu).run_threads(1, |comm| {
                let arena = Arena::new(comm, 100)?;
                let mut plan = SoakPlan::new(&arena, &mut Rng::with_seed(0));
                let [to, from] = [Side::Window, Side::Buffer].map(|side| plan.part(side, 100, 1));
                let sent = plan.holds(0, &from).to_vec();
                plan.holds(0, &to).copy_from_slice(&sent);
                let [to, from] = [to, from].map(|Part { side, bytes }| {
                    plan.buffer(&Part { side, bytes: bytes.start..bytes.start + len }).unwrap()
                });
                plan.add("a copy".into(), len, move |stream| stream.copy(&to, &from));
                plan.run()
            })
        };
        copy(100).unwrap();
        for wrong in [99, 101] {
            let complaint = format!("{:#}", copy(wrong).unwrap_err());
            assert!(complaint.contains("a copy") && complaint.contains("mismatch"), "{complaint}");
        }
    }
}
