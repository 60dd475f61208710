//! Survivors agree on who they are, without the hub.
//!
//! Each dials the doors in order until a lower seat answers, so the lowest that is present hears from
//! all. It leads: once every seat has answered, refused or stayed silent past the deadline, it opens a
//! new hub and sends its verdict to all. A rank follows one verdict at a time, and a hub works only if
//! all its members come, so two groups can share no rank.
//!
//! A seat that refuses is dead, but a silent one may be cut off and holding a muster of its own. So the
//! survivors must be most of those that may be alive.

use std::collections::BTreeSet;
use std::io;
use std::net::TcpListener;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use warpwire_task::clock::Instant;

use super::line::Line;
use super::{Doors, Link, Token, wire};
use crate::{Result, limits};

/// How long a rank that is at the muster may take to answer.
const GRACE: Duration = Duration::from_secs(1);
const REDIAL: Duration = Duration::from_millis(20);
/// A rank that comes early must not call everybody.
const DIALS_PER_TURN: usize = 8;
const SPARE_STRANGERS: usize = 64;

#[derive(Serialize, Deserialize)]
enum Letter {
    Present { seat: usize, generation: u64, out: BTreeSet<usize>, named: BTreeSet<usize> },
    Verdict(Verdict),
}

#[derive(Clone, Serialize, Deserialize)]
struct Verdict {
    generation: u64,
    members: Vec<usize>,
    /// The new hub's port and the nonce of its key, or the silent seats that outnumber the members.
    hub: Result<(u16, Token), Vec<usize>>,
}

/// How a muster ended.
pub enum Outcome {
    /// The seats that go on, and the link to their hub, unless its rank has failed since.
    Agreed(Vec<usize>, Result<Link>),
    LeftOut,
    /// These seats are silent, and too many to go on without.
    Outnumbered(Vec<usize>),
    Interrupted,
}

#[derive(Clone, Copy, Default)]
struct Seat {
    dead: bool,
    /// It led, and gave no verdict.
    stalled: bool,
    /// The first time and the last.
    dialled: Option<(Instant, Instant)>,
}

struct Muster<'a> {
    doors: &'a Doors,
    generation: u64,
    /// The highest that anybody present has.
    newest: u64,
    out: BTreeSet<usize>,
    /// Those that some caller wants left out.
    named: BTreeSet<usize>,
    seats: Vec<Seat>,
    lines: Vec<Line>,
    verdict: Option<Verdict>,
}

impl Doors {
    /// Meets the other survivors, and waits up to `timeout` for those that are silent and not `named`.
    pub fn muster(
        &self,
        named: BTreeSet<usize>,
        timeout: Duration,
        interrupted: impl Fn() -> bool,
    ) -> Result<Outcome> {
        self.reachable.clone()?;
        // Only the leader needs so many, and its hub refuses if it cannot have them.
        let _ = limits::make_room(self.addresses.len(), "meeting the survivors");
        let mut history = self.history.lock();
        let mut muster = Muster {
            doors: self,
            generation: history.generation,
            newest: history.generation,
            out: history.out.clone(),
            named,
            seats: vec![Seat::default(); self.addresses.len()],
            lines: Vec::new(),
            verdict: None,
        };
        let (started, mut leader) = (Instant::now(), (self.me, Instant::now()));
        let (verdict, listener) = loop {
            muster.listen();
            if let Some(verdict) = muster.verdict.take() {
                break (verdict, None);
            }
            if !muster.is_wanted(self.me) {
                history.out.insert(self.me);
                return Ok(Outcome::LeftOut);
            }
            if interrupted() {
                return Ok(Outcome::Interrupted);
            }
            let present = muster.present();
            if present[0] != leader.0 {
                leader = (present[0], Instant::now());
            }
            if leader.0 != self.me {
                muster.seats[leader.0].stalled = leader.1.elapsed() > timeout + 2 * GRACE;
            } else if muster.is_complete(&present, started.elapsed() >= timeout) {
                break muster.decide(present)?;
            }
            muster.dial(if leader.0 == self.me { self.addresses.len() } else { leader.0 });
            std::thread::sleep((started.elapsed() / 8).clamp(REDIAL / 20, REDIAL));
        };
        drop(muster);

        let Verdict { generation, members, hub } = verdict;
        history.generation = generation;
        let (port, nonce) = match hub {
            Ok(hub) => hub,
            Err(silent) => return Ok(Outcome::Outnumbered(silent)),
        };
        let seats = 0..self.addresses.len();
        history.out.extend(seats.filter(|seat| members.binary_search(seat).is_err()));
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

impl Muster<'_> {
    fn is_wanted(&self, seat: usize) -> bool {
        !self.out.contains(&seat) && !self.named.contains(&seat)
    }

    fn greeting(&self) -> Letter {
        let (out, named) = (self.out.clone(), self.named.clone());
        Letter::Present { seat: self.doors.me, generation: self.generation, out, named }
    }

    /// The seats that are here and wanted, in order. This rank's is one.
    fn present(&self) -> Vec<usize> {
        let heard = self.lines.iter().filter(|line| line.heard).filter_map(|line| line.seat);
        let fit = heard.filter(|&seat| self.is_wanted(seat) && !self.seats[seat].stalled);
        Vec::from_iter(fit.chain([self.doors.me]).collect::<BTreeSet<_>>())
    }

    /// Takes the callers, and reads and writes what can be.
    fn listen(&mut self) {
        let room = 2 * self.seats.len() + SPARE_STRANGERS;
        let callers = self.doors.listener.incoming().map_while(io::Result::ok).take(room);
        self.lines.extend(callers.flat_map(|socket| Line::accepted(socket, self.doors.key)));
        let mut excess = self.lines.len().saturating_sub(room);
        for mut line in std::mem::take(&mut self.lines) {
            let mut letters = Vec::new();
            let received = line.receive(&mut letters);
            for letter in letters {
                self.read(letter, received.is_ok().then_some(&mut line));
            }
            match received.and_then(|()| line.send()) {
                Ok(()) if line.seat.is_none() && excess > 0 => excess -= 1,
                Ok(()) if line.seat != Some(self.doors.me) => self.lines.push(line),
                Ok(()) => {}
                Err(cause) => line.seat.into_iter().for_each(|seat| self.failed(seat, &cause)),
            }
        }
    }

    fn failed(&mut self, seat: usize, cause: &io::Error) {
        self.seats[seat].dead |= cause.kind() == io::ErrorKind::ConnectionRefused;
    }

    /// Without its `line`, the letter is from a rank that has moved on.
    fn read(&mut self, letter: Letter, line: Option<&mut Line>) {
        match (letter, line) {
            (Letter::Verdict(verdict), _) => {
                let known = self.verdict.as_ref().map_or(self.generation, |old| old.generation);
                let concerns_me = verdict.hub.is_ok() || verdict.members.contains(&self.doors.me);
                if verdict.generation > known && concerns_me {
                    self.verdict = Some(verdict);
                }
            }
            (Letter::Present { seat, generation, out, named }, Some(line)) => {
                // While nobody listens on a local port, TCP can connect a socket to itself.
                if line.seat.replace(seat).is_none() {
                    line.post(&self.greeting());
                }
                line.heard = true;
                if self.is_wanted(seat) {
                    self.newest = self.newest.max(generation);
                    self.out.extend(out);
                    self.named.extend(named);
                }
            }
            (Letter::Present { .. }, None) => {}
        }
    }

    /// Calls some of the seats below `end` that have no line. Those that are named are called too, so
    /// that the verdict awaits them if they ever come.
    fn dial(&mut self, end: usize) {
        let connected: BTreeSet<_> = self.lines.iter().filter_map(|line| line.seat).collect();
        let mut due: Vec<_> = (0..end)
            .filter(|seat| *seat != self.doors.me && !self.out.contains(seat))
            .filter(|seat| !connected.contains(seat) && !self.seats[*seat].dead)
            .filter(|&seat| self.seats[seat].dialled.is_none_or(|at| at.1.elapsed() >= REDIAL))
            .collect();
        due.sort_by_key(|&seat| self.seats[seat].dialled.map(|at| at.1));
        for seat in due.into_iter().take(DIALS_PER_TURN) {
            let (now, dialled) = (Instant::now(), &mut self.seats[seat].dialled);
            *dialled = Some((dialled.map_or(now, |at| at.0), now));
            match Line::dial(seat, self.doors.addresses[seat], self.doors.key) {
                Ok(mut line) => {
                    line.post(&self.greeting());
                    self.lines.push(line);
                }
                Err(cause) => self.failed(seat, &cause),
            }
        }
    }

    /// Whether there is nobody left to wait for.
    fn is_complete(&self, present: &[usize], overdue: bool) -> bool {
        let reached =
            |seat| self.lines.iter().any(|line| line.seat == Some(seat) && line.is_sent());
        self.seats.iter().enumerate().all(|(seat, &Seat { dead, stalled, dialled })| {
            let had_time = dialled.is_some_and(|at| at.0.elapsed() >= GRACE);
            let named = self.named.contains(&seat);
            (dead || stalled || self.out.contains(&seat) || present.binary_search(&seat).is_ok())
                || (named && reached(seat))
                || ((named || overdue) && had_time)
        })
    }

    fn decide(&mut self, members: Vec<usize>) -> Result<(Verdict, Option<TcpListener>)> {
        let absent = (0..self.seats.len()).filter(|seat| members.binary_search(seat).is_err());
        let silent: Vec<_> =
            absent.filter(|&seat| self.is_wanted(seat) && !self.seats[seat].dead).collect();
        // Of two equal halves, the one with the lowest seat goes on.
        let (hub, listener) = if members.len() > silent.len()
            || (members.len() == silent.len() && members[0] < silent[0])
        {
            let (listener, port) = self.doors.listen_beside()?;
            (Ok((port, wire::random_token()?)), Some(listener))
        } else {
            (Err(silent), None)
        };
        let verdict = Verdict { generation: self.newest + 1, members, hub };
        let letter = Letter::Verdict(verdict.clone());
        for line in self.lines.iter_mut().filter(|line| line.seat.is_some()) {
            line.post(&letter);
            // A rank that misses it never joins the hub, and the members muster again.
            let _ = line.send();
        }
        Ok((verdict, listener))
    }
}
