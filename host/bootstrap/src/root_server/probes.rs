//! How a successor's bootstrap root finds out that a rank which has not joined it never will.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpStream};

use rustix::event::{PollFd, PollFlags};

use crate::line::start_connecting;

/// Connections to the listeners that ranks keep for succession. The OS holds them in the backlog while the rank
/// lives, and refuses or resets them once it has ended.
#[derive(Default)]
pub(super) struct Probes(BTreeMap<usize, TcpStream>);

impl Probes {
    /// Says whether `rank` may still be there.
    pub(super) fn start(&mut self, rank: usize, address: SocketAddr) -> bool {
        match start_connecting(address) {
            Ok(socket) => self.0.insert(rank, socket).is_none(),
            Err(cause) => !shows_an_end(&cause),
        }
    }

    pub(super) fn watch<'a>(&'a self, watched: &mut Vec<PollFd<'a>>) {
        watched.extend(self.0.values().map(|socket| PollFd::new(socket, PollFlags::IN)));
    }

    /// The ranks that have ended without having `joined`. Each probe has one of the `events`.
    pub(super) fn ended(&mut self, events: &[PollFlags], joined: &[bool]) -> Vec<usize> {
        let (mut events, mut ended) = (events.iter(), Vec::new());
        self.0.retain(|&rank, socket| {
            let quiet = events.next().is_none_or(PollFlags::is_empty);
            if !quiet && !joined[rank] {
                let cause = socket.take_error().ok().flatten();
                ended.extend(cause.filter(shows_an_end).map(|_| rank));
            }
            quiet && !joined[rank]
        });
        ended
    }
}

fn shows_an_end(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset)
}
