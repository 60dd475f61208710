//! A plugin's channel in the place of a socket.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};

use warpwire_proxy::transport::plugin::Channel;

use super::wire::{self, Header};
use super::{DATA, IN_PLACE, Mode, Rank, SIGNAL, WINDOW, connect};
use crate::support::{at, noise};

/// It has a descriptor, and so is not polled.
struct Watched(TcpStream);

impl Channel for Watched {
    unsafe fn send(&mut self, parts: &[*const [u8]]) -> io::Result<usize> {
        // SAFETY: the caller guarantees the parts, and no kernel writes them here.
        self.0.write(unsafe { &*parts[0] })
    }

    unsafe fn receive(&mut self, to: *mut [u8]) -> io::Result<usize> {
        // SAFETY: the caller guarantees `to`, and no kernel reads it here.
        self.0.read(unsafe { &mut *to })
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }
}

#[test]
fn what_came_with_a_long_payload_is_read_though_no_event_follows() {
    const BYTES: u64 = 20 << 10;
    let mode = Mode { substreams: 1, ..IN_PLACE };
    let ([mut theirs, mut ours], payload) = (connect(mode), noise(1, BYTES));
    let write = Header::new(wire::WRITE, at(WINDOW, DATA), BYTES).encode();
    let signal = Header::addition(at(WINDOW, SIGNAL), 1).encode();
    theirs[0].write_all(&[&write[..], &payload, &signal].concat()).unwrap();
    ours[0].set_nonblocking(true).unwrap();
    let channel: Box<dyn Channel> = Box::new(Watched(ours.remove(0)));
    let mut rank = Rank::new(mode, vec![(1, vec![channel])]);
    rank.poll_until("the signal comes", |rank| rank.signal() == 1);
    assert!(rank.memory.read(DATA, BYTES) == payload);
}
