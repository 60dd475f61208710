//! When the bootstrap root's process has ended, the lowest rank that is left starts another.
//!
//! No collective call can succeed any more, but the remaining ranks still hear when another ends. Each rank has a
//! listener for this, which no thread serves until that rank becomes the root. The others connect to those
//! listeners in rank order, and skip a rank only if the connection is refused, so all find the same successor.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use super::news::Shared;
use super::{Link, join};
use crate::wire::{DepartureKind, Key, ToRoot};
use crate::{limits, root_server};

/// How long to wait, for each rank in the job, before looking for a successor. When a job ends, all ranks leave at
/// about the same time, and none is needed.
const HESITATION: Duration = Duration::from_micros(100);
/// A rank that waits for a successor checks this often whether it still needs one.
const PATIENCE: Duration = Duration::from_millis(250);
/// The timeout for connecting, and for each step of the handshake once the new bootstrap root has begun it.
const CALL_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Successors {
    /// This rank's, until it serves a bootstrap root.
    listener: Option<TcpListener>,
    /// Every rank's.
    addresses: Vec<SocketAddr>,
    key: Key,
}

impl Link {
    /// Lets another rank take over the announcements once rank 0's process has ended. `addresses` has every rank's
    /// listener for that, and `listener` is this rank's.
    pub fn name_successors(&self, listener: TcpListener, addresses: Vec<SocketAddr>) {
        let successors = Successors { listener: Some(listener), addresses, key: self.key };
        self.shared.state.lock().successors = Some(successors);
    }
}

/// Looks for the next bootstrap root, on a thread that ends when it has found one or the link is closed.
pub(super) fn begin(shared: Arc<Shared>) {
    let Some(successors) = shared.state.lock().successors.take() else { return };
    let thread = std::thread::Builder::new().name("warpwire-next".into());
    if let Err(cause) = thread.spawn(move || successors.find_root_server(&shared)) {
        tracing::warn!(%cause, "this rank will not hear of further ranks that end");
    }
}

impl Successors {
    fn find_root_server(mut self, shared: &Arc<Shared>) {
        let (me, size) = (shared.rank, self.addresses.len());
        let (mut successor, mut pause) =
            (shared.state.lock().root_server + 1, HESITATION * size as u32);
        while successor <= me && shared.stays_open(std::mem::take(&mut pause)) {
            if successor == me {
                self.host(shared);
            } else if shared.state.lock().ended.contains(&successor) {
                successor += 1;
                continue;
            }
            match self.call(successor, shared) {
                Ok(socket) => return self.resume(successor, socket, shared),
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                    // It may have said goodbye to a bootstrap root that was gone, so this counts as no failure.
                    shared.note(successor, None, DepartureKind::Left { after: None });
                    shared.note_end(successor);
                    successor += 1;
                }
                Err(_) => pause = PATIENCE,
            }
        }
    }

    /// Starts a bootstrap root on this rank. If that fails the listener stays open, or the others would take this
    /// rank for gone.
    fn host(&mut self, shared: &Shared) {
        let (me, ended) = (shared.rank, shared.state.lock().ended.clone());
        let awaited = self.addresses.iter().copied().enumerate().skip(me + 1);
        let awaited: Vec<_> = awaited.filter(|(rank, _)| !ended.contains(rank)).collect();
        let _ = limits::make_room(2 * awaited.len(), "taking over from rank 0");
        if let Some(Ok(listener)) = self.listener.as_ref().map(TcpListener::try_clone)
            && root_server::succeed(listener, (me, self.addresses.len()), self.key, &awaited)
                .is_ok()
        {
            self.listener = None;
        }
    }

    fn call(&self, successor: usize, shared: &Shared) -> io::Result<TcpStream> {
        let socket = TcpStream::connect_timeout(&self.addresses[successor], CALL_PATIENCE)?;
        warpwire_task::fork::close_in_children(&socket);
        // The successor may be stopped. If it ends, the system resets the connection.
        socket.set_read_timeout(Some(PATIENCE))?;
        while socket.peek(&mut [0]).is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock) {
            if !shared.stays_open(Duration::ZERO) {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        let place = (shared.rank, self.addresses.len());
        match join::handshake(&socket, place, self.key, CALL_PATIENCE)? {
            true => Ok(socket),
            // Another job has been given its port.
            false => Err(io::ErrorKind::ConnectionRefused.into()),
        }
    }

    /// Switches to the new bootstrap root, and repeats the departures that the old one may never have passed on.
    fn resume(self, successor: usize, socket: TcpStream, shared: &Arc<Shared>) {
        let mut state = shared.state.lock();
        (state.root_server, state.root_server_is_new, state.successors) =
            (successor, true, Some(self));
        drop(state);
        if let Err(cause) = shared.connect(socket) {
            return tracing::warn!(%cause, "this rank will not hear of further ranks that end");
        }
        let told = shared.state.lock().told.clone();
        told.into_iter().for_each(|(devcomm, how)| shared.send(&ToRoot::Depart { devcomm, how }));
        shared.send(&ToRoot::Resumed);
    }
}
