//! Loads, stores, atomics and bulk copies, among threads and blocks.

use warpwire_device::prelude::*;
use warpwire_device::{BulkBuffer, Reduction, fence, reduce_copy};

use super::program::{ALONE, Kit, LEN, MAPPED, Shape, pair, read, write};
use super::{BLOCKS, RANKS, THREADS};

const GRID: Shape = Shape { blocks: 2, ..ALONE };
const BULK: &str = "a bulk copy uses its buffer until `wait`, and a store its target until `flush`";

fn shared(k: Kit) -> Span<u32> {
    k.block.shared_memory().take(LEN)
}

/// Each thread stores its element, and after `sync` loads that of the thread whose index differs in `bits`.
#[track_caller]
fn swap(k: Kit, span: Span<u32>, bits: usize, sync: impl FnOnce()) -> Result<()> {
    span.store(k.block.thread_rank(), 1);
    sync();
    span.load(k.block.thread_rank() ^ bits);
    Ok(())
}

#[test]
fn lanes_of_a_warp_race_in_shared_memory() {
    pair(ALONE, &[THREADS, "of shared memory"], |k| {
        swap(k, shared(k), 1, || _ = k.right.then(|| k.block.warp().sync()))
    });
}

#[test]
fn a_warps_sync_covers_no_other_warp() {
    pair(ALONE, &[THREADS], |k| {
        swap(k, shared(k), 32, || if k.right { k.block.sync() } else { k.block.warp().sync() })
    });
}

#[test]
fn a_tiles_sync_covers_no_other_tile() {
    pair(ALONE, &[THREADS], |k| {
        swap(k, k.buffer, if k.right { 7 } else { 8 }, || k.block.tile::<8>().sync())
    });
}

#[test]
fn a_shuffle_orders_no_memory() {
    pair(ALONE, &[THREADS], |k| {
        swap(k, k.buffer, 1, || {
            _ = if k.right { k.block.warp().broadcast(0) } else { k.block.warp().shuffle(0, 0) }
        })
    });
}

#[test]
fn a_named_barrier_covers_only_its_warps() {
    pair(ALONE, &[THREADS], |k| {
        let (barrier, warps) = if k.right { (0, 0..2) } else { (k.warp(), k.warp()..k.warp() + 1) };
        swap(k, shared(k), 32, || k.block.warp_group(barrier, warps).unwrap().sync())
    });
}

#[test]
fn a_store_must_follow_all_the_loads() {
    pair(ALONE, &[THREADS, "a store", "a load"], |k| {
        k.buffer.load(0);
        if k.right {
            k.block.sync()
        } else {
            k.block.warp().sync()
        }
        write(k.block, k.buffer)
    });
}

#[test]
fn blocks_share_global_memory_only() {
    pair(GRID, &[BLOCKS], |k| write(k.block, if k.right { shared(k) } else { k.buffer }));
}

#[test]
fn a_launch_follows_the_one_before() {
    pair(Shape { launches: 2, ..GRID }, &[BLOCKS], |k| {
        match k.block.index() == k.launch || !k.right {
            true => write(k.block, k.buffer),
            false => Ok(()),
        }
    });
}

#[test]
fn a_copy_is_an_access() {
    pair(GRID, &[BLOCKS, "a copy writes"], |k| {
        k.buffer
            .slice(k.block.index() * if k.right { 8 } else { 7 }..)
            .slice(..8)
            .copy_from(k.block, k.a.local().slice(..8));
        Ok(())
    });
}

#[test]
fn a_reduction_can_work_in_place() {
    pair(GRID, &[BLOCKS], |k| {
        let part = k.buffer.row(if k.right { k.block.index() } else { 0 }, 21);
        reduce_copy(k.block, Reduction::Sum, part, [part, part])
    });
}

#[test]
fn an_atomic_of_one_block_races_with_another_blocks() {
    pair(GRID, &["these need `Scope::Gpu`"], |k| {
        k.buffer
            .atomic(0, if k.right { Scope::Gpu } else { Scope::Block })
            .add(1, Ordering::Relaxed);
        Ok(())
    });
}

#[test]
fn an_atomic_of_one_gpu_races_with_another_ranks() {
    pair(MAPPED, &["these need `Scope::System`"], |k| {
        let scope = if k.right || k.rank == 0 { Scope::System } else { Scope::Gpu };
        k.a.on(k.peer(0)).unwrap().atomic(0, scope).fetch_max(1, Ordering::Relaxed);
        Ok(())
    });
}

#[test]
fn atomics_of_two_sizes_race() {
    pair(ALONE, &["the same size"], |k| {
        match k.warp() {
            0 => k.buffer.cast::<u64>().unwrap().atomic(0, Scope::Gpu).add(1, Ordering::Relaxed),
            _ => k.buffer.atomic(1 + usize::from(k.right), Scope::Gpu).add(1, Ordering::Relaxed),
        }
        Ok(())
    });
}

#[test]
fn a_plain_load_races_with_an_atomic() {
    pair(ALONE, &[THREADS, "an atomic", "a load"], |k| {
        k.buffer.atomic(0, Scope::Block).add(1, Ordering::Relaxed);
        if k.right {
            k.block.sync();
        }
        read(k.block, k.buffer)
    });
}

/// Block 0 stores the buffer and then a flag, and block 1 polls that and loads the buffer.
#[track_caller]
fn hand_over(k: Kit, [store, load]: [Ordering; 2], fence: impl Fn()) -> Result<()> {
    let flag = k.a.local().atomic(0, Scope::Gpu);
    if k.block.index() == 0 {
        write(k.block, k.buffer)?;
        fence();
        k.block.sync();
        k.block.is_leader().then(|| flag.store(1, store));
        return Ok(());
    }
    if k.block.is_leader() {
        k.poll(flag, 1, load)?;
    }
    k.block.sync();
    fence();
    read(k.block, k.buffer)
}

#[test]
fn a_flag_needs_a_release() {
    pair(GRID, &[BLOCKS], |k| {
        hand_over(
            k,
            [if k.right { Ordering::Release } else { Ordering::Relaxed }, Ordering::Acquire],
            || (),
        )
    });
}

#[test]
fn a_flag_needs_an_acquire() {
    pair(GRID, &[BLOCKS], |k| {
        hand_over(
            k,
            [Ordering::Release, if k.right { Ordering::Acquire } else { Ordering::Relaxed }],
            || (),
        )
    });
}

#[test]
fn fences_order_only_within_their_scope() {
    pair(GRID, &[BLOCKS], |k| {
        hand_over(k, [Ordering::Relaxed; 2], || {
            fence(Ordering::AcqRel, if k.right { Scope::Gpu } else { Scope::Block })
        })
    });
}

#[test]
fn the_last_block_acquires_all_the_others_through_one_count() {
    pair(Shape { blocks: 4, ..ALONE }, &[BLOCKS], |k| {
        write(k.block, k.buffer.row(k.block.index(), 16))?;
        k.block.sync();
        let order = if k.right { Ordering::AcqRel } else { Ordering::Release };
        let is_last =
            k.block.is_leader() && k.a.local().atomic(0, Scope::Gpu).fetch_add(1, order) == 3;
        if k.block.any(is_last) { read(k.block, k.buffer) } else { Ok(()) }
    });
}

#[test]
fn a_lock_must_cover_all_that_it_guards() {
    pair(GRID, &["a store"], |k| {
        let (lock, add) =
            (k.a.local().atomic(0, Scope::Gpu), || k.buffer.store(0, k.buffer.load(0) + 1));
        if k.block.warp().is_leader() {
            (!k.right).then(add);
            k.comm.wait_until("locking", || lock.compare_exchange(0, 1, Ordering::Acquire).ok())?;
            k.right.then(add);
            lock.store(0, Ordering::Release);
        }
        Ok(())
    });
}

#[test]
fn a_flag_of_a_kernel_shows_that_earlier_ones_are_over() {
    pair(Shape { launches: 2, ..MAPPED }, &[RANKS], |k| {
        let flag = k.b.on(k.peer(1)).unwrap().atomic(0, Scope::System);
        if k.rank == 1 {
            k.poll(flag, 1, Ordering::Relaxed)?;
            return read(k.block, k.a.on(k.peer(0)).unwrap());
        }
        if k.launch == usize::from(!k.right) {
            write(k.block, k.a.local())?;
        }
        k.block.sync();
        (k.launch == 1).then(|| flag.store(1, Ordering::Relaxed));
        Ok(())
    });
}

fn bulk(k: Kit) -> BulkBuffer<Block> {
    BulkBuffer::new(k.block, shared(k).cast().unwrap())
}

#[test]
fn a_bulk_load_has_to_be_waited_for() {
    pair(ALONE, &[BULK, "a bulk copy writes"], |k| {
        let mut bulk = bulk(k);
        bulk.load(k.buffer);
        if k.right {
            bulk.wait()
        } else {
            k.block.sync()
        }
        read(k.block, shared(k))
    });
}

#[test]
fn a_bulk_store_keeps_reading_its_buffer() {
    pair(ALONE, &[BULK, "a bulk copy reads"], |k| {
        let mut bulk = bulk(k);
        write(k.block, shared(k))?;
        bulk.store(k.buffer);
        if k.right {
            bulk.wait()
        } else {
            k.block.sync()
        }
        write(k.block, shared(k))
    });
}

#[test]
fn a_signal_covers_a_bulk_store_only_after_its_flush() {
    pair(MAPPED, &[BULK], |k| {
        let mut bulk = bulk(k);
        bulk.load(k.buffer);
        bulk.store(k.a.on(k.peer(1 - k.rank)).unwrap());
        if k.right {
            bulk.flush()
        } else {
            bulk.wait()
        }
        k.signal(1 - k.rank, 0)?;
        k.wait(0, 1)?;
        read(k.block, k.a.local())
    });
}

#[test]
fn a_bulk_store_follows_only_what_came_before_the_load() {
    pair(ALONE, &["a bulk store follows only"], |k| {
        let mut bulk = bulk(k);
        bulk.load(k.buffer);
        read(k.block, k.a.local())?;
        if k.right {
            bulk.wait();
        }
        bulk.store(k.a.local());
        Ok(())
    });
}

#[test]
fn a_bulk_put_is_a_put() {
    pair(MAPPED, &[super::SOURCE], |k| {
        k.gin.put_bulk(&mut bulk(k), k.peer(1 - k.rank), k.a, k.buffer, ())?;
        if k.right {
            k.gin.flush(k.block)?;
        }
        write(k.block, k.buffer)
    });
}
