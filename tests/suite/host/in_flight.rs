//! A rank can drop things, panic or leave while puts and gets are in flight.

use std::panic::{catch_unwind, resume_unwind};
use std::sync::Mutex;

use warpwire::ErrorKind;

use crate::common::{Setup, assert_error, assert_same, job, random_bytes};
use crate::script::{Player, Step, check_transfers_work, flush, get, observe, put, signal, wait};

const LEN: usize = 150_000;

/// Puts and gets that nothing waits for. They need a window of `3 * LEN`.
fn traffic(peer: usize) -> Vec<Step> {
    [put(peer, LEN, 0, LEN), get(peer, 2 * LEN, 0, LEN)].repeat(20)
}

#[test]
fn a_window_that_its_owner_dropped_still_answers_gets() {
    job(2, |rank| {
        let (player, data) = (Player::new(rank, LEN)?, random_bytes(1, LEN));
        if rank.rank() == 1 {
            rank.stream.write(&player.memory.local(), &data)?;
        }
        let player = (rank.rank() == 0).then_some(player);
        // This would take the memory and the id over, if they were free.
        check_transfers_work(rank)?;
        if let Some(player) = player {
            player.play(&[get(1, 0, 0, LEN), flush()])?;
            assert_same(&player.held(0..LEN)?, &data, ());
        }
        rank.barrier()
    });
}

#[test]
fn dropping_a_window_and_its_devcomm_under_puts_and_gets_harms_no_others() {
    job(2, |rank| {
        let doomed = Player::new(rank, 3 * LEN)?;
        rank.stream.write(&doomed.memory.local(), &vec![0xff; 3 * LEN])?;
        doomed.start(&traffic(rank.next()))?;
        drop(doomed);
        rank.stream.synchronize()?;
        let successor = rank.window::<u8>("successor", 3 * LEN)?;
        check_transfers_work(rank)?;
        assert_same(&rank.read(&successor.local())?, &vec![0; 3 * LEN], ());
        Ok(())
    });
}

#[test]
fn a_panic_under_puts_and_gets_ends_the_peers_kernel() {
    Setup::any_route().each(2, |_, setup| {
        let heard = Mutex::new(None);
        let panic = catch_unwind(|| {
            setup.run(2, |rank| {
                let player = Player::new(rank, 3 * LEN)?;
                player.start(&[traffic(rank.next()), vec![flush(), wait(0, 1)]].concat())?;
                rank.barrier()?;
                if rank.rank() == 1 {
                    resume_unwind(Box::new("rank 1's own"));
                }
                heard.lock().unwrap().insert(rank.stream.synchronize()).clone()
            })
        });
        assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"rank 1's own"));
        let heard = heard.into_inner().unwrap().unwrap();
        assert_error(heard, ErrorKind::PeerFailed, &["rank 0 gave up on rank 1"]);
    });
}

#[test]
fn the_last_puts_of_a_rank_that_leaves_at_once_arrive() {
    // More than a socket takes at once.
    const LONG: usize = 6 << 20;
    let data = random_bytes(0, LONG);
    for leaver in [0, 1] {
        job(2, |rank| {
            let (player, peer) = (Player::new(rank, LONG)?, rank.next());
            if rank.rank() == leaver {
                rank.stream.write(&player.memory.local(), &data)?;
                let steps = [put(peer, 9, 9, LONG - 9), put(peer, 0, 0, 9), signal(peer, 0, 1)];
                return player.play(&steps).map(drop);
            }
            assert_error(rank.barrier(), ErrorKind::PeerFailed, &["left the job"]);
            player.play(&[wait(0, 1), observe(0, 0, LONG)])?;
            assert_same(&player.seen(0..LONG)?, &data, leaver);
            Ok(())
        });
    }
}
