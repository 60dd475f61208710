//! Membership agreement: the survivors of a failure agree on who they are, without the bootstrap root.
//!
//! Ranks go by their *candidate* numbers, which shrinks do not change; see [`RecoveryListeners`].
//!
//! Leader election: each survivor connects to the recovery listeners in order, until a lower candidate answers. So
//! the lowest live candidate hears from all, and leads. Once every candidate has answered, refused the connection
//! or stayed silent past the deadline, the leader opens a new bootstrap root and sends everyone the new *view*: the
//! members, and the root's port. A rank follows one view at a time, and a root works only if all its members join
//! it, so two groups can share no rank.
//!
//! Quorum: a candidate that refuses connections is dead, but a silent one may be across a network partition,
//! running an agreement of its own. So the survivors must be a majority of the candidates that may be alive.

use std::collections::BTreeSet;
use std::io;
use std::net::TcpListener;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use warpwire_task::clock::Instant;

use super::line::Line;
use super::{Link, RecoveryListeners, Token, wire};
use crate::{Result, limits};

/// How long a rank that has entered the agreement may take to answer.
const GRACE: Duration = Duration::from_secs(1);
const REDIAL: Duration = Duration::from_millis(20);
/// The most connections started in one pass of the loop, so that a rank which comes early does not call everybody.
const DIALS_PER_PASS: usize = 8;
const SPARE_STRANGERS: usize = 64;

#[derive(Serialize, Deserialize)]
enum Message {
    Present { candidate: usize, generation: u64, out: BTreeSet<usize>, named: BTreeSet<usize> },
    View(View),
}

#[derive(Clone, Serialize, Deserialize)]
struct View {
    generation: u64,
    members: Vec<usize>,
    /// The new bootstrap root's port and the nonce of its key. Without a quorum, the silent candidates instead.
    root_server: Result<(u16, Token), Vec<usize>>,
}

/// How a membership agreement ended.
pub enum Outcome {
    /// These candidates go on. The link to their new bootstrap root is an error if that could not be started or
    /// joined.
    Agreed(Vec<usize>, Result<Link>),
    /// The others have agreed on a view without this rank.
    LeftOut,
    /// There is no quorum: these candidates are silent, and too many to go on without.
    Outnumbered(Vec<usize>),
    /// This rank was aborted meanwhile.
    Interrupted,
}

#[derive(Clone, Copy, Default)]
struct Candidate {
    dead: bool,
    /// It was the leader, and sent no view in time.
    stalled: bool,
    /// When this rank first tried to connect to it, and when it last did.
    dialled: Option<(Instant, Instant)>,
}

struct Agreement<'a> {
    recovery_listeners: &'a RecoveryListeners,
    generation: u64,
    /// The highest generation that any candidate present has reported.
    newest: u64,
    out: BTreeSet<usize>,
    /// The candidates that some rank's caller has asked to exclude.
    named: BTreeSet<usize>,
    candidates: Vec<Candidate>,
    lines: Vec<Line>,
    view: Option<View>,
}

impl RecoveryListeners {
    /// Agrees with the other survivors on the new membership, which excludes the `named` candidates. It waits up to
    /// `timeout` for any others that are silent.
    pub fn agree(
        &self,
        named: BTreeSet<usize>,
        timeout: Duration,
        interrupted: impl Fn() -> bool,
    ) -> Result<Outcome> {
        self.reachable.clone()?;
        // Only the leader needs this many descriptors, and its bootstrap root reports it if they are lacking.
        let _ = limits::make_room(self.addresses.len(), "meeting the survivors");
        let mut history = self.history.lock();
        let mut agreement = Agreement {
            recovery_listeners: self,
            generation: history.generation,
            newest: history.generation,
            out: history.out.clone(),
            named,
            candidates: vec![Candidate::default(); self.addresses.len()],
            lines: Vec::new(),
            view: None,
        };
        let (started, mut leader) = (Instant::now(), (self.me, Instant::now()));
        let (view, listener) = loop {
            agreement.listen();
            if let Some(view) = agreement.view.take() {
                break (view, None);
            }
            if !agreement.is_wanted(self.me) {
                history.out.insert(self.me);
                return Ok(Outcome::LeftOut);
            }
            if interrupted() {
                return Ok(Outcome::Interrupted);
            }
            let present = agreement.present();
            if present[0] != leader.0 {
                leader = (present[0], Instant::now());
            }
            if leader.0 != self.me {
                agreement.candidates[leader.0].stalled = leader.1.elapsed() > timeout + 2 * GRACE;
            } else if agreement.is_complete(&present, started.elapsed() >= timeout) {
                break agreement.decide(present)?;
            }
            agreement.dial(if leader.0 == self.me { self.addresses.len() } else { leader.0 });
            std::thread::sleep((started.elapsed() / 8).clamp(REDIAL / 20, REDIAL));
        };
        drop(agreement);

        let View { generation, members, root_server } = view;
        history.generation = generation;
        let (port, nonce) = match root_server {
            Ok(root_server) => root_server,
            Err(silent) => return Ok(Outcome::Outnumbered(silent)),
        };
        let candidates = 0..self.addresses.len();
        history
            .out
            .extend(candidates.filter(|candidate| members.binary_search(candidate).is_err()));
        let Ok(rank) = members.binary_search(&self.me) else { return Ok(Outcome::LeftOut) };
        let key = self.key.seal(&nonce);
        let link = match listener {
            Some(listener) => Link::host(listener, members.len(), key.as_bytes(), timeout),
            None => {
                let root = self.beside(members[0], port);
                Link::join_now(&[root], (rank, members.len()), key.as_bytes(), timeout)
            }
        };
        Ok(Outcome::Agreed(members, link))
    }
}

impl Agreement<'_> {
    fn is_wanted(&self, candidate: usize) -> bool {
        !self.out.contains(&candidate) && !self.named.contains(&candidate)
    }

    fn greeting(&self) -> Message {
        let (out, named) = (self.out.clone(), self.named.clone());
        Message::Present {
            candidate: self.recovery_listeners.me,
            generation: self.generation,
            out,
            named,
        }
    }

    /// The candidates that have answered and are neither excluded nor stalled, and this rank, in order.
    fn present(&self) -> Vec<usize> {
        let heard = self.lines.iter().filter(|line| line.heard).filter_map(|line| line.candidate);
        let fit = heard
            .filter(|&candidate| self.is_wanted(candidate) && !self.candidates[candidate].stalled);
        Vec::from_iter(fit.chain([self.recovery_listeners.me]).collect::<BTreeSet<_>>())
    }

    /// Accepts new connections, and reads and writes on all of them without blocking.
    fn listen(&mut self) {
        let room = 2 * self.candidates.len() + SPARE_STRANGERS;
        let callers =
            self.recovery_listeners.listener.incoming().map_while(io::Result::ok).take(room);
        self.lines
            .extend(callers.flat_map(|socket| Line::accepted(socket, self.recovery_listeners.key)));
        let mut excess = self.lines.len().saturating_sub(room);
        for mut line in std::mem::take(&mut self.lines) {
            let mut messages = Vec::new();
            let received = line.receive(&mut messages);
            for message in messages {
                self.read(message, received.is_ok().then_some(&mut line));
            }
            match received.and_then(|()| line.send()) {
                Ok(()) if line.candidate.is_none() && excess > 0 => excess -= 1,
                Ok(()) if line.candidate != Some(self.recovery_listeners.me) => {
                    self.lines.push(line)
                }
                Ok(()) => {}
                Err(cause) => {
                    line.candidate.into_iter().for_each(|candidate| self.failed(candidate, &cause))
                }
            }
        }
    }

    fn failed(&mut self, candidate: usize, cause: &io::Error) {
        self.candidates[candidate].dead |= cause.kind() == io::ErrorKind::ConnectionRefused;
    }

    /// Handles one message. `line` is `None` if the connection has closed since, so that its sender has left this
    /// agreement and only a view counts.
    fn read(&mut self, message: Message, line: Option<&mut Line>) {
        match (message, line) {
            (Message::View(view), _) => {
                let known = self.view.as_ref().map_or(self.generation, |old| old.generation);
                let concerns_me =
                    view.root_server.is_ok() || view.members.contains(&self.recovery_listeners.me);
                if view.generation > known && concerns_me {
                    self.view = Some(view);
                }
            }
            (Message::Present { candidate, generation, out, named }, Some(line)) => {
                // While nobody listens on a local port, TCP can connect a socket to itself.
                if line.candidate.replace(candidate).is_none() {
                    line.post(&self.greeting());
                }
                line.heard = true;
                if self.is_wanted(candidate) {
                    self.newest = self.newest.max(generation);
                    self.out.extend(out);
                    self.named.extend(named);
                }
            }
            (Message::Present { .. }, None) => {}
        }
    }

    /// Connects to some of the candidates below `end` to which there is no connection. That includes the `named`
    /// ones, so that the view is waiting in their backlog if they ever enter the agreement.
    fn dial(&mut self, end: usize) {
        let connected: BTreeSet<_> = self.lines.iter().filter_map(|line| line.candidate).collect();
        let mut due: Vec<_> = (0..end)
            .filter(|candidate| {
                *candidate != self.recovery_listeners.me && !self.out.contains(candidate)
            })
            .filter(|candidate| !connected.contains(candidate) && !self.candidates[*candidate].dead)
            .filter(|&candidate| {
                self.candidates[candidate].dialled.is_none_or(|at| at.1.elapsed() >= REDIAL)
            })
            .collect();
        due.sort_by_key(|&candidate| self.candidates[candidate].dialled.map(|at| at.1));
        for candidate in due.into_iter().take(DIALS_PER_PASS) {
            let (now, dialled) = (Instant::now(), &mut self.candidates[candidate].dialled);
            *dialled = Some((dialled.map_or(now, |at| at.0), now));
            match Line::dial(
                candidate,
                self.recovery_listeners.addresses[candidate],
                self.recovery_listeners.key,
            ) {
                Ok(mut line) => {
                    line.post(&self.greeting());
                    self.lines.push(line);
                }
                Err(cause) => self.failed(candidate, &cause),
            }
        }
    }

    /// Whether there is nobody left to wait for.
    fn is_complete(&self, present: &[usize], overdue: bool) -> bool {
        let reached = |candidate| {
            self.lines.iter().any(|line| line.candidate == Some(candidate) && line.is_sent())
        };
        self.candidates.iter().enumerate().all(
            |(candidate, &Candidate { dead, stalled, dialled })| {
                let had_time = dialled.is_some_and(|at| at.0.elapsed() >= GRACE);
                let named = self.named.contains(&candidate);
                (dead
                    || stalled
                    || self.out.contains(&candidate)
                    || present.binary_search(&candidate).is_ok())
                    || (named && reached(candidate))
                    || ((named || overdue) && had_time)
            },
        )
    }

    fn decide(&mut self, members: Vec<usize>) -> Result<(View, Option<TcpListener>)> {
        let absent = (0..self.candidates.len())
            .filter(|candidate| members.binary_search(candidate).is_err());
        let silent: Vec<_> = absent
            .filter(|&candidate| self.is_wanted(candidate) && !self.candidates[candidate].dead)
            .collect();
        // Of two equal halves, the one with the lowest candidate goes on.
        let (root_server, listener) = if members.len() > silent.len()
            || (members.len() == silent.len() && members[0] < silent[0])
        {
            let (listener, port) = self.recovery_listeners.listen_beside()?;
            (Ok((port, wire::random_token()?)), Some(listener))
        } else {
            (Err(silent), None)
        };
        let view = View { generation: self.newest + 1, members, root_server };
        let message = Message::View(view.clone());
        for line in self.lines.iter_mut().filter(|line| line.candidate.is_some()) {
            line.post(&message);
            // A member that misses the view never joins the new bootstrap root, so the others agree again.
            let _ = line.send();
        }
        Ok((view, listener))
    }
}
