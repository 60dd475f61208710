//! What a rank tells each peer about a call, so that both notice if they disagree.

use warpwire_device::prelude::*;

const COUNT_BITS: u32 = 40;

/// The most elements that a label can count.
pub const MAX_COUNT: u64 = (1 << COUNT_BITS) - 1;

/// The largest of a label's other numbers.
pub const MAX_NOTE: u32 = (1 << (64 - COUNT_BITS)) - 1;

/// One rank's view of a call, as it concerns one peer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    /// The elements that it has for the peer.
    pub sends: u64,
    /// The elements that it expects from the peer.
    pub expects: u64,
    /// The operation, type, reduction and root, in the host's code.
    pub call: u32,
    /// Which window the output is. With unequal parts, how many pieces the rank's longest has.
    pub note: u32,
}

/// What two labels differ in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disagreement {
    /// [`Label::call`].
    Call,
    /// What the peer sends is not what this rank expects.
    Incoming,
    /// What the peer expects is not what this rank sends.
    Outgoing,
    /// [`Label::note`].
    Window,
}

impl Disagreement {
    /// How the fault's message starts. Its numbers are the disagreement, the peer, the peer's value
    /// and this rank's.
    pub const MESSAGE: &str = "ranks disagree on field";
}

impl Label {
    /// All that the receiver of a send needs.
    #[inline(always)]
    pub(super) fn first_word(self) -> u64 {
        u64::from(self.call) << COUNT_BITS | self.sends
    }

    #[inline(always)]
    pub(super) fn encode(self) -> Vec16 {
        bytemuck::cast([self.first_word(), u64::from(self.note) << COUNT_BITS | self.expects])
    }

    /// Compares this label with a sender's first word.
    #[inline(always)]
    pub(super) fn check_first_word(self, peer: Peer, theirs: u64) -> Result<()> {
        self.check(peer, bytemuck::cast([theirs, self.sends]), true).map(drop)
    }

    /// Compares this label with `peer`'s, and returns the peer's note, which may differ if `uneven`.
    #[inline(always)]
    pub(super) fn check(self, peer: Peer, theirs: Vec16, uneven: bool) -> Result<u32> {
        let [first, second]: [u64; 2] = bytemuck::cast(theirs);
        let note = second >> COUNT_BITS;
        let (field, theirs, mine) = if first >> COUNT_BITS != u64::from(self.call) {
            (Disagreement::Call, first >> COUNT_BITS, self.call.into())
        } else if first & MAX_COUNT != self.expects {
            (Disagreement::Incoming, first & MAX_COUNT, self.expects)
        } else if second & MAX_COUNT != self.sends {
            (Disagreement::Outgoing, second & MAX_COUNT, self.sends)
        } else if !uneven && note != u64::from(self.note) {
            (Disagreement::Window, note, self.note.into())
        } else {
            return Ok(note as u32);
        };
        Err(fault!(
            "ranks disagree on field {} of a call: rank {} has {}, and this rank {}",
            field as u32,
            peer.rank(),
            theirs,
            mine
        ))
    }
}
