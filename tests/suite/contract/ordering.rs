//! What a signal, a flush and a counter tick each promise.

use warpwire::Requirements;
use warpwire_suite::ordering;
use warpwire_suite::support::THREADS;

use crate::common::{assert_same, job, patterned};

const LEN: usize = 5000;

#[test]
fn a_signal_implies_the_earlier_puts_and_signals_of_its_context() {
    const ROUNDS: usize = 30;
    job(3, |rank| {
        let (outbox, inbox) = (rank.window("outbox", LEN)?, rank.window("inbox", LEN)?);
        for context in [0, 2] {
            let (seen, counts) = (rank.buffer(ROUNDS * LEN)?, rank.buffer(ROUNDS)?);
            let devcomm = rank.devcomm(Requirements::new().contexts(3).signals(2).barriers(1))?;
            let call = ordering::signal_after_puts(context, &outbox, &inbox, &seen, &counts);
            rank.launch(&devcomm, call)?;
            let (seen, counts) = (rank.read(&seen)?, rank.read(&counts)?);
            for (round, seen) in seen.chunks(LEN).enumerate() {
                assert_same(seen, &patterned(rank.previous(), round, LEN), (context, round));
                assert_eq!(counts[round] as usize, (round + 1) * THREADS / 32);
            }
        }
        Ok(())
    });
}

#[test]
fn a_source_can_be_overwritten_after_a_flush() {
    job(2, |rank| {
        let (outbox, inbox) = (rank.window("outbox", LEN)?, rank.window("inbox", 40 * LEN)?);
        let devcomm = rank.devcomm(Requirements::new().signals(1))?;
        rank.launch(&devcomm, ordering::reuse_after_flush(&outbox, &inbox))?;
        assert_same(&rank.read(&inbox.local())?, &patterned(rank.previous(), 0, 40 * LEN), ());
        Ok(())
    });
}

#[test]
fn a_source_can_be_overwritten_after_its_tick_and_ticks_stay_with_the_sender() {
    job(2, |rank| {
        let rows = [41, 6];
        let (outbox, inbox) = (rank.window("outbox", 2 * LEN)?, rank.window("inbox", 41 * LEN)?);
        let ticks = rank.buffer(1)?;
        let devcomm = rank.devcomm(Requirements::new().signals(1).counters(2))?;
        rank.launch(
            &devcomm,
            ordering::reuse_after_tick(rows[rank.rank()], &outbox, &inbox, &ticks),
        )?;
        let mut expected = patterned(rank.previous(), 0, rows[rank.previous()] * LEN);
        expected.resize(inbox.len(), 0);
        assert_same(&rank.read(&inbox.local())?, &expected, ());
        assert_eq!(rank.read(&ticks)?[0], [[21, 20], [3, 3]][rank.rank()]);
        Ok(())
    });
}
