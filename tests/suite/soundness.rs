//! Safe code does no harm, and the emulator catches a broken promise.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use warpwire::{ErrorKind, Grid, Requirements, Result};
use warpwire_device::{Block, DevComm, Part, Span, kernel};
use warpwire_suite::soundness::{buffer_each, claim, count_blocks, overwrite, release, scribble};

use crate::common::{Rank, SHORT, Setup, assert_error, assert_same, patterned, place};
use crate::routes::Routes;

/// Only rank 0 launches, since a peer's fault could otherwise be the one that it reports.
fn claim_with(rank: &Rank, blocks: usize, alone: bool, in_turn: bool) -> Result<()> {
    let devcomm = rank.devcomm(Requirements::new().signals(1))?;
    let turn = rank.buffer(in_turn.into())?;
    // SAFETY: these tests run on the emulator.
    let call = unsafe { claim(u32::from(alone), &turn) };
    if rank.rank() == 0 {
        devcomm.launch(&rank.stream, Grid::new(blocks, 32), call)?;
    }
    // Rank 1 stays for the signals.
    rank.stream.synchronize().and(rank.barrier())
}

#[test]
fn the_emulator_catches_a_broken_shared_by_on_every_route() {
    Routes::all(Setup::emulated()).run(2, |rank| {
        for (blocks, alone) in [(1, true), (2, false)] {
            let outcome = claim_with(rank, blocks, alone, false);
            if rank.rank() == 0 {
                let words =
                    ["`shared_by` is broken", "context 0", &place!("soundness.rs", "claim")];
                assert_error(outcome, ErrorKind::Kernel, &words);
            }
        }
        Ok(())
    });
}

#[test]
fn a_context_can_change_hands_between_threads_that_synchronise() {
    Routes::all(Setup::emulated()).run(2, |rank| {
        claim_with(rank, 1, false, false)?;
        claim_with(rank, 2, false, true)?;
        claim_with(rank, 2, true, true)
    });
}

#[test]
fn the_emulator_catches_a_released_put_without_its_fence() {
    Setup::emulated().run(1, |rank| {
        let memory = rank.window("memory", 64)?;
        // SAFETY: this runs on the emulator.
        let run = |system: u32| rank.compute(Grid::new(1, 32), unsafe { release(&memory, system) });
        run(1)?;
        assert_eq!(rank.read(&memory.local())?, [7; 64]);
        let words = ["`released` is broken", &place!("soundness.rs", "release")];
        assert_error(run(0), ErrorKind::Kernel, &words);
        Ok(())
    });
}

#[test]
fn a_broken_never_waits_times_out() {
    Setup::emulated().alone().run(1, |rank| {
        let devcomm = rank.devcomm(Requirements::new().timeout(SHORT))?;
        devcomm.launch(&rank.stream, Grid::new(29, 1024), count_blocks(&rank.buffer(1)?))?;
        assert_error(rank.stream.synchronize(), ErrorKind::Timeout, &["waiting for all blocks"]);
        Ok(())
    });
}

#[test]
fn no_span_reaches_a_bulk_buffers_barriers() {
    Setup::mapped().run(1, |rank| {
        let sent = patterned(0, 0, 8 * 16);
        let (from, to) = (rank.buffer_from(&sent)?, rank.buffer(sent.len())?);
        rank.compute(Grid::new(1, 32).shared_bytes(256), scribble(&from, &to))?;
        assert_same(&rank.read(&to)?, &sent, ());
        Ok(())
    });
}

#[test]
fn a_block_has_64_bulk_buffers_at_once() {
    Setup::mapped().run(1, |rank| {
        let (sent, grid) = (patterned(0, 0, 65 * 64), Grid::new(1, 96).shared_bytes(96 * 128));
        let (from, to) = (rank.buffer_from(&sent)?, rank.buffer(sent.len())?);
        rank.compute(grid, buffer_each(64, &from, &to))?;
        assert_same(&rank.read(&to)?[..64 * 64], &sent[..64 * 64], ());
        let outcome = rank.compute(grid, buffer_each(65, &from, &to));
        assert_error(outcome, ErrorKind::Kernel, &["a block can have 64 bulk buffers at once"]);
        Ok(())
    });
}

#[test]
fn a_race_gives_each_byte_one_of_its_writers_values() {
    const LEN: usize = 4099;
    Setup::emulated().run(1, |rank| {
        let (devcomm, raced) = (rank.devcomm(Requirements::new())?, rank.buffer_from(&[1; LEN])?);
        let streams = [rank.stream()?, rank.stream()?];
        for (stream, value) in streams.iter().zip([1_u8, 2]) {
            let spare = rank.buffer_from(&[value; LEN])?;
            devcomm.launch(stream, Grid::new(2, 32), overwrite(&raced, &spare, value))?;
            stream.copy(&raced, &spare)?;
        }
        for _ in 0..20 {
            rank.stream.write(&raced, &[3; LEN])?;
            assert!(rank.read(&raced)?.iter().all(|byte| (1..=3).contains(byte)));
        }
        streams.iter().try_for_each(|stream| stream.synchronize())
    });
}

/// A handle in a thread-local, which it writes through as it is dropped.
struct Kept(Span<u32>);

/// How many there are.
static KEPT: AtomicUsize = AtomicUsize::new(0);

impl Drop for Kept {
    fn drop(&mut self) {
        self.0.store(0, 7);
        KEPT.fetch_sub(1, Relaxed);
    }
}

/// Only the emulator has thread-locals.
#[kernel(max_threads = 32, never_waits, emulator_only)]
fn keep(block: Block, _: DevComm, words: Span<u32>) -> warpwire_device::Result<()> {
    thread_local!(static SPANS: RefCell<Vec<Kept>> = const { RefCell::new(Vec::new()) });
    KEPT.fetch_add(2, Relaxed);
    let spans = [words.at(block.index()), block.shared_memory().take(1)];
    SPANS.with_borrow_mut(|kept| kept.extend(spans.map(Kept)));
    Ok(())
}

#[test]
fn a_thread_local_ends_with_its_launch() {
    Setup::emulated().run(1, |rank| {
        let words = rank.buffer(100)?;
        rank.compute(Grid::new(100, 32).shared_bytes(4), keep(&words))?;
        assert_eq!((KEPT.load(Relaxed), rank.read(&words)?), (0, vec![7; 100]));
        Ok(())
    });
}
