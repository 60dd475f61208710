//! All that an engine knows of one peer.

use std::io;
use std::time::Duration;

use warpwire_task::clock::Instant;

use super::Shared;
use super::receive::Receiver;
use super::send::Sender;
use super::wire::Notice;
use crate::transport::Event;
use crate::transport::tcp::frame::violation;

/// A transfer also fails if its peer has just left. So that counts as a loss only if no such news comes for this long.
pub(super) const GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) enum State {
    /// Nothing has been sent to it, or heard from it.
    #[default]
    Unused,
    /// Since then it has been sent something, but has yet to take any.
    Calling(Instant),
    Up,
    /// Since then nothing more is sent, and for this reason.
    Troubled(Instant, String),
    /// Since then.
    Gone(Instant),
}

#[derive(Default)]
pub(super) struct Peer {
    pub(super) sender: Sender,
    pub(super) receiver: Receiver,
    pub(super) state: State,
    /// The transfers that its endpoints have.
    pub(super) posted: usize,
    pub(super) is_active: bool,
    /// It has sent a frame that was wrong.
    is_sealed: bool,
}

impl Peer {
    pub(super) fn new(sender: Sender) -> Self {
        Self { sender, ..Self::default() }
    }

    pub(super) fn is_gone(&self) -> bool {
        matches!(self.state, State::Gone(_))
    }

    #[inline]
    pub(super) fn note_up(&mut self) {
        if matches!(self.state, State::Unused | State::Calling(_)) {
            self.state = State::Up;
        }
    }

    /// Whether anything is under way that polling or the peer will end.
    pub(super) fn is_busy(&self) -> bool {
        let Sender { orders, outbox, asked, .. } = &self.sender;
        self.receiver.is_busy()
            || (!self.is_gone() && self.posted > 0)
            || !(orders.is_empty() && outbox.is_empty() && asked.is_empty())
            || self.sender.is_held()
            || matches!(self.state, State::Troubled(..))
    }

    #[inline]
    pub(super) fn hear(&mut self, notice: Notice, shared: &mut Shared) {
        self.note_up();
        let heard = match notice {
            _ if self.is_sealed => Ok(()),
            Notice::Goodbye => return self.part(true, shared),
            Notice::Credit(frames) if !self.sender.credit(frames, shared) => {
                Err(violation("it gave credit for frames that were never sent"))
            }
            _ => self.receiver.note(notice, &mut self.sender, shared),
        };
        heard.unwrap_or_else(|cause| self.seal(&cause, shared));
    }

    /// Does what can be done now, and says whether that was anything.
    #[inline]
    pub(super) fn serve(&mut self, shared: &mut Shared) -> bool {
        let (mut progress, asks) =
            self.receiver.take(&mut self.sender, shared).unwrap_or_else(|cause| {
                self.seal(&cause, shared);
                (true, false)
            });
        match self.state {
            State::Gone(_) if self.receiver.is_delivering() => return progress,
            // Its last answers have been taken.
            State::Gone(_) => {
                self.receiver.abandon(false);
                self.sender.abandon(shared);
                return progress;
            }
            State::Troubled(..) => return progress,
            State::Unused => self.state = State::Calling(Instant::now()),
            State::Calling(_) | State::Up => {}
        }
        while self.flush(shared, &mut progress)
            && self
                .receiver
                .answer(&mut self.sender, shared)
                .or_else(|| self.sender.step(shared))
                .is_some()
        {
            progress = true;
        }
        if asks && self.sender.owed > 0 {
            self.sender.repay(shared);
            self.flush(shared, &mut progress);
        }
        progress
    }

    /// Hands the outbox to the endpoints, and says whether they took it all.
    #[inline]
    fn flush(&mut self, shared: &mut Shared, progress: &mut bool) -> bool {
        while let Some(post) = self.sender.outbox.pop_front() {
            if let Err(cause) = shared.posts.start(&shared.rails[post.rail], &post) {
                self.sender.outbox.push_front(post);
                if cause.kind() != io::ErrorKind::WouldBlock {
                    self.fail(&cause, shared);
                }
                return false;
            }
            shared.posts.add(post);
            (self.posted, *progress) = (self.posted + 1, true);
        }
        true
    }

    #[cold]
    pub(super) fn fail(&mut self, cause: &io::Error, shared: &Shared) {
        if !matches!(self.state, State::Troubled(..) | State::Gone(_)) {
            let (me, peer) = (shared.me, self.sender.peer);
            self.state = State::Troubled(
                Instant::now(),
                format!("a transfer from rank {me} to rank {peer} failed: {cause}"),
            );
        }
    }

    /// Gives it up if its time has run out.
    pub(super) fn check(&mut self, shared: &mut Shared) {
        let cause = match &self.state {
            State::Troubled(since, cause) if since.elapsed() >= GRACE => cause.clone(),
            State::Calling(since) if since.elapsed() >= shared.timeout => {
                format!(
                    "rank {} could not reach rank {} for {:?}",
                    shared.me, self.sender.peer, shared.timeout
                )
            }
            _ => return,
        };
        self.lose(cause, shared);
    }

    #[cold]
    fn seal(&mut self, cause: &io::Error, shared: &mut Shared) {
        self.is_sealed = true;
        self.receiver.abandon(true);
        self.lose(cause.to_string(), shared);
    }

    fn lose(&mut self, cause: String, shared: &mut Shared) {
        if !self.is_gone() {
            shared.batches.events.push(Event::Lost(self.sender.peer, Some(cause)));
        }
        self.part(false, shared);
    }

    /// Sends no more to it. What has come from it is still carried out. If it `has_settled`, no write of its is under way.
    pub(super) fn part(&mut self, has_settled: bool, shared: &Shared) {
        if self.is_gone() {
            return;
        }
        if !has_settled || self.posted > 0 {
            shared.rails.iter().for_each(|port| port.keep_memory());
        }
        self.state = State::Gone(Instant::now());
    }
}
