//! What a rank tells each peer about a call, so that both notice if they disagree.

use warpwire_device::Fault;
use warpwire_device::prelude::*;

const COUNT_BITS: u32 = 40;

/// The most elements that a label can count.
pub const MAX_COUNT: u64 = (1 << COUNT_BITS) - 1;

/// The most pieces that the label of a call with unequal parts can count.
pub const MAX_PIECES: u32 = (1 << (64 - COUNT_BITS)) - 1;

/// The bit of [`Label::call`] from which it has the root, or for a message how to read its tag.
pub const ROOT_SHIFT: u32 = 12;

/// One rank's view of a call, as it concerns one peer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    /// The elements that it has for the peer.
    pub sends: u64,
    /// The elements that it expects from the peer.
    pub expects: u64,
    /// Which window the output is, or a message's tag, in the host's code. With unequal parts, how
    /// many pieces the rank's longest has.
    pub note: u64,
    /// The operation, type, reduction and root, in the host's code.
    pub call: u32,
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
    Note,
    /// A message's tag. Bytes 1 and 2 of the number say how to read the peer's and this rank's.
    Tag,
}

impl Disagreement {
    /// How the fault's message starts. Its numbers are the disagreement, the peer, the peer's value
    /// and this rank's.
    pub const MESSAGE: &str = "ranks disagree on field";
}

impl Label {
    /// All that the receiver of a message without a tag needs.
    #[inline(always)]
    pub(super) fn first_word(self) -> u64 {
        u64::from(self.call) << COUNT_BITS | self.sends
    }

    /// With equal parts a rank expects what it sends, which leaves a whole word for the note.
    #[inline(always)]
    pub(super) fn encode(self, uneven: bool) -> Vec16 {
        let second = if uneven { self.note << COUNT_BITS | self.expects } else { self.note };
        bytemuck::cast([self.first_word(), second])
    }

    /// Whether a message's note follows its first word.
    #[inline(always)]
    pub(super) fn has_tag(first_word: u64) -> bool {
        first_word >> (COUNT_BITS + ROOT_SHIFT) != 0
    }

    /// Compares this label with a sender's. Messages of different tags may well differ in all else.
    #[inline(always)]
    pub(super) fn check_message(self, peer: Peer, first_word: u64, tag: u64) -> Result<()> {
        let call = (first_word >> COUNT_BITS) as u32;
        let (form, own_form) = (call >> ROOT_SHIFT, self.call >> ROOT_SHIFT);
        if form != own_form || tag != self.note {
            let field = Disagreement::Tag as u32 | form << 8 | own_form << 16;
            return Err(disagree(field, peer, tag, self.note));
        }
        self.check(peer, bytemuck::cast([first_word, tag]), false).map(drop)
    }

    /// Compares this label with `peer`'s. If `uneven`, it returns the peer's pieces, and else zero.
    #[inline(always)]
    pub(super) fn check(self, peer: Peer, theirs: Vec16, uneven: bool) -> Result<u32> {
        let [first, second]: [u64; 2] = bytemuck::cast(theirs);
        let (field, theirs, mine) = if first >> COUNT_BITS != u64::from(self.call) {
            (Disagreement::Call, first >> COUNT_BITS, self.call.into())
        } else if first & MAX_COUNT != self.expects {
            (Disagreement::Incoming, first & MAX_COUNT, self.expects)
        } else if uneven && second & MAX_COUNT != self.sends {
            (Disagreement::Outgoing, second & MAX_COUNT, self.sends)
        } else if !uneven && second != self.note {
            (Disagreement::Note, second, self.note)
        } else {
            return Ok(if uneven { (second >> COUNT_BITS) as u32 } else { 0 });
        };
        Err(disagree(field as u32, peer, theirs, mine))
    }
}

#[inline(always)]
fn disagree(field: u32, peer: Peer, theirs: u64, mine: u64) -> Fault {
    fault!(
        "ranks disagree on field {} of a call: rank {} has {}, and this rank {}",
        field,
        peer.rank(),
        theirs,
        mine
    )
}
