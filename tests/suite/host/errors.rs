//! Errors keep their causes and codes as values, and name the user's call first.

use std::error::Error as _;
use std::io;
use std::net::TcpListener;

use warpwire::{Collectives, Error, ErrorCode, ErrorKind, Job, ReduceOp, Result, Rma};

use super::KEY;
use crate::common::{SHORT, Setup, job};

const IN_USE: Option<ErrorCode> = Some(ErrorCode::Os(libc::EADDRINUSE));

#[test]
fn a_system_error_keeps_its_errno_and_its_source() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = Job::new(0, 2, taken.local_addr().unwrap().to_string(), KEY);
    let error = Setup::emulated().builder.join(&job).unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::System, IN_USE));
    let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::AddrInUse));
}

#[test]
fn a_peer_gets_the_kind_and_the_code_of_the_rank_that_failed() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    Setup::emulated().run(2, |rank| {
        let error = rank.invite_at(1, &taken.local_addr().unwrap().to_string(), KEY).unwrap_err();
        let kind = [ErrorKind::System, ErrorKind::PeerFailed][rank.rank()];
        assert_eq!((error.kind(), error.code()), (kind, IN_USE));
        if rank.rank() == 1 {
            let theirs = error.source().and_then(|source| source.downcast_ref::<Error>());
            assert_eq!(theirs.map(Error::kind), Some(ErrorKind::System));
        }
        Ok(())
    });
}

#[track_caller]
fn assert_first_line(outcome: Result<()>, start: &str) {
    let text = outcome.unwrap_err().to_string();
    let (first, last) = (text.lines().next().unwrap(), text.lines().last().unwrap());
    assert!(first.starts_with(start) && !first.contains(".rs"), "{text}");
    assert!(last.contains("warpwire's kernel stopped at ") && last.contains(".rs:"), "{text}");
}

#[test]
fn a_fault_names_the_call_that_failed_and_not_a_later_one() {
    job(2, |rank| {
        let all = Collectives::builder().timeout(SHORT).build(rank)?;
        let (rma, data) = (Rma::builder().timeout(SHORT).build(rank)?, rank.buffer::<f32>(8)?);
        if rank.rank() == 0 {
            let graph = rank.stream.capture(|| {
                all.all_reduce(&rank.stream, &data, &data, ReduceOp::Sum)?;
                all.barrier(&rank.stream)
            })?;
            rank.stream.replay(&graph)?;
            assert_first_line(
                rank.stream.synchronize(),
                "rank 0 timed out after 0.1 s in `all_reduce`: ",
            );
            rma.wait_signal(&rank.stream, [1], 0, 1)?;
            assert_first_line(
                rank.stream.synchronize(),
                "rank 0 timed out after 0.1 s in `wait_signal`: ",
            );
        }
        rank.barrier()
    });
}
