//! Streams keep their order, graphs replay, and both can be the caller's own.

use std::time::Duration;

use warpwire::{ErrorKind, Grid, Requirements, Result, Stream};
use warpwire_suite::{faults, signals, simt};

use crate::common::{Rank, Setup, assert_error, gpu_job, job};

/// Captures on `capturing` what is enqueued on `enqueueing`, and replays it.
fn check_graph(rank: &Rank, capturing: &Stream, enqueueing: &Stream) -> Result<()> {
    let (cell, copy) = (rank.buffer(1)?, rank.buffer(1)?);
    let devcomm = rank.devcomm(Requirements::new().signals(2))?;
    let graph = capturing.capture(|| {
        devcomm.launch(enqueueing, Grid::new(1, 32), signals::add(rank.next(), 0, 5))?;
        devcomm.launch(enqueueing, Grid::new(1, 32), faults::set(&cell, 7))?;
        enqueueing.copy(&copy, &cell)
    })?;
    drop(cell);
    assert_eq!(capturing.read(&copy)?, [0], "capturing ran the work");
    (0..3).try_for_each(|_| capturing.replay(&graph))?;
    assert_eq!(capturing.read(&copy)?, [7]);
    assert_eq!(rank.settle(&devcomm, 1)?, [15]);
    Ok(())
}

#[test]
fn a_graph_runs_once_for_each_replay() {
    job(2, |rank| check_graph(rank, &rank.stream, &rank.stream));
}

#[test]
fn a_capture_refuses_waits_and_leaves_the_stream_usable() {
    job(1, |rank| {
        let (stream, cell) = (&rank.stream, rank.buffer_from(&[3_u8])?);
        let words = "cannot be waited for while it is being captured";
        assert_error(stream.capture(|| stream.synchronize()), ErrorKind::Invalid, &[words]);
        let nested = stream.capture(|| stream.capture(|| Ok(())).map(drop));
        assert_error(nested, ErrorKind::Invalid, &["already being captured"]);
        assert_eq!(rank.read(&cell)?, [3]);
        Ok(())
    });
}

#[test]
fn a_panic_in_a_capture_ends_the_capture_and_hides_no_earlier_fault() {
    job(1, |rank| {
        let (cell, devcomm) = (rank.buffer_from(&[3])?, rank.devcomm(Requirements::new())?);
        rank.launch(&devcomm, faults::one_thread_fails(faults::FAULT, &cell))?;
        let capture = || rank.stream.capture(|| std::panic::resume_unwind(Box::new(())));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(capture)).is_err());
        assert_error(rank.stream.synchronize(), ErrorKind::Kernel, &["the input -7"]);
        assert_eq!(rank.read(&cell)?, [3]);
        Ok(())
    });
}

#[test]
fn two_streams_run_at_the_same_time() {
    job(1, |rank| {
        let (other, devcomm) = (rank.stream()?, rank.devcomm(Requirements::new().signals(2))?);
        rank.launch(&devcomm, signals::wait(0, 9))?;
        devcomm.launch(&other, Grid::new(1, 32), signals::add(0, 0, 9))?;
        other.synchronize()?;
        assert_eq!(rank.settle(&devcomm, 1)?, [9]);
        Ok(())
    });
}

#[test]
fn timing_covers_the_work() {
    job(1, |rank| {
        let (out, devcomm) = (rank.buffer(32)?, rank.devcomm(Requirements::new())?);
        let work = || devcomm.launch(&rank.stream, Grid::new(1, 32), simt::clock(20_000_000, &out));
        assert!(rank.stream.time(work)? >= Duration::from_millis(18));
        Ok(())
    });
}

fn borrow(rank: &Rank) -> Result<Stream> {
    // SAFETY: it is a stream of this rank's GPU, and each caller drops the result before the rank.
    unsafe { Stream::from_raw(rank, rank.stream.as_raw().expect("a GPU's stream has a handle")) }
}

#[test]
fn launches_on_the_callers_stream_keep_its_order() {
    gpu_job(1, |rank| {
        let (borrowed, devcomm) = (borrow(rank)?, rank.devcomm(Requirements::new())?);
        let (cell, out) = (rank.buffer(1)?, rank.buffer(32)?);
        devcomm.launch(&rank.stream, Grid::new(1, 32), simt::clock(20_000_000, &out))?;
        rank.launch(&devcomm, faults::set(&cell, 1))?;
        devcomm.launch(&borrowed, Grid::new(1, 32), faults::set(&cell, 2))?;
        drop(borrowed);
        assert_eq!(rank.read(&cell)?, [2]);
        Ok(())
    });
}

#[test]
fn the_caller_can_capture_launches_on_its_own_stream() {
    gpu_job(2, |rank| check_graph(rank, &rank.stream, &borrow(rank)?));
}

#[test]
fn the_emulators_memory_and_streams_are_refused_on_a_gpu() {
    let emulated = Setup::emulated().run(1, |rank| Ok((rank.buffer(1)?, (*rank).clone())));
    let (buffer, comm) = &emulated[0];
    gpu_job(1, |rank| {
        let devcomm = rank.devcomm(Requirements::new())?;
        let words = "but a buffer is on the CPU emulator";
        assert_error(rank.launch(&devcomm, faults::set(buffer, 1)), ErrorKind::Invalid, &[words]);
        assert_error(rank.read(buffer), ErrorKind::Invalid, &["the buffer is on the CPU emulator"]);
        let outcome =
            devcomm.launch(&comm.stream()?, Grid::new(1, 32), faults::set(&rank.buffer(1)?, 1));
        assert_error(outcome, ErrorKind::Invalid, &["its stream is on the CPU emulator"]);
        Ok(())
    });
}
