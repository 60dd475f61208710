//! When the hub's process has ended, the lowest rank that is left starts another.
//!
//! No collective call can succeed any more, but the ranks that go on still hear of each other's ends.
//! Each has a listener for this, which no thread serves until its turn has come. The others call those
//! in rank order, and pass over a rank only if the system refuses them, so all arrive at the same.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use super::news::Shared;
use super::{Link, join};
use crate::wire::{Farewell, Key, ToHub};
use crate::{hub, limits};

/// When a job ends, all ranks leave at about the same time. So they wait this long for each rank.
const HESITATION: Duration = Duration::from_micros(100);
/// A rank that waits for an heir looks this often whether it still needs one.
const PATIENCE: Duration = Duration::from_millis(250);
/// For a call to be put through, and for each answer of a hub that has begun to speak.
const CALL_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Heirs {
    /// This rank's, until it serves a hub.
    listener: Option<TcpListener>,
    /// Every rank's.
    addresses: Vec<SocketAddr>,
    key: Key,
}

impl Link {
    /// Keeps the news coming after rank 0's process has ended. `listener` is at this rank's address.
    pub fn name_heirs(&self, listener: TcpListener, addresses: Vec<SocketAddr>) {
        let heirs = Heirs { listener: Some(listener), addresses, key: self.key };
        self.shared.state.lock().heirs = Some(heirs);
    }
}

/// Looks for the next hub, on a thread that ends when it has found one or the link is closed.
pub(super) fn begin(shared: Arc<Shared>) {
    let Some(heirs) = shared.state.lock().heirs.take() else { return };
    let thread = std::thread::Builder::new().name("warpwire-heir".into());
    if let Err(cause) = thread.spawn(move || heirs.find_hub(&shared)) {
        tracing::warn!(%cause, "this rank will not hear of further ranks that end");
    }
}

impl Heirs {
    fn find_hub(mut self, shared: &Arc<Shared>) {
        let (me, size) = (shared.rank, self.addresses.len());
        let (mut heir, mut pause) = (shared.state.lock().hub + 1, HESITATION * size as u32);
        while heir <= me && shared.stays_open(std::mem::take(&mut pause)) {
            if heir == me {
                self.host(shared);
            } else if shared.state.lock().ended.contains(&heir) {
                heir += 1;
                continue;
            }
            match self.call(heir, shared) {
                Ok(socket) => return self.resume(heir, socket, shared),
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                    // It may have said goodbye to a hub that was gone, so this counts as no failure.
                    shared.note(heir, None, Farewell::Left { after: None });
                    shared.note_end(heir);
                    heir += 1;
                }
                Err(_) => pause = PATIENCE,
            }
        }
    }

    /// If this fails the listener stays open, or the others would take this rank for gone.
    fn host(&mut self, shared: &Shared) {
        let (me, ended) = (shared.rank, shared.state.lock().ended.clone());
        let awaited = self.addresses.iter().copied().enumerate().skip(me + 1);
        let awaited: Vec<_> = awaited.filter(|(rank, _)| !ended.contains(rank)).collect();
        let _ = limits::make_room(2 * awaited.len(), "taking over from rank 0");
        if let Some(Ok(listener)) = self.listener.as_ref().map(TcpListener::try_clone)
            && hub::succeed(listener, (me, self.addresses.len()), self.key, &awaited).is_ok()
        {
            self.listener = None;
        }
    }

    fn call(&self, heir: usize, shared: &Shared) -> io::Result<TcpStream> {
        let socket = TcpStream::connect_timeout(&self.addresses[heir], CALL_PATIENCE)?;
        warpwire_task::fork::close_in_children(&socket);
        // The heir may be stopped. If it ends, the system resets the connection.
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

    /// Tells the new hub what this rank may have told the old one in vain.
    fn resume(self, heir: usize, socket: TcpStream, shared: &Arc<Shared>) {
        let mut state = shared.state.lock();
        (state.hub, state.hub_is_new, state.heirs) = (heir, true, Some(self));
        drop(state);
        if let Err(cause) = shared.connect(socket) {
            return tracing::warn!(%cause, "this rank will not hear of further ranks that end");
        }
        let told = shared.state.lock().told.clone();
        told.into_iter().for_each(|(devcomm, how)| shared.send(&ToHub::Depart { devcomm, how }));
        shared.send(&ToHub::Resumed);
    }
}
