//! The bootstrap root's end of one link. It never blocks, since all roots of a process share a thread.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use super::Instant;
use crate::wire::Token;

/// A member's link always reads, so one that takes no bytes for this long is stopped or gone.
pub(super) const WRITE_PATIENCE: Duration = Duration::from_secs(5);

pub(super) enum Role {
    Stranger { challenge: Token },
    Member { rank: usize },
}

pub(super) struct Connection {
    pub(super) socket: TcpStream,
    pub(super) pending: Vec<u8>,
    pub(super) role: Role,
    pub(super) open: bool,
    /// The frames that are not yet sent in full. `sent` counts the bytes of the first that are.
    outgoing: VecDeque<Arc<[u8]>>,
    sent: usize,
    /// While the socket is full: when to give up on it.
    pub(super) stalled: Option<Instant>,
}

impl Connection {
    pub(super) fn new(socket: TcpStream, role: Role) -> Self {
        warpwire_task::fork::close_in_children(&socket);
        let (pending, outgoing) = Default::default();
        Self { socket, pending, role, open: true, outgoing, sent: 0, stalled: None }
    }

    pub(super) fn send(&mut self, frames: &[u8]) {
        self.queue(frames.into());
        self.flush();
    }

    pub(super) fn queue(&mut self, frames: Arc<[u8]>) {
        self.outgoing.extend(Some(frames).filter(|frames| !frames.is_empty()));
    }

    /// Sends what the socket takes, and says whether nothing is left to send.
    pub(super) fn flush(&mut self) -> bool {
        while let (true, Some(frames)) = (self.open, self.outgoing.front()) {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match send(&self.socket, &frames[self.sent..], flags) {
                Ok(count) => (self.sent, self.stalled) = (self.sent + count, None),
                Err(Errno::AGAIN) => {
                    let limit = *self.stalled.get_or_insert(Instant::now() + WRITE_PATIENCE);
                    self.open = Instant::now() < limit;
                    return !self.open;
                }
                // The peer has closed, and its goodbye may still be unread. The read that finds the end closes this.
                Err(Errno::PIPE | Errno::CONNRESET) => {
                    (self.outgoing, self.sent, self.stalled) = Default::default();
                    break;
                }
                Err(_) => self.open = false,
            }
            if self.sent == frames.len() {
                self.sent = 0;
                self.outgoing.pop_front();
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;

    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn a_goodbye_can_be_read_after_a_write_has_found_the_peer_closed() -> std::io::Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let mut peer = TcpStream::connect(listener.local_addr()?)?;
        let mut connection = Connection::new(listener.accept()?.0, Role::Member { rank: 1 });
        peer.write_all(b"goodbye")?;
        drop(peer);
        connection.send(b"news, which the peer answers with a reset");
        poll(
            &mut [PollFd::new(&connection.socket, PollFlags::empty())],
            Some(&WRITE_PATIENCE.try_into().unwrap()),
        )?;
        connection.send(b"more news");
        assert!(connection.open && connection.flush());
        let mut heard = String::new();
        connection.socket.read_to_string(&mut heard)?;
        assert_eq!(heard, "goodbye");
        Ok(())
    }
}
