//! A communicator without the checker, in a process that has one with it.

use warpwire::Grid;
use warpwire_device::__private::simt::check;
use warpwire_device::{Block, Coop, DevComm, Span, kernel};

use crate::common::Setup;

#[kernel(max_threads = 32, never_waits, emulator_only)]
fn ask(block: Block, _: DevComm, answer: Span<u32>) -> warpwire_device::Result<()> {
    if block.is_leader() {
        answer.store(0, check::is_on().into());
    }
    Ok(())
}

/// Barriers depend on the answer, so another communicator's launch must not change it.
#[test]
fn a_kernel_is_checked_only_if_its_own_communicator_is() {
    for checked in [1, 0] {
        Setup::emulated().with(|job| job.set("WARPWIRE_CHECK", checked)).run(1, |rank| {
            let answer = rank.buffer(1)?;
            rank.compute(Grid::new(1, 32), ask(&answer))?;
            assert_eq!(rank.read(&answer)?, [checked]);
            Ok(())
        });
    }
}
