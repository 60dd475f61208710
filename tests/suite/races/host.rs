//! Streams, the host's copies and calls, and the checker's own limits.

use std::time::Duration;

use warpwire::{Communicator, DeviceKind, ErrorKind, Result, Rma};

use super::program::{Arguments, Kit, LEN, read, write};
use super::{ARRIVAL, NETWORKS, assert_pair, checked};
use crate::common::{Rank, Setup, assert_error};

const STREAMS: &str = "they are on different streams";

#[track_caller]
fn pair(words: &[&str], job: impl Fn(&Rank, &Arguments, bool) -> Result<()> + Sync) {
    assert_pair(2, NETWORKS, &[words, &[file!()]].concat(), |rank, right| {
        job(rank, &Arguments::new(rank)?, right)?;
        rank.stream.synchronize()?;
        rank.barrier()
    });
}

/// Each rank sends the other its buffer, and if it is right waits for that one's.
fn exchange(k: Kit) -> warpwire_device::Result<()> {
    k.send(1 - k.rank, k.a, k.signals[0].add(1))?;
    k.wait(0, k.right.into())?;
    k.gin.flush(k.block)
}

fn fill(k: Kit) -> warpwire_device::Result<()> {
    write(k.block, k.buffer)
}

#[test]
fn a_report_has_both_accesses_the_elements_and_the_missing_step() {
    let line = line!();
    let outcome = checked().try_run(2, |rank| {
        let arguments = Arguments::new(rank)?;
        arguments.launch(&rank.stream, (1, 0, false), |k| match k.rank {
            0 => k.send(1, k.a.slice(8..24), ()).and_then(|()| k.signal(1, 0)),
            _ => k.wait(0, 0),
        })?;
        rank.stream.synchronize()?;
        rank.barrier()?;
        if rank.rank() == 1 { rank.stream.read(&arguments.a.local()).map(drop) } else { Ok(()) }
    });
    let expected = format!(
        "rank 1 has found a race on elements 8..24 of window \"a\" on rank 1\n  \
         a put writes: rank 0, block 0, thread 0, in `run` at {file}:{}\n  \
         a copy reads: the host of rank 1, at {file}:{}\n  \
         a put is visible only after a wait for a signal that covers it, which is its own or a later one on context 0 to the \
         same peer, or after a barrier that covers that context (rules 2 and 6). Neither a flush nor the end of a kernel \
         shows that it has arrived",
        line + 4,
        line + 9,
        file = file!()
    );
    assert_eq!(outcome.unwrap_err().to_string(), expected);
}

#[test]
fn the_hosts_barrier_delivers_no_put() {
    pair(&[ARRIVAL, "the host of rank"], |rank, arguments, right| {
        arguments.launch(&rank.stream, (1, 0, right), exchange)?;
        rank.stream.synchronize()?;
        rank.barrier()?;
        rank.stream.read(&arguments.a.local()).map(drop)
    });
}

#[test]
fn a_put_must_follow_the_hosts_write() {
    pair(&["a copy writes: the host of rank", "a put writes"], |rank, arguments, right| {
        rank.stream.write(&arguments.a.local(), &[1; LEN])?;
        if right {
            rank.barrier()?;
        }
        arguments.launch(&rank.stream, (1, 0, true), exchange)
    });
}

#[test]
fn two_streams_are_unordered() {
    pair(&[STREAMS], |rank, arguments, right| {
        let other = rank.stream()?;
        arguments.launch(&other, (1, 0, right), fill)?;
        if right {
            other.synchronize()?;
        }
        arguments.launch(&rank.stream, (1, 0, right), fill)?;
        other.synchronize()
    });
}

#[test]
fn a_streams_copy_is_an_access() {
    pair(&[STREAMS, "a copy reads: a stream of rank"], |rank, arguments, right| {
        let other = rank.stream()?;
        arguments.launch(&rank.stream, (1, 0, right), fill)?;
        if right { &rank.stream } else { &other }.copy(&arguments.b.local(), &arguments.buffer)?;
        other.synchronize()
    });
}

#[test]
fn a_read_waits_only_for_its_own_stream() {
    pair(&["synchronise the stream that uses this memory"], |rank, arguments, right| {
        let other = rank.stream()?;
        arguments.launch(&rank.stream, (1, 0, right), fill)?;
        if right { &rank.stream } else { &other }.read(&arguments.buffer).map(drop)
    });
}

#[test]
fn a_graph_runs_on_the_stream_that_replays_it() {
    pair(&[STREAMS], |rank, arguments, right| {
        let other = rank.stream()?;
        let graph = rank.stream.capture(|| arguments.launch(&rank.stream, (1, 0, right), fill))?;
        other.replay(&graph)?;
        if right { &other } else { &rank.stream }.replay(&graph)?;
        other.synchronize()
    });
}

#[test]
fn another_devcomms_barrier_covers_no_put() {
    pair(&[ARRIVAL], |rank, arguments, right| {
        let other = Arguments { devcomm: Arguments::new(rank)?.devcomm, ..arguments.clone() };
        arguments.launch(&rank.stream, (1, 0, false), exchange)?;
        if right { arguments } else { &other }.launch(&rank.stream, (1, 0, right), |k| {
            k.barrier()?;
            read(k.block, k.a.local())
        })
    });
}

#[test]
fn the_ranks_pass_the_same_windows() {
    pair(
        &["the ranks pass different windows to `run`", "passes \"a\"", "passes \"c\""],
        |rank, arguments, right| {
            let other = Arguments { a: rank.window("c", LEN)?, ..arguments.clone() };
            if right || rank.rank() == 0 { arguments } else { &other }.launch(
                &rank.stream,
                (1, 0, true),
                exchange,
            )
        },
    );
}

#[test]
fn a_streams_put_has_to_be_waited_for() {
    pair(&[ARRIVAL, "in `put` at tests/suite/races/host.rs"], |rank, arguments, right| {
        let rma = Rma::new(rank)?;
        rma.put_signal(&rank.stream, rank.next(), &arguments.a, &arguments.buffer, 0)?;
        rma.wait_signal(&rank.stream, [rank.next()], 0, right.into())?;
        rank.stream.read(&arguments.a.local()).map(drop)
    });
}

#[test]
fn the_calls_of_an_rma_follow_each_other_on_any_stream() {
    pair(&[STREAMS, "in `get`"], |rank, arguments, right| {
        let (first, second, other) = (Rma::new(rank)?, Rma::new(rank)?, rank.stream()?);
        first.get(&other, rank.next(), &arguments.buffer, &arguments.a)?;
        if right { &first } else { &second }.put(
            &rank.stream,
            rank.next(),
            &arguments.b,
            &arguments.buffer,
        )?;
        other.synchronize()
    });
}

#[test]
fn a_wait_on_the_host_covers_only_its_own_signal() {
    pair(&[ARRIVAL], |rank, arguments, right| {
        let rma = Rma::builder().signals(2).build(rank)?;
        rma.signal(&rank.stream, rank.next(), 0)?;
        rma.put_signal(&rank.stream, rank.next(), &arguments.a, &arguments.buffer, 1)?;
        rma.wait_any(&[(rank.next(), right.into())], 1, Duration::from_secs(60))?;
        rank.stream.read(&arguments.a.local()).map(drop)
    });
}

#[test]
fn a_child_communicator_shares_its_parents_host() {
    pair(&[STREAMS], |rank, arguments, right| {
        let child = Rank::new(&rank.split(Some(rank.rank()), 0)?.unwrap())?;
        arguments.launch(&rank.stream, (1, 0, right), fill)?;
        if right {
            rank.stream.synchronize()?;
        }
        child.stream.copy(&arguments.b.local(), &arguments.buffer)?;
        child.stream.synchronize()
    });
}

#[test]
fn the_puts_of_a_poisoned_devcomm_are_not_held_against_the_next() {
    checked().run(2, |rank| {
        let arguments = Arguments::new(rank)?;
        arguments.launch(&rank.stream, (1, 0, true), |k| {
            k.send(1 - k.rank, k.a, ())?;
            Err(warpwire_device::fault!("on purpose"))
        })?;
        assert_error(rank.stream.synchronize(), ErrorKind::Kernel, &["on purpose"]);
        rank.barrier()?;
        rank.stream.read(&arguments.a.local()).map(drop)
    });
}

#[test]
fn a_suspended_window_has_no_put_in_flight() {
    checked().run(2, |rank| {
        let arguments = Arguments::new(rank)?;
        arguments.launch(&rank.stream, (1, 0, false), exchange)?;
        arguments.a.suspend()?;
        arguments.a.resume()?;
        rank.stream.read(&arguments.a.local()).map(drop)
    });
}

#[test]
fn a_gpu_is_refused() {
    let job = Communicator::builder().check_races().device(DeviceKind::Cuda);
    assert_error(
        job.run_threads(1, |_| Ok(())),
        ErrorKind::Invalid,
        &["WARPWIRE_CHECK works only on the emulator"],
    );
}

#[test]
fn a_launch_that_the_checker_would_not_see_is_refused() {
    let unchecked = Setup::emulated().with(|job| job.set("WARPWIRE_CHECK", 0));
    let stream = std::sync::Mutex::new(unchecked.run(1, |rank| rank.stream()).pop().unwrap());
    let outcome = checked().try_run(1, |rank| {
        Arguments::new(rank)?.launch(&stream.lock().unwrap(), (1, 0, true), fill)
    });
    assert_error(outcome, ErrorKind::Invalid, &["only one has WARPWIRE_CHECK"]);
}
