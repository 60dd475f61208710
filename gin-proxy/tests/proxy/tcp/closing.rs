//! Peers that leave, politely or not.

use std::time::Duration;

use warpwire_proxy::transport::{Event, Token};
use warpwire_proxy::{Engine, Transport};
use warpwire_task::Backlog;

use super::wire::{self, Header};
use super::{DATA, IN_PLACE, MODES, Rank, SIGNAL, WINDOW, drive, send};
use crate::support::{at, noise, strong};

/// More than the sockets of all substreams can buffer.
const FLOOD: u64 = 40 << 20;

/// Posts work that a silent peer leaves pending on every substream. Returns the batches that read.
fn post_pending_work(rank: &mut Rank) -> [Token; 2] {
    rank.post(&[rank.write(1, DATA, DATA, FLOOD, strong(at(WINDOW, SIGNAL), 1))]);
    let small = rank.post(&[rank.read(1, DATA, DATA + FLOOD, 8); 100]);
    [small, rank.post(&[rank.read(1, DATA, DATA + FLOOD + 8, 1 << 20)])]
}

#[test]
fn a_peer_that_vanishes_is_lost_once_and_every_batch_ends() {
    for mode in MODES {
        let (mut rank, peer) = Rank::facing_sockets(mode);
        let before = post_pending_work(&mut rank);
        drop(peer);
        rank.poll_until("it is lost", |rank| rank.has_finished() && !rank.losses().is_empty());
        let after = post_pending_work(&mut rank);
        rank.poll_until("later work has ended", |rank| rank.has_finished());
        rank.assert_outcomes(&[before, after].concat());
        assert_eq!(rank.losses(), [&Event::Lost(1, None)]);
    }
}

#[test]
fn a_peer_that_says_goodbye_is_not_lost_and_every_batch_ends() {
    for mode in MODES {
        let (mut rank, peer) = Rank::facing_sockets(mode);
        let before = post_pending_work(&mut rank);
        peer.iter().for_each(|substream| send(substream, Header::bare(wire::GOODBYE), &[]));
        rank.poll_until("the work has ended", |rank| rank.has_finished());
        let after = post_pending_work(&mut rank);
        rank.poll_until("later work has ended", |rank| rank.has_finished());
        rank.assert_outcomes(&[before, after].concat());
        assert!(rank.losses().is_empty());
    }
}

#[test]
fn a_signal_never_guarantees_a_write_that_was_cut_short() {
    let (mut rank, mut peer) = Rank::facing_sockets(IN_PLACE);
    send(&peer[0], Header::after(2, 1), &Header::addition(at(WINDOW, SIGNAL), 1).encode());
    send(&peer[2], Header::new(wire::WRITE, at(WINDOW, DATA), 4), &[1, 2, 3]);
    peer.pop();
    rank.poll_until("it is lost", |rank| !rank.losses().is_empty());
    rank.poll_until("all lanes have closed", |rank| rank.tcp.close());
    assert_eq!(rank.signal(), 0);
}

#[test]
fn what_is_posted_just_before_the_engine_is_dropped_arrives() {
    const BYTES: u64 = 16 << 20;
    let source = noise(1, BYTES);
    for mode in MODES {
        let [mut sender, mut receiver] = Rank::pair(mode);
        sender.memory.write(DATA, &source);
        sender.post(&[sender.write(1, DATA, DATA, BYTES, strong(at(WINDOW, SIGNAL), 1))]);
        let engine = Engine::spawn(sender.tcp, sender.windows, Duration::ZERO, |_, _| {}).unwrap();
        let dropping = std::thread::spawn(move || drop(engine));
        receiver
            .poll_until("the sender has gone", |rank| dropping.is_finished() && rank.signal() == 1);
        assert!(receiver.memory.read(DATA, BYTES) == source, "{mode:?}");
        assert!(receiver.losses().is_empty());
    }
}

#[test]
fn two_ranks_close_at_once_without_a_loss() {
    for mode in MODES {
        let mut ranks = Rank::pair(mode);
        for (me, rank) in ranks.iter_mut().enumerate() {
            rank.post(&[rank.write(
                1 - me as u32,
                DATA,
                2 << 20,
                1 << 20,
                strong(at(WINDOW, SIGNAL), 1),
            )]);
        }
        drive(&mut ranks, "both have sent", |ranks| ranks.iter().all(Rank::has_finished));
        drive(&mut ranks, "both have closed", |[a, b]| a.tcp.close() & b.tcp.close());
        drive(&mut ranks, "both signals are in", |[a, b]| a.signal() == 1 && b.signal() == 1);
        assert!(ranks.iter().all(|rank| rank.losses().is_empty()));
    }
}

#[test]
fn sleeping_substreams_always_hear_of_the_close() {
    for _ in 0..30 {
        let mut ranks = Rank::pair(super::Mode { substreams: 9, ..IN_PLACE });
        std::thread::sleep(Duration::from_millis(2));
        drive(&mut ranks, "it has closed", |[a, _]| a.tcp.close());
        assert!(ranks[1].losses().is_empty());
    }
}

#[test]
fn one_broken_substream_ends_the_work_on_all_the_others() {
    for broken in 0..IN_PLACE.substreams {
        let (mut rank, peer) = Rank::facing_sockets(IN_PLACE);
        let reads = [8, 1 << 20].map(|bytes| rank.post(&[rank.read(1, DATA, DATA, bytes)]));
        // Lets the substreams send their reads and fall asleep.
        peer.iter().for_each(|substream| assert_eq!(substream.peek(&mut [0]).unwrap(), 1));
        rank.poll();
        std::thread::sleep(Duration::from_millis(20));
        send(&peer[broken], Header::bare(0), &[]);
        rank.poll_until("the work has ended", |rank| rank.has_finished());
        rank.assert_outcomes(&reads);
    }
}

#[test]
fn an_ending_engine_waits_for_a_slow_peer_that_keeps_reading() {
    const BYTES: u64 = 16 << 20;
    let [peer, ours] = super::connect(super::Mode { substreams: 2, ..IN_PLACE });
    // With small buffers, the sender is busy until nearly all has been read.
    rustix::net::sockopt::set_socket_send_buffer_size(&ours[1], 128 << 10).unwrap();
    rustix::net::sockopt::set_socket_recv_buffer_size(&peer[1], 128 << 10).unwrap();
    let mut sender = Rank::new(super::Mode { substreams: 2, ..IN_PLACE }, vec![(1, ours)]);
    sender.post(&[sender.write(1, DATA, DATA, BYTES, None)]);
    let engine = Engine::spawn(sender.tcp, sender.windows, Duration::ZERO, |_, _| {}).unwrap();
    let dropping = std::thread::spawn(move || drop(engine));
    // This takes three seconds, which is longer than an engine waits for a peer that reads nothing.
    let mut frame = vec![0; 48 + warpwire_proxy::transport::tcp::MAX_PAYLOAD];
    let received = (0..64).take_while(|_| {
        std::thread::sleep(Duration::from_millis(48));
        std::io::Read::read_exact(&mut &peer[1], &mut frame).is_ok()
    });
    let received = received.count();
    drop(peer);
    dropping.join().unwrap();
    assert_eq!(received, 64);
}

#[test]
fn a_window_outlives_the_deliveries_into_it() {
    for substream in [0, 1] {
        let (mut rank, peer) = Rank::facing_sockets(super::STAGED);
        rank.gpu.as_ref().unwrap().pause(true);
        send(&peer[substream], Header::new(wire::WRITE, at(WINDOW, DATA), 2), &[1, 2]);
        peer.iter().for_each(|substream| send(substream, Header::bare(wire::GOODBYE), &[]));
        rank.poll_until("it is in the inbox", |rank| {
            rank.gpu.as_ref().unwrap().receive_ring.pushed() > 0
        });
        rank.windows.remove(WINDOW);
        for _ in 0..50 {
            rank.poll();
            assert!(!rank.tcp.close() && std::sync::Arc::strong_count(&rank.memory) == 2);
            std::thread::sleep(Duration::from_millis(1));
        }
        rank.gpu.as_ref().unwrap().pause(false);
        rank.poll_until("it has closed", |rank| rank.tcp.close());
        assert_eq!(rank.memory.read(DATA, 2), [1, 2]);
    }
}

#[test]
fn closing_does_not_wait_for_writes_that_the_peer_gave_up() {
    let (mut rank, peer) = Rank::facing_sockets(IN_PLACE);
    send(&peer[0], Header::after(1, 1), &Header::addition(at(WINDOW, SIGNAL), 1).encode());
    assert!(!rank.tcp.close());
    rank.poll();
    for mut substream in &peer {
        let mut heard = Vec::new();
        std::io::Read::read_to_end(&mut substream, &mut heard).unwrap();
        assert_eq!(heard, Header::bare(wire::GOODBYE).encode());
    }
    drop(peer);
    rank.poll_until("it has closed", |rank| rank.tcp.close());
    assert_eq!((rank.signal(), rank.losses().len()), (0, 0));
}

#[test]
fn a_read_after_the_close_fails() {
    let (mut rank, _peer) = Rank::facing_sockets(IN_PLACE);
    rank.tcp.close();
    let reads = [8, 1 << 20].map(|bytes| rank.post(&[rank.read(1, DATA, DATA, bytes)]));
    rank.poll_until("both have ended", |rank| rank.has_finished());
    rank.assert_outcomes(&reads);
}
