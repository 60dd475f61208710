//! One-sided calls in stream order.

use warpwire::{ErrorKind, Result, Rma};

use crate::common::{
    Rank, SHORT, assert_error, assert_same, layer_job, on_gpu, patterned, random_bytes,
};

#[test]
fn puts_and_gets_are_exact_from_buffers_and_windows() {
    // The longest takes several blocks, and its signal a launch of its own.
    const LENS: [usize; 4] = [0, 5, 60_001, 150_003];
    const ROOM: usize = 150_100;
    layer_job(3, |rank| {
        let (rma, stream, me) = (Rma::new(rank)?, &rank.stream, rank.rank());
        let (source, inbox) = (rank.window::<u8>("source", ROOM)?, rank.window("inbox", ROOM)?);
        let (buffer, data) = (rank.buffer(ROOM)?, |rank| random_bytes(rank, ROOM));
        stream.write(&source.local(), &data(me))?;
        let framed =
            |rank, len| [&[0; 3], &data(rank)[1..][..len], &vec![0; ROOM - 3 - len]].concat();
        for (len, in_window) in LENS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
            let (to, from) = (inbox.slice(3..3 + len)?, source.slice(1..1 + len)?);
            let clear = || {
                stream.write(&inbox.local(), &vec![0; ROOM])?;
                stream.write(&buffer, &vec![0; ROOM])?;
                rma.barrier(stream)
            };
            clear()?;
            match in_window {
                true => rma.put_signal(stream, rank.next(), &to, &from, 7)?,
                false => rma.put_signal(stream, rank.next(), &to, &from.local(), 7)?,
            }
            rma.wait_signal(stream, [rank.previous()], 7, 1)?;
            let case = (len, in_window);
            assert_same(&rank.read(&inbox.local())?, &framed(rank.previous(), len), ("put", case));
            clear()?;
            match in_window {
                true => rma.get(stream, rank.next(), &to, &from)?,
                false => rma.get(stream, rank.next(), &buffer.slice(3..3 + len)?, &from)?,
            }
            let got = rank.read(&if in_window { inbox.local() } else { buffer.clone() })?;
            assert_same(&got, &framed(rank.next(), len), ("get", case));
        }
        rank.barrier()
    });
}

#[test]
fn a_signal_or_barrier_covers_earlier_puts_whose_source_was_reused() {
    const LEN: usize = 5000;
    layer_job(3, |rank| {
        let (rma, stream, me) = (Rma::new(rank)?, &rank.stream, rank.rank());
        let (inbox, outbox) = (rank.window::<u32>("inbox", 3 * LEN)?, rank.window("outbox", LEN)?);
        let (mine, junk) = (inbox.slice(me * LEN..(me + 1) * LEN)?, rank.buffer(LEN)?);
        for round in 0..2 {
            stream.write(&outbox.local(), &patterned(me, round, LEN))?;
            rma.barrier(stream)?;
            (0..3).try_for_each(|peer| rma.put(stream, peer, &mine, &outbox))?;
            stream.copy(&outbox.local(), &junk)?;
            if round == 0 {
                (0..3).try_for_each(|peer| rma.signal(stream, peer, 0))?;
                rma.wait_signal(stream, [2, 0], 0, 1)?;
                rma.wait_signal(stream, 1..2, 0, 1)?;
            } else {
                rma.barrier(stream)?;
            }
            let expected = [0, 1, 2].map(|sender| patterned(sender, round, LEN)).concat();
            assert_same(&rank.read(&inbox.local())?, &expected, round);
        }
        Ok(())
    });
}

/// Each replay hands the data to the next rank, which rotates it. So a stale or missing element
/// in any replay stays wrong to the end.
fn replay_ring(rank: &Rank, batches: usize, each: usize) -> Result<()> {
    const LEN: usize = 1009;
    let (rma, stream) = (Rma::new(rank)?, &rank.stream);
    let (inbox, data) =
        (rank.window("inbox", LEN)?, rank.buffer_from(&patterned(rank.rank(), 0, LEN))?);
    let step = || {
        rma.put_signal(stream, rank.next(), &inbox, &data, 0)?;
        rma.wait_signal(stream, [rank.previous()], 0, 1)?;
        stream.copy(&data.slice(..LEN - 1)?, &inbox.local().slice(1..)?)?;
        stream.copy(&data.slice(LEN - 1..)?, &inbox.local().slice(..1)?)?;
        rma.signal(stream, rank.previous(), 1)?;
        rma.wait_signal(stream, [rank.next()], 1, 1)
    };
    let graph = stream.capture(step)?;
    // The driver holds a first replay up while another thread's stream is full.
    stream.replay(&graph).and_then(|()| rank.barrier())?;
    for batch in 1..=batches {
        (0..each).try_for_each(|_| stream.replay(&graph))?;
        step()?;
        let (steps, size) = (1 + batch * (each + 1), rank.size());
        let mut expected = patterned((rank.rank() + size - steps % size) % size, 0, LEN);
        expected.rotate_left(steps % LEN);
        assert_same(&rank.read(&data)?, &expected, steps);
    }
    Ok(())
}

#[test]
fn a_graph_replays_any_number_of_times_and_between_ordinary_calls() {
    layer_job(3, |rank| match on_gpu() && !rank.in_chaos() {
        true => replay_ring(rank, 100, 100),
        false => replay_ring(rank, 2, 6),
    });
}

#[test]
fn no_call_waits_on_the_host() {
    layer_job(2, |rank| {
        let (rma, stream, peer) = (Rma::new(rank)?, &rank.stream, rank.next());
        let (window, buffer) = (rank.window::<u32>("window", 2)?, rank.buffer_from(&[9])?);
        if rank.rank() == 0 {
            // The signal is sent only after all these calls have returned.
            rma.wait_signal(stream, [peer], 0, 1)?;
            rma.put_signal(stream, peer, &window.slice(..1)?, &buffer, 0)?;
            rma.get(stream, peer, &buffer, &window.slice(1..)?)?;
            rma.barrier(stream)?;
        }
        rank.barrier()?;
        if rank.rank() == 1 {
            stream.write(&window.local(), &[1, 2])?;
            rma.signal(stream, peer, 0)?;
            rma.barrier(stream)?;
        }
        let seen = (rank.read(&window.local())?, rank.read(&buffer)?);
        assert_eq!(seen, [(vec![0, 0], vec![2]), (vec![9, 2], vec![9])][rank.rank()]);
        Ok(())
    });
}

#[test]
fn a_wait_takes_only_its_own_senders_signals_and_has_a_deadline() {
    layer_job(3, |rank| {
        let (patient, hasty) = (Rma::new(rank)?, Rma::builder().timeout(SHORT).build(rank)?);
        let (stream, sent) = (&rank.stream, [&[][..], &[2, 2, 3, 3], &[2, 2, 2]][rank.rank()]);
        sent.iter().try_for_each(|&signal| hasty.signal(stream, 0, signal))?;
        stream.synchronize()?;
        // It returns only once every signal has landed.
        warpwire::WindowSet::new().keep_all(rank).suspend()?;
        if rank.rank() == 0 {
            hasty.wait_signal(stream, [1, 2], 2, 1)?;
            hasty.wait_signal(stream, [1], 2, 2)?;
            let words = "waiting for signal 2 from rank 1: 1 of 2 came";
            assert_error(stream.synchronize(), ErrorKind::Timeout, &[words]);
            assert_error(hasty.signal(stream, 1, 0), ErrorKind::Timeout, &[words]);
            assert_error(hasty.check(), ErrorKind::Timeout, &[words]);
        }
        patient.barrier(stream)?;
        stream.synchronize()?;
        if rank.rank() == 1 {
            patient.wait_signal(stream, [0], 0, 1)?;
        }
        rank.barrier()?;
        match rank.rank() {
            0 => patient.abort("the user has had enough"),
            1 => assert_error(stream.synchronize(), ErrorKind::PeerFailed, &["had enough"]),
            _ => {}
        }
        rank.barrier()
    });
}

#[test]
fn bad_calls_are_refused_and_poison_nothing() {
    layer_job(2, |rank| {
        let (rma, stream) = (Rma::builder().signals(2).build(rank)?, &rank.stream);
        let (window, short) = (rank.window::<u32>("window", 4)?, rank.buffer(3)?);
        for (outcome, words) in [
            (rma.put(stream, 2, &window, &window), "peer 2 is out of range: the job has 2 ranks"),
            (rma.put(stream, 0, &window, &short), "a put's source has 3 elements and its target 4"),
            (rma.get(stream, 0, &short, &window), "a get's source has 4 elements and its target 3"),
            (rma.put_signal(stream, 0, &window, &window, 2), "signal 2 is out of range"),
            (rma.signal(stream, 0, usize::MAX), "the Rma has 2"),
            (rma.wait_signal(stream, 0..usize::MAX, 0, 1), "peer 2 is out of range"),
            (rma.wait_signal(stream, [1, 0, 1], 0, 1), "peer 1 is listed twice"),
            (rma.wait_signal(stream, [1], 0, u64::MAX), "fewer than 2^62"),
            (Rma::builder().signals(4097).build(rank).map(drop), "at most 4096 signals"),
            (Rma::builder().sms(0).build(rank).map(drop), "at least one SM"),
        ] {
            assert_error(outcome, ErrorKind::Invalid, &[words]);
        }
        let uneven = Rma::builder().signals(rank.rank()).build(rank);
        assert_error(uneven, ErrorKind::Mismatch, &["number of signals"]);
        rma.wait_signal(stream, [], 0, 1)?;
        rma.wait_signal(stream, 0..2, 1, 0)?;
        rma.barrier(stream)?;
        stream.synchronize()
    });
}
