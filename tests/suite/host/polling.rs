//! Looking and waiting for signals from the host.

use std::time::Duration;

use warpwire::WaitOutcome::{PeerGone, Signal, TimedOut};
use warpwire::{ErrorKind, Rma};

use super::HANG_GUARD;
use crate::common::{Setup, assert_error, assert_same, layer_job, patterned};

#[test]
fn a_wait_for_any_consumes_what_has_come_and_a_timeout_nothing() {
    const LEN: usize = 50_000;
    layer_job(2, |rank| {
        let (rma, stream, peer) = (Rma::new(rank)?, &rank.stream, rank.next());
        let (inbox, signals) = (rank.window::<u32>("inbox", LEN)?, [(peer, 0), (peer, 5)]);
        let message = rank.buffer_from(&patterned(rank.rank(), 0, LEN))?;
        assert_eq!(rma.wait_any(&signals, 1, Duration::from_millis(3))?, TimedOut);
        rank.barrier()?;

        rma.put_signal(stream, peer, &inbox, &message, 5)?;
        assert_eq!(rma.wait_any(&signals, 1, HANG_GUARD)?, Signal(1));
        assert_same(&rank.read(&inbox.local())?, &patterned(peer, 0, LEN), ());
        rank.barrier()?;

        [0, 0, 0, 5, 5, 5, 1]
            .into_iter()
            .try_for_each(|signal| rma.signal(stream, peer, signal))?;
        assert_eq!(rma.wait_any(&[(peer, 1)], 1, HANG_GUARD)?, Signal(0));
        assert_eq!(rma.wait_any(&signals, 4, Duration::ZERO)?, TimedOut);
        assert_eq!((rma.poll_signal(peer, 0)?, rma.poll_signal(peer, 5)?), (3, 3));
        // They take turns.
        let first = rma.wait_any(&signals, 1, Duration::ZERO)?;
        assert_ne!(rma.wait_any(&signals, 1, Duration::ZERO)?, first);
        rma.wait_signal(stream, [peer], 0, 1)?;
        stream.synchronize()?;
        assert_eq!(rma.wait_any(&signals, 2, Duration::ZERO)?, Signal(1));
        assert_eq!((rma.poll_signal(peer, 0)?, rma.poll_signal(peer, 5)?), (1, 0));
        rank.barrier()
    });
}

#[test]
fn a_wait_on_a_stream_comes_first_and_holds_up_no_poll() {
    Setup::mapped().run(1, |rank| {
        let (rma, stream, other) = (Rma::new(rank)?, &rank.stream, rank.stream()?);
        rma.signal(stream, 0, 0)?;
        stream.synchronize()?;
        // The second wait has yet to start, and owns the signal that has come.
        rma.wait_signal(&other, [0], 1, 1)?;
        rma.wait_signal(&other, [0], 0, 1)?;
        assert_eq!(rma.wait_any(&[(0, 0), (0, 1)], 1, Duration::ZERO)?, TimedOut);
        rma.signal(stream, 0, 1)?;
        other.synchronize()?;
        assert_eq!(rma.poll_signal(0, 0)?, 0);

        let refused = |signals, count, words| {
            assert_error(rma.wait_any(signals, count, HANG_GUARD), ErrorKind::Invalid, &[words]);
        };
        refused(&[], 1, "at least one signal");
        refused(&[(0, 0)], 0, "a count of at least 1");
        refused(&[(1, 0)], 1, "peer 1 is out of range");
        refused(&[(0, 8)], 1, "signal 8 is out of range");
        rma.abort("it is done");
        assert_error(rma.wait_any(&[(0, 0)], 1, HANG_GUARD), ErrorKind::Aborted, &["it is done"]);
        Ok(())
    });
}

#[test]
fn a_peer_that_has_left_is_reported_after_its_last_signal() {
    layer_job(2, |rank| {
        let rma = Rma::new(rank)?;
        if rank.rank() == 1 {
            rma.signal(&rank.stream, 0, 0)?;
            return rank.stream.synchronize();
        }
        let signals = [(0, 0), (1, 0)];
        assert_eq!(rma.wait_any(&signals, 1, HANG_GUARD)?, Signal(1));
        assert_eq!(rma.wait_any(&signals, 1, HANG_GUARD)?, PeerGone(1));
        rma.signal(&rank.stream, 0, 0)?;
        assert_eq!(rma.wait_any(&signals[..1], 1, HANG_GUARD)?, Signal(0));
        Ok(())
    });
}
