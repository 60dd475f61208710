//! What only GDAKI has: errors from the NIC, doorbells that are held back, and its set-up.

use std::time::Duration;

use warpwire::Route::{Direct, Gdaki, GdakiSoft, Verbs};
use warpwire::{ErrorKind, Requirements, Result};
use warpwire_suite::script::{flag, op};

use crate::common::{Rank, Setup, assert_error, assert_same};
use crate::script::{
    Player, Step, check_transfers_work, dawdle, fill, filling, flush, get, put, signal, step,
    transfer, wait,
};

/// More requests than the preflight makes.
const LATER: usize = 20;

fn soft(options: &str) -> Setup {
    Setup::mapped().with(|job| job.hosts(2).net(GdakiSoft).set("WARPWIRE_SOFTNIC", options))
}

/// Rank 0 sends `last` after enough puts for its NIC to have failed. Returns how that ended there.
fn after_failure(syndrome: u8, last: &[Step]) -> Result<()> {
    let mut outcomes = soft(&format!("fail={syndrome:#04x}@{LATER}")).run(2, |rank| {
        let (player, mut steps) = (Player::new(rank, 100)?, vec![put(1, 0, 0, 100); LATER]);
        steps.extend(last);
        let outcome = if rank.rank() == 0 { player.play(&steps).map(drop) } else { Ok(()) };
        // It only keeps rank 1 there, and fails if that counts as lost.
        let _ = rank.barrier();
        Ok(outcome)
    });
    outcomes.remove(0)
}

#[test]
fn every_syndrome_fails_a_flush_in_words() {
    for (syndrome, words) in [
        (0x01, "a local length error"),
        (0x02, "a malformed request"),
        (0x04, "a local protection error"),
        (0x05, "a flushed request"),
        (0x06, "a memory window error"),
        (0x10, "a bad response"),
        (0x11, "a local access error"),
        (0x12, "the peer found invalid"),
        (0x13, "a remote access error (syndrome 0x13"),
        (0x14, "a remote operation error"),
        (0x16, "never ready"),
        (0x22, "a remote abort"),
    ] {
        let words = [words, "a request of context 0 to rank 1 failed", "tests/kernels/script.rs"];
        assert_error(after_failure(syndrome, &[flush()]), ErrorKind::System, &words);
    }
}

#[test]
fn a_wait_for_the_answer_to_a_failed_put_gives_the_failure() {
    assert_error(after_failure(0x13, &[wait(0, 1)]), ErrorKind::System, &["a remote access error"]);
}

#[test]
fn a_peer_that_gives_up_first_does_not_hide_the_failure() {
    soft(&format!("fail=0x13@{LATER}")).run(2, |rank| {
        let player = Player::new(rank, 100)?;
        if rank.rank() == 1 {
            player.devcomm.abort("it heard nothing");
        }
        rank.barrier()?;
        if rank.rank() == 0 {
            let steps = [&[put(1, 0, 0, 100); LATER][..], &[flush(), wait(0, 1)]].concat();
            let words = ["heard nothing", "a request to rank 1 had ended with a remote access"];
            assert_error(player.play(&steps), ErrorKind::PeerFailed, &words);
        }
        // As in `after_failure`.
        let _ = rank.barrier();
        Ok(())
    });
}

#[test]
fn a_failure_that_no_kernel_has_seen_is_not_forgotten() {
    let outcome = soft(&format!("fail=0x14@{LATER}")).try_run(2, |rank| {
        let (sender, waiter) = (Player::new(rank, 100)?, Player::new(rank, 100)?);
        // A GPU retires a devcomm only once every rank's streams are idle.
        rank.stream.synchronize()?;
        rank.barrier()?;
        if rank.rank() == 1 {
            return rank.barrier();
        }
        sender.play(&[put(1, 0, 0, 100); LATER])?;
        drop(sender);
        rank.stream.synchronize()?;
        waiter.play(&[wait(0, 1)]).map(drop)
    });
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("a remote operation error"), "{error}");
}

#[test]
fn silence_loses_the_peer_and_fails_gets_but_not_puts() {
    after_failure(0x15, &[flush()]).unwrap();
    let port = "port softnic0:1 reports no answer after all retries";
    assert_error(after_failure(0x15, &[wait(0, 1)]), ErrorKind::PeerFailed, &["rank 1", port]);
    for get in [get(1, 0, 0, 100), transfer(op::GET_TO_BUFFER, 1, 0, 0, 100)] {
        assert_error(
            after_failure(0x15, &[get, flush()]),
            ErrorKind::PeerFailed,
            &["was not answered", port],
        );
    }
}

#[test]
fn a_held_doorbell_is_rung_by_whatever_follows() {
    let (held, aside) =
        (put(1, 0, 0, 100).adding(0, 1).with(flag::DEFERRED), Requirements::new().contexts(2));
    let polled = [step(op::TAKE_TICKET), step(op::POLL_TICKET)];
    let followers: [&[Step]; 5] =
        [&[], &[wait(1, 1)], &[flush()], &polled, &[signal(1, 2, 1).on(1)]];
    soft("").run(2, |rank| {
        followers.iter().enumerate().try_for_each(|(salt, follower)| {
            let player = Player::with(rank, 100, aside)?;
            if rank.rank() == 0 {
                let first = [fill(0, 100, salt), held, held, dawdle(Duration::from_millis(1))];
                player.play(&[&first, *follower].concat())?;
            } else {
                player.play(&[wait(0, 2), signal(0, 1, 1)])?;
                assert_same(&player.held(0..100)?, &filling(salt, 100), salt);
            }
            rank.barrier()
        })
    });
}

#[test]
fn it_works_with_what_an_older_driver_offers() {
    let tuned = |job: warpwire::Builder| {
        job.set("WARPWIRE_MAX_RD_ATOMIC", 3).set("WARPWIRE_STAGING_BYTES", 8192)
    };
    for options in ["no-dedicated-uar,no-dmabuf", "no-peermem"] {
        soft(options).with(tuned).run(2, check_transfers_work);
    }
}

#[test]
fn a_route_that_moves_nothing_is_refused_on_every_rank() {
    // The first two requests test the path.
    let outcome = soft("fail=0x13@2").try_run(2, |_| Ok(()));
    assert_error(
        outcome,
        ErrorKind::System,
        &["the gdaki-soft route does not work", "remote access error"],
    );
}

#[test]
fn a_route_that_cannot_be_had_says_why() {
    let connect = |route, name: &str, value: &str| {
        Setup::mapped()
            .with(|job| job.hosts(2).net(route).set(name, value))
            .try_run(2, |_: &Rank| Ok(()))
    };
    for route in [Verbs, Gdaki] {
        let words = [&format!("the {route} route does not work"), "cannot load libabsent.so"];
        assert_error(
            connect(route, "WARPWIRE_VERBS_LIBRARY", "libabsent.so"),
            ErrorKind::Unavailable,
            &words,
        );
    }
    let words = ["softnic0: left out by WARPWIRE_NICS"];
    assert_error(connect(GdakiSoft, "WARPWIRE_NICS", "mlx5_0"), ErrorKind::Unavailable, &words);
    assert_error(
        connect(GdakiSoft, "WARPWIRE_GID_INDEX", "99"),
        ErrorKind::Unavailable,
        &["at index 99"],
    );
    assert_error(
        connect(GdakiSoft, "WARPWIRE_CHAOS", "1"),
        ErrorKind::Invalid,
        &["chaos mode needs a proxy"],
    );
    assert_error(
        connect(Direct, "WARPWIRE_SEED", "1"),
        ErrorKind::Unavailable,
        &["not all ranks can map"],
    );
}
