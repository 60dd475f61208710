//! Rules 3 and 4: what a flush and a counter's tick show.

use warpwire_device::prelude::*;

use super::program::{Shape, TWO, pair, read, write};
use super::{ARRIVAL, RESULT, SOURCE};

#[test]
fn a_source_can_be_reused_after_a_flush() {
    pair(TWO, &[SOURCE, "of the buffer that was made at tests/suite/races/program.rs"], |k| {
        k.send(1 - k.rank, k.a, ())?;
        if k.right {
            k.gin.flush(k.block)?;
        }
        write(k.block, k.buffer)
    });
}

#[test]
fn a_source_can_be_reused_once_its_put_is_known_to_have_arrived() {
    pair(TWO, &[SOURCE], |k| {
        k.send(1 - k.rank, k.a, ())?;
        k.barrier()?;
        if k.right {
            k.barrier()?;
        }
        write(k.block, k.buffer)
    });
}

#[test]
fn a_flush_covers_no_other_context() {
    pair(TWO, &[SOURCE, "flush of context 0"], |k| {
        k.send(1 - k.rank, k.a, ())?;
        if k.right { k.gin } else { k.other }.flush(k.block)?;
        write(k.block, k.buffer)
    });
}

#[test]
fn a_result_can_be_read_after_a_flush() {
    pair(TWO, &[RESULT], |k| {
        k.gin.get(k.block, k.peer(1 - k.rank), k.b, k.a)?;
        if k.right { k.gin.flush(k.block) } else { k.barrier() }?;
        read(k.block, k.b.local())
    });
}

#[test]
fn a_flush_is_no_delivery() {
    pair(TWO, &[ARRIVAL], |k| {
        k.send(1 - k.rank, k.a, ())?;
        k.gin.flush(k.block)?;
        let barrier = k.comm.barrier(k.block, k.comm.world(), 0)?;
        barrier.contexts(0..k.right.into()).sync()?;
        read(k.block, k.a.local())
    });
}

#[test]
fn a_ticket_covers_no_later_put() {
    pair(TWO, &[SOURCE], |k| {
        let early = k.gin.flush_async(k.block);
        k.send(1 - k.rank, k.a, ())?;
        let late = k.gin.flush_async(k.block);
        k.gin.wait_flushed(k.block, if k.right { late } else { early })?;
        write(k.block, k.buffer)
    });
}

#[test]
fn a_ticket_shows_nothing_until_it_is_tested() {
    pair(TWO, &[RESULT], |k| {
        k.gin.get(k.block, k.peer(1 - k.rank), k.b, k.a)?;
        let ticket = k.gin.flush_async(k.block);
        while k.right && !k.gin.is_flushed(k.block, ticket)? {}
        read(k.block, k.b.local())
    });
}

#[test]
fn a_flush_covers_no_put_of_an_unsynchronised_warp() {
    pair(TWO, &[SOURCE], |k| {
        if k.warp() == 1 {
            k.gin.put(k.block.warp(), k.peer(1 - k.rank), k.a, k.buffer, ())?;
        }
        if k.warp() == usize::from(k.right) {
            k.gin.flush(k.block.warp())?;
        }
        k.block.sync();
        write(k.block, k.buffer)
    });
}

#[test]
fn a_signal_does_not_say_that_a_get_is_over() {
    pair(TWO, &["a get may read its source until a flush"], |k| {
        k.gin.get(k.block, k.peer(1 - k.rank), k.b, k.a)?;
        if k.right {
            k.gin.flush(k.block)?;
        }
        k.signal(1 - k.rank, 0)?;
        k.wait(0, 1)?;
        write(k.block, k.a.local())
    });
}

#[test]
fn the_end_of_a_kernel_is_no_flush() {
    pair(Shape { launches: 2, ..TWO }, &[SOURCE], |k| {
        if k.launch == 1 {
            return write(k.block, k.buffer);
        }
        k.send(1 - k.rank, k.a, ())?;
        if k.right { k.gin.flush(k.block) } else { Ok(()) }
    });
}

#[test]
fn a_source_can_be_reused_after_its_tick() {
    pair(TWO, &[SOURCE], |k| {
        k.send(1 - k.rank, k.a, k.counter.tick())?;
        k.gin.wait(k.block, k.counter, k.right.into())?;
        write(k.block, k.buffer)
    });
}

#[test]
fn a_tick_frees_no_earlier_source() {
    pair(TWO, &[SOURCE], |k| {
        k.send(1 - k.rank, k.a.slice(..8), (None, k.right.then(|| k.counter.tick())))?;
        k.gin.put(k.block, k.peer(1 - k.rank), k.a.slice(8..), k.b.slice(8..), k.counter.tick())?;
        k.gin.wait(k.block, k.counter, 1 + u64::from(k.right))?;
        write(k.block, k.buffer)
    });
}

#[test]
fn ticks_come_in_any_order() {
    pair(TWO, &[SOURCE], |k| {
        k.send(1 - k.rank, k.a.slice(..8), k.counter.tick())?;
        k.gin.put(k.block, k.peer(1 - k.rank), k.a.slice(8..), k.b.slice(8..), k.counter.tick())?;
        k.gin.wait(k.block, k.counter, 1 + u64::from(k.right))?;
        write(k.block, k.buffer)
    });
}

#[test]
fn a_tick_is_no_delivery() {
    pair(TWO, &[ARRIVAL], |k| {
        k.send(1 - k.rank, k.a, k.counter.tick())?;
        k.gin.wait(k.block, k.counter, 1)?;
        if k.right { k.gin } else { k.other }.signal(
            k.block,
            k.peer(1 - k.rank),
            k.signals[0].add(1),
        )?;
        k.wait(0, 1)?;
        read(k.block, k.a.local())
    });
}
