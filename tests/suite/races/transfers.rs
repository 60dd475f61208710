//! Rules 1 and 7: puts and gets are unordered, and the edge cases are like any other.

use warpwire_device::prelude::*;

use super::program::{MAPPED, THREE, TWO, pair, read, write};
use super::{ARRIVAL, RANKS, RESULT, SOURCE, THREADS};

#[test]
fn a_put_sends_only_what_its_own_group_has_stored() {
    pair(TWO, &[THREADS, "a store", "a put reads"], |k| {
        if k.warp() == 1 {
            write(k.block.warp(), k.buffer)?;
        }
        if k.right {
            k.block.sync();
        }
        match (k.rank, k.warp()) {
            (0, 0) => k.gin.put(k.block.warp(), k.peer(1), k.a, k.buffer, ()),
            _ => Ok(()),
        }
    });
}

#[test]
fn two_puts_of_one_sender_are_unordered() {
    pair(TWO, &[ARRIVAL, "elements 0..64 of window \"a\" on rank 1"], |k| {
        if k.rank == 1 {
            return k.wait(0, 1).and_then(|()| k.signal(0, 0));
        }
        k.send(1, k.a, k.signals[0].add(1))?;
        if k.right { k.wait(0, 1) } else { k.gin.flush(k.block) }?;
        k.send(1, k.a, ())
    });
}

#[test]
fn two_senders_must_not_share_a_byte() {
    pair(THREE, &[RANKS, "element 2 of window \"a\" on rank 2"], |k| {
        let [to, from] = [k.a.cast::<u8>().unwrap(), k.b.cast().unwrap()];
        let bytes = match k.rank {
            0 => 1..if k.right { 9 } else { 10 },
            1 => 9..200,
            _ => return Ok(()),
        };
        k.gin.put(k.block, k.peer(2), to.slice(bytes.clone()), from.slice(bytes), ())
    });
}

#[test]
fn a_get_does_not_follow_a_put() {
    pair(TWO, &[ARRIVAL, "a get reads"], |k| {
        if k.rank == 0 {
            k.send(1, k.a, ())?;
            k.gin.flush(k.block)?;
        }
        if k.right {
            k.barrier()?;
            k.barrier()?;
        }
        if k.rank == 0 {
            k.gin.get(k.block, k.peer(1), k.b, k.a)?;
        }
        k.gin.flush(k.block)
    });
}

#[test]
fn two_gets_into_one_place_are_unordered() {
    pair(TWO, &[RESULT], |k| {
        k.gin.get(k.block, k.peer(1 - k.rank), k.buffer, k.a)?;
        if k.right {
            k.gin.flush(k.block)?;
        }
        k.gin.get(k.block, k.peer(1 - k.rank), k.buffer, k.b)?;
        k.gin.flush(k.block)
    });
}

#[test]
fn a_get_must_follow_the_owners_stores() {
    pair(TWO, &[RANKS, "a get reads", "a store"], |k| {
        write(k.block, k.a.local())?;
        if k.right {
            k.barrier()?;
        }
        k.gin.get(k.block, k.peer(1 - k.rank), k.b, k.a)?;
        k.gin.flush(k.block)
    });
}

#[test]
fn a_put_must_follow_the_owners_loads() {
    pair(TWO, &[RANKS, "a put writes", "a load"], |k| {
        read(k.block, k.a.local())?;
        if k.right {
            k.barrier()?;
        }
        k.send(1 - k.rank, k.a, ())
    });
}

#[test]
fn a_get_must_not_overwrite_the_source_of_a_put() {
    pair(TWO, &[SOURCE, "a get writes"], |k| {
        k.send(1 - k.rank, k.a, ())?;
        if k.right {
            k.gin.flush(k.block)?;
        }
        k.gin.get(k.block, k.peer(1 - k.rank), k.buffer, k.b)?;
        k.gin.flush(k.block)
    });
}

#[test]
fn a_put_does_not_follow_the_get_of_its_source() {
    pair(TWO, &[RESULT, "a put reads"], |k| {
        k.gin.get(k.block, k.peer(1 - k.rank), k.buffer, k.b)?;
        if k.right {
            k.gin.flush(k.block)?;
        }
        k.send(1 - k.rank, k.a, ())
    });
}

#[test]
fn a_put_to_oneself_has_to_be_waited_for() {
    pair(TWO, &[ARRIVAL], |k| {
        k.send(k.rank, k.a, k.signals[0].add(1))?;
        if k.right { k.wait(0, 1) } else { k.gin.flush(k.block) }?;
        read(k.block, k.a.local())
    });
}

#[test]
fn a_put_to_oneself_can_overlap_only_exactly() {
    pair(TWO, &["a put reads", "a put writes"], |k| {
        let start = usize::from(!k.right);
        k.gin.put(k.block, k.peer(k.rank), k.a.slice(start..start + 8), k.a.slice(..8), ())
    });
}

#[test]
fn a_put_of_no_bytes_still_signals() {
    pair(TWO, &[ARRIVAL], |k| {
        if k.rank == 1 {
            return k.wait(0, 1).and_then(|()| read(k.block, k.a.local()));
        }
        k.send(1, k.a, ())?;
        let add = k.signals[0].add(1);
        k.send(1, k.a.slice(..0), if k.right { add } else { add.weak() })
    });
}

#[test]
fn a_value_can_be_polled_only_atomically() {
    pair(TWO, &[ARRIVAL, "a load"], |k| match (k.rank, k.place()) {
        (0, _) => k.gin.put_value(k.block, k.peer(1), k.a.at(0), 5, ()),
        (1, (0, 0)) if k.right => {
            k.poll(k.a.local().atomic(0, Scope::System), 5, Ordering::Relaxed)?;
            read(k.thread(), k.a.local())
        }
        (1, (0, 0)) => k.comm.wait_until("polling", || (k.a.local().load(0) == 5).then_some(())),
        _ => Ok(()),
    });
}

#[test]
fn a_value_covers_no_put() {
    pair(TWO, &[ARRIVAL, "window \"b\""], |k| {
        if k.rank == 0 {
            k.send(1, k.b, ())?;
            return k.gin.put_value(k.block, k.peer(1), k.a.at(0), 5, k.signals[0].add(1));
        }
        k.poll(k.a.local().atomic(0, Scope::System), 5, Ordering::Acquire)?;
        if k.right {
            k.wait(0, 1)?;
        }
        read(k.block, k.b.local())
    });
}

#[test]
fn a_second_value_must_wait_until_the_first_is_seen() {
    pair(TWO, &["element 0 of window \"a\" on rank 1"], |k| {
        let (word, put) = (k.a.local().atomic(0, Scope::System), |rank, value| {
            k.gin.put_value(k.thread(), k.peer(rank), k.a.at(0), value, ())
        });
        match (k.rank, k.place()) {
            (0, (0, 0)) => {
                put(1, 1)?;
                if k.right {
                    k.poll(word, 1, Ordering::Relaxed)?;
                }
                put(1, 2)
            }
            (1, (0, 0)) if k.right => k.poll(word, 1, Ordering::Relaxed).and_then(|()| put(0, 1)),
            _ => Ok(()),
        }
    });
}

#[test]
fn a_value_is_not_atomic_with_an_update() {
    pair(TWO, &[ARRIVAL, "an atomic of `Scope::System` writes"], |k| {
        if k.rank == 0 {
            return k.gin.put_value(k.block, k.peer(1), k.a.at(0), 5, k.signals[0].add(1));
        }
        if k.right {
            k.wait(0, 1)?;
        }
        k.a.local().atomic(0, Scope::System).add(1, Ordering::Relaxed);
        Ok(())
    });
}

#[test]
fn a_store_to_a_peer_needs_a_signal() {
    pair(MAPPED, &[RANKS, "a store", "a load"], |k| {
        if k.rank == 1 {
            return k.wait(0, 1).and_then(|()| read(k.block, k.a.local()));
        }
        if !k.right {
            k.signal(1, 0)?;
        }
        write(k.block, k.a.on(k.peer(1)).unwrap())?;
        if k.right { k.signal(1, 0) } else { Ok(()) }
    });
}

#[test]
fn a_reduction_must_follow_its_members_stores() {
    pair(TWO, &[RANKS], |k| {
        write(k.block, k.a.local())?;
        if k.right {
            k.barrier()?;
        }
        k.gin.reduce(k.block, k.comm.world(), warpwire_device::Reduction::Sum, k.buffer, k.a, k.b)
    });
}
