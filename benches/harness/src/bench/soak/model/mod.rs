//! Random programs, and what they would give if all ranks' calls ran one after another. The suite's
//! test of the contract includes this folder too.
//!
//! The model tracks which ranks know that each access is over, and adds a flush, a signal, a wait or a
//! barrier only where a call would race without one. So a program relies on all that the contract
//! promises, and leaves the routes free in everything else.

pub(crate) mod call;

use std::ops::Range;

use fastrand::Rng;

use self::script::{Instruction, flag, op};
use super::script;

/// The bytes at each end of the memory, which no call touches.
const GUARD: usize = 64;
/// The signals that one put of a program has to itself, so that its target can wait for just that.
const OWN_SIGNALS: usize = 9;

/// What one block of each rank has to work with.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) ranks: usize,
    pub(crate) contexts: usize,
    /// Half of the memory between the guards: a multiple of 16.
    pub(crate) half: usize,
    pub(crate) block: usize,
    /// No other block uses the contexts.
    pub(crate) alone: bool,
    /// The size of the block, if its kernel can share a call among its warps or threads.
    pub(crate) threads: Option<usize>,
}

impl Shape {
    /// The size of the memory, and of `seen`.
    pub(crate) fn bytes(self) -> usize {
        2 * (self.half + GUARD)
    }

    /// One for each sender and context, then [`OWN_SIGNALS`], and one that any put adds anything to.
    pub(crate) fn signals(self) -> usize {
        self.ranks * self.contexts + OWN_SIGNALS + 1
    }

    /// The groups that make `call`.
    fn groups(self, call: Instruction) -> u64 {
        match call.flags & (flag::BY_WARPS | flag::BY_THREADS) {
            0 => 1,
            flag::BY_WARPS => self.threads.unwrap_or(0) as u64 / 32,
            _ => self.threads.unwrap_or(0) as u64,
        }
    }
}

/// One rank's part in the latest program, and what it has after that.
#[derive(Default)]
pub(crate) struct Rank {
    /// An [`op::READ`] or [`op::COUNT`] must note its own `value`.
    pub(crate) script: Vec<Instruction>,
    pub(crate) memory: Vec<u8>,
    pub(crate) seen: Vec<u8>,
    signals: Vec<u64>,
    ticks: u64,
    /// How much of `seen`, and how many of [`OWN_SIGNALS`], the program has used.
    used: (usize, usize),
}

struct Access {
    caller: usize,
    call: Instruction,
    rank: usize,
    bytes: Range<usize>,
    writes: bool,
    /// For each rank, whether it knows that the access is over.
    known: Vec<bool>,
}

impl Access {
    /// Whether this is the write at a put's target, which a signal completes. A flush completes any other side of a
    /// transfer.
    fn is_delivery(&self) -> bool {
        self.writes && matches!(self.call.op, op::PUT | op::PUT_VALUE)
    }

    fn ticks(&self) -> bool {
        !self.writes && self.call.flags & flag::TICKS != 0
    }
}

pub(crate) struct Model {
    shape: Shape,
    pub(crate) ranks: Vec<Rank>,
    accesses: Vec<Access>,
}

impl Model {
    /// The memory starts with random bytes, and all else with zeroes.
    pub(crate) fn new(shape: Shape, rng: &mut Rng) -> Self {
        let rank = |_| {
            let (mut memory, seen) = (vec![0; shape.bytes()], vec![0; shape.bytes()]);
            rng.fill(&mut memory);
            Rank { memory, seen, signals: vec![0; shape.signals()], ..Rank::default() }
        };
        Self { shape, ranks: (0..shape.ranks).map(rank).collect(), accesses: Vec::new() }
    }

    /// Goes on with a program of up to `calls` calls, at whose end all is over. The ranks must meet
    /// between two programs.
    pub(crate) fn advance(&mut self, calls: usize, rng: &mut Rng) {
        let Shape { ranks, contexts, .. } = self.shape;
        self.ranks.iter_mut().for_each(|rank| (rank.script, rank.used) = Default::default());
        for (caller, call) in call::any_calls(rng, self.shape, calls) {
            self.make(caller, call);
        }
        for rank in 0..ranks {
            (0..contexts).for_each(|context| self.flush(rank, context));
            self.count(rank, 0);
        }
        self.barrier(0..contexts);
        for rank in 0..ranks {
            (0..self.shape.signals()).for_each(|signal| self.on_signal(rank, op::READ, signal, 0));
        }
        self.accesses.clear();
    }

    fn make(&mut self, caller: usize, mut call: Instruction) {
        let Instruction { peer, context, to, len, value, .. } = call;
        match call.op {
            op::SIGNAL => return self.signal(caller, peer, context),
            op::FLUSH => return self.flush(caller, context),
            op::BARRIER => return self.barrier(context..self.shape.contexts - peer % 2),
            op::FILL => {
                let bytes = Vec::from_iter((0..len).map(|index| script::byte(value, index)));
                self.write(caller, call, caller, &bytes);
            }
            op::PUT_VALUE => {
                call.from = value as usize;
                self.choose_signal(&mut call);
                self.write(caller, call, peer, &value.to_ne_bytes());
            }
            op::PUT | op::GET => {
                let (source, target) =
                    if call.op == op::PUT { (caller, peer) } else { (peer, caller) };
                self.choose_signal(&mut call);
                // What the second access needs must not count as covering the first.
                self.order(caller, target, &(to..to + len), true);
                let bytes = self.read(caller, call, source);
                self.write(caller, call, target, &bytes);
            }
            _ => {
                // Some bytes before it stay as they are.
                call.to = self.ranks[caller].used.0.next_multiple_of(16) + 16 + to % 16;
                if call.to + len + GUARD > self.shape.bytes() {
                    return;
                }
                let source = if call.op == op::OBSERVE { caller } else { peer };
                let bytes = self.read(caller, call, source);
                self.ranks[caller].seen[call.to..][..len].copy_from_slice(&bytes);
                self.ranks[caller].used.0 = call.to + len;
            }
        }
        if call.flags & flag::ADDS != 0 {
            let sum = &mut self.ranks[peer].signals[call.signal];
            *sum = sum.wrapping_add(call.value.wrapping_mul(self.shape.groups(call)));
        }
        if call.flags & flag::TICKS != 0 {
            self.ranks[caller].ticks += self.shape.groups(call);
        }
        self.push(caller, call);
    }

    fn choose_signal(&mut self, call: &mut Instruction) {
        let (last, taken) = (self.shape.signals() - 1, &mut self.ranks[call.peer].used.1);
        call.signal = last;
        if call.flags & flag::ADDS != 0 && *taken < OWN_SIGNALS {
            *taken += 1;
            (call.signal, call.value) = (last - *taken, 1 + call.value % 9);
        }
    }

    /// The block's signals follow those of the blocks before it.
    fn push(&mut self, rank: usize, call: Instruction) {
        let block = self.shape.block;
        let signal = block * self.shape.signals() + call.signal;
        self.ranks[rank].script.push(Instruction { block, signal, ..call });
    }

    fn read(&mut self, caller: usize, call: Instruction, rank: usize) -> Vec<u8> {
        self.access(caller, call, rank, call.from, false);
        self.ranks[rank].memory[call.from..][..call.len].to_vec()
    }

    fn write(&mut self, caller: usize, call: Instruction, rank: usize, bytes: &[u8]) {
        self.access(caller, call, rank, call.to, true);
        self.ranks[rank].memory[call.to..][..call.len].copy_from_slice(bytes);
    }

    fn access(&mut self, caller: usize, call: Instruction, rank: usize, at: usize, writes: bool) {
        let (bytes, mut known) = (at..at + call.len, vec![false; self.shape.ranks]);
        self.order(caller, rank, &bytes, writes);
        known[caller] = matches!(call.op, op::FILL | op::OBSERVE);
        self.accesses.push(Access { caller, call, rank, bytes, writes, known });
    }

    /// Synchronises until `caller` can make this access without a race.
    fn order(&mut self, caller: usize, rank: usize, bytes: &Range<usize>, writes: bool) {
        let races = |old: &Access| {
            let overlap = old.bytes.start.max(bytes.start) < old.bytes.end.min(bytes.end);
            old.rank == rank && overlap && (old.writes || writes) && !old.known[caller]
        };
        while let Some(index) = self.accesses.iter().position(races) {
            let old @ &Access { caller: sender, call, .. } = &self.accesses[index];
            if old.known.contains(&true) {
                self.barrier(0..0);
            } else if old.is_delivery() && call.signal + 1 < self.shape.signals() {
                self.on_signal(rank, op::WAIT, call.signal, call.context);
                self.accesses[index].known[rank] = true;
            } else if old.is_delivery() {
                self.signal(sender, rank, call.context);
            } else if old.ticks() {
                self.count(sender, call.context);
            } else {
                self.flush(sender, call.context);
            }
        }
    }

    fn learn(&mut self, rank: usize, which: impl Fn(&Access) -> bool) {
        self.accesses.iter_mut().filter(|old| which(old)).for_each(|old| old.known[rank] = true);
    }

    /// Waits for, or reads, all that has been added so far.
    fn on_signal(&mut self, rank: usize, op: usize, signal: usize, context: usize) {
        let value = self.ranks[rank].signals[signal];
        self.push(rank, Instruction { op, context, signal, value, ..Instruction::default() });
    }

    fn count(&mut self, rank: usize, context: usize) {
        let value = self.ranks[rank].ticks;
        self.push(rank, Instruction { op: op::COUNT, context, value, ..Instruction::default() });
        self.learn(rank, |old| old.caller == rank && old.ticks());
    }

    fn flush(&mut self, rank: usize, context: usize) {
        self.push(rank, Instruction { op: op::FLUSH, context, ..Instruction::default() });
        self.learn(rank, |old| {
            (old.caller, old.call.context) == (rank, context) && !old.is_delivery()
        });
    }

    /// The peer waits for it.
    fn signal(&mut self, caller: usize, peer: usize, context: usize) {
        let (signal, plain) = (caller * self.shape.contexts + context, Instruction::default());
        self.ranks[peer].signals[signal] += 1;
        self.push(caller, Instruction { op: op::SIGNAL, context, peer, signal, value: 1, ..plain });
        self.on_signal(peer, op::WAIT, signal, context);
        self.learn(peer, |old| {
            (old.caller, old.rank, old.call.context) == (caller, peer, context) && old.is_delivery()
        });
    }

    /// A rank learns what any other knew, and of the puts to itself, but not of those to others.
    fn barrier(&mut self, contexts: Range<usize>) {
        self.accesses.retain(|old| !old.known.contains(&true));
        let (from, len) = (contexts.start, contexts.len());
        for rank in 0..self.shape.ranks {
            self.push(rank, Instruction { op: op::BARRIER, from, len, ..Instruction::default() });
            self.learn(rank, |old| {
                old.rank == rank && old.is_delivery() && contexts.contains(&old.call.context)
            });
        }
    }
}
