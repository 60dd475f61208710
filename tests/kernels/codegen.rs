//! Kernels whose PTX is read, to catch what the compiler is known to get wrong.

use warpwire_device::prelude::*;

/// A barrier between two tests of one condition, which invites a copy into both branches.
#[kernel]
pub fn barrier_between_tests(block: Block, _: DevComm, cells: Span<u32>) -> Result<()> {
    let first = block.thread_rank() < 5;
    if first {
        cells.store(0, 1);
    }
    block.sync();
    if first {
        cells.store(1, 2);
    }
    Ok(())
}

/// Adds whose ordering and scope must survive.
#[kernel]
pub fn ordered_add(_: Block, _: DevComm, cells: Span<u64>) -> Result<()> {
    cells.store(1, cells.atomic(0, Scope::System).fetch_add(1, Ordering::AcqRel));
    cells.atomic(0, Scope::Gpu).add(1, Ordering::SeqCst);
    Ok(())
}

/// A 16-byte copy that must not be split.
#[kernel]
pub fn wide_copy(block: Block, _: DevComm, to: Span<Vec16>, from: Span<Vec16>) -> Result<()> {
    to.store(block.thread_rank(), from.load(block.thread_rank()));
    Ok(())
}
