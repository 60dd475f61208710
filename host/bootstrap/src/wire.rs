//! The control protocol: frames of a little-endian `u32` length and a postcard message.
//!
//! The key proves that both ends belong to the job. Nothing is encrypted.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::round::{Answer, Part};
use crate::{Error, OrCannot, Result};

/// The longest frame from a peer that has not proved the key yet.
pub(super) const HANDSHAKE_LIMIT: usize = 512;
/// The longest frame from a member.
pub(super) const FRAME_LIMIT: usize = 256 << 20;
/// The most that the values in one answer take. It leaves room for their numbers and lengths.
pub(super) const ANSWER_LIMIT: usize = 255 << 20;

/// A random name or nonce.
pub type Token = [u8; 16];

/// The handshake's messages come first and never change, so that versions can tell each other apart.
#[derive(Serialize, Deserialize)]
pub(super) enum ToRoot {
    Hello {
        version: u32,
        rank: usize,
        size: usize,
        nonce: Token,
        proof: [u8; 32],
    },
    Round {
        part: Part,
        timeout: Duration,
    },
    Depart {
        devcomm: Option<u64>,
        how: DepartureKind,
    },
    /// Asks which ranks do not answer.
    CallRoll,
    Present,
    /// The rank is done with a window or devcomm.
    Retire {
        id: u32,
    },
    /// The rank will send nothing more, on any route. To close the link says the same.
    End,
    /// The rank makes no more calls than these.
    LastCalls(Calls),
    /// Declares that another rank has failed.
    Expel {
        rank: usize,
        reason: String,
    },
    /// To a bootstrap root that has taken over: the rank has repeated all that it told the old one.
    Resumed,
}

/// The bootstrap root's messages. Those up to `Fatal` never change, so that versions can tell each other apart.
#[derive(Serialize, Deserialize)]
pub(super) enum FromRoot {
    Challenge {
        nonce: Token,
    },
    Welcome {
        proof: [u8; 32],
    },
    WrongKey,
    /// The job cannot go on.
    Fatal(Error),
    Answer(Answer),
    TimedOut {
        missing: Vec<usize>,
    },
    Departed {
        rank: usize,
        devcomm: Option<u64>,
        how: DepartureKind,
    },
    RollCall,
    /// The ranks that did not answer the roll call.
    Silent(Vec<usize>),
    /// Every rank is done with a window or devcomm, or has departed.
    Retired {
        id: u32,
    },
    /// A rank that has departed will send nothing more, on any route.
    Ended {
        rank: usize,
    },
    LastCalls {
        rank: usize,
        calls: Calls,
    },
    /// The rank that has taken over as bootstrap root has joined that root itself, and repeated its own departures.
    HostResumed,
}

/// How many calls a rank has made.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Calls {
    pub(super) collectives: u64,
    /// By peer: its sends, its receives, the signals that it sent, and those that it waits for.
    pub(super) transfers: BTreeMap<usize, [u64; 4]>,
}

impl Calls {
    pub(super) fn with(&self, peer: usize) -> [u64; 4] {
        self.transfers.get(&peer).copied().unwrap_or_default()
    }
}

/// How a rank stopped taking part in a communicator, or in one of its devcomms.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DepartureKind {
    /// It dropped its communicator. Others may still be finishing, so only the waits that need it end.
    Left {
        /// A rank that it knew to have failed. Others can hear of this before they hear of that.
        after: Option<usize>,
    },
    /// Its connection closed without a `Depart` message.
    Lost,
    /// It aborted or faulted, for this reason.
    Failed(String),
}

impl DepartureKind {
    /// Whether this replaces `earlier`. A rank that left cleanly can still fail, by exiting with a status other
    /// than 0.
    pub(super) fn supersedes(&self, earlier: &Self) -> bool {
        matches!((earlier, self), (Self::Left { .. }, Self::Failed(_)))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Key([u8; 32]);

impl Key {
    pub(super) fn new(secret: &[u8]) -> Self {
        Self(blake3::derive_key("warpwire job key", secret))
    }

    /// Returns a MAC, which shows that `message` is from a holder of the key.
    pub(super) fn seal(&self, message: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.0, &[b"seal", message].concat())
    }

    /// Returns the proof for the nonce handshake, over both ends' nonces. A `Hash` compares in constant time.
    pub(super) fn proof(&self, role: &str, root_server: Token, member: Token) -> blake3::Hash {
        blake3::keyed_hash(&self.0, &[role.as_bytes(), &root_server, &member].concat())
    }
}

/// Draws a token from the system's random source.
pub fn random_token() -> Result<Token> {
    let mut token = Token::default();
    getrandom::fill(&mut token).cannot("get random bytes")?;
    Ok(token)
}

/// Serialises a message of the control links.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("our messages hold nothing that postcard refuses")
}

/// Undoes [`encode`].
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(io::Error::other)
}

pub(super) fn frame(message: &impl Serialize) -> Vec<u8> {
    let body = encode(message);
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

pub(super) fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(&frame(message))
}

fn length(prefix: [u8; 4], limit: usize) -> io::Result<usize> {
    let length = u32::from_le_bytes(prefix) as usize;
    if length > limit {
        return Err(io::Error::other("it does not speak warpwire's protocol"));
    }
    Ok(length)
}

pub(super) fn receive<T: DeserializeOwned>(mut from: impl Read, limit: usize) -> io::Result<T> {
    let mut prefix = [0; 4];
    from.read_exact(&mut prefix)?;
    let mut body = vec![0; length(prefix, limit)?];
    from.read_exact(&mut body)?;
    decode(&body)
}

/// Adds some of what has come to `pending`, without waiting. The end of the stream is an error.
pub(super) fn read_some(from: &TcpStream, pending: &mut Vec<u8>) -> io::Result<()> {
    let mut bytes = [std::mem::MaybeUninit::uninit(); 64 << 10];
    match recv(from, &mut bytes, RecvFlags::DONTWAIT) {
        Ok((_, 0)) => return Err(io::ErrorKind::UnexpectedEof.into()),
        Ok(((come, _), _)) => pending.extend_from_slice(come),
        Err(Errno::AGAIN | Errno::INTR) => {}
        Err(cause) => return Err(cause.into()),
    }
    Ok(())
}

/// Removes the first message from `pending`, if it is all there.
pub(super) fn take<T: DeserializeOwned>(
    pending: &mut Vec<u8>,
    limit: usize,
) -> io::Result<Option<T>> {
    let Some((prefix, rest)) = pending.split_first_chunk() else { return Ok(None) };
    let Some(body) = rest.get(..length(*prefix, limit)?) else { return Ok(None) };
    let (message, used) = (decode(body)?, prefix.len() + body.len());
    pending.drain(..used);
    if pending.is_empty() {
        pending.shrink_to(HANDSHAKE_LIMIT);
    }
    Ok(Some(message))
}
