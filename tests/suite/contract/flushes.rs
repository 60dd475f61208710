//! A flush frees sources and completes gets, whether it is made at once or through a ticket.

use warpwire::Requirements;
use warpwire_suite::script::op;
use warpwire_suite::teams::WORLD;

use crate::common::{assert_same, job, random_bytes};
use crate::script::{
    Player, SHARED_BYTES, barrier, fill, filling, flush, get, observe, put, step, transfer,
};

#[test]
fn a_ticket_can_be_polled_or_awaited_and_remembers_its_context() {
    const LEN: usize = 20_001;
    const ROUNDS: usize = 6;
    // A window has a source that is reused, one that is not, and rows for puts and for gets.
    let [puts, gets, end] = [2, 2 + ROUNDS, 2 + 2 * ROUNDS].map(|rows| rows * LEN);
    job(2, |rank| {
        let (me, peer) = (rank.rank(), rank.next());
        let player = Player::with(rank, end, Requirements::new().contexts(2))?;
        let mut steps = vec![fill(LEN, LEN, 100 + me), barrier(WORLD, 0..0)];
        for round in 0..ROUNDS {
            let at = round * LEN;
            steps.extend([
                fill(0, LEN, 2 * round + me),
                put(peer, puts + at, 0, LEN).on(1),
                get(peer, gets + at, LEN, LEN).on(1),
                step(op::TAKE_TICKET).on(1),
                step([op::POLL_TICKET, op::AWAIT_TICKET][round % 2]).on(round / 3),
                observe(at, gets + at, LEN),
            ]);
        }
        steps.extend([step(op::POLL_TICKET), barrier(WORLD, 0..2)]);
        player.play(&steps)?;
        let sent: Vec<_> = (0..ROUNDS).flat_map(|round| filling(2 * round + peer, LEN)).collect();
        assert_same(&player.held(puts..gets)?, &sent, "puts");
        assert_same(
            &player.seen(0..ROUNDS * LEN)?,
            &filling(100 + peer, LEN).repeat(ROUNDS),
            "gets",
        );
        Ok(())
    });
}

#[test]
fn a_flush_waits_for_a_backlog_although_later_puts_to_others_have_overtaken_it() {
    // More than a socket takes at once.
    const LONG: usize = 6 << 20;
    const SHORT: usize = 100;
    let original = random_bytes(0, LONG);
    job(3, |rank| {
        let player = Player::with(rank, LONG, Requirements::new().queue_depth(4))?;
        let mut steps = Vec::new();
        if rank.rank() == 0 {
            rank.stream.write(&player.memory.local(), &original)?;
            steps.push(put(2, 0, 0, LONG));
            steps.extend((0..8).map(|part| put(1, part * SHORT, part * SHORT, SHORT)));
            steps.extend([flush(), fill(LONG - 4096, 4096, 1), fill(0, 4096, 1)]);
        }
        steps.push(barrier(WORLD, 0..1));
        player.play(&steps)?;
        let len = [0, 8 * SHORT, LONG][rank.rank()];
        assert_same(&player.held(0..len)?, &original[..len], rank.rank());
        Ok(())
    });
}

#[test]
fn long_and_unaligned_gets_are_exact_in_a_window_a_buffer_and_shared_memory() {
    // Staging takes at most 256 KiB at a time, and with many contexts 2 KiB.
    const PIECE: usize = 256 << 10;
    const HALF: usize = 5 * PIECE;
    job(2, |rank| {
        let (mine, theirs) = (random_bytes(rank.rank(), HALF), random_bytes(rank.next(), HALF));
        for (contexts, piece) in [(1, PIECE), (1024, 2048)] {
            let player = Player::with(rank, 2 * HALF, Requirements::new().contexts(contexts))?;
            rank.stream.write(&player.memory.local().slice(..HALF)?, &mine)?;
            let (mut held, mut seen) = (vec![0; HALF], vec![0; 2 * HALF]);
            let (mut steps, mut to) = (vec![barrier(WORLD, 0..0)], 3);
            for (from, len) in
                [(1, 0), (7, 1), (2, 9), (0, piece), (5, piece + 1), (11, 2 * piece + 77)]
            {
                steps.push(get(rank.next(), HALF + to, from, len));
                steps.push(transfer(op::GET_TO_BUFFER, rank.next(), to, from, len));
                held[to..to + len].copy_from_slice(&theirs[from..from + len]);
                seen[to..to + len].copy_from_slice(&theirs[from..from + len]);
                to += len + 5;
            }
            steps.push(transfer(op::GET_TO_SHARED, rank.next(), HALF, 6, SHARED_BYTES));
            seen[HALF..][..SHARED_BYTES].copy_from_slice(&theirs[6..][..SHARED_BYTES]);
            steps.extend([flush(), barrier(WORLD, 0..0)]);
            player.play(&steps)?;
            assert_same(&player.held(HALF..2 * HALF)?, &held, ("views", contexts));
            assert_same(&player.seen(0..2 * HALF)?, &seen, ("spans", contexts));
        }
        Ok(())
    });
}
