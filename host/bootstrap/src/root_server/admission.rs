//! The bootstrap root's side of the nonce handshake, and its checks on a rank that joins.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use warpwire_task::clock::Instant;

use super::connection::WRITE_PATIENCE;
use super::{Connection, Role, Root};
use crate::wire::{self, FromRoot, Key, ToRoot, Token};
use crate::{Error, OrCannot, error, name_ranks, secret, warn_once};

/// How many connections may be waiting to say hello, beyond one for each rank. Past that, the oldest is closed.
const SPARE_STRANGERS: usize = 64;
/// How long rank 0 keeps listening when it cannot start the bootstrap root, to tell the others why.
const TURNING_AWAY: Duration = Duration::from_secs(2);

/// Sets a caller's socket up, and sends it a challenge.
fn challenge(socket: &TcpStream) -> io::Result<Token> {
    socket.set_nodelay(true)?;
    socket.set_write_timeout(Some(WRITE_PATIENCE))?;
    let nonce = wire::random_token().map_err(io::Error::other)?;
    wire::send(socket, &FromRoot::Challenge { nonce }).map(|()| nonce)
}

/// Answers a hello. It is an error unless the caller has the key.
pub(super) fn welcome(
    socket: &TcpStream,
    key: Key,
    [challenge, nonce]: [Token; 2],
    proof: [u8; 32],
) -> io::Result<()> {
    if key.proof("member", challenge, nonce) != proof {
        wire::send(socket, &FromRoot::WrongKey)?;
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "wrong job key"));
    }
    wire::send(socket, &FromRoot::Welcome { proof: key.proof("root", challenge, nonce).into() })
}

/// Stands in for a bootstrap root that could not start: sends `cause` to each rank that connects soon.
pub(crate) fn turn_away(listener: &TcpListener, size: usize, key: Key, cause: &Error) {
    let fatal = FromRoot::Fatal(
        error!(PeerFailed, source: cause.clone(), "`connect` failed on rank 0: {cause}"),
    );
    let tell = || {
        listener.set_nonblocking(true)?;
        let (socket, _) = listener.accept()?;
        socket.set_read_timeout(Some(TURNING_AWAY / 4))?;
        let challenge = challenge(&socket)?;
        let ToRoot::Hello { nonce, proof, .. } = wire::receive(&socket, wire::HANDSHAKE_LIMIT)?
        else {
            return Err(io::Error::other("a message out of turn"));
        };
        welcome(&socket, key, [challenge, nonce], proof)?;
        wire::send(&socket, &fatal)
    };
    let (started, mut untold) = (Instant::now(), size - 1);
    while untold > 0 && started.elapsed() < TURNING_AWAY {
        match tell() {
            Ok(()) => untold -= 1,
            Err(_) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}

impl Root {
    /// Takes one caller, and says whether there was one.
    pub(super) fn accept(&mut self) -> bool {
        let Some(listener) = &self.listener else { return false };
        match listener.accept().and_then(|(socket, _)| Ok((challenge(&socket)?, socket))) {
            Ok((challenge, socket)) => {
                let role = Role::Stranger { challenge };
                self.connections.push(Connection::new(socket, role));
            }
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                self.listener = None;
                let fatal = Err::<(), _>(cause).cannot("accept a rank on rank 0").unwrap_err();
                self.announce(&FromRoot::Fatal(fatal));
                return false;
            }
            Err(_) => return false,
        }
        if self.connections.len() > self.joined.len() + SPARE_STRANGERS {
            let mut open = self.connections.iter_mut().filter(|connection| connection.open);
            if let Some(oldest) = open.find(|one| matches!(one.role, Role::Stranger { .. })) {
                oldest.open = false;
            }
        }
        true
    }

    /// Notes why a caller that claimed to be `rank` was not welcome. The job goes on, since anybody can
    /// call, and the real rank may yet come.
    pub(super) fn note_refusal(&mut self, rank: usize, cause: &io::Error) {
        if cause.kind() == io::ErrorKind::PermissionDenied && self.joined.get(rank) == Some(&false)
        {
            self.refused.insert(rank);
            warn_once(format_args!(
                "rank 0 turned away a caller with a different job key. If it is a rank of this job, {}",
                secret::REMEDY
            ));
        }
    }

    /// At the deadline: if ranks are missing that were turned away, tells all that this is the cause.
    pub(super) fn explain_refusals(&mut self) {
        let missing = Vec::from_iter((0..self.joined.len()).filter(|&rank| !self.joined[rank]));
        let refused = missing.iter().copied().filter(|rank| self.refused.contains(rank));
        let refused = Vec::from_iter(refused);
        if !refused.is_empty() {
            self.announce(&FromRoot::Fatal(error!(
                Mismatch,
                "`connect` timed out waiting for {}, after rank 0 turned away {} because they have \
                 different job keys; {}",
                name_ranks(&missing),
                name_ranks(&refused),
                secret::REMEDY
            )));
        }
    }

    /// Makes a connection that has proved the key a member. If its version, size or rank is wrong, all are told
    /// why.
    pub(super) fn admit(
        &mut self,
        index: usize,
        version: u32,
        rank: usize,
        size: usize,
    ) -> io::Result<()> {
        let differ = |what: &str, ours: usize, theirs: usize| {
            error!(
                Mismatch,
                "ranks disagree on the {what}: rank 0 has {ours}; rank {rank} has {theirs}"
            )
        };
        // A rank that is exiting may still join a successor's root, to report its exit status.
        let exiting = self.host != 0 && self.ended.get(rank) == Some(&true);
        let objection = if version != warpwire_abi::VERSION {
            Some(differ("protocol version", warpwire_abi::VERSION as usize, version as usize))
        } else if size != self.joined.len() {
            Some(differ("world size", self.joined.len(), size))
        } else if self.joined.get(rank) != Some(&false) && !exiting {
            Some(error!(Mismatch, "two processes claim to be rank {rank}"))
        } else {
            None
        };
        if let Some(objection) = &objection {
            self.announce(&FromRoot::Fatal(objection.clone()));
        }
        self.publish();
        self.connections[index].send(&self.news);
        if let Some(objection) = objection {
            return Err(io::Error::other(objection));
        }
        self.connections[index].role = Role::Member { rank };
        self.joined[rank] = true;
        if !self.joined.contains(&false) {
            self.listener = None;
        }
        Ok(())
    }
}
