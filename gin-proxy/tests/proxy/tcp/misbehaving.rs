//! A peer that has the key, and breaks the protocol.

use std::io::Write;

use warpwire_proxy::transport::Event;
use warpwire_proxy::transport::tcp::MAX_PAYLOAD;

use super::wire::{self, Header};
use super::{DATA, GUARD, IN_PLACE, Mode, Rank, SIGNAL, STAGED, WINDOW, WINDOW_END, connect, send};
use crate::support::at;

/// Rank 1 sends `stream` on `substream`, and then a frame that is fine by itself. Rank 2 behaves.
#[track_caller]
fn assert_dropped(mode: Mode, substream: usize, stream: &[u8], reason: &str) {
    let ([bad, first], [good, second]) = (connect(mode), connect(mode));
    let mut rank = Rank::new(mode, vec![(1, first), (2, second)]);
    let signal = Header::addition(at(WINDOW, SIGNAL), 1);
    (&bad[substream]).write_all(&[stream, &signal.encode()].concat()).unwrap();
    rank.poll_until("the peer is dropped", |rank| !rank.losses().is_empty());

    send(&good[0], signal, &[]);
    rank.poll_until("the other peer gets through", |rank| rank.signal() > 0);
    let named = matches!(rank.losses()[..], [Event::Lost(1, Some(why))] if why.contains(reason));
    assert!(named, "{reason}: {:?}", rank.events);
    let mut expected = vec![0; 4096];
    assert_eq!(rank.memory.read(WINDOW_END + GUARD - 4096, 4096), expected, "{reason}");
    expected[SIGNAL as usize..][..8].copy_from_slice(&1_u64.to_ne_bytes());
    assert_eq!(rank.memory.read(0, 4096), expected, "{reason}");
}

#[test]
fn a_wrong_frame_touches_nothing_and_drops_only_its_sender() {
    let frame =
        |kind, offset, bytes| Header { value: !0, ..Header::new(kind, at(WINDOW, offset), bytes) };
    let adding = |kind, word| Header { add: Some((at(WINDOW, word), 1)), ..frame(kind, DATA, 8) };
    let too_long = MAX_PAYLOAD as u64 + 1;
    let cases = [
        (frame(wire::WRITE, WINDOW_END - 7, 8), "outside"),
        (frame(wire::WRITE, GUARD - 1, 8), "outside"),
        (frame(wire::WRITE, u64::MAX - 3, 8), "outside"),
        (frame(wire::VALUE, WINDOW_END, 1), "outside"),
        (frame(wire::READ, WINDOW_END - 7, 8), "outside"),
        (adding(wire::WRITE, WINDOW_END), "outside"),
        (adding(wire::VALUE, GUARD - 8), "outside"),
        (adding(wire::WRITE, DATA + 4), "offset 132"),
        (frame(wire::VALUE, DATA, 9), "the limit is 8"),
        (frame(wire::WRITE, DATA, too_long), "the limit is 262144"),
        (frame(wire::READ, DATA, too_long), "the limit is 262144"),
        (adding(wire::READ, SIGNAL), "malformed Read"),
        (frame(wire::GOODBYE, DATA, 1), "malformed Goodbye"),
        (Header::bare(0), "unknown kind 0"),
        (Header::bare(9), "unknown kind 9"),
        (frame(wire::ANSWER, DATA, 8), "answered a read that was not made"),
        (Header::bare(wire::NO_ANSWER), "refused a read that was not made"),
        (Header::after(3, 0), "substream 3"),
    ];
    for (header, reason) in cases {
        let stream = [header.encode(), vec![0xEE; 8]].concat();
        assert_dropped(IN_PLACE, 0, &stream, reason);
        assert_dropped(STAGED, 1, &stream, reason);
    }
}

#[test]
fn too_many_reads_drop_their_sender() {
    let read = Header::new(wire::READ, at(WINDOW, DATA), MAX_PAYLOAD as u64);
    assert_dropped(IN_PLACE, 0, &read.encode().repeat(300), "reads at once");
}

#[test]
fn an_answer_of_the_wrong_size_fails_the_read() {
    let (mut rank, peer) = Rank::facing_sockets(IN_PLACE);
    let read = rank.post(&[rank.read(1, DATA, DATA, 8)]);
    send(&peer[0], Header::new(wire::ANSWER, at(0, 0), 9), &[0xEE; 9]);
    rank.poll_until("the read has ended", |rank| rank.has_finished());
    rank.assert_outcomes(&[read]);
    assert_eq!((rank.losses().len(), rank.memory.read(DATA, 16)), (1, vec![0; 16]));
}
