//! Faults that the software NIC injects. Unlike Soft-RoCE's, they meet GPU windows too.

use std::time::Duration;

use warpwire::{Builder, ErrorKind, Requirements, Route};
use warpwire_softnic::Fault;

use super::{Exchange, job, staged_if};
use crate::common::{Setup, assert_error, have_gpu};
use crate::script::{Player, check_transfers_work, flush, get, put, wait};

const RETRIES_EXHAUSTED: u8 = 0x15;
const REMOTE_ACCESS: u8 = 0x13;

#[test]
fn an_add_that_failed_but_was_applied_counts_once() {
    job(
        3,
        "",
        |job| job,
        |rank, nics| {
            let exchange = Exchange::new(rank, 4, 3000, Requirements::new())?;
            (0..4).for_each(|round| nics[0].inject(6 * round, Fault::LostAddAck));
            exchange.check()?;
            assert!(!nics[0].errors().is_empty(), "no add failed");
            Ok(())
        },
    );
}

/// Short rings and several proxy threads make the most of every queue's ends.
#[test]
fn requests_fail_at_random_before_and_after_they_are_executed() {
    for (seed, staged) in [false, true, false].into_iter().enumerate() {
        let configure = |job| {
            staged_if(staged)(job).proxy_threads(1 + seed / 2).set("WARPWIRE_STAGING_BYTES", 8192)
        };
        job(3, "reorder,late-reads", configure, |rank, nics| {
            let exchange = Exchange::new(rank, 8, 9001, Requirements::new().queue_depth(16))?;
            let (mut random, before) =
                (fastrand::Rng::with_seed((3 * seed + rank.rank()) as u64), nics[0].requests());
            for after in (0..200).step_by(5) {
                let fault =
                    if random.bool() { Fault::LostAck } else { Fault::Syndrome(RETRIES_EXHAUSTED) };
                nics[0].inject(after + random.u64(..5), fault);
            }
            exchange.check()?;
            assert!(
                nics[0].requests() > before + 50 && nics[0].errors().len() > 5,
                "{:?}",
                nics[0].errors()
            );
            Ok(())
        });
    }
}

/// Small mailboxes are soon reused, and live on their credit.
#[test]
fn writes_that_pass_each_other_arrive_before_their_signals() {
    for staged in [true, false] {
        let configure = |job| staged_if(staged)(job).set("WARPWIRE_STAGING_BYTES", 8192);
        job(3, "adaptive-routing", configure, |rank, _| {
            Exchange::new(rank, 8, 20_001, Requirements::new())?.check()
        });
    }
}

/// The responder then holds writes beyond the PSN that it reports.
#[test]
fn links_recover_while_writes_pass_each_other() {
    for staged in [true, false] {
        job(3, "adaptive-routing", staged_if(staged), |rank, nics| {
            let exchange = Exchange::new(rank, 8, 9001, Requirements::new())?;
            for after in (0..100).step_by(10) {
                nics[0].inject(after, Fault::Outage(Duration::from_millis(1)));
                nics[0].inject(after + 5, Fault::LostAck);
            }
            exchange.check()?;
            assert!(!nics[0].errors().is_empty(), "no request failed");
            Ok(())
        });
    }
}

#[test]
fn a_port_goes_down_and_comes_back() {
    for staged in [false, true] {
        job(3, "", staged_if(staged), |rank, nics| {
            let exchange = Exchange::new(rank, 4, 20_001, Requirements::new())?;
            if rank.rank() == 1 {
                nics[0].inject(9, Fault::Outage(Duration::from_millis(100)));
            }
            exchange.check()?;
            assert!(rank.rank() != 1 || !nics[0].errors().is_empty(), "the port stayed up");
            Ok(())
        });
    }
}

/// Rank 0 waits for an answer to a put that meets `fault`, and rank 1 for the put.
fn check_final(recovery_ms: u32, fault: Fault, words: &[&str]) {
    job(
        2,
        "",
        |job| job.set("WARPWIRE_RECOVERY_MS", recovery_ms),
        |rank, nics| {
            let player = Player::new(rank, 100)?;
            rank.barrier()?;
            if rank.rank() == 1 {
                assert_error(player.play(&[wait(0, 1)]), ErrorKind::PeerFailed, &["rank 0 "]);
                return Ok(());
            }
            nics[0].inject(0, fault);
            let outcome =
                player.play(&[put(1, 0, 0, 100).adding(0, 1), get(1, 0, 0, 100), flush()]);
            assert_error(
                outcome,
                ErrorKind::PeerFailed,
                &[&["port softnic0:1 of rank 0", "rank 1 "], words].concat(),
            );
            Ok(())
        },
    );
}

#[test]
fn past_the_recovery_time_the_error_names_port_and_peer() {
    let outage = Fault::Outage(Duration::from_secs(600));
    check_final(100, outage, &["the port is down"]);
    check_final(0, Fault::Syndrome(RETRIES_EXHAUSTED), &["no acknowledgement came"]);
}

#[test]
fn a_refused_key_is_not_tried_again() {
    check_final(600_000, Fault::Syndrome(REMOTE_ACCESS), &["memory was not accessible"]);
}

#[test]
fn the_reads_in_flight_are_negotiated_and_cannot_be_none() {
    for (asked, answered) in [(1, 128), (128, 1)] {
        let limit = |job: Builder| {
            job.set("WARPWIRE_MAX_RD_ATOMIC", asked).set("WARPWIRE_MAX_DEST_RD_ATOMIC", answered)
        };
        job(2, "", limit, |rank, _| check_transfers_work(rank));
    }
    for name in ["WARPWIRE_MAX_RD_ATOMIC", "WARPWIRE_MAX_DEST_RD_ATOMIC"] {
        let setup = Setup::mapped().with(|job| job.hosts(2).net(Route::VerbsSoft).set(name, 0));
        assert_error(setup.try_run(2, |_| Ok(())), ErrorKind::Invalid, &[name]);
    }
}

#[test]
fn each_devcomm_has_its_traffic_class() {
    job(
        2,
        "",
        |job| job,
        |rank, nics| {
            let _devcomms = [
                rank.devcomm(Requirements::new().traffic_class(106))?,
                rank.devcomm(Requirements::new().traffic_class(32))?,
            ];
            assert!(nics[0].traffic_classes().is_superset(&[32, 106].into()));
            rank.barrier()
        },
    );
}

#[test]
fn gpu_memory_goes_by_dma_buf_or_peermem_or_else_through_staging() {
    if !have_gpu() {
        return;
    }
    for options in ["no-peermem", "no-dmabuf", "no-dmabuf,no-peermem"] {
        job(2, options, |job| job, |rank, _| check_transfers_work(rank));
    }
}
