//! Faults on the wire between two Soft-RoCE ports. Rank 0 has rxe0, on wire0, and rank 1 the other
//! end. `scripts/test rdma` runs these, one at a time, in the guest that has those.

use std::collections::BTreeSet;
use std::io::Read;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};
use warpwire::{ErrorKind, Requirements, Result, Route};
use warpwire_suite::teams::WORLD;

use super::{Exchange, REUSED};
use crate::common::{Setup, assert_error, assert_same};
use crate::script::{Player, barrier, fill, filling, flush, observe, put, read, wait};

const HANG_GUARD: Duration = Duration::from_secs(180);

/// A request fails after 4 tries, 34 ms apart.
pub(super) fn job(ranks: usize, staged: bool) -> Setup {
    Setup::emulated().with(|job| {
        let job = if staged { job.set("WARPWIRE_STAGING", "always") } else { job };
        let job = job.hosts(ranks).timeout(HANG_GUARD).net(Route::Verbs);
        let job = job.set("WARPWIRE_RECOVERY_MS", HANG_GUARD.as_millis());
        job.set("WARPWIRE_RDMA_TIMEOUT", 13).set("WARPWIRE_RDMA_RETRIES", 3)
    })
}

pub(super) fn shell(line: &str) -> String {
    let output = Command::new("sh").args(["-ec", line]).output().unwrap();
    assert!(output.status.success(), "`{line}`: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A queueing discipline on one end of the wire, until this is dropped.
struct Damage(String);

impl Damage {
    fn queue(wire: &str, discipline: &str) -> Self {
        shell(&format!("tc qdisc add dev {wire} root {discipline}"));
        Self(format!("tc qdisc del dev {wire} root"))
    }
}

impl Drop for Damage {
    fn drop(&mut self) {
        shell(&self.0);
    }
}

/// Both ports are down until this is dropped.
struct Cut;

impl Cut {
    fn new() -> Self {
        shell("ip link set wire0 down");
        Self
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        shell("ip link set wire0 up");
        let is_up =
            |port| text(&format!("/sys/class/infiniband/{port}/ports/1/state")).contains("ACTIVE");
        until("the ports are up", || is_up("rxe0") && is_up("rxe1"));
    }
}

pub(super) fn text(path: &str) -> String {
    std::fs::read_to_string(path).unwrap()
}

fn sent_bytes() -> u64 {
    text("/sys/class/net/wire0/statistics/tx_bytes").trim().parse().unwrap()
}

/// One of Soft-RoCE's counters, for both ports together.
fn counted(name: &str) -> u64 {
    let of = |port| text(&format!("/sys/class/infiniband/{port}/ports/1/hw_counters/{name}"));
    ["rxe0", "rxe1"].map(|port| of(port).trim().parse::<u64>().unwrap()).iter().sum()
}

pub(super) fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < HANG_GUARD, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn two_percent_of_packets_are_lost() {
    let _damage = ["wire0", "wire1"].map(|wire| Damage::queue(wire, "netem loss 2%"));
    for staged in [false, true] {
        let before = counted("completer_retry_err");
        job(3, staged).run(3, |rank| Exchange::new(rank, 10, 20_001, Requirements::new())?.check());
        assert!(counted("completer_retry_err") > before, "nothing was sent again");
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn the_link_flaps_in_mid_transfer() {
    const ROUNDS: usize = 2;
    const LEN: usize = 100_001;
    for staged in [false, true] {
        job(3, staged).run(3, |rank| {
            let exchange = Exchange::new(rank, ROUNDS, LEN, Requirements::new())?;
            if rank.rank() != 0 {
                return rank.barrier().and_then(|()| exchange.check());
            }
            // The wire all but stops in the middle of a put, so the cut cannot come too late.
            let stall =
                Damage::queue("wire0", &format!("tbf burst {} rate 32kbit limit 8mb", LEN / 2));
            let start = sent_bytes();
            rank.barrier()?;
            let over = AtomicBool::new(false);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    until("the transfer began", || sent_bytes() - start > LEN as u64 / 3);
                    let _cut = Cut::new();
                    drop(stall);
                    // This is long after the last retry.
                    std::thread::sleep(Duration::from_secs(1));
                    assert!(!over.load(Ordering::Relaxed), "the transfer was over before the cut");
                });
                exchange.check().map(|()| over.store(true, Ordering::Relaxed))
            })
        });
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn an_add_whose_acknowledgement_is_dropped_counts_once() {
    const LEN: usize = 9000;
    job(2, false).run(2, |rank| {
        let player = Player::new(rank, LEN)?;
        player.play(&[fill(0, LEN, rank.rank()), barrier(WORLD, 0..1), flush()])?;
        rank.barrier()?;
        if rank.rank() == 0 {
            let (_deaf, before) =
                (Damage::queue("wire1", "netem loss 100%"), counted("retry_exceeded_err"));
            // No acknowledgement ever comes, so only the peer's word can end the flush.
            player.play(&[put(1, 0, 0, LEN).adding(0, 5), flush()])?;
            until("the add failed", || counted("retry_exceeded_err") > before);
        } else {
            player.play(&[wait(0, 5), observe(0, 0, LEN), fill(0, LEN, REUSED)])?;
        }
        rank.barrier()?;
        let notes = player.play(&[barrier(WORLD, 0..1), read(0)])?;
        if rank.rank() == 1 {
            assert_eq!(notes[0][0], 5);
            assert_same(&player.seen(0..LEN)?, &filling(0, LEN), "the put");
            assert_same(&player.held(0..LEN)?, &filling(REUSED, LEN), "the reused buffer");
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_link_that_stays_down_gives_an_error_with_port_and_peer() {
    let cut = std::sync::OnceLock::new();
    job(2, false).with(|job| job.set("WARPWIRE_RECOVERY_MS", 500)).run(2, |rank| {
        let (player, me, peer) = (Player::new(rank, 100)?, rank.rank(), rank.next());
        rank.barrier()?;
        cut.get_or_init(Cut::new);
        let outcome = player.play(&[put(peer, 0, 0, 100).adding(0, 1), wait(0, 1)]);
        let words = [format!("port rxe{me}:1 of rank {me}"), format!("rank {peer} ")];
        assert_error(outcome, ErrorKind::PeerFailed, &[&words[0], &words[1]]);
        Ok(())
    });
}

/// The traffic classes of the RoCE packets that arrive on either end while `traffic` runs.
fn classes_during(traffic: impl FnOnce() -> Result<()>) -> Result<BTreeSet<u8>> {
    const AF_PACKET: i32 = 17;
    const ROCE_PORT: [u8; 2] = 4791_u16.to_be_bytes();
    let ip = i32::from(0x0800_u16.to_be());
    let mut tap = Socket::new(Domain::from(AF_PACKET), Type::DGRAM, Some(ip.into())).unwrap();
    tap.set_nonblocking(true).unwrap();
    traffic()?;
    let (mut classes, mut headers) = (BTreeSet::new(), [0; 28]);
    while tap.read(&mut headers).is_ok() {
        if headers[9] == 17 && headers[22..24] == ROCE_PORT {
            classes.insert(headers[1]);
        }
    }
    Ok(classes)
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn each_devcomm_has_its_traffic_class_on_the_wire() {
    // Nothing may be sent again, after its turn.
    job(2, false).with(|job| job.set("WARPWIRE_RDMA_TIMEOUT", 20)).run(2, |rank| {
        let classes = [106, 32];
        let players =
            classes.map(|class| Player::with(rank, 100, Requirements::new().traffic_class(class)));
        for (class, player) in classes.into_iter().zip(players) {
            let steps = [put(rank.next(), 0, 0, 100).adding(0, 1), wait(0, 1), flush()];
            let seen = classes_during(|| {
                rank.barrier()?;
                player?.play(&steps).map(drop)
            })?;
            assert_eq!(seen, [class].into());
            rank.barrier()?;
        }
        Ok(())
    });
}
