//! The work requests, completions and doorbells of an mlx5 NIC, which are big-endian.
//!
//! Every request here takes one slot and asks for a completion. So a request's position in its queue
//! is also its completion's.

/// The size of a request's slot, and of a completion.
pub const SLOT_BYTES: usize = 64;
/// The most bytes that one request moves.
pub const MAX_MESSAGE_BYTES: u64 = 1 << 30;
/// The most bytes that travel inside a request.
pub const MAX_INLINE_BYTES: u32 = 28;
/// The most slots in a queue. The NIC counts them in 16 bits.
pub const MAX_DEPTH: u32 = 1 << 15;

const NOP: u32 = 0x00;
const WRITE: u32 = 0x08;
const READ: u32 = 0x10;
const COMPARE_SWAP: u32 = 0x11;
const FETCH_ADD: u32 = 0x12;
const DUMP: u32 = 0x23;

const COMPLETE: u32 = 0x08;
/// Holds a request back until the reads before it are answered.
const FENCE: u32 = 0x40;
const INLINE: u32 = 1 << 31;

/// An address in registered memory, and its memory key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keyed {
    /// The address, as the memory was registered.
    pub address: u64,
    /// The local or the remote key.
    pub key: u32,
}

/// A work request that has no place in a queue yet: four segments, the first of which is the control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request([[u32; 4]; 4]);

#[inline(always)]
fn halves(wide: u64) -> (u32, u32) {
    (((wide >> 32) as u32).to_be(), (wide as u32).to_be())
}

#[inline(always)]
fn control(opcode: u32, segments: u32, flags: u32) -> [u32; 4] {
    [opcode.to_be(), segments.to_be(), (flags | COMPLETE).to_be(), 0]
}

#[inline(always)]
fn remote(at: Keyed) -> [u32; 4] {
    let (high, low) = halves(at.address);
    [high, low, at.key.to_be(), 0]
}

/// `bytes` is not zero, which would mean 2 GiB.
#[inline(always)]
fn data(at: Keyed, bytes: u32) -> [u32; 4] {
    let (high, low) = halves(at.address);
    [bytes.to_be(), at.key.to_be(), high, low]
}

impl Request {
    /// Does nothing.
    #[inline(always)]
    pub fn nop() -> Self {
        Self([control(NOP, 1, 0), [0; 4], [0; 4], [0; 4]])
    }

    /// Sends from one to [`MAX_MESSAGE_BYTES`] bytes.
    #[inline(always)]
    pub fn write(to: Keyed, from: Keyed, bytes: u32) -> Self {
        Self([control(WRITE, 3, 0), remote(to), data(from, bytes), [0; 4]])
    }

    /// Sends the first `bytes` bytes of `payload`, whose others are zero.
    #[inline(always)]
    pub fn inline_write(to: Keyed, payload: [u32; 7], bytes: u32) -> Self {
        let [a, b, c, d, e, f, g] = payload;
        let control = control(WRITE, 2 + (4 + bytes).div_ceil(16), 0);
        Self([control, remote(to), [(bytes | INLINE).to_be(), a, b, c], [d, e, f, g]])
    }

    /// Fetches from one to [`MAX_MESSAGE_BYTES`] bytes.
    #[inline(always)]
    pub fn read(to: Keyed, from: Keyed, bytes: u32) -> Self {
        Self([control(READ, 3, 0), remote(from), data(to, bytes), [0; 4]])
    }

    /// Adds to an aligned remote `u64`, whose old value goes to `sink`.
    #[inline(always)]
    pub fn fetch_add(at: Keyed, value: u64, sink: Keyed) -> Self {
        let (high, low) = halves(value);
        Self([control(FETCH_ADD, 4, 0), remote(at), [high, low, 0, 0], data(sink, 8)])
    }

    /// Stores `value` in an aligned remote `u64` if that holds `expected`. The old value goes to `sink`.
    #[inline(always)]
    pub fn compare_swap(at: Keyed, expected: u64, value: u64, sink: Keyed) -> Self {
        let ((high, low), (expected_high, expected_low)) = (halves(value), halves(expected));
        Self([
            control(COMPARE_SWAP, 4, 0),
            remote(at),
            [high, low, expected_high, expected_low],
            data(sink, 8),
        ])
    }

    /// Reads a local byte once the reads before it are answered. That pushes their data into the
    /// GPU's memory, which their own completions can overtake.
    #[inline(always)]
    pub fn dump(of: Keyed) -> Self {
        Self([control(DUMP, 2, FENCE), data(of, 1), [0; 4], [0; 4]])
    }

    /// Its bytes, at `position` in the queue pair numbered `pair`.
    #[inline(always)]
    pub fn at(self, pair: u32, position: u64) -> [[u32; 4]; 4] {
        let [[opcode, segments, flags, immediate], second, third, fourth] = self.0;
        let [index, number] = doorbell_words(pair, position);
        [[opcode | index, segments | number, flags, immediate], second, third, fourth]
    }
}

#[inline(always)]
fn doorbell_words(pair: u32, position: u64) -> [u32; 2] {
    [(u32::from(position as u16) << 8).to_be(), (pair << 8).to_be()]
}

/// The offset of the send queue's `u32` in a doorbell record.
pub const SEND_RECORD: u64 = 4;

/// Returns the value of the doorbell record once `submitted` requests have been posted.
#[inline(always)]
pub fn record(submitted: u64) -> u32 {
    u32::from(submitted as u16).to_be()
}

/// Returns the value that rings the doorbell for them, to be stored to the UAR in one access.
#[inline(always)]
pub fn doorbell(pair: u32, submitted: u64) -> u64 {
    let [first, second] = doorbell_words(pair, submitted);
    (u64::from(u32::from_le(first)) | u64::from(u32::from_le(second)) << 32).to_le()
}

/// The last four bytes of a completion, which are read in one access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tail(pub u32);

impl Tail {
    /// Its offset in the completion.
    pub const OFFSET: u64 = 60;
    /// A new completion queue is filled with this, which no position takes for its own.
    pub const FILL: u8 = 0xff;

    /// `None` unless it is that of the request at `position` in a queue of `depth` slots. Otherwise,
    /// whether the request succeeded.
    #[inline(always)]
    pub fn outcome(self, position: u64, depth: u32) -> Option<bool> {
        const INVALID: u32 = 15;
        let tail = u32::from_be(self.0);
        let (counter, opcode, owner) = ((tail >> 16) as u16, tail >> 4 & 15, tail & 1 != 0);
        let ours = owner == (position & u64::from(depth) != 0) && counter == position as u16;
        (ours && opcode != INVALID).then_some(opcode == 0)
    }
}

/// Why a request failed: the completion's syndrome in the low byte, and the vendor's in the high one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome(pub u16);

impl Syndrome {
    /// The offset, in a completion, of the `u32` that ends with it.
    pub const OFFSET: u64 = 52;

    /// Extracts it from the word at [`Self::OFFSET`].
    #[inline(always)]
    pub fn decode(word: u32) -> Self {
        Self(u32::from_be(word) as u16)
    }

    /// Whether it says no more than that the peer did not answer.
    #[inline(always)]
    pub fn is_silence(self) -> bool {
        self.0 as u8 == 0x15
    }

    /// Whether the queue pair had stopped before the request's turn.
    #[inline(always)]
    pub fn is_flushed(self) -> bool {
        self.0 as u8 == 0x05
    }

    /// Whether the peer refused the key or the range.
    #[inline(always)]
    pub fn is_remote_access(self) -> bool {
        self.0 as u8 == 0x13
    }
}

impl core::fmt::Display for Syndrome {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let [vendor, syndrome] = self.0.to_be_bytes();
        let words = match syndrome {
            0x01 => "a local length error",
            0x02 => "a malformed request",
            0x04 => "a local protection error",
            0x05 => "a flushed request",
            0x06 => "a memory window error",
            0x10 => "a bad response",
            0x11 => "a local access error",
            0x12 => "a request that the peer found invalid",
            0x13 => "a remote access error",
            0x14 => "a remote operation error",
            0x15 => "no answer after all retries",
            0x16 => "a receiver that was never ready",
            0x22 => "a remote abort",
            _ => "an unknown error",
        };
        write!(f, "{words} (syndrome {syndrome:#04x}, vendor's {vendor:#04x})")
    }
}
