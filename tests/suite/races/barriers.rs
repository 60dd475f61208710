//! Rule 6: what a barrier covers.

use warpwire_device::prelude::*;

use super::program::{MAPPED, Shape, THREE, TWO, pair, read, write};
use super::{ARRIVAL, RANKS};

#[test]
fn a_barrier_covers_only_its_contexts() {
    pair(TWO, &[ARRIVAL, "on context 1"], |k| {
        k.other.put(k.block, k.peer(1 - k.rank), k.a, k.buffer, ())?;
        k.comm
            .barrier(k.block, k.comm.world(), 0)?
            .contexts(if k.right { 1..2 } else { 0..1 })
            .sync()?;
        read(k.block, k.a.local())
    });
}

#[test]
fn a_barrier_covers_a_put_to_oneself() {
    pair(Shape { routes: MAPPED.routes, ..TWO }, &[ARRIVAL], |k| {
        k.send(k.rank, k.a, ())?;
        k.comm.barrier(k.block, k.comm.world(), 0)?.contexts(0..k.right.into()).sync()?;
        read(k.block, k.a.local())
    });
}

#[test]
fn a_third_rank_needs_a_second_barrier() {
    pair(THREE, &[ARRIVAL, "a get reads: rank 2"], |k| {
        if k.rank == 0 {
            k.send(1, k.a, ())?;
        }
        for _ in 0..1 + usize::from(k.right) {
            k.barrier()?;
        }
        if k.rank == 2 {
            k.gin.get(k.block, k.peer(1), k.b, k.a)?;
        }
        k.gin.flush(k.block)
    });
}

#[test]
fn a_hybrid_barrier_covers_no_put() {
    pair(THREE, &[ARRIVAL], |k| {
        k.send((k.rank + 1) % 3, k.a, ())?;
        k.gin.flush(k.block)?;
        if k.right { k.barrier() } else { k.comm.hybrid_barrier(k.block, 0)?.sync() }?;
        read(k.block, k.a.local())
    });
}

#[test]
fn a_hybrid_barrier_covers_stores() {
    pair(THREE, &[RANKS], |k| {
        write(k.block, k.a.local())?;
        if k.right {
            k.comm.hybrid_barrier(k.block, 0)?.sync()?;
        }
        k.gin.get(k.block, k.peer((k.rank + 1) % 3), k.b, k.a)?;
        k.gin.flush(k.block)
    });
}

#[test]
fn a_peers_memory_can_be_loaded_after_a_barrier() {
    pair(MAPPED, &[RANKS], |k| {
        write(k.block, k.a.local())?;
        if k.right {
            k.barrier()?;
        }
        read(k.block, k.a.on(k.peer(1 - k.rank)).unwrap())
    });
}

#[test]
fn an_arrival_alone_shows_nothing() {
    pair(TWO, &[ARRIVAL], |k| {
        k.send(1 - k.rank, k.a, ())?;
        let arrival = k.comm.barrier(k.block, k.comm.world(), 0)?.arrive();
        read(k.block, if k.right { k.b } else { k.a }.local())?;
        arrival.wait()?;
        read(k.block, k.a.local())
    });
}

#[test]
fn a_barrier_covers_nothing_after_the_arrival() {
    pair(TWO, &[ARRIVAL], |k| {
        let send_if = |now: bool| if now { k.send(1 - k.rank, k.a, ()) } else { Ok(()) };
        send_if(k.right)?;
        let arrival = k.comm.barrier(k.block, k.comm.world(), 0)?.arrive();
        send_if(!k.right)?;
        arrival.wait()?;
        read(k.block, k.a.local())
    });
}

#[test]
fn a_barrier_covers_only_its_members() {
    pair(THREE, &[ARRIVAL], |k| {
        if k.rank == 2 {
            k.send(1, k.a, ())?;
        }
        let team = k.comm.world().strided(k.right.into(), 1, 2)?;
        if team.index_of(team.me()).is_some() {
            k.comm.barrier(k.block, team, 0)?.sync()?;
        }
        if k.rank == 1 { read(k.block, k.a.local()) } else { Ok(()) }
    });
}

#[test]
fn a_barrier_covers_only_the_groups_that_meet_at_it() {
    pair(Shape { blocks: 2, ..TWO }, &[ARRIVAL], |k| {
        k.send(1 - k.rank, k.a.row(k.block.index(), 8), ())?;
        k.barrier()?;
        read(k.block, k.a.row(k.block.index() ^ usize::from(!k.right), 8).local())
    });
}

#[test]
fn two_groups_need_two_barriers() {
    pair(Shape { blocks: 2, ..TWO }, &["two groups use barrier 0 at once"], |k| {
        k.comm.barrier(k.block, k.comm.world(), if k.right { k.block.index() } else { 0 })?.sync()
    });
}

#[test]
fn the_members_must_name_the_same_contexts() {
    pair(TWO, &["name different contexts", "0..1", "1..2"], |k| {
        let first = if k.right { 1 } else { k.rank };
        k.comm.barrier(k.block, k.comm.world(), 0)?.contexts(first..first + 1).sync()
    });
}
