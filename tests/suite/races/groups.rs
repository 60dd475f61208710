//! Arguments that differ within a group, and broken promises.

use warpwire_device::prelude::*;
use warpwire_device::{Sharing, fence};

use super::program::{ALONE, Kit, MAPPED, Shape, TWO, pair, read, write};

/// Zero on every thread of a right program, and otherwise the thread's warp.
fn stray(k: Kit) -> usize {
    if k.right { 0 } else { k.warp() }
}

#[test]
fn a_group_puts_to_one_peer() {
    pair(TWO, &["differ in the peer\n"], |k| k.send(stray(k), k.a.row(k.rank, 8), ()));
}

#[test]
fn a_group_puts_to_one_place() {
    pair(TWO, &["differ in the peer's memory"], |k| k.send(1 - k.rank, k.a.row(stray(k), 8), ()));
}

#[test]
fn a_group_waits_for_one_value() {
    pair(ALONE, &["differ in the value to wait for"], |k| k.wait(0, stray(k) as u64));
}

#[test]
fn a_group_flushes_one_context() {
    pair(ALONE, &["differ in the context"], |k| k.comm.gin(stray(k))?.flush(k.block));
}

#[test]
fn a_group_arrives_at_one_barrier() {
    pair(TWO, &["differ in the barrier's index"], |k| {
        k.comm.barrier(k.block, k.comm.world(), stray(k))?.sync()
    });
}

#[test]
fn a_group_copies_from_one_source() {
    pair(ALONE, &["differ in the source"], |k| {
        k.buffer.copy_from(k.block, [k.a, k.b][stray(k)].local());
        Ok(())
    });
}

#[test]
fn a_context_of_one_block_has_no_other_user() {
    pair(
        Shape { blocks: 2, ..TWO },
        &["`shared_by` is broken on context 0", "promised to one block"],
        |k| {
            let gin = k.comm.gin(if k.right { k.block.index() } else { 0 })?;
            let gin = match k.block.index() {
                // SAFETY: this is what is under test, and the emulator comes to no harm.
                0 => unsafe { gin.shared_by(Sharing::Block) },
                _ => gin,
            };
            gin.signal(k.block.warp(), k.peer(1 - k.rank), k.signals[0].add(1))
        },
    );
}

#[test]
fn a_context_of_one_thread_changes_hands_only_at_a_sync() {
    pair(TWO, &["`shared_by` is broken on context 0", "promised to one thread"], |k| {
        for warp in 0..2 {
            if k.warp() == warp {
                // SAFETY: as above.
                unsafe { k.gin.shared_by(Sharing::Thread) }.signal(
                    k.block.warp(),
                    k.peer(1 - k.rank),
                    k.signals[0].add(1),
                )?;
            }
            if k.right { k.block.sync() } else { k.block.warp().sync() }
        }
        Ok(())
    });
}

#[test]
fn a_barrier_uses_the_contexts_that_it_covers() {
    pair(Shape { blocks: 2, ..TWO }, &["`shared_by` is broken on context 1"], |k| {
        match k.block.index() {
            // SAFETY: as above.
            0 => unsafe { k.other.shared_by(Sharing::Block) }.signal(
                k.block,
                k.peer(1 - k.rank),
                k.signals[0].add(1),
            ),
            _ => k
                .comm
                .barrier(k.block, k.comm.world(), 0)?
                .contexts(0..2 - usize::from(k.right))
                .sync(),
        }
    });
}

fn release(k: Kit) {
    k.block.sync();
    k.block
        .is_leader()
        .then(|| fence(Ordering::Release, if k.right { Scope::System } else { Scope::Gpu }));
}

#[test]
fn a_released_put_needs_a_fence_after_the_stores_to_its_source() {
    pair(TWO, &["`released` is broken", "a put reads"], |k| {
        write(k.block, k.buffer)?;
        write(k.block, k.b.local())?;
        release(k);
        // SAFETY: as above.
        unsafe { k.gin.released() }.put(k.block, k.peer(1 - k.rank), k.a, k.buffer, ())
    });
}

#[test]
fn a_released_signal_needs_a_fence_after_the_stores_that_it_covers() {
    pair(MAPPED, &["`released` is broken", "a load"], |k| {
        write(k.block, k.a.on(k.peer(1 - k.rank)).unwrap())?;
        release(k);
        // Loads need none.
        read(k.block, k.b.local())?;
        // SAFETY: as above.
        unsafe { k.gin.released() }.signal(k.block, k.peer(1 - k.rank), k.signals[0].add(1))?;
        k.wait(0, 1)?;
        read(k.block, k.a.local())?;
        k.send(1 - k.rank, k.b, ())
    });
}
