//! One socket: what waits to be sent on it, and the reads that it owes or is owed.

use std::collections::VecDeque;
use std::io;

use super::Socket;
use super::frame::{Frame, Kind};
use super::landing::Hold;
use super::receipt::Receipt;
use super::receive::Receiver;

/// A payload up to this size is copied behind its header, so that many go in one piece.
const COPIED_BYTES: usize = 2 << 10;
/// The most reads that a connection has outstanding.
pub(super) const MAX_READS: usize = 64;
const MAX_PIECES: usize = 64;

/// A frame for a connection to send.
pub(super) struct Order {
    pub(super) frame: Frame,
    /// The payload's source, or a read's target.
    address: u64,
    /// Whether a read's target is in a window.
    in_window: bool,
    receipt: Receipt,
}

impl Order {
    pub(super) fn send(frame: Frame, from: u64, receipt: &Receipt) -> Self {
        Self { frame, address: from, in_window: false, receipt: receipt.clone() }
    }

    pub(super) fn read(frame: Frame, to: u64, in_window: bool, receipt: &Receipt) -> Self {
        Self { frame, address: to, in_window, receipt: receipt.clone() }
    }

    /// For a peer that is gone.
    pub(super) fn abandon(self, peer: u32) {
        if self.frame.kind.asks() {
            self.receipt.fail_read(peer);
        }
    }

    pub(super) fn target(&self) -> (u64, bool) {
        (self.address, self.in_window)
    }
}

/// Some headers and small payloads, and then perhaps a large payload in its own memory.
#[derive(Default)]
struct Piece {
    bytes: Vec<u8>,
    payload: (u64, usize),
    receipts: Vec<Receipt>,
    hold: Option<Hold>,
}

pub(super) struct Connection {
    pub(super) peer: u32,
    pub(super) socket: Socket,
    /// With edge-triggered events, these stay set until a call would block.
    pub(super) readable: bool,
    pub(super) writable: bool,
    /// A read that comes back short may not have been the last: the end of the stream is waiting, or events do not
    /// say.
    pub(super) may_end: bool,
    outgoing: VecDeque<Piece>,
    /// How much of the first piece has been sent.
    sent: usize,
    /// Our reads, oldest first. The first `MAX_READS` have been asked for.
    pub(super) reads: VecDeque<Order>,
    pub(super) receiver: Receiver,
    pub(super) said_goodbye: bool,
}

impl Connection {
    pub(super) fn new(peer: u32, socket: Socket) -> Self {
        let (outgoing, reads, receiver) = Default::default();
        Self {
            peer,
            may_end: !socket.tells_direction(),
            socket,
            readable: true,
            writable: true,
            outgoing,
            sent: 0,
            reads,
            receiver,
            said_goodbye: false,
        }
    }

    pub(super) fn order(&mut self, order: Order) {
        if order.frame.kind.asks() {
            if self.reads.len() < MAX_READS {
                self.queue(order.frame, 0, None);
            }
            return self.reads.push_back(order);
        }
        let receipts = &mut self.queue(order.frame, order.address, None).receipts;
        if !receipts.last().is_some_and(|last| last.is(&order.receipt)) {
            receipts.push(order.receipt);
        }
    }

    /// Takes the oldest read, now that it has been answered, and asks for the next in line.
    pub(super) fn answered(&mut self) -> Option<Order> {
        if let Some(next) = self.reads.get(MAX_READS) {
            self.queue(next.frame, 0, None);
        }
        self.reads.pop_front()
    }

    /// The payload at `from` stays valid while `hold`, or a receipt put into the result, lives.
    fn queue(&mut self, frame: Frame, from: u64, hold: Option<Hold>) -> &mut Piece {
        if self.outgoing.back().is_none_or(|last| last.payload.1 > 0 || last.bytes.len() > 64 << 10)
        {
            self.outgoing.push_back(Piece::default());
        }
        let piece = self.outgoing.back_mut().expect("one was just added");
        piece.bytes.extend_from_slice(&frame.encode());
        match frame.payload() {
            0 => {}
            bytes @ ..=COPIED_BYTES => {
                piece.bytes.reserve(bytes);
                // SAFETY: the source is valid, and the room was reserved. A kernel may be writing the
                // source, so no reference to it is made.
                unsafe {
                    let end = piece.bytes.as_mut_ptr().add(piece.bytes.len());
                    warpwire_simt::racy::copy(end, from as *const u8, bytes);
                    piece.bytes.set_len(piece.bytes.len() + bytes);
                }
            }
            bytes => (piece.payload, piece.hold) = ((from, bytes), hold),
        }
        piece
    }

    /// Sends a frame of our own. Its payload at `from` stays valid while `hold` lives.
    pub(super) fn reply(&mut self, frame: Frame, from: u64, hold: Option<Hold>) {
        if !self.said_goodbye {
            self.queue(frame, from, hold);
        }
    }

    /// Drops what a broken socket will never take. Nothing may follow the gap.
    pub(super) fn stop_sending(&mut self) -> bool {
        let _ = self.socket.finish();
        (self.sent, self.readable, self.may_end) = (0, true, true);
        self.outgoing.clear();
        true
    }

    pub(super) fn backlog(&self) -> usize {
        self.outgoing.len()
    }

    pub(super) fn say_goodbye(&mut self) {
        self.reply(Frame::bare(Kind::Goodbye), 0, None);
        self.said_goodbye = true;
    }

    /// Sends until the socket is full, and says whether it took anything.
    pub(super) fn flush(&mut self) -> io::Result<bool> {
        let mut progress = false;
        while self.writable && !self.outgoing.is_empty() {
            match self.send_some() {
                Ok(count) => self.sent += count,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => self.writable = false,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
            progress |= self.writable;
            while let Some(piece) =
                self.outgoing.pop_front_if(|piece| piece.bytes.len() + piece.payload.1 <= self.sent)
            {
                self.sent -= piece.bytes.len() + piece.payload.1;
            }
            if self.said_goodbye && self.outgoing.is_empty() {
                self.socket.finish()?;
            }
        }
        Ok(progress)
    }

    fn send_some(&mut self) -> io::Result<usize> {
        let mut parts =
            [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; 2 * MAX_PIECES];
        let (mut count, mut skip) = (0, self.sent);
        let pieces = self.outgoing.iter().take(MAX_PIECES);
        for (address, bytes) in pieces
            .flat_map(|piece| [(piece.bytes.as_ptr() as u64, piece.bytes.len()), piece.payload])
        {
            if bytes > skip {
                parts[count] = libc::iovec {
                    iov_base: (address + skip as u64) as *mut _,
                    iov_len: bytes - skip,
                };
                count += 1;
            }
            skip = skip.saturating_sub(bytes);
        }
        // SAFETY: each part is valid while its piece lives.
        unsafe { self.socket.send(&parts[..count]) }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.reads.drain(..).for_each(|read| read.abandon(self.peer));
    }
}
