//! Writes and plays the scripts of the kernel in `tests/kernels/script.rs`.

use std::ops::Range;
use std::time::Duration;

use warpwire::{Buffer, Call, DevComm, Grid, Requirements, Result, Window};
use warpwire_device::SignalCell;
use warpwire_suite::script::{self, Instruction, flag, op};
use warpwire_suite::support::THREADS;

use crate::common::Rank;

/// The longest get into shared memory.
pub(crate) const SHARED_BYTES: usize = 40_000;

/// One call, by block 0 on context 0 unless it is told otherwise.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step(pub(crate) Instruction);

/// A step that takes no arguments.
pub(crate) fn step(op: usize) -> Step {
    Step(Instruction { op, ..Instruction::default() })
}

/// A step that moves `len` bytes.
pub(crate) fn transfer(op: usize, peer: usize, to: usize, from: usize, len: usize) -> Step {
    Step(Instruction { peer, to, from, len, ..step(op).0 })
}

/// A step that concerns one of this rank's signals.
pub(crate) fn on_signal(op: usize, signal: usize, value: u64) -> Step {
    Step(Instruction { signal, value, ..step(op).0 })
}

/// Stores [`filling`]`(salt, len)`.
pub(crate) fn fill(to: usize, len: usize, salt: usize) -> Step {
    Step(Instruction { to, len, value: salt as u64, ..step(op::FILL).0 })
}

pub(crate) fn filling(salt: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| script::byte(salt as u64, index)).collect()
}

pub(crate) fn observe(to: usize, from: usize, len: usize) -> Step {
    transfer(op::OBSERVE, 0, to, from, len)
}

pub(crate) fn dawdle(time: Duration) -> Step {
    on_signal(op::DAWDLE, 0, time.as_nanos() as u64)
}

pub(crate) fn put(peer: usize, to: usize, from: usize, len: usize) -> Step {
    transfer(op::PUT, peer, to, from, len)
}

pub(crate) fn put_value(peer: usize, to: usize, value: u64) -> Step {
    transfer(op::PUT_VALUE, peer, to, value as usize, 8)
}

pub(crate) fn get(peer: usize, to: usize, from: usize, len: usize) -> Step {
    transfer(op::GET, peer, to, from, len)
}

pub(crate) fn signal(peer: usize, signal: usize, value: u64) -> Step {
    transfer(op::SIGNAL, peer, 0, 0, 0).adding(signal, value)
}

pub(crate) fn flush() -> Step {
    step(op::FLUSH)
}

pub(crate) fn wait(signal: usize, least: u64) -> Step {
    on_signal(op::WAIT, signal, least)
}

pub(crate) fn read(signal: usize) -> Step {
    on_signal(op::READ, signal, 0)
}

pub(crate) fn barrier(team: usize, contexts: Range<usize>) -> Step {
    transfer(op::BARRIER, team, 0, contexts.start, contexts.len())
}

pub(crate) fn arrive(team: usize, contexts: Range<usize>) -> Step {
    Step(Instruction { op: op::ARRIVE, ..barrier(team, contexts).0 })
}

impl Step {
    pub(crate) fn adding(self, signal: usize, value: u64) -> Self {
        Self(Instruction { signal, value, ..self.0 }).with(flag::ADDS)
    }

    pub(crate) fn with(self, flags: usize) -> Self {
        Self(Instruction { flags: self.0.flags | flags, ..self.0 })
    }

    pub(crate) fn on(self, context: usize) -> Self {
        Self(Instruction { context, ..self.0 })
    }

    pub(crate) fn by(self, block: usize) -> Self {
        Self(Instruction { block, ..self.0 })
    }
}

/// What scripts act on.
pub(crate) struct Player<'a> {
    rank: &'a Rank,
    pub(crate) devcomm: DevComm,
    pub(crate) memory: Window<u8>,
    cells: Window<SignalCell>,
    seen: Buffer<u8>,
}

impl<'a> Player<'a> {
    /// Collective. The window and `seen` have `bytes` each.
    pub(crate) fn new(rank: &'a Rank, bytes: usize) -> Result<Self> {
        Self::with(rank, bytes, Requirements::new())
    }

    /// Collective. The devcomm gets a barrier and 16 signals besides what is `wanted`.
    pub(crate) fn with(rank: &'a Rank, bytes: usize, wanted: Requirements) -> Result<Self> {
        Ok(Self {
            rank,
            devcomm: rank.devcomm(wanted.signals(16).barriers(1))?,
            memory: rank.window("memory", bytes)?,
            cells: rank.window("cells", 5)?.slice(1..)?,
            seen: rank.buffer(bytes)?,
        })
    }

    /// A launch that has yet to be enqueued, and the buffer that takes its notes.
    pub(crate) fn prepare(&self, steps: &[Step]) -> Result<(Grid, Call, Buffer<[u64; 2]>)> {
        let instructions: Vec<_> = steps.iter().map(|step| step.0).collect();
        let blocks = 1 + instructions.iter().map(|one| one.block).max().unwrap_or(0);
        let (instructions, notes) =
            (self.rank.buffer_from(&instructions)?, self.rank.buffer(steps.len())?);
        let call = script::play(&instructions, &self.memory, &self.cells, &self.seen, &notes);
        Ok((Grid::new(blocks, THREADS).shared_bytes(1 + SHARED_BYTES), call, notes))
    }

    pub(crate) fn start(&self, steps: &[Step]) -> Result<Buffer<[u64; 2]>> {
        let (grid, call, notes) = self.prepare(steps)?;
        self.devcomm.launch(&self.rank.stream, grid, call).map(|()| notes)
    }

    /// Runs `steps` to their end, and gives the notes of those that make one.
    pub(crate) fn play(&self, steps: &[Step]) -> Result<Vec<[u64; 2]>> {
        let notes = self.rank.read(&self.start(steps)?)?.into_iter().zip(steps);
        let made = notes.filter(|(_, step)| matches!(step.0.op, op::READ | op::COUNT | op::FOLLOW));
        Ok(made.map(|(note, _)| note).collect())
    }

    pub(crate) fn seen(&self, range: Range<usize>) -> Result<Vec<u8>> {
        self.rank.read(&self.seen.slice(range)?)
    }

    pub(crate) fn held(&self, range: Range<usize>) -> Result<Vec<u8>> {
        self.rank.read(&self.memory.local().slice(range)?)
    }
}

/// Collective: checks that each rank can put to the next and get from it.
pub(crate) fn check_transfers_work(rank: &Rank) -> Result<()> {
    const LEN: usize = 3000;
    let (player, world) =
        (Player::new(rank, 3 * LEN)?, barrier(warpwire_suite::teams::WORLD, 0..1));
    let (put, get) = (put(rank.next(), LEN, 0, LEN), get(rank.next(), 2 * LEN, 0, LEN));
    player.play(&[fill(0, LEN, rank.rank()), put, world, get, flush(), world])?;
    let expected = [rank.rank(), rank.previous(), rank.next()].map(|salt| filling(salt, LEN));
    crate::common::assert_same(&player.held(0..3 * LEN)?, &expected.concat(), "a put and a get");
    Ok(())
}
