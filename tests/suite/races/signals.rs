//! Rules 2, 5 and 8: what a signal covers.

use std::time::Duration;

use warpwire_device::prelude::*;

use super::program::{Kit, Shape, THREE, TWO, pair, read};
use super::{ARRIVAL, RANKS};

/// Rank 1's part in most of these.
#[track_caller]
fn receive(k: Kit, least: u64) -> Result<()> {
    k.wait(0, least)?;
    read(k.block, k.a.local())
}

#[test]
fn a_put_has_to_be_waited_for() {
    pair(TWO, &[ARRIVAL, "a put writes: rank 0, block 0, thread 0", "a load: rank 1"], |k| match k
        .rank
    {
        0 => k.send(1, k.a, k.signals[0].add(1)),
        _ => receive(k, k.right.into()),
    });
}

#[test]
fn a_signal_covers_no_later_put() {
    pair(TWO, &[ARRIVAL], |k| match k.rank {
        0 if k.right => k.send(1, k.a, ()).and_then(|()| k.signal(1, 0)),
        0 => k.signal(1, 0).and_then(|()| k.send(1, k.a, ())),
        _ => receive(k, 1),
    });
}

#[test]
fn a_signal_covers_no_other_context() {
    pair(TWO, &[ARRIVAL, "on context 1"], |k| {
        if k.rank == 1 {
            return receive(k, 1);
        }
        k.other.put(k.block, k.peer(1), k.a, k.buffer, ())?;
        k.other.flush(k.block)?;
        if k.right { k.other } else { k.gin }.signal(k.block, k.peer(1), k.signals[0].add(1))
    });
}

#[test]
fn a_weak_signal_covers_only_its_own_put() {
    pair(TWO, &[ARRIVAL, "window \"b\""], |k| {
        if k.rank == 1 {
            receive(k, 1)?;
            return if k.right { Ok(()) } else { read(k.block, k.b.local()) };
        }
        k.send(1, k.b, ())?;
        k.send(1, k.a, k.signals[0].add(1).weak())
    });
}

#[test]
fn weak_signals_overtake_each_other() {
    pair(TWO, &[ARRIVAL], |k| {
        if k.rank == 0 {
            k.send(1, k.a, k.signals[0].add(1).weak())?;
            k.send(1, k.b, k.signals[0].add(1).weak())?;
        }
        k.comm.hybrid_barrier(k.block, 0)?.sync()?;
        if k.rank == 1 { receive(k, 1 + u64::from(k.right)) } else { Ok(()) }
    });
}

#[test]
fn a_signal_covers_no_put_to_another_peer() {
    pair(THREE, &[ARRIVAL], |k| match k.rank {
        0 => k.send(1, k.a, ()).and_then(|()| k.signal(if k.right { 1 } else { 2 }, 0)),
        1 => receive(k, 1),
        _ if k.right => Ok(()),
        _ => k.wait(0, 1).and_then(|()| k.signal(1, 0)),
    });
}

#[test]
fn a_wait_learns_no_more_than_it_asks_for() {
    pair(TWO, &[ARRIVAL], |k| {
        if k.rank == 0 {
            k.send(1, k.b, k.signals[0].add(1))?;
            k.send(1, k.a, k.signals[0].add(1))?;
        }
        // Both adds have then been made, and on the direct route have come.
        k.comm.hybrid_barrier(k.block, 0)?.sync()?;
        if k.rank == 0 {
            return Ok(());
        }
        k.wait(0, 1)?;
        read(k.block, k.b.local())?;
        receive(k, 1 + u64::from(k.right))
    });
}

#[test]
fn one_add_of_two_senders_can_be_either() {
    pair(THREE, &["a put writes: rank 0", "a load: rank 1"], |k| match k.rank {
        0 => k.send(1, k.a, k.signals[0].add(1)),
        1 => receive(k, 1 + u64::from(k.right)),
        _ => k.send(1, k.b, k.signals[0].add(1)),
    });
}

#[test]
fn an_add_that_comes_long_after_a_wait_could_have_ended_it() {
    pair(THREE, &["another add can end that wait instead: rank 2", "a load: rank 1"], |k| match k
        .rank
    {
        0 => k.send(1, k.a, k.signals[0].add(1)),
        1 => {
            receive(k, 1)?;
            k.gin.put_value(k.block, k.peer(2), k.b.at(0), 1, k.signals[1].add(1))
        }
        _ => {
            // A relaxed load orders nothing, but makes the add late.
            k.poll(k.b.local().atomic(0, Scope::System), 1, Ordering::Relaxed)?;
            if k.right {
                k.wait(1, 1)?;
            }
            k.signal(1, 0)
        }
    });
}

#[test]
fn a_fast_senders_next_round_can_stand_in_for_a_slow_sender() {
    pair(Shape { launches: 3, ..THREE }, &["a put writes", "a load"], |k| {
        // Each round has its own memory, so only the shared signal is at fault.
        let (rows, signal) = (k.a.row(k.launch, 3), if k.right { k.launch } else { 0 });
        for rank in 0..3 {
            k.send(rank, rows.at(k.rank), k.signals[signal].add(1))?;
        }
        k.wait(signal, if k.right { 3 } else { 3 * (k.launch as u64 + 1) })?;
        read(k.block, rows.local())
    });
}

#[test]
fn a_signal_covers_no_put_of_an_unsynchronised_warp() {
    pair(TWO, &[ARRIVAL, "thread 32"], |k| {
        if k.rank == 1 {
            return receive(k, 1);
        }
        if k.warp() == 1 {
            k.gin.put(k.block.warp(), k.peer(1), k.a, k.buffer, ())?;
        }
        if k.right {
            k.block.sync();
        }
        if k.warp() == 0 {
            k.gin.signal(k.block.warp(), k.peer(1), k.signals[0].add(1))
        } else {
            Ok(())
        }
    });
}

#[test]
fn a_signal_covers_no_put_of_another_block() {
    pair(Shape { blocks: 2, ..TWO }, &[ARRIVAL, "rank 0, block 1"], |k| {
        match (k.rank, k.block.index()) {
            (0, 1) => k.send(1, k.a, ()).and_then(|()| k.signal(0, 1)),
            (0, _) => k.wait(1, k.right.into()).and_then(|()| k.signal(1, 0)),
            _ => receive(k, 1),
        }
    });
}

#[test]
fn a_signal_covers_the_puts_of_earlier_launches() {
    pair(Shape { launches: 2, ..TWO }, &[ARRIVAL], |k| {
        match (k.rank, k.launch == usize::from(k.right)) {
            (0, true) => k.signal(1, 0),
            (0, false) => k.send(1, k.a, ()),
            _ => receive(k, 1),
        }
    });
}

#[test]
fn only_the_group_that_waits_sees_the_put() {
    pair(TWO, &[ARRIVAL], |k| {
        if k.rank == 0 {
            return k.send(1, k.a, k.signals[0].add(1));
        }
        if k.warp() == 0 {
            k.gin.wait(k.block.warp(), k.signals[0], 1)?;
        }
        if k.right {
            k.block.sync();
        }
        read(k.block, k.a.local())
    });
}

#[test]
fn each_cell_of_a_window_is_its_own_signal() {
    pair(TWO, &[ARRIVAL], |k| {
        if k.rank == 0 {
            k.send(1, k.b, k.cells.signal(0).add(1))?;
            return k.send(1, k.a, k.cells.signal(1).add(1));
        }
        k.gin.wait(k.block, k.cells.signal(k.right.into()), 1)?;
        read(k.block, k.a.local())
    });
}

#[test]
fn a_read_of_a_signal_serves_only_its_own_thread() {
    pair(TWO, &[ARRIVAL], |k| {
        if k.rank == 0 {
            return k.send(1, k.a, k.signals[0].add(1));
        }
        if k.block.is_leader() {
            k.comm.wait_until("polling", || (k.gin.peek(k.signals[0]) == 1).then_some(()))?;
        }
        if k.right {
            k.block.sync();
        }
        read(k.block, k.a.local())
    });
}

#[test]
fn the_bits_of_a_signal_can_tell_its_senders_apart() {
    pair(THREE, &[ARRIVAL], |k| match (k.rank, k.place()) {
        (0, _) => k.send(1, k.a, k.signals[0].add(1)),
        (2, _) => k.send(1, k.b, k.signals[0].add(2)),
        (_, (0, 0)) if k.right => {
            k.comm.wait_until("polling", || (k.gin.peek(k.signals[0]) & 1 == 1).then_some(()))?;
            read(k.thread(), k.a.local())
        }
        (_, (0, 0)) => read(k.thread(), k.a.local()),
        _ => Ok(()),
    });
}

#[test]
fn a_shadow_must_expect_each_add() {
    pair(TWO, &[ARRIVAL], |k| {
        if k.rank == 0 {
            k.send(1, k.b, k.signals[0].add(1))?;
            return k.send(1, k.a, k.signals[0].add(1));
        }
        if k.block.is_leader() {
            k.gin.expect(k.signals[0], 1 + u64::from(k.right));
        }
        k.gin.wait_shadow(k.block, k.signals[0])?;
        read(k.block, k.a.local())
    });
}

#[test]
fn a_wait_that_has_given_up_shows_nothing() {
    pair(TWO, &[ARRIVAL], |k| {
        if k.rank == 0 {
            return k.send(1, k.a, k.signals[0].add(1));
        }
        let hasty = k.comm.with_timeout(Duration::from_millis(2)).gin(0)?;
        match hasty.try_wait_for(k.block, k.peer(0), k.signals[0], 2)? || !k.right {
            true => read(k.block, k.a.local()),
            false => Ok(()),
        }
    });
}

#[test]
fn an_acknowledgement_must_follow_the_loads() {
    pair(TWO, &[RANKS, "a load: rank 1"], |k| {
        if k.rank == 0 {
            k.send(1, k.a, k.signals[0].add(1))?;
            k.wait(0, 1)?;
            return k.send(1, k.a, ());
        }
        k.wait(0, 1)?;
        if !k.right {
            k.signal(0, 0)?;
        }
        read(k.block, k.a.local())?;
        if k.right { k.signal(0, 0) } else { Ok(()) }
    });
}

#[test]
fn a_long_pipeline_needs_credits_for_all_its_slots() {
    // There are more adds than a signal remembers.
    pair(Shape { routes: &[], ..TWO }, &["a put writes: rank 0", "element 3 of"], |k| {
        for round in 0..400 {
            let slot = k.a.at(round as usize % 4);
            if k.rank == 0 {
                let ahead = if k.right || round != 351 { 3 } else { 4 };
                k.wait(1, u64::saturating_sub(round, ahead))?;
                k.send(1, slot, k.signals[0].add(1))?;
            } else {
                k.wait(0, round + 1)?;
                read(k.block, slot.local())?;
                k.signal(0, 1)?;
            }
        }
        Ok(())
    });
}

#[test]
fn no_add_may_be_in_flight_during_a_reset() {
    pair(TWO, &["a race on a signal", "no add or set may be in flight"], |k| {
        k.signal(1 - k.rank, 0)?;
        k.wait(0, k.right.into())?;
        k.gin.reset(k.signals[0]);
        Ok(())
    });
}

#[test]
fn a_barrier_must_lie_between_a_reset_and_the_next_add() {
    pair(TWO, &["a race on a signal", "a reset", "an add"], |k| {
        k.gin.reset(k.signals[0]);
        if k.right {
            k.barrier()?;
        }
        k.signal(1 - k.rank, 0)
    });
}
