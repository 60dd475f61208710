//! What real fabrics and NICs do to both RDMA routes: partitions, small switches, service levels, outages and limits.

use std::time::Duration;

use warpwire::{Builder, ErrorKind, Requirements, Route};
use warpwire_softnic::Fault;

use super::{Exchange, job};
use crate::common::{Setup, assert_error};
use crate::script::{Player, check_transfers_work, flush, put, wait};

const ROUTES: [Route; 2] = [Route::VerbsSoft, Route::GdakiSoft];

fn infiniband(route: Route) -> impl Fn(Builder) -> Builder + Sync {
    move |job| job.net(route).set("WARPWIRE_NICS", "softnic1")
}

fn gdaki(job: Builder) -> Builder {
    job.net(Route::GdakiSoft)
}

#[test]
fn the_partition_is_the_first_of_which_the_port_is_a_full_member() {
    for route in ROUTES {
        job(2, "tenant", infiniband(route), |rank, _| check_transfers_work(rank));
        let named = |key| {
            let configure = |job| {
                infiniband(route)(job)
                    .hosts(2)
                    .set("WARPWIRE_SOFTNIC", "tenant")
                    .set("WARPWIRE_PKEY", key)
            };
            Setup::mapped().with(configure).try_run(2, |_| Ok(()))
        };
        named("0x8001").unwrap();
        assert_error(
            named("0x7fff"),
            ErrorKind::Unavailable,
            &["port 1 is no full member of partition 0xffff"],
        );
        assert_error(named("1"), ErrorKind::Invalid, &["WARPWIRE_PKEY", "like 0x8001"]);
    }
}

#[test]
fn packets_are_cut_to_what_a_switch_lets_through() {
    for (route, options) in ROUTES.into_iter().zip(["path-mtu=1500", "path-mtu=2100"]) {
        job(3, options, infiniband(route), |rank, _| {
            Exchange::new(rank, 2, 20_001, Requirements::new())?.check()
        });
    }
}

#[test]
fn on_infiniband_a_devcomms_class_is_its_service_level_unless_that_is_set() {
    for (route, level) in ROUTES.into_iter().flat_map(|route| [(route, None), (route, Some(1))]) {
        job(
            2,
            "",
            |job| {
                level.into_iter().fold(infiniband(route)(job), |job, level| {
                    job.set("WARPWIRE_SERVICE_LEVEL", level)
                })
            },
            |rank, nics| {
                let wanted = [
                    Requirements::new(),
                    Requirements::new().traffic_class(5),
                    Requirements::new().traffic_class(106),
                ];
                let _devcomms = wanted.map(|wanted| rank.devcomm(wanted).unwrap());
                assert_eq!(
                    nics[0].traffic_classes(),
                    level.map_or([0, 5].into(), |level| [level].into())
                );
                rank.barrier()
            },
        );
    }
}

#[test]
fn gdaki_outlasts_eight_seconds_without_a_link() {
    job(3, "", gdaki, |rank, nics| {
        let exchange = Exchange::new(rank, 4, 9001, Requirements::new())?;
        if rank.rank() == 1 {
            nics[0].inject(9, Fault::Blackout(Duration::from_secs(8)));
        }
        exchange.check()
    });
}

#[test]
fn past_its_retries_gdaki_says_what_the_nic_has_reported() {
    job(
        2,
        "",
        |job| gdaki(job).set("WARPWIRE_RDMA_TIMEOUT", 10),
        |rank, nics| {
            let player = Player::new(rank, 100)?;
            rank.barrier()?;
            if rank.rank() == 0 {
                nics[0].inject(0, Fault::Blackout(Duration::from_secs(3600)));
                let words = [
                    "no answer after all retries",
                    "softnic0:1 has reported that its link went down",
                ];
                assert_error(
                    player.play(&[put(1, 0, 0, 100), flush(), wait(0, 1)]),
                    ErrorKind::PeerFailed,
                    &words,
                );
            }
            // It only keeps rank 1 there, and fails since that counts as lost.
            let _ = rank.barrier();
            Ok(())
        },
    );
}

/// The NIC would go on retrying for hours.
#[test]
fn gdaki_does_not_wait_for_the_retries_to_a_rank_that_has_left() {
    job(
        2,
        "",
        |job| gdaki(job).set("WARPWIRE_RDMA_TIMEOUT", 30),
        |rank, nics| {
            let player = Player::new(rank, 100)?;
            rank.barrier()?;
            if rank.rank() == 0 {
                nics[0].inject(0, Fault::Blackout(Duration::from_secs(3600)));
                player.play(&[put(1, 0, 0, 100), put(1, 0, 0, 100), flush()])?;
            }
            Ok(())
        },
    );
}

#[test]
fn gdaki_leaves_uars_for_others() {
    job(2, "", gdaki, |rank, nics| {
        let player = Player::with(rank, 100, Requirements::new().contexts(100).queue_depth(4))?;
        assert!((60..=64).contains(&nics[0].dedicated_uars()), "{}", nics[0].dedicated_uars());
        player.play(&[
            put(rank.next(), 0, 0, 100).adding(0, 1).on(99),
            wait(0, 1),
            flush().on(99),
        ])?;
        rank.barrier()
    });
}
