//! Bad arguments are refused in words that say what would do.

use std::time::Duration;

use warpwire::{Builder, ErrorKind, Job, Requirements, Result, Stream};

use crate::common::{Setup, assert_error, job};

#[track_caller]
fn assert_invalid<T>(outcome: Result<T>, words: &str) {
    assert_error(outcome, ErrorKind::Invalid, &[words]);
}

#[test]
fn of_a_job() {
    let run = |ranks, option: fn(Builder) -> Builder| {
        Setup::emulated().with(option).try_run(ranks, |_| Ok(()))
    };
    assert_invalid(run(0, |job| job), "a job has 1 to 4096 ranks, not 0");
    assert_invalid(run(4097, |job| job), "a job has 1 to 4096 ranks, not 4097");
    assert_invalid(run(2, |job| job.hosts(0)), "WARPWIRE_HOSTS is `0`, from the builder");
    assert_invalid(run(2, |job| job.hosts(3)), "2 ranks cannot be divided among 3 hosts");
    assert_invalid(run(1, |job| job.timeout(Duration::ZERO)), "a deadline is above zero");
    assert_invalid(run(1, |job| job.timeout(Duration::MAX)), "at most a year");

    let join = |rank, root, key| Setup::emulated().builder.join(&Job::new(rank, 2, root, key));
    assert_invalid(join(2, "127.0.0.1:0", "key"), "rank 2 is out of range: the job has 2");
    assert_invalid(join(0, "127.0.0.1", "key"), "`127.0.0.1` is no host:port");
}

#[test]
fn of_a_devcomm() {
    job(2, |rank| {
        let new = Requirements::new();
        for (wanted, words) in [
            (new.version(0), "devcomm version 0 is unknown"),
            (new.version(999), "devcomm version 999 is unknown"),
            (new.contexts(1025), "at most 1024 contexts, not 1025"),
            (new.signals(1 << 32), "at most 16777216 signals, not 4294967296"),
            (new.counters(usize::MAX), "at most 1048576 counters"),
            (new.barriers(16_385), "at most 16384 barriers, not 16385"),
            (new.timeout(Duration::ZERO), "the devcomm's timeout is 0ns"),
        ] {
            assert_invalid(rank.devcomm(wanted), words);
        }
        assert_eq!(rank.devcomm(new)?.version(), Requirements::VERSION);
        Ok(())
    });
}

#[test]
fn one_ranks_bad_argument_fails_the_call_everywhere() {
    job(2, |rank| {
        let outcome =
            rank.devcomm(Requirements::new().timeout(Duration::from_secs(rank.rank() as u64)));
        let kind = [ErrorKind::Invalid, ErrorKind::PeerFailed][rank.rank()];
        assert_error(outcome, kind, &["the devcomm's timeout is 0ns"]);
        rank.barrier()
    });
}

#[test]
fn of_windows_and_buffers() {
    job(2, |rank| {
        assert_invalid(rank.window::<u64>("vast", usize::MAX / 4), "exceed the address space");
        assert_invalid(rank.buffer::<u64>(usize::MAX / 4), "exceed the address space");
        let window = rank.window::<u8>("small", 10)?;
        assert_invalid(window.slice(4..11), "range 4..11 is out of bounds: the length is 10");
        assert_invalid(window.slice(..=usize::MAX), "is out of bounds");
        assert_invalid(window.cast::<u32>(), "wrong address or size for u32");
        assert_invalid(window.slice(1..5)?.cast::<u32>(), "wrong address or size for u32");
        assert_eq!(window.slice(4..8)?.cast::<u32>()?.len(), 1);
        Ok(())
    });
}

#[test]
fn a_window_larger_than_the_machine_is_refused_and_the_job_goes_on() {
    job(2, |rank| {
        let error = rank.window::<u8>("vast", 1 << 46).unwrap_err();
        assert!(error.to_string().contains("70368744177664 bytes"), "{error}");
        rank.window::<u8>("small", 1)?.close()
    });
}

#[test]
fn of_copies() {
    job(1, |rank| {
        let (four, stream) = (rank.buffer_from(&[1_u32, 2, 3, 4])?, &rank.stream);
        assert_invalid(stream.write(&four, &[0; 5]), "4 elements on one side and 5 on the other");
        assert_invalid(
            stream.copy(&four, &rank.buffer(3)?),
            "4 elements on one side and 3 on the other",
        );
        assert_invalid(
            stream.copy(&four.slice(1..)?, &four.slice(..3)?),
            "source and target overlap",
        );
        stream.copy(&four.slice(2..)?, &four.slice(..2)?)?;
        assert_eq!(rank.read(&four)?, [1, 2, 1, 2]);
        Ok(())
    });
}

#[test]
fn the_emulator_has_no_cuda_streams() {
    Setup::emulated().run(1, |rank| {
        assert_eq!(rank.stream.as_raw(), None);
        // SAFETY: the null stream is always allowed.
        let outcome = unsafe { Stream::from_raw(rank, std::ptr::null_mut()) };
        assert_invalid(outcome, "a CUDA stream cannot be used on the emulator");
        Ok(())
    });
}
