//! The frames of a connection: a header of 48 little-endian bytes, and for some kinds a payload.

use std::io;

use warpwire_abi::{AtomicUpdate, Place};

/// The most bytes that one frame moves.
pub const MAX_PAYLOAD: usize = 256 << 10;

pub(crate) const HEADER_BYTES: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Store the first `bytes` bytes of `value`, up to 8, at `at`. Then add.
    Value = 1,
    /// Store the payload at `at`. Then add.
    Write,
    /// Answer with the `bytes` bytes at `at`. Answers come in the order of the requests.
    Read,
    /// The payload answers the oldest read.
    Answer,
    /// The oldest read named a window that is gone.
    NoAnswer,
    /// Go on only when `value` writes have come in on substream `at.window`.
    After,
    /// Nothing follows.
    Goodbye,
    /// A read of the word at `at`, which also updates it.
    Atomic,
}

impl Kind {
    /// Whether it is answered.
    pub(crate) fn asks(self) -> bool {
        matches!(self, Self::Read | Self::Atomic)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub(crate) kind: Kind,
    pub(crate) at: Place,
    pub(crate) bytes: u32,
    pub(crate) value: u64,
    pub(crate) add: Option<(Place, u64)>,
    /// Of an atomic. It takes the room of the value and the addition.
    pub(crate) update: Option<AtomicUpdate>,
}

pub(crate) fn violation(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

impl Frame {
    pub(crate) fn transfer(kind: Kind, at: Place, bytes: u32) -> Self {
        Self { kind, at, bytes, value: 0, add: None, update: None }
    }

    pub(crate) fn atomic(at: Place, update: AtomicUpdate) -> Self {
        Self { update: Some(update), ..Self::transfer(Kind::Atomic, at, 8) }
    }

    pub(crate) fn bare(kind: Kind) -> Self {
        Self::transfer(kind, Place::default(), 0)
    }

    pub(crate) fn after(substream: usize, writes: u64) -> Self {
        Self {
            value: writes,
            ..Self::transfer(Kind::After, Place { window: substream as u32, offset: 0 }, 0)
        }
    }

    pub(crate) fn payload(&self) -> usize {
        if matches!(self.kind, Kind::Write | Kind::Answer) { self.bytes as usize } else { 0 }
    }

    pub(crate) fn encode(&self) -> [u8; HEADER_BYTES] {
        let (word, add) = self.add.unwrap_or_default();
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let kind = self.kind as u32 | u32::from(self.add.is_some()) << 8;
        let [value, word_offset, add] =
            self.update.map_or([self.value, word.offset, add], AtomicUpdate::encode);
        let words = [
            pair(kind, self.bytes),
            pair(self.at.window, word.window),
            self.at.offset,
            value,
            word_offset,
            add,
        ];
        bytemuck::cast(words.map(u64::to_le))
    }

    /// Checks the form and the size. The places are for the window table to judge.
    pub(crate) fn decode(header: &[u8; HEADER_BYTES]) -> io::Result<Self> {
        let [head, windows, offset, value, word, add] =
            bytemuck::cast::<_, [u64; 6]>(*header).map(u64::from_le);
        let (code, adds, bytes) = (head as u32 & !0x100, head & 0x100 != 0, (head >> 32) as u32);
        let kinds = [
            Kind::Value,
            Kind::Write,
            Kind::Read,
            Kind::Answer,
            Kind::NoAnswer,
            Kind::After,
            Kind::Goodbye,
            Kind::Atomic,
        ];
        let kind = kinds.into_iter().find(|kind| *kind as u32 == code);
        let kind =
            kind.ok_or_else(|| violation(format!("it sent a frame of unknown kind {code}")))?;
        let most = match kind {
            Kind::Value | Kind::Atomic => 8,
            Kind::Write | Kind::Read | Kind::Answer => MAX_PAYLOAD,
            Kind::NoAnswer | Kind::After | Kind::Goodbye => 0,
        };
        let update = (kind == Kind::Atomic).then(|| AtomicUpdate::decode([value, word, add]));
        if bytes as usize > most
            || (update.is_some() && bytes != 8)
            || (adds && !matches!(kind, Kind::Value | Kind::Write))
        {
            return Err(violation(format!(
                "it sent a malformed {kind:?} frame of {bytes} bytes; the limit is {most}"
            )));
        }
        let add = adds.then_some((Place { window: (windows >> 32) as u32, offset: word }, add));
        Ok(Self {
            kind,
            at: Place { window: windows as u32, offset },
            bytes,
            value: if update.is_some() { 0 } else { value },
            add,
            update,
        })
    }
}
