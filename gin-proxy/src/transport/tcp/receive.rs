//! The receiving half of a connection: checks each frame, and carries it out.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use warpwire_abi::{AtomicUpdate, Delivery, Place};

use super::Shared;
use super::connection::{Connection, MAX_READS};
use super::frame::{Frame, HEADER_BYTES, Kind, violation};
use super::landing::{Hold, Landing, Target, locate, locate_frame};
use super::staging::Lease;
use crate::Region;

/// Headers and small payloads are read through a buffer of this size.
const BUFFER_BYTES: usize = 16 << 10;
/// Until a read has filled it, it has only this size. Most sockets of a large job carry little.
const FIRST_BUFFER_BYTES: usize = 512;
/// A connection gives the others a turn after this many steps.
const STEPS_PER_TURN: usize = 256;

#[derive(Default)]
pub(super) struct Receiver {
    /// Allocated at the first read. The unread bytes are `start..end`.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    state: State,
    /// The peer's reads that have not been answered, oldest first.
    questions: VecDeque<Question>,
    pub(super) heard_goodbye: bool,
}

#[derive(Default)]
enum State {
    #[default]
    Header,
    /// The frame may have to wait: for staging, or for the other substreams.
    Begin(Frame),
    /// `left` more bytes go to `address`, or nowhere if that is zero.
    Payload { address: u64, left: usize, end: End },
    /// The frame may have to wait for room in the receive ring.
    End(End),
}

struct End {
    kind: Kind,
    delivery: Delivery,
    hold: Option<Hold>,
}

struct Question {
    bytes: u32,
    /// Of an atomic: what it does, and its answer if the CPU has made it.
    update: Option<AtomicUpdate>,
    old: Option<u64>,
    /// Where the bytes are, unless the window is gone.
    source: Option<(u64, Arc<Region>)>,
    /// Where the GPU is copying them, and the receive ring's position after that.
    staged: Option<(Arc<Lease>, u32)>,
}

/// A connection, and the state of its substream that it borrows in order to receive.
pub(super) struct Receiving<'a> {
    pub(super) connection: &'a mut Connection,
    pub(super) landing: &'a mut Landing,
    pub(super) shared: &'a Shared,
    pub(super) substream: usize,
}

impl Receiver {
    /// Whether it has work that no event on the socket will announce.
    pub(super) fn is_waiting(&self) -> bool {
        let unread = self.end - self.start;
        let can_step = match self.state {
            State::Header => unread >= HEADER_BYTES,
            State::Payload { left, .. } => left == 0 || unread > 0,
            State::Begin(_) | State::End(_) => true,
        };
        can_step || !self.questions.is_empty()
    }
}

impl Receiving<'_> {
    /// Does what can be done without blocking, and says whether that was anything.
    pub(super) fn run(&mut self) -> io::Result<bool> {
        let mut steps = 0;
        while steps < STEPS_PER_TURN && !self.connection.receiver.heard_goodbye {
            let state = std::mem::take(&mut self.connection.receiver.state);
            let (state, moved) = self.step(state)?;
            self.connection.receiver.state = state;
            if !moved {
                break;
            }
            steps += 1;
        }
        Ok(self.answer() || steps > 0)
    }

    fn step(&mut self, state: State) -> io::Result<(State, bool)> {
        let receiver = &mut self.connection.receiver;
        let unread = &receiver.buffer[receiver.start..receiver.end];
        Ok(match state {
            State::Header => match unread.first_chunk() {
                Some(header) => {
                    receiver.start += HEADER_BYTES;
                    (State::Begin(Frame::decode(header)?), true)
                }
                None => (State::Header, self.refill()?),
            },
            State::Begin(frame) => {
                self.begin(frame)?.map_or((State::Begin(frame), false), |next| (next, true))
            }
            State::Payload { left: 0, end, .. } => (State::End(end), true),
            State::Payload { address, left, end } => {
                let mut count = unread.len().min(left);
                receiver.start += count;
                let moved = if count > 0 {
                    if address != 0 {
                        // SAFETY: `begin` checked the range, and `end` holds its memory.
                        unsafe {
                            warpwire_simt::racy::copy(address as *mut u8, unread.as_ptr(), count)
                        };
                    }
                    true
                } else if address == 0 || left < BUFFER_BYTES / 4 {
                    self.refill()?
                } else {
                    // With the next header, so that a run of pages takes one call for each, and no copy.
                    let mut header = [0; HEADER_BYTES];
                    let next = &mut header[..if left < BUFFER_BYTES { 0 } else { HEADER_BYTES }];
                    // SAFETY: as above.
                    let all = unsafe { receive(self.connection, address as *mut u8, left, next) }?;
                    count = all.min(left);
                    let Receiver { buffer, start, end, .. } = &mut self.connection.receiver;
                    if all > left {
                        (*start, *end) = (0, all - left);
                        buffer[..*end].copy_from_slice(&header[..*end]);
                    }
                    count > 0
                };
                let address = if address == 0 { 0 } else { address + count as u64 };
                (State::Payload { address, left: left - count, end }, moved)
            }
            State::End(end) => {
                self.end(end).map_or((State::Header, true), |end| (State::End(end), false))
            }
        })
    }

    fn refill(&mut self) -> io::Result<bool> {
        if !self.connection.readable {
            return Ok(false);
        }
        let Receiver { buffer, start, end, .. } = &mut self.connection.receiver;
        if *end == buffer.len() {
            buffer.resize(if buffer.is_empty() { FIRST_BUFFER_BYTES } else { BUFFER_BYTES }, 0);
        }
        buffer.copy_within(*start..*end, 0);
        (*start, *end) = (0, *end - *start);
        let (room, bytes) = (buffer[*end..].as_mut_ptr(), buffer.len() - *end);
        // SAFETY: that is the buffer's free part.
        let count = unsafe { receive(self.connection, room, bytes, &mut []) }?;
        self.connection.receiver.end += count;
        Ok(count > 0)
    }

    /// The next state, or `None` if the frame has to wait.
    fn begin(&mut self, frame: Frame) -> io::Result<Option<State>> {
        let Frame { kind, at, bytes, value, add, update } = frame;
        let place = locate_frame(&self.shared.windows, frame)?;
        match kind {
            Kind::Value | Kind::Write => {
                let word = add
                    .map(|(at, _)| {
                        locate(&self.shared.windows, at, |region| region.locate_word(at.offset))
                    })
                    .transpose()?
                    .flatten();
                let target = match place.as_ref().map(|(to, _)| *to) {
                    None => Some(Target::at(0)),
                    Some(to) if kind == Kind::Write => self.landing.target(to, bytes),
                    Some(to) => {
                        let delivery = Delivery {
                            to,
                            from: value,
                            bytes,
                            immediate: true,
                            ..Delivery::default()
                        };
                        Some(Target { delivery, ..Target::at(0) })
                    }
                };
                Ok(target.map(|Target { address, mut delivery, lease }| {
                    delivery.immediate |= delivery.bytes == 0;
                    (delivery.add_at, delivery.add) =
                        (word.as_ref().map_or(0, |word| word.0), add.unwrap_or_default().1);
                    let end = End { kind, delivery, hold: Some(Box::new((place, word, lease))) };
                    State::Payload { address, left: frame.payload(), end }
                }))
            }
            Kind::Read | Kind::Atomic => {
                let questions = &mut self.connection.receiver.questions;
                if questions.len() >= MAX_READS {
                    return Err(violation(format!("it sent more than {MAX_READS} reads at once")));
                }
                // SAFETY: the word was checked, and its region is held.
                let made = |(update, (word, _)): (_, &(u64, _))| unsafe {
                    self.landing.update(*word, update)
                };
                let old = update.zip(place.as_ref()).and_then(made);
                questions.push_back(Question { bytes, update, old, source: place, staged: None });
                Ok(Some(State::Header))
            }
            Kind::Answer => {
                let read = self.connection.reads.front().filter(|read| read.frame.bytes == bytes);
                let (to, in_window) =
                    read.ok_or_else(|| violation("it answered a read that was not made"))?.target();
                let target =
                    if in_window { self.landing.target(to, bytes) } else { Some(Target::at(to)) };
                Ok(target.map(|Target { address, delivery, lease }| {
                    let end = End { kind, delivery, hold: Some(Box::new(lease)) };
                    State::Payload { address, left: frame.payload(), end }
                }))
            }
            Kind::NoAnswer => {
                let read = self
                    .connection
                    .answered()
                    .ok_or_else(|| violation("it refused a read that was not made"))?;
                read.abandon(self.connection.peer);
                Ok(Some(State::Header))
            }
            Kind::After => {
                let (peer, substream) =
                    (&self.shared.peers[self.connection.peer as usize], at.window as usize);
                let landed = peer.landed.get(substream).ok_or_else(|| {
                    violation(format!("it named substream {}, which does not exist", at.window))
                })?;
                // These acquire the other substream's store in `serve`, and its add in `end`.
                let ended = peer.ended[substream].load(Ordering::Acquire);
                if landed.load(Ordering::Acquire) >= value {
                    return Ok(Some(State::Header));
                }
                // The writes will never come, so nothing that follows may land. It is still read, since
                // closing on unread bytes would reset the connection and lose ours.
                let end = End { kind, delivery: Delivery::default(), hold: None };
                Ok(ended.then_some(State::Payload { address: 0, left: usize::MAX, end }))
            }
            Kind::Goodbye => {
                self.connection.receiver.heard_goodbye = true;
                Ok(Some(State::Header))
            }
        }
    }

    /// Gives `end` back if it has to wait.
    fn end(&mut self, mut end: End) -> Option<End> {
        // SAFETY: `begin` checked the addresses. The hold keeps their memory, or for an answer the
        // read's batch does, until the GPU is done.
        if !unsafe { self.landing.deliver(end.delivery, &mut end.hold) } {
            return Some(end);
        }
        match end.kind {
            Kind::Answer => self.landing.keep(self.connection.answered()),
            Kind::Write if self.substream > 0 => {
                self.shared.peers[self.connection.peer as usize].landed[self.substream]
                    .fetch_add(1, Ordering::Release);
                self.shared.wake_engine();
            }
            _ => {}
        }
        None
    }

    /// Answers the peer's reads in order, as far as their bytes can be had.
    fn answer(&mut self) -> bool {
        let mut progress = false;
        let questions = &mut self.connection.receiver.questions;
        for Question { bytes, update, source, staged, .. } in
            questions.iter_mut().filter(|question| question.staged.is_none())
        {
            if let (Landing::Staged(landing), Some(source)) = (&mut *self.landing, source) {
                *staged = landing.fetch(source.clone(), *bytes, *update);
                if staged.is_none() {
                    break;
                }
                progress = true;
            }
        }
        while self.connection.backlog() < MAX_READS {
            let ready = |question: &mut Question| match &*self.landing {
                Landing::Staged(landing) if question.source.is_some() => question
                    .staged
                    .as_ref()
                    .is_some_and(|(_, position)| landing.has_applied(*position)),
                _ => true,
            };
            let Some(Question { bytes, old, source, staged, .. }) =
                self.connection.receiver.questions.pop_front_if(ready)
            else {
                break;
            };
            let answer = Frame::transfer(Kind::Answer, Place::default(), bytes);
            match (source, staged) {
                (_, Some((lease, _))) => {
                    self.connection.reply(answer, lease.address, Some(Box::new(lease)))
                }
                // So short a payload is copied at once.
                _ if let Some(old) = &old => {
                    self.connection.reply(answer, std::ptr::from_ref(old) as u64, None)
                }
                (Some((from, region)), None) => {
                    self.connection.reply(answer, from, Some(Box::new(region)))
                }
                (None, None) => self.connection.reply(Frame::bare(Kind::NoAnswer), 0, None),
            }
            progress = true;
        }
        progress
    }
}

/// Reads up to `bytes`, and perhaps more into `next`; none if that would block.
///
/// # Safety
/// `to` is valid for writes of `bytes`. A kernel may be reading it, so no reference to it is made.
unsafe fn receive(
    connection: &mut Connection,
    to: *mut u8,
    bytes: usize,
    next: &mut [u8],
) -> io::Result<usize> {
    while connection.readable {
        // SAFETY: the caller guarantees that `to` is valid for writes of `bytes` bytes.
        match unsafe { connection.socket.receive_both((to, bytes), next) } {
            Ok(0) => {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "it closed its connection",
                ));
            }
            Ok(count) => {
                // Whatever comes later raises a new event, which saves the read that would find nothing.
                // A plugin's channel stops at `bytes`, whatever has come.
                let is_full = count == bytes || count == bytes + next.len();
                connection.readable = is_full || connection.may_end;
                return Ok(count);
            }
            Err(cause) => match cause {
                cause if cause.kind() == io::ErrorKind::WouldBlock => connection.readable = false,
                cause if cause.kind() == io::ErrorKind::Interrupted => {}
                cause => return Err(cause),
            },
        }
    }
    Ok(0)
}
