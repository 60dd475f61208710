//! Rules 5 and 12: signals that are set, remote atomics, and the grid's barrier.

use warpwire_device::prelude::*;
use warpwire_device::{AtomicCell, Compare};

use super::program::{ALONE, Kit, Shape, THREE, TWO, pair, read, write};
use super::{ARRIVAL, BLOCKS, RANKS, THREADS};

fn cell(k: Kit) -> View<AtomicCell> {
    k.b.slice(..2).cast().unwrap()
}

/// Waits until rank 0's cell has reached `least`.
#[track_caller]
fn await_cell(k: Kit, least: u64) -> Result<()> {
    while k.gin.fetch_add(k.block, k.peer(0), cell(k), 0)? < least {}
    Ok(())
}

#[test]
fn an_atomic_covers_the_earlier_puts_of_its_own_context() {
    pair(TWO, &[ARRIVAL, "on context 1"], |k| {
        if k.rank == 0 {
            await_cell(k, 1)?;
            read(k.block, k.a.local())?;
        } else {
            if k.right { k.gin } else { k.other }.put(k.block, k.peer(0), k.a, k.buffer, ())?;
            k.gin.fetch_add(k.block, k.peer(0), cell(k), 1)?;
        }
        k.barrier()
    });
}

#[test]
fn an_atomic_covers_no_put_to_another_peer() {
    pair(THREE, &[ARRIVAL], |k| {
        let target = if k.right { 0 } else { 2 };
        match k.rank {
            1 => k
                .send(target, k.a, ())
                .and_then(|()| k.gin.swap(k.block, k.peer(0), cell(k), 1).map(drop))?,
            2 => {
                await_cell(k, 1).and_then(|()| k.gin.get(k.block, k.peer(target), k.buffer, k.a))?
            }
            _ => {}
        }
        k.gin.flush(k.block)?;
        k.barrier()
    });
}

#[test]
fn a_lock_covers_only_what_comes_before_it_is_given_back() {
    pair(THREE, &[ARRIVAL], |k| {
        if k.rank > 0 {
            while k.gin.compare_swap(k.block, k.peer(0), cell(k), 0, 1)? != 0 {}
            if k.right {
                k.send(0, k.a, ())?;
            }
            k.gin.swap(k.block, k.peer(0), cell(k), 0)?;
            if !k.right {
                k.send(0, k.a, ())?;
            }
        }
        k.comm.hybrid_barrier(k.block, 0)?.sync()?;
        // The last holder's put is in flight, whoever that was.
        if k.rank == 0 && !k.right { read(k.block, k.a.local()) } else { k.barrier() }
    });
}

#[test]
fn a_remote_atomic_is_not_atomic_with_the_owners_own() {
    pair(TWO, &["a remote atomic is atomic only with other remote atomics"], |k| {
        if k.rank == 1 || k.right {
            k.gin.fetch_add(k.block, k.peer(0), cell(k), 1)?;
        } else if k.block.is_leader() {
            cell(k)
                .local()
                .cast::<u64>()
                .unwrap()
                .atomic(0, Scope::System)
                .fetch_add(1, Ordering::AcqRel);
        }
        k.barrier()
    });
}

#[test]
fn a_cell_is_cleared_before_anyone_uses_it() {
    pair(TWO, &[RANKS, "a remote atomic: rank 1"], |k| {
        if k.rank == 0 {
            write(k.block, k.b.local())?;
        }
        if k.right {
            k.barrier()?;
        }
        if k.rank == 1 {
            k.gin.fetch_add(k.block, k.peer(0), cell(k), 1)?;
        }
        k.barrier()
    });
}

#[test]
fn a_set_covers_no_put_before_a_later_one() {
    pair(TWO, &[ARRIVAL, "window \"b\""], |k| {
        if k.rank == 0 {
            k.send(1, k.a, k.signals[0].set(30))?;
            k.wait(1, 1)?;
            k.send(1, k.b, k.signals[0].set(10))?;
        } else {
            k.gin.wait_until(k.block, k.signals[0], Compare::Eq, 30)?;
            k.signal(0, 1)?;
            read(k.block, k.a.local())?;
            if k.right {
                k.gin.wait_until(k.block, k.signals[0], Compare::Lt, 30)?;
            }
            read(k.block, k.b.local())?;
        }
        k.barrier()
    });
}

#[test]
fn a_wait_for_a_count_counts_from_the_first_set_that_reaches_it() {
    pair(TWO, &[ARRIVAL, "window \"b\""], |k| {
        if k.rank == 0 {
            k.send(1, k.a, k.signals[0].set(10))?;
            k.send(1, k.b, k.signals[0].set(30))?;
        }
        k.comm.hybrid_barrier(k.block, 0)?.sync()?;
        if k.rank == 1 {
            k.wait(0, if k.right { 11 } else { 10 })?;
            read(k.block, k.b.local())?;
        }
        k.barrier()
    });
}

#[test]
fn a_set_races_with_another_senders_add() {
    pair(THREE, &["a race on a signal", "a set: rank 1", "an add: rank 2"], |k| {
        if k.rank == 1 {
            k.gin.signal(k.block, k.peer(0), k.signals[0].set(4))?;
        }
        // After one barrier, only rank 0 knows that the set has arrived.
        k.barrier()?;
        if k.right {
            k.barrier()?;
        }
        if k.rank == 2 {
            k.signal(0, 0)?;
        }
        k.barrier()
    });
}

#[test]
fn a_grid_barrier_orders_blocks() {
    pair(Shape { blocks: 2, ..ALONE }, &[BLOCKS], |k| {
        if k.block.index() == 0 {
            write(k.block, k.buffer)?;
        }
        if k.right {
            k.comm.sync_grid(k.block, 0)?;
        }
        if k.block.index() == 1 { read(k.block, k.buffer) } else { Ok(()) }
    });
}

#[test]
fn a_warps_reduction_orders_no_memory() {
    pair(ALONE, &[THREADS], |k| {
        let warp = k.block.warp();
        k.buffer.store(k.block.thread_rank(), 1);
        warp.reduce(1_u32, |a, b| a + b);
        if k.right {
            warp.sync();
        }
        read(k.thread(), k.buffer.row(k.warp(), 32))
    });
}
