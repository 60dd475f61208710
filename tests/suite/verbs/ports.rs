//! Ranks with several ports: failover, striping, and rails that are not routed to each other.

use std::time::Duration;

use warpwire::{Builder, ErrorKind, Requirements, Route};
use warpwire_softnic::Fault;

use super::{Exchange, job, staged_if};
use crate::common::{Setup, assert_error};
use crate::script::{Player, check_transfers_work, flush, put, wait};

const FOR_GOOD: Fault = Fault::Outage(Duration::from_secs(3600));
/// Enough to be striped.
const LARGE: usize = 300_001;

fn striped(job: Builder) -> Builder {
    job.set("WARPWIRE_PORTS", 2)
}

#[test]
fn the_second_port_takes_over_in_mid_transfer() {
    for (staged, threads) in [(false, 1), (false, 2), (true, 2)] {
        job(
            3,
            "ports=2,adaptive-routing",
            |job| staged_if(staged)(job).proxy_threads(threads),
            |rank, nics| {
                let (idle, exchange) = (
                    Exchange::new(rank, 2, 999, Requirements::new())?,
                    Exchange::new(rank, 6, 20_001, Requirements::new())?,
                );
                let before = nics[1].requests();
                if rank.rank() == 1 {
                    nics[0].inject(9, FOR_GOOD);
                }
                exchange.check()?;
                assert_eq!(nics[1].requests() > before, rank.rank() == 1);
                // So do a devcomm that was idle meanwhile, and a new one.
                idle.check()?;
                Exchange::new(rank, 2, 999, Requirements::new())?.check()
            },
        );
    }
}

#[test]
fn all_ranks_move_at_once_and_back_again() {
    job(
        3,
        "ports=2,reorder",
        |job| job.proxy_threads(2),
        |rank, nics| {
            for port in [0, 1, 0] {
                let exchange = Exchange::new(rank, 6, 9001, Requirements::new())?;
                nics[port].inject(3 + 2 * rank.rank() as u64, FOR_GOOD);
                let before = nics[1 - port].requests();
                exchange.check()?;
                assert!(nics[1 - port].requests() > before, "port {port} was not left");
                nics[port].set_port(true);
            }
            Ok(())
        },
    );
}

#[test]
fn a_port_can_fail_while_devcomms_are_made() {
    job(
        3,
        "ports=2",
        |job| job.proxy_threads(2),
        |rank, nics| {
            let idle = Exchange::new(rank, 2, 999, Requirements::new())?;
            for (round, port) in [0, 1].repeat(6).into_iter().enumerate() {
                let pause = 300 * (round + 4 * rank.rank()) as u64;
                let exchange = std::thread::scope(|scope| {
                    scope.spawn(|| {
                        std::thread::sleep(std::time::Duration::from_micros(pause));
                        nics[port].set_port(false);
                    });
                    Exchange::new(rank, 4, 999, Requirements::new())
                });
                exchange?.check()?;
                nics[port].set_port(true);
                rank.barrier()?;
            }
            idle.check()
        },
    );
}

#[test]
fn a_rank_that_only_receives_moves_too() {
    job(
        2,
        "ports=2",
        |job| job,
        |rank, nics| {
            let player = Player::new(rank, 100)?;
            nics[0].set_port(rank.rank() == 0);
            rank.barrier()?;
            let steps = if rank.rank() == 0 {
                vec![put(1, 0, 0, 100).adding(0, 1), flush()]
            } else {
                vec![wait(0, 1)]
            };
            player.play(&steps)?;
            rank.barrier()
        },
    );
}

#[test]
fn with_one_port_asked_for_no_other_is_opened() {
    job(
        2,
        "ports=2",
        |job| job.set("WARPWIRE_PORTS", 1),
        |rank, nics| {
            assert_eq!(nics.len(), 1);
            check_transfers_work(rank)
        },
    );
}

/// The halves of a put land in any order, and its signal has to wait for both.
#[test]
fn large_puts_take_both_ports() {
    job(3, "ports=2,reorder,adaptive-routing", striped, |rank, nics| {
        let (exchange, before) =
            (Exchange::new(rank, 6, LARGE, Requirements::new())?, nics[1].requests());
        exchange.check()?;
        assert_eq!(nics[1].requests() - before, 2 * 6 * 2, "each put is a write and a read there");
        Ok(())
    });
}

#[test]
fn striped_puts_outlast_the_loss_of_either_port() {
    for port in [0, 1] {
        job(3, "ports=2,reorder", striped, |rank, nics| {
            let exchange = Exchange::new(rank, 4, LARGE, Requirements::new())?;
            if rank.rank() == 2 {
                nics[port].inject(5, FOR_GOOD);
            }
            exchange.check()?;
            assert!(rank.rank() != 2 || !nics[port].errors().is_empty(), "the port stayed up");
            Ok(())
        });
    }
}

/// Ranks take the three ports in turn, so 0 and 3 are on one rail.
#[test]
fn a_rank_reaches_another_rail_through_its_machines_port_there() {
    for staged in [false, true] {
        job(4, "ports=3,rails,late-reads", staged_if(staged), |rank, nics| {
            assert_eq!(nics.len(), 3);
            let exchange = Exchange::new(rank, 4, 9001, Requirements::new())?;
            let before = Vec::from_iter(nics.iter().map(|nic| nic.requests()));
            nics.iter().for_each(|nic| nic.inject(4, Fault::LostAck));
            exchange.check()?;
            assert!(
                staged
                    || nics.iter().zip(before).skip(1).all(|(nic, before)| nic.requests() > before)
            );
            Ok(())
        });
    }
}

#[test]
fn rails_that_a_rank_cannot_cross_are_named() {
    let apart = |route, nics: &'static str| {
        let configure = move |job: Builder| {
            job.hosts(2)
                .net(route)
                .set("WARPWIRE_SOFTNIC", "ports=2,rails")
                .set("WARPWIRE_NICS", nics)
        };
        Setup::mapped().with(configure).try_run(2, |_| Ok(()))
    };
    let words = [
        "port softnic0:1 of rank 0 cannot reach port softnic2:1 of rank 1",
        "the verbs route does not",
    ];
    assert_error(apart(Route::GdakiSoft, "softnic*"), ErrorKind::System, &words);
    apart(Route::GdakiSoft, "softnic2").unwrap();
}
