//! Random programs of the device API. Each block has one of its own, and all share the contexts.

use anyhow::{Result, ensure};
use fastrand::Rng;
use warpwire::{Buffer, Communicator, DevComm, Grid, Requirements, Window};
use warpwire_harness_kernels::soak::{THREADS, soak};

use super::model::call::any_size;
use super::model::{Model, Shape};
use super::script::{Instruction, op};
use super::{Totals, compare};

const MOST_BLOCKS: usize = 3;
const MOST_CALLS: usize = 120;

pub(super) struct Transfers<'a> {
    comm: &'a Communicator,
    devcomm: DevComm,
    memory: Window<u8>,
    seen: Buffer<u8>,
    /// For each block.
    models: Vec<Model>,
}

impl<'a> Transfers<'a> {
    /// Collective. No transfer is longer than `longest`.
    pub(super) fn new(comm: &'a Communicator, longest: usize, rng: &mut Rng) -> Result<Self> {
        let sms =
            comm.all_gather(&[comm.sms()])?.concat().into_iter().fold(MOST_BLOCKS, usize::min);
        let (blocks, contexts) = (rng.usize(1..=sms), rng.usize(1..=4));
        let shape = Shape {
            ranks: comm.size(),
            contexts,
            half: (longest / blocks).max(16).next_multiple_of(16),
            block: 0,
            alone: blocks == 1,
            threads: Some(THREADS),
        };
        let wanted = Requirements::new().contexts(contexts).queue_depth(4 << rng.u32(..9));
        let wanted = wanted.signals(blocks * shape.signals()).counters(blocks).barriers(blocks);
        let made = Self {
            comm,
            devcomm: comm.devcomm(wanted)?,
            memory: comm.window("soak", blocks * shape.bytes())?,
            seen: comm.buffer_from(&vec![0; blocks * shape.bytes()])?,
            models: (0..blocks).map(|block| Model::new(Shape { block, ..shape }, rng)).collect(),
        };
        let memory = made.mine().map(|rank| &rank.memory[..]).collect::<Vec<_>>().concat();
        comm.stream()?.write(&made.memory.local(), &memory)?;
        Ok(made)
    }

    fn mine(&self) -> impl Iterator<Item = &super::model::Rank> {
        self.models.iter().map(|model| &model.ranks[self.comm.rank()])
    }

    /// Collective.
    pub(super) fn step(&mut self, rng: &mut Rng) -> Result<Totals> {
        let script = self.advance(rng);
        self.play(&script)
    }

    /// Collective.
    pub(super) fn close(self) -> Result<()> {
        Ok(self.memory.close()?)
    }

    fn advance(&mut self, rng: &mut Rng) -> Vec<Instruction> {
        let calls = MOST_CALLS - any_size(rng, MOST_CALLS);
        self.models.iter_mut().for_each(|model| model.advance(calls, rng));
        self.mine().flat_map(|rank| rank.script.iter().copied()).collect()
    }

    fn play(&self, script: &[Instruction]) -> Result<Totals> {
        let (comm, stream) = (self.comm, self.comm.stream()?);
        let (instructions, notes) = (comm.buffer_from(script)?, comm.buffer(script.len())?);
        let call = soak(&instructions, &self.memory, &self.seen, &notes);
        let grid = Grid::new(self.models.len(), THREADS);
        super::together(comm, &stream, || self.devcomm.launch(&stream, grid, call))?;

        for (one, noted) in script.iter().zip(stream.read(&notes)?) {
            let (what, number) = match one.op {
                op::READ => ("signal", one.signal),
                op::COUNT => ("counter", one.block),
                _ => continue,
            };
            let due = one.value;
            ensure!(noted == due, "mismatch: {what} {number} is {noted}, and should be {due}");
        }
        let (memory, seen) = (stream.read(&self.memory.local())?, stream.read(&self.seen)?);
        let each = memory.len() / self.models.len();
        for (block, due) in self.mine().enumerate() {
            let part = block * each..(block + 1) * each;
            compare(&format!("block {block}'s memory"), &memory[part.clone()], &due.memory)?;
            compare(&format!("what block {block} saw"), &seen[part], &due.seen)?;
        }
        let sends = |one: &&Instruction| (op::PUT..=op::GET_TO_BUFFER).contains(&one.op);
        Ok(Totals {
            operations: script
                .iter()
                .filter(|one| one.op != op::READ && one.op > op::OBSERVE)
                .count(),
            moved_bytes: script.iter().filter(sends).map(|one| one.len).sum(),
            checked_bytes: memory.len() + seen.len(),
        })
    }
}

/// Collective: has more threads resident at once than any step does. The emulator keeps their stacks,
/// and would otherwise map new ones whenever the ranks happen to overlap more than before.
pub(super) fn crowd(comm: &Communicator) -> Result<()> {
    let (blocks, stream) = (2 * comm.all_gather(&[comm.sms()])?[0][0], comm.stream()?);
    let script = (0..blocks).flat_map(|block| {
        let plain = Instruction { block, peer: comm.rank(), ..Instruction::default() };
        [(op::SIGNAL, 1), (op::WAIT, blocks as u64), (op::BARRIER, 0)]
            .map(|(op, value)| Instruction { op, value, ..plain })
    });
    let script = comm.buffer_from(&Vec::from_iter(script))?;
    let call = soak(&script, &comm.window("crowd", 0)?, &comm.buffer(0)?, &comm.buffer(0)?);
    let devcomm = comm.devcomm(Requirements::new().signals(1).barriers(blocks))?;
    super::together(comm, &stream, || devcomm.launch(&stream, Grid::new(blocks, THREADS), call))
}

#[cfg(test)]
mod tests {
    use warpwire::DeviceKind;

    use super::super::script::flag;
    use super::*;

    /// The error of the first program that shows what `spoil` does to it.
    fn complaint(spoil: impl Fn(&Transfers<'_>, &mut Vec<Instruction>) + Sync) -> String {
        let builder = Communicator::builder().device(DeviceKind::Cpu).chaos(1);
        let outcome = builder.run_threads(2, |comm| {
            let rng = &mut Rng::with_seed(1);
            let mut transfers = Transfers::new(comm, 4096, rng)?;
            (0..50).try_for_each(|_| {
                let mut script = transfers.advance(rng);
                spoil(&transfers, &mut script);
                transfers.play(&script).map(drop)
            })
        });
        outcome.unwrap_err().to_string()
    }

    #[test]
    fn a_put_that_is_one_byte_short_shows() {
        let shorten =
            |one: &mut Instruction| one.len -= usize::from(one.op == op::PUT && one.len > 0);
        let complaint = complaint(|_, script| script.iter_mut().for_each(shorten));
        assert!(complaint.contains("mismatch: byte"), "{complaint}");
    }

    #[test]
    fn a_byte_of_a_guard_shows() {
        let stray = Instruction { op: op::FILL, to: 63, len: 1, ..Instruction::default() };
        let complaint = complaint(|_, script| script.push(stray));
        assert!(complaint.contains("mismatch: byte 63 of block 0's memory"), "{complaint}");
    }

    #[test]
    fn a_signal_or_a_tick_too_many_shows() {
        for (extra, what) in [(flag::ADDS, "mismatch: signal"), (flag::TICKS, "mismatch: counter")]
        {
            let complaint = complaint(|transfers, script| {
                let plain = Instruction { peer: transfers.comm.rank(), ..Instruction::default() };
                let last = script.iter().rposition(|one| one.block == 0).unwrap();
                let put = Instruction { op: op::PUT, flags: extra, value: 1, ..plain };
                script.insert(0, Instruction { signal: script[last].signal, ..put });
            });
            assert!(complaint.contains(what), "{complaint}");
        }
    }

    #[test]
    fn programs_rely_on_their_waits() {
        let complaint = complaint(|_, script| script.retain(|one| one.op != op::WAIT));
        assert!(complaint.contains("mismatch: byte"), "{complaint}");
    }
}
