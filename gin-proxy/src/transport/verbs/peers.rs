//! What the peers say over their sockets, and giving a peer up.

use std::io::ErrorKind;

use warpwire_rdma::{Nic, sys};

use super::control::{Message, Step};
use super::link::Failure;
use super::queue::{UNSETTLED, explain};
use super::{Group, Verbs};
use crate::transport::Event;

impl Verbs {
    /// Takes the peers' messages, and says whether there were any.
    pub(super) fn listen(&mut self) -> bool {
        let heard = self.shared.control.receive();
        self.obey();
        let any = !heard.is_empty();
        for (peer, message) in heard {
            match message {
                Ok(Message::Recovery { devcomm, queue, step }) => {
                    match Group::find(&mut self.groups, devcomm) {
                        Some(group) => group.hear(peer, queue, step, &mut self.shared),
                        // No other step can come before this end has spoken.
                        None if matches!(step, Step::Halted) => {
                            self.halted_early.insert((devcomm, peer, queue));
                        }
                        None => {}
                    }
                }
                Ok(Message::Offer(devcomm, offer)) => {
                    Group::find(&mut self.groups, devcomm)
                        .into_iter()
                        .for_each(|group| group.hear_offer(peer, offer));
                }
                Ok(Message::Connected(devcomm)) => {
                    Group::find(&mut self.groups, devcomm)
                        .into_iter()
                        .for_each(|group| group.hear_connected(peer));
                }
                Ok(Message::Goodbye) => drop(self.part_from(peer)),
                Ok(Message::GaveUp(status)) => {
                    let (me, nic) = (self.shared.me, &self.ports.nics[self.ports.home()]);
                    let why = silence(nic, status);
                    self.lose(
                        peer,
                        Some(format!("rank {peer} gave up on port {nic} of rank {me} ({why})")),
                    );
                }
                Err(_) if self.shared.control.is_leaving() => drop(self.part_from(peer)),
                Err(cause) => {
                    let closed = matches!(
                        cause.kind(),
                        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
                    );
                    self.lose(peer, (!closed).then(|| cause.to_string()));
                }
            }
        }
        any
    }

    /// Stops all links to `peer`, and says whether it had been there until now. It may take its
    /// memory away once it sees the socket close.
    fn part_from(&mut self, peer: u32) -> bool {
        self.groups.iter_mut().for_each(|group| group.abandon(Some(peer)));
        self.shared.control.hang_up(peer)
    }

    fn lose(&mut self, peer: u32, cause: Option<String>) {
        if self.part_from(peer) {
            self.events.push(Event::Lost(peer, cause));
        }
    }

    #[cold]
    pub(super) fn give_up(&mut self, peer: u32, port: usize, failure: Failure) {
        let nic = &self.ports.nics[port];
        let ours = format!("port {nic} of rank {}", self.shared.me);
        let (status, cause) = match failure {
            Failure::Refused(status) => (
                status,
                format!(
                    "a request from {ours} to rank {peer} failed ({}{})",
                    explain(status),
                    nic.reports()
                ),
            ),
            Failure::TimedOut(time, status) => {
                let why = silence(nic, status);
                (status, format!("{ours} could not reach rank {peer} for {time:?} ({why})"))
            }
            Failure::Unsettled => (
                UNSETTLED,
                format!(
                    "{ours} lost touch with rank {peer}, whose NIC does not tell which requests it had executed"
                ),
            ),
            Failure::Violation(cause) => (sys::IBV_WC_REM_INV_REQ_ERR, cause.to_string()),
        };
        self.shared.control.send(peer, Message::GaveUp(status));
        self.lose(peer, Some(cause));
    }
}

/// Why no answer came. Either end can be the first to give up, and both tell it alike.
fn silence(nic: &Nic, status: u32) -> String {
    if nic.is_up() { explain(status) + &nic.reports() } else { "the port is down".into() }
}
