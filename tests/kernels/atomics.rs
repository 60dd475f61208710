//! Kernels that use atomics and fences within one rank.

use warpwire_device::prelude::*;
use warpwire_device::{AtomicWord, fence};

use crate::support::{fill, observe};

/// Kernels take an index into these.
pub const SCOPES: [Scope; 3] = [Scope::Block, Scope::Gpu, Scope::System];

/// Kernels take an index into these.
pub const ORDERS: [Ordering; 5] =
    [Ordering::Relaxed, Ordering::Acquire, Ordering::Release, Ordering::AcqRel, Ordering::SeqCst];

/// The operations, in the order of their cells: `add`, `fetch_add`, `fetch_min`, `fetch_max`,
/// `fetch_and`, `fetch_or`, `swap`, `compare_exchange`, and `store` with `load`.
pub const OPERATIONS: usize = 9;

/// Each thread does each operation with its own operand, and keeps the answers. With `contended`,
/// all use the first row of `cells`; otherwise each has its own.
#[inline(always)]
fn operate<T: AtomicWord>(
    block: Block,
    [scope, order, contended]: [usize; 3],
    (cells, operands, answers): (Span<T>, Span<T>, Span<T>),
    expected: T,
) {
    let (scope, order) = (SCOPES[scope % SCOPES.len()], ORDERS[order % ORDERS.len()]);
    let me = block.index() * block.size() + block.thread_rank();
    let cells = cells.row(if contended == 1 { 0 } else { me }, OPERATIONS);
    let (value, answers) = (operands.load(me), answers.row(me, OPERATIONS));
    cells.atomic(0, scope).add(value, order);
    answers.store(1, cells.atomic(1, scope).fetch_add(value, order));
    answers.store(2, cells.atomic(2, scope).fetch_min(value, order));
    answers.store(3, cells.atomic(3, scope).fetch_max(value, order));
    answers.store(4, cells.atomic(4, scope).fetch_and(value, order));
    answers.store(5, cells.atomic(5, scope).fetch_or(value, order));
    answers.store(6, cells.atomic(6, scope).swap(value, order));
    match cells.atomic(7, scope).compare_exchange(expected, value, order) {
        Ok(old) => answers.store(0, old),
        Err(seen) => answers.store(7, seen),
    }
    answers.store(8, cells.atomic(8, scope).load(order));
    cells.atomic(8, scope).store(value, order);
}

macro_rules! operations {
    ($name:ident, $word:ty) => {
        /// Does every operation. `how` is the scope, the order and whether threads share their
        /// cells. The answer of a `compare_exchange` that succeeds goes where `add` has none.
        #[kernel]
        pub fn $name(
            block: Block,
            _: DevComm,
            how: [usize; 3],
            cells: Span<$word>,
            operands: Span<$word>,
            expected: $word,
            answers: Span<$word>,
        ) -> Result<()> {
            operate(block, how, (cells, operands, answers), expected);
            Ok(())
        }
    };
}
operations!(operations_32, u32);
operations!(operations_64, u64);

/// Counts `values` into the bins of `out`, in shared memory.
#[kernel]
pub fn histogram(block: Block, _: DevComm, values: Span<u32>, out: Span<u64>) -> Result<()> {
    let bins = block.shared_memory().take::<u64>(out.len());
    for bin in block.each(bins.len()) {
        bins.store(bin, 0);
    }
    block.sync();
    for i in block.each(values.len()) {
        bins.atomic(values.load(i) as usize, Scope::Block).add(1, Ordering::Relaxed);
    }
    out.copy_from(block, bins);
    Ok(())
}

/// The grid's first thread fills each row of `data`, and hands it to the last thread with fences
/// and a relaxed flag.
#[kernel]
pub fn hand_over(
    block: Block,
    comm: DevComm,
    scope: usize,
    flag: Span<u32>,
    data: Span<u32>,
    seen: Span<u32>,
) -> Result<()> {
    let (scope, thread) = (SCOPES[scope % SCOPES.len()], block.thread());
    let (me, flag) = (block.index() * block.size() + thread.index(), flag.atomic(0, scope));
    for row in 0..data.len() / 8 {
        if me == 0 {
            fill(thread, comm, data.row(row, 8), 0, row * 8);
            fence(Ordering::Release, scope);
            flag.store(row as u32 + 1, Ordering::Relaxed);
        } else if me + 1 == block.count() * block.size() {
            let filled = || (flag.load(Ordering::Relaxed) as usize > row).then_some(());
            comm.wait_until("waiting for a row", filled)?;
            fence(Ordering::Acquire, scope);
            observe(thread, seen.row(row, 8), data.row(row, 8));
        }
    }
    Ok(())
}

/// Every block waits until all have started, so it ends only if they are resident together.
#[kernel]
pub fn roll_call(block: Block, comm: DevComm, present: Span<u32>) -> Result<()> {
    if block.is_leader() {
        let present = present.atomic(0, Scope::Gpu);
        present.add(1, Ordering::Relaxed);
        let all = || (present.load(Ordering::Relaxed) as usize == block.count()).then_some(());
        comm.wait_until("waiting for the other blocks", all)?;
    }
    block.sync();
    Ok(())
}
