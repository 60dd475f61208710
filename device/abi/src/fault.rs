//! How a kernel tells the host of a fault, and how the host tells a kernel to give up.

use core::fmt;

/// In [`FaultRecord::cause`]: no peer is to blame.
pub const NO_PEER: u32 = u32::MAX;

/// In [`Status::awaited`]: the wait does not know who will end it.
pub const ANY_PEER: u32 = NO_PEER - 1;

/// How long the clocks of deadlines run on after the last sign that the host's process is running.
pub const LONGEST_GAP_NS: u64 = 200_000_000;

/// What ended a kernel early.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// A wait passed its deadline.
    Timeout = 1,
    /// The host aborted, or an earlier fault poisoned the devcomm.
    Aborted,
    /// A peer faulted, aborted or died during a wait.
    PeerFailed,
    /// A bad offset, peer or id, or a fault that the kernel raised itself.
    Invalid,
    /// The kernel panicked.
    Panic,
    /// Lanes disagreed about a barrier or shuffle. Only the emulator sees this.
    Divergence,
    /// A GDAKI request failed. The cause is its [`Syndrome`](crate::mlx5::Syndrome).
    Nic,
    /// The emulator's race checker has found something. The host has its report.
    Race,
}

impl FaultKind {
    /// Decodes `kind as u32`.
    pub fn decode(word: u32) -> Option<Self> {
        use FaultKind::*;
        [Timeout, Aborted, PeerFailed, Invalid, Panic, Divergence, Nic, Race]
            .into_iter()
            .find(|kind| *kind as u32 == word)
    }
}

/// Host memory that a devcomm's kernels can reach. The host reads and writes it without calling
/// CUDA. Each word is only stored to, since a GPU's atomics are not atomic with a CPU's.
///
/// A `u32` per rank follows it, which the host sets once that rank has aborted or died, or has left and
/// its last puts have landed. Then come the words of [`Status::awaited`].
#[repr(C)]
pub struct Status {
    /// Set by the kernel, with release order, once `record` is complete.
    pub recorded: u32,
    /// Set by the host to end every wait.
    pub aborted: u32,
    /// Set by the host: one more than the first rank that aborted or died.
    pub first_gone: u32,
    /// Set by the host: how many ranks have left or died, and will send nothing more.
    pub left: u32,
    /// Set by the host: one more than a rank that failed to answer a get.
    pub get_failed: u32,
    /// Set by the kernel: a remote access error that it attributed to a dead peer. The
    /// [`Syndrome`](crate::mlx5::Syndrome) is the low half, and the peer the high one.
    pub refused: u32,
    /// Set by the host, several times a second: a clock that stands still while it is suspended.
    pub running_ns: u64,
    /// Set by the host: while it is not zero, a kernel that has failed does not end.
    pub hold: u32,
    /// Set by such a kernel, to a new number every millisecond. The host clears it afterwards.
    pub held: u32,
    /// Set by a kernel that has been waiting for over a second: its number of blocks in the low half, and the
    /// time in the high one.
    pub long_wait: u64,
    /// The first fault.
    pub record: FaultRecord,
}

impl Status {
    /// The offset of the word that says whether `rank` is gone.
    #[inline(always)]
    pub const fn gone(rank: u32) -> usize {
        size_of::<Self>() + 4 * rank as usize
    }

    /// The offset of the word that a kernel sets when it gives up a wait for `whom`: one of the `ranks`,
    /// [`ANY_PEER`] or [`NO_PEER`]. Only the first fault is recorded, and these tell of the other waits.
    #[inline(always)]
    pub const fn awaited(whom: u32, ranks: u32) -> usize {
        Self::gone(ranks) + 4 * whom.wrapping_sub(ANY_PEER) as usize
    }

    /// The size of the whole status.
    pub const fn bytes(ranks: u32) -> usize {
        Self::awaited(ranks, ranks)
    }
}

/// The first fault of a devcomm.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FaultRecord {
    /// A [`FaultKind`].
    pub kind: u32,
    /// The failed peer; for a timeout, the deadline in milliseconds; else [`NO_PEER`].
    pub cause: u32,
    /// The block that faulted.
    pub block: u32,
    /// The thread that faulted, within its block.
    pub thread: u32,
    /// The source line.
    pub line: u32,
    /// The launch's [`CommHeader::call`](crate::CommHeader::call).
    pub call: u32,
    /// The numbers that belong in `message`.
    pub details: Details,
    /// The source file. For a foreign kernel, a zero byte and the kernel's name follow.
    pub file: Text,
    /// A sentence with a `{}` for each number. Formatting on a GPU would cost every kernel a stack.
    pub message: Text,
}

/// Up to four numbers for a fault's message.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Details {
    /// The numbers' bits.
    pub values: [u64; 4],
    /// Bit `i`: `values[i]` is in use.
    pub used: u32,
    /// Bit `i`: `values[i]` is signed.
    pub signed: u32,
}

impl Details {
    /// The last number in use.
    pub fn last(&self) -> Option<u64> {
        self.values.get(self.used.checked_ilog2()? as usize).copied()
    }

    /// Writes `template` with each `{}` replaced by the next number.
    pub fn render(&self, template: &str, out: &mut impl fmt::Write) -> fmt::Result {
        let mut rest = template;
        for (i, value) in self.values.iter().enumerate().filter(|(i, _)| self.used >> i & 1 == 1) {
            let Some((before, after)) = rest.split_once("{}") else { break };
            match self.signed >> i & 1 {
                1 => write!(out, "{before}{}", value.cast_signed())?,
                _ => write!(out, "{before}{value}")?,
            }
            rest = after;
        }
        out.write_str(rest)
    }
}

/// Some ranks, as one number of a message that ends in [`Self::PLACEHOLDER`]: how many there are,
/// and the first four.
#[derive(Clone, Copy, Debug, Default)]
pub struct RankList(pub u64);

impl RankList {
    /// Stands for the last number of the message.
    pub const PLACEHOLDER: &str = "{ranks}";

    /// With one more rank, below 4,096.
    #[inline(always)]
    pub fn and(self, rank: u32) -> Self {
        let kept = if self.count() < 4 { u64::from(rank) << (16 + 12 * self.count()) } else { 0 };
        Self((self.0 | kept) + 1)
    }

    /// How many there are.
    #[inline(always)]
    pub fn count(self) -> usize {
        self.0 as u16 as usize
    }

    /// Those that were kept.
    pub fn ranks(self) -> impl Iterator<Item = usize> {
        (0..self.count().min(4)).map(move |i| (self.0 >> (16 + 12 * i) & 0xfff) as usize)
    }
}

/// UTF-8 text, cut to fit.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Text {
    len: u32,
    bytes: [u8; Self::CAPACITY],
}

impl Text {
    const CAPACITY: usize = 508;

    /// Stores as much of `text` as fits, calling `each_byte` as it goes.
    #[inline(always)]
    pub fn set(&mut self, text: &str, each_byte: impl Fn()) {
        self.len = text.len().min(Self::CAPACITY) as u32;
        for at in 0..self.len as usize {
            each_byte();
            self.bytes[at] = text.as_bytes()[at];
        }
    }

    /// Adds a byte, if there is room.
    #[inline(always)]
    pub fn push(&mut self, byte: u8) {
        if let Some(room) = self.bytes.get_mut(self.len as usize) {
            (*room, self.len) = (byte, self.len + 1);
        }
    }

    /// The stored bytes. The cut can split a character.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..Self::CAPACITY.min(self.len as usize)]
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use super::*;
    use std::string::String;

    #[test]
    fn numbers_keep_their_sign_and_spare_braces_stay() {
        let details = Details { values: [u64::MAX, u64::MAX, 0, 0], used: 0b11, signed: 0b10 };
        let mut out = String::new();
        details.render("{} and {} but {}", &mut out).unwrap();
        assert_eq!(out, "18446744073709551615 and -1 but {}");
    }

    #[test]
    fn long_text_is_cut() {
        let mut text = Text { len: 0, bytes: [0; Text::CAPACITY] };
        text.set(&"x".repeat(600), || ());
        assert_eq!(text.bytes(), [b'x'; Text::CAPACITY]);
    }
}
