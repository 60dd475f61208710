//! Ranks find each other, keep strangers out, and name whoever is missing.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::{Barrier, Mutex};
use std::time::Duration;

use warpwire::{ErrorKind, Job, Rendezvous, Result};

use super::{HANG_GUARD, Root, on_threads};
use crate::common::{Rank, Setup, assert_error, job, random_bytes};
use crate::mapped::check_direct_team;

/// For tests that sit out a communicator's deadline. What they need to succeed takes milliseconds.
const DEADLINE: Duration = Duration::from_secs(2);

#[track_caller]
fn assert_hung_up_on(mut socket: TcpStream) {
    socket.set_read_timeout(Some(HANG_GUARD)).unwrap();
    if let Err(cause) = socket.read_to_end(&mut Vec::new()) {
        assert_eq!(cause.kind(), io::ErrorKind::ConnectionReset);
    }
}

#[test]
fn junk_silence_and_a_wrong_key_leave_the_job_unharmed() {
    let (setup, root) = (Setup::emulated(), Root::reserve());
    let _admission = setup.admit();
    let gathered = on_threads(2, |rank| {
        let mut silent = Vec::new();
        if rank == 1 {
            silent.push(root.dial());
            let framed = [&40_u32.to_le_bytes()[..], &random_bytes(0, 40)].concat();
            for junk in [&b"GET / HTTP/1.1\r\n\r\n"[..], &framed, &[0; 4]] {
                let mut socket = root.dial();
                socket.write_all(junk).unwrap();
                assert_hung_up_on(socket);
            }
            silent.push(root.dial());
            silent[1].write_all(&framed[..10]).unwrap();
            let impostor = Job::new(1, 2, root.address.to_string(), "another key");
            assert_error(
                setup.builder.join(&impostor),
                ErrorKind::Mismatch,
                &["different job keys"],
            );
        }
        setup.builder.join(&root.job(rank, 2))?.all_gather(&[rank])
    });
    for gathered in gathered {
        assert_eq!(gathered.unwrap(), [[0], [1]]);
    }
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let builder = Setup::emulated().builder.timeout(DEADLINE);
    let words = [
        "`connect` on rank 0 timed out after 2s waiting for rank 1",
        "rank 1 could not reach rank 0 in 2s",
    ];
    on_threads(2, |rank| {
        let root = Root::reserve();
        assert_error(builder.join(&root.job(rank, 2)), ErrorKind::Timeout, &[words[rank]]);
    });
}

#[test]
fn a_rank_that_misses_a_collective_call_is_named() {
    let (setup, root, others_done) = (Setup::emulated(), Root::reserve(), Barrier::new(2));
    let _admission = setup.admit();
    let outcomes = on_threads(2, |rank| {
        let comm = setup.builder.clone().timeout(DEADLINE).join(&root.job(rank, 2));
        let outcome = comm.clone().and_then(|comm| if rank == 0 { comm.barrier() } else { Ok(()) });
        others_done.wait();
        outcome
    });
    let words = "`barrier` on rank 0 timed out after 2s waiting for rank 1";
    assert_error(outcomes[0].clone(), ErrorKind::Timeout, &[words]);
}

#[test]
fn a_rank_that_has_left_is_named() {
    job(2, |rank| {
        if rank.rank() == 0 {
            assert_error(rank.barrier(), ErrorKind::PeerFailed, &["rank 1 (pid ", "left the job"]);
        }
        Ok(())
    });
}

#[test]
fn the_error_of_a_job_is_the_cause_and_not_its_consequences() {
    Setup::any_route().each(3, |_, setup| {
        let outcome = setup.try_run(3, |rank| {
            if rank.rank() == 2 {
                rank.buffer::<u8>(4)?.slice(..5)?;
            }
            rank.barrier()
        });
        assert_error(outcome, ErrorKind::Invalid, &["range 0..5 is out of bounds"]);
    });
}

#[test]
fn a_ranks_panic_ends_the_others_and_is_passed_on() {
    Setup::any_route().each(2, |_, setup| {
        let heard = Mutex::new(None);
        let panic = std::panic::catch_unwind(|| {
            setup.run(2, |rank| {
                if rank.rank() == 1 {
                    std::panic::resume_unwind(Box::new("rank 1's own"));
                }
                heard.lock().unwrap().insert(rank.barrier()).clone()
            })
        });
        assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"rank 1's own"));
        let heard = heard.into_inner().unwrap().unwrap();
        assert_error(heard, ErrorKind::PeerFailed, &["rank 1 (pid ", "it panicked"]);
    });
}

/// A rendezvous made of a closure.
struct Through<F>(usize, usize, F);

impl<F: FnMut(&[u8]) -> io::Result<Vec<Vec<u8>>>> Rendezvous for Through<F> {
    fn rank(&self) -> usize {
        self.0
    }

    fn size(&self) -> usize {
        self.1
    }

    fn all_gather(&mut self, part: &[u8], _: Duration) -> io::Result<Vec<Vec<u8>>> {
        self.2(part)
    }
}

#[test]
fn any_all_gather_of_bytes_can_connect_a_job() {
    let (setup, board, everyone) =
        (Setup::mapped(), Mutex::new(vec![Vec::new(); 3]), Barrier::new(3));
    let _admission = setup.admit();
    let outcomes = on_threads(3, |rank| {
        let gather = |part: &[u8]| {
            everyone.wait();
            board.lock().unwrap()[rank] = part.to_vec();
            everyone.wait();
            Ok(board.lock().unwrap().clone())
        };
        let comm = setup.builder.connect(&mut Through(rank, 3, gather))?;
        assert_eq!((comm.rank(), comm.size()), (rank, 3));
        check_direct_team(&Rank::new(&comm)?, &[0, 1, 2])
    });
    outcomes.into_iter().collect::<Result<()>>().unwrap();
}

#[test]
fn a_broken_rendezvous_is_an_error() {
    let builder = Setup::emulated().builder;
    let failing = |_: &[u8]| Err(io::Error::other("the store is down"));
    let words = "cannot meet the other ranks: the store is down";
    assert_error(builder.connect(&mut Through(0, 2, failing)), ErrorKind::System, &[words]);
    let short = |part: &[u8]| Ok(vec![part.to_vec()]);
    let words = "the rendezvous gave 1 parts for 2 ranks";
    assert_error(builder.connect(&mut Through(0, 2, short)), ErrorKind::Invalid, &[words]);
}

#[test]
fn all_gather_takes_parts_of_any_length() {
    let parts: Vec<Vec<u32>> = [0, 100_000, 3].map(|len| (7..).take(len).collect()).into();
    for gathered in Setup::mapped().run(3, |rank| rank.all_gather(&parts[rank.rank()])) {
        assert!(gathered == parts);
    }
}
