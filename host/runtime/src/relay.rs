//! An all-gather among the ranks themselves, by Bruck's algorithm. It spares rank 0 from sending every rank's addresses to every other.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use warpwire_bootstrap::{decode, encode};

/// For each power of two below the size: a socket to the rank that far below, and one from the rank that far above.
pub(crate) struct Relay(Vec<[TcpStream; 2]>);

impl Relay {
    /// The distances of the rounds.
    pub(crate) fn distances(size: usize) -> impl Iterator<Item = usize> + Clone {
        (0..size.next_power_of_two().ilog2()).map(|round| 1 << round)
    }

    /// A peer may be silent for `patience`.
    pub(crate) fn new(sockets: Vec<[TcpStream; 2]>, patience: Duration) -> io::Result<Self> {
        for socket in sockets.iter().flatten() {
            warpwire_task::fork::close_in_children(socket);
            socket.set_nonblocking(false)?;
            socket.set_nodelay(true)?;
            socket.set_read_timeout(Some(patience))?;
            socket.set_write_timeout(Some(patience))?;
        }
        Ok(Self(sockets))
    }

    /// Returns every rank's bytes, in rank order.
    pub(crate) fn all_gather(
        &self,
        (me, size): (usize, usize),
        mine: Vec<u8>,
    ) -> io::Result<Vec<Vec<u8>>> {
        let mut all = vec![mine];
        for [below, above] in &self.0 {
            let count = all.len().min(size - all.len());
            let message = encode(&&all[..count]);
            // All ranks write first, and a socket may not have room for it.
            let received = std::thread::scope(|scope| {
                let sender =
                    std::thread::Builder::new().spawn_scoped(scope, || send(below, &message))?;
                let received = receive(above);
                sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(received)
            })?;
            let more = decode::<Vec<Vec<u8>>>(&received).ok().filter(|more| more.len() == count);
            all.extend(more.ok_or(io::ErrorKind::InvalidData)?);
        }
        all.rotate_right(me);
        Ok(all)
    }
}

fn send(mut socket: &TcpStream, message: &[u8]) -> io::Result<()> {
    socket.write_all(&[&(message.len() as u64).to_le_bytes(), message].concat())
}

fn receive(mut socket: &TcpStream) -> io::Result<Vec<u8>> {
    let (mut length, mut message) = ([0; 8], Vec::new());
    socket.read_exact(&mut length)?;
    socket.take(u64::from_le_bytes(length)).read_to_end(&mut message).map(|_| message)
}
