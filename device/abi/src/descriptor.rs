//! What a kernel asks of the proxy.
//!
//! An operation is one [`Slot`] if its offsets are below 1 TiB, its size below 4 GiB, and its signal
//! one of the devcomm's with a value below 2^16. Any other is followed by a second slot with the rest.

use crate::packed::{Field, Slot};

const FORMAT: u64 = 1;

const VERSION: Field = Field::first(3);
const KIND: Field = VERSION.then(3);
const LONG: Field = KIND.then(1);
const DEFERRED: Field = LONG.then(1);
const SIGNAL_MODE: Field = DEFERRED.then(2);
const COUNTED: Field = SIGNAL_MODE.then(1);
const PEER: Field = COUNTED.then(12);
const REMOTE_OFFSET: Field = PEER.then(40);
const REMOTE_WINDOW: Field = REMOTE_OFFSET.then(24);
const BYTES: Field = REMOTE_WINDOW.then(32);
/// A value, a position in staging, or a window (24 bits) and an offset (40).
const LOCAL: Field = BYTES.then(64);
/// A signal's offset in the resource block, in words.
const SIGNAL_WORD: Field = LOCAL.then(29);
const SIGNAL_VALUE: Field = SIGNAL_WORD.then(16);
const COUNTER: Field = SIGNAL_VALUE.then(20);
/// Makes a get into staging an atomic.
const ATOMIC: Field = COUNTER.then(1);

const REMOTE_OFFSET_HIGH: Field = Field::first(24);
const LOCAL_OFFSET_HIGH: Field = REMOTE_OFFSET_HIGH.then(24);
const BYTES_HIGH: Field = LOCAL_OFFSET_HIGH.then(32);
const SIGNAL_VALUE_HIGH: Field = BYTES_HIGH.then(48);
const SIGNAL_WINDOW: Field = SIGNAL_VALUE_HIGH.then(24);
const SIGNAL_OFFSET: Field = SIGNAL_WINDOW.then(64);

/// Window ids are below this.
pub const WINDOW_IDS: u32 = 1 << 24;

/// In [`Place::window`]: the resource block of the devcomm that the ring belongs to.
pub const OWN_DEVCOMM: u32 = 0;

/// A place in a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The window's id, which is the same on all ranks.
    pub window: u32,
    /// Bytes from its start.
    pub offset: u64,
}

/// The local side of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Local {
    /// Part of a window.
    Window(Place),
    /// The context's staging, from this position on.
    Staging(u32),
}

/// What moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// Nothing.
    None,
    /// The first `bytes` bytes of this, up to 8, go to the remote place.
    Value(u64),
    /// From here to the remote place.
    Put(Local),
    /// Like a put from staging at this position, but the payload is in the slots that follow, and the proxy copies
    /// it there. Slots carry their own tags, so the kernel needs no fence between the payload and the descriptor.
    Inline(u32),
    /// From the remote place to here. Staging stays taken until a [`Transfer::Release`].
    Get(Local),
    /// Like a get of 8 bytes to staging at this position, which holds an [`AtomicUpdate`](crate::AtomicUpdate) for the
    /// remote word.
    Atomic(u32),
    /// Nothing, but the `bytes` of staging from this position on are free.
    Release(u32),
}

/// An addition to a word on the peer, after the transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addition {
    /// The word.
    pub at: Place,
    /// What to add.
    pub value: u64,
    /// It need follow only its own transfer, not the earlier ones.
    pub weak: bool,
}

/// One operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    /// The peer's rank.
    pub peer: u32,
    /// What moves.
    pub transfer: Transfer,
    /// Where, on the peer.
    pub remote: Place,
    /// How much.
    pub bytes: u64,
    /// The signal, if any.
    pub signal: Option<Addition>,
    /// The counter to tick once the source is free, if any.
    pub counter: Option<u32>,
    /// More will follow soon, so the proxy may wait for it.
    pub deferred: bool,
}

/// Why slots are no descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadDescriptor {
    /// The format has this other version.
    Version(u64),
}

#[inline(always)]
fn high(value: u64, low: Field) -> u64 {
    value >> low.width()
}

impl Descriptor {
    /// An operation that does nothing.
    #[inline(always)]
    pub fn empty(peer: u32) -> Self {
        let remote = Place { window: 0, offset: 0 };
        Self {
            peer,
            transfer: Transfer::None,
            remote,
            bytes: 0,
            signal: None,
            counter: None,
            deferred: false,
        }
    }

    /// The first slot, and the second if it is needed.
    #[inline(always)]
    pub fn encode(&self) -> (Slot, Option<Slot>) {
        let windowed = |at: Place| (u64::from(at.window) | at.offset << 24, at.offset >> 40);
        let (kind, (local, local_high)) = match self.transfer {
            Transfer::None => (0, (0, 0)),
            Transfer::Value(value) => (1, (value, 0)),
            Transfer::Put(Local::Window(at)) => (2, windowed(at)),
            Transfer::Put(Local::Staging(at)) => (3, (at.into(), 0)),
            Transfer::Get(Local::Window(at)) => (4, windowed(at)),
            Transfer::Get(Local::Staging(at)) | Transfer::Atomic(at) => (5, (at.into(), 0)),
            Transfer::Release(at) => (6, (at.into(), 0)),
            Transfer::Inline(at) => (7, (at.into(), 0)),
        };
        let none = Addition { at: Place { window: OWN_DEVCOMM, offset: 0 }, value: 0, weak: false };
        let Addition { at, value, weak } = self.signal.unwrap_or(none);
        let (remote_high, bytes_high) =
            (high(self.remote.offset, REMOTE_OFFSET), high(self.bytes, BYTES));
        let elsewhere = u64::from(at.window) | (at.offset % 8) | high(at.offset / 8, SIGNAL_WORD);
        let long =
            remote_high | local_high | bytes_high | high(value, SIGNAL_VALUE) | elsewhere != 0;

        let first = Slot::default()
            .with(VERSION, FORMAT)
            .with(KIND, kind)
            .with(LONG, long.into())
            .with(DEFERRED, self.deferred.into())
            .with(SIGNAL_MODE, u64::from(self.signal.is_some()) | u64::from(weak) << 1)
            .with(COUNTED, self.counter.is_some().into())
            .with(PEER, self.peer.into())
            .with(REMOTE_OFFSET, self.remote.offset)
            .with(REMOTE_WINDOW, self.remote.window.into())
            .with(BYTES, self.bytes)
            .with(LOCAL, local)
            .with(SIGNAL_WORD, at.offset / 8)
            .with(SIGNAL_VALUE, value)
            .with(COUNTER, self.counter.unwrap_or(0).into())
            .with(ATOMIC, matches!(self.transfer, Transfer::Atomic(_)).into());
        let second = Slot::default()
            .with(REMOTE_OFFSET_HIGH, remote_high)
            .with(LOCAL_OFFSET_HIGH, local_high)
            .with(BYTES_HIGH, bytes_high)
            .with(SIGNAL_VALUE_HIGH, high(value, SIGNAL_VALUE))
            .with(SIGNAL_WINDOW, at.window.into())
            .with(SIGNAL_OFFSET, at.offset);
        (first, long.then_some(second))
    }

    /// Gives an encoded descriptor whose position in staging is zero the position `unit`.
    #[inline(always)]
    pub fn staged_at(first: Slot, unit: u32) -> Slot {
        first.with(LOCAL, unit.into())
    }

    /// Whether the descriptor that starts with `first` has a second slot.
    #[inline(always)]
    pub fn is_long(first: &Slot) -> bool {
        first.get(LONG) != 0
    }

    /// The reverse of [`encode`](Self::encode). It checks the form alone, not what the fields name.
    #[inline(always)]
    pub fn decode(first: &Slot, second: Option<&Slot>) -> Result<Self, BadDescriptor> {
        if first.get(VERSION) != FORMAT {
            return Err(BadDescriptor::Version(first.get(VERSION)));
        }
        let more = |field: Field| second.map_or(0, |second| second.get(field));
        let whole = |low: Field, high: Field| first.get(low) | more(high) << low.width();
        let local = first.get(LOCAL);
        let offset = local >> 24 | more(LOCAL_OFFSET_HIGH) << 40;
        let window = Local::Window(Place { window: local as u32 % WINDOW_IDS, offset });
        let transfer = match first.get(KIND) {
            0 => Transfer::None,
            1 => Transfer::Value(local),
            2 => Transfer::Put(window),
            3 => Transfer::Put(Local::Staging(local as u32)),
            4 => Transfer::Get(window),
            5 if first.get(ATOMIC) != 0 => Transfer::Atomic(local as u32),
            5 => Transfer::Get(Local::Staging(local as u32)),
            6 => Transfer::Release(local as u32),
            _ => Transfer::Inline(local as u32),
        };
        let mode = first.get(SIGNAL_MODE);
        let signal = (mode & 1 != 0).then(|| {
            let offset =
                second.map_or(first.get(SIGNAL_WORD) * 8, |second| second.get(SIGNAL_OFFSET));
            let at = Place { window: more(SIGNAL_WINDOW) as u32, offset };
            Addition { at, value: whole(SIGNAL_VALUE, SIGNAL_VALUE_HIGH), weak: mode & 2 != 0 }
        });
        Ok(Self {
            peer: first.get(PEER) as u32,
            transfer,
            remote: Place {
                window: first.get(REMOTE_WINDOW) as u32,
                offset: whole(REMOTE_OFFSET, REMOTE_OFFSET_HIGH),
            },
            bytes: whole(BYTES, BYTES_HIGH),
            signal,
            counter: (first.get(COUNTED) != 0).then(|| first.get(COUNTER) as u32),
            deferred: first.get(DEFERRED) != 0,
        })
    }
}
