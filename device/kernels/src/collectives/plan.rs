//! What the host tells a collective's kernel.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};
use warpwire_device::LowLatencySlot;
use warpwire_device::prelude::*;

use super::fold::Fold;
use super::{Arithmetic, BankLayout, Hosts, Label, VECTOR_BYTES};

/// `count` consecutive ranks from `first`, around the ring.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Ranks {
    /// Below the world's size.
    pub first: u32,
    /// It can be zero.
    pub count: u32,
}

/// A collective as one or two hops.
///
/// In the first, each *sender* gives each *owner* that owner's part of its input. Without
/// `reduces`, the owners put what they get side by side in their outputs. With it they reduce it, and
/// either keep the result or, in a second hop, give it to each *receiver*.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// With `reduces`, they do not wrap around.
    pub senders: Ranks,
    /// An owner's position among them says which part of the input is its own.
    pub owners: Ranks,
    /// None, if there is one hop.
    pub receivers: Ranks,
    /// The bytes in a part. The end of a buffer cuts parts short.
    pub part_bytes: usize,
    /// The bytes from one part of the input to the next: zero, if all owners get the same.
    pub input_stride: usize,
    /// The same for the output.
    pub output_stride: usize,
    /// The bytes of each part that a block handles at a time. Whole vectors.
    pub piece_bytes: usize,
    /// Each block has two such banks of staging.
    pub bank: BankLayout,
    /// Which part of which window the input is, or zero. If the plan is `pullable` and all ranks have the same, the
    /// owners read the inputs where they lie.
    pub input_identity: u64,
    /// How many pieces each block handles.
    pub pieces: u32,
    /// The shared memory that each warp has for the SM's copy engine: none, or whole KiB.
    pub bulk_bytes: u32,
    /// The base-2 logarithm of an element's size.
    pub element_shift: u32,
    /// What the peers are told.
    pub label: Label,
    /// For `reduces`.
    pub arithmetic: Arithmetic,
    /// The owners reduce what they get.
    pub reduces: bool,
    /// The parts are those in [`Workspace::splits`].
    pub uneven: bool,
    /// The last hop writes straight into the peers' output windows.
    pub zero_copy: bool,
    /// The output overlaps the input.
    pub in_place: bool,
    /// Some rank reaches some other through a network, so [`short`](super::short()) has opened the call.
    pub networked: bool,
    /// A large reduction among direct peers. The ranks compare their `input_identity`, and only an owner then touches
    /// its part of each input.
    pub pullable: bool,
    /// The hosts' partials are wide.
    pub wide: bool,
}

/// What a block keeps from call to call.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct BlockState {
    /// The payload that it has sent to other ranks.
    pub bytes_sent: u64,
    /// The bank of staging that it writes to next.
    next_bank: u64,
    /// How often it has run [`short`](super::short()).
    short_calls: u64,
}

const STATE_WORDS: usize = size_of::<BlockState>() / 8;

/// The memory of the collectives. Each block has its own row of `slots` and of `staging`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Workspace {
    /// Low-latency exchanges. Place `r` is for the label of rank `r`. Data follows those, or the inputs' identities.
    pub slots: View<LowLatencySlot>,
    /// The slots in a row.
    pub block_slots: usize,
    /// Two banks in each row.
    pub staging: View<u8>,
    /// Which ranks share a host.
    pub hosts: Hosts,
    /// A [`BlockState`] for each block.
    pub states: Span<u64>,
    /// Where each rank's part of the input starts, and the last ends; then the same for the output. For a
    /// premultiplied sum, each rank's factor instead.
    pub splits: Span<u64>,
}

impl Ranks {
    #[inline(always)]
    fn position(self, rank: u32, world: Team) -> u32 {
        let ahead = rank.wrapping_sub(self.first);
        ahead.min(ahead.wrapping_add(world.size() as u32))
    }

    #[inline(always)]
    pub(super) fn contains(self, peer: Peer, world: Team) -> bool {
        self.has(peer.rank() as u32, world)
    }

    #[inline(always)]
    pub(super) fn has(self, rank: u32, world: Team) -> bool {
        self.position(rank, world) < self.count
    }
}

impl Plan {
    #[inline(always)]
    pub(super) fn has_two_hops(&self) -> bool {
        self.receivers.count > 0
    }

    /// Returns whether the receivers read the results from the owners' staging. Their SMs then write each once, where
    /// a push to their own staging would take a second copy.
    #[inline(always)]
    pub fn pulls_results(&self) -> bool {
        self.pullable && self.has_two_hops() && !self.zero_copy
    }

    /// Returns the size of a host's partial of `bytes` of elements.
    #[inline(always)]
    pub fn partial_bytes(&self, bytes: usize) -> usize {
        if self.wide {
            2 * VECTOR_BYTES * Fold::units_in(self.arithmetic, bytes) as usize
        } else {
            bytes
        }
    }

    /// Returns for how many ranks of its target a cell of [`short`](super::short()) has entries, and from how many of
    /// its source, if the largest host has `widest`.
    #[inline(always)]
    pub fn cell_entries(&self, widest: u32) -> (u32, u32) {
        let is_one = self.reduces || self.senders.count == 1;
        (if self.input_stride == 0 { 1 } else { widest }, if is_one { 1 } else { widest })
    }

    /// The reduction of one term of `bytes`, which its user adapts.
    #[inline(always)]
    pub(super) fn fold(&self, bytes: usize, factors: Span<u64>) -> Fold {
        Fold {
            arithmetic: self.arithmetic,
            factors,
            terms: 1,
            units: Fold::units_in(self.arithmetic, bytes),
            ranks: self.senders.count,
            wide_terms: false,
            wide_result: false,
        }
    }

    /// Who sends in the last hop, and who receives.
    #[inline(always)]
    pub(super) fn last_hop(&self) -> (Ranks, Ranks) {
        if self.has_two_hops() {
            (self.owners, self.receivers)
        } else {
            (self.senders, self.owners)
        }
    }

    /// The part of the input that is for `owner`, unless the parts are uneven.
    #[inline(always)]
    pub(super) fn input_part(&self, owner: Peer, world: Team) -> Range<usize> {
        let start = self.owners.position(owner.rank() as u32, world) as usize * self.input_stride;
        start..start + self.part_bytes
    }

    /// The part of the output that comes from `giver`, unless the parts are uneven.
    #[inline(always)]
    pub(super) fn output_part(&self, giver: Peer, world: Team) -> Range<usize> {
        let start =
            self.last_hop().0.position(giver.rank() as u32, world) as usize * self.output_stride;
        start..start + self.part_bytes
    }

    /// The block's piece `index` of `part`. It can be inverted, or lie past the end of the buffer.
    #[inline(always)]
    pub(super) fn piece(&self, block: Block, index: u32, part: Range<usize>) -> Range<usize> {
        let start =
            part.start + (index as usize * block.count() + block.index()) * self.piece_bytes;
        start..(start + self.piece_bytes).min(part.end)
    }
}

impl Workspace {
    #[inline(always)]
    pub(super) fn slots(&self, block: Block) -> View<LowLatencySlot> {
        self.slots.row(block.index(), self.block_slots)
    }
}

/// The block's `BlockState::next_bank`.
#[inline(always)]
pub(super) fn next_bank(states: Span<u64>, block: Block) -> Span<u64> {
    states.at(STATE_WORDS * block.index() + 1)
}

/// The block's `BlockState::short_calls`.
#[inline(always)]
pub(super) fn short_calls(states: Span<u64>, block: Block) -> Span<u64> {
    states.at(STATE_WORDS * block.index() + 2)
}

/// Adds to the block's [`BlockState::bytes_sent`], from the calling thread.
#[inline(always)]
pub(super) fn count_sent(states: Span<u64>, block: Block, bytes: usize) {
    if bytes > 0 {
        states.atomic(STATE_WORDS * block.index(), Scope::Gpu).add(bytes as u64, Ordering::Relaxed);
    }
}

/// The values that one launch of [`store_splits`] takes.
pub const SPLITS_AT_ONCE: usize = 32;

/// Fills `splits` from `values`. As parameters they are part of a captured graph, where a copy from
/// the host would be read again at each replay.
#[kernel(max_threads = 32, never_waits)]
#[allow(clippy::needless_range_loop, reason = "only constant indices keep an array in registers")]
pub fn store_splits(
    block: Block,
    _comm: DevComm,
    splits: Span<u64>,
    values: [u64; SPLITS_AT_ONCE],
) -> Result<()> {
    let (mut mine, at) = (0, block.thread_rank());
    for i in 0..SPLITS_AT_ONCE {
        mine |= values[i] & u64::from(i == at).wrapping_neg();
    }
    if at < splits.len() {
        splits.store(at, mine);
    }
    Ok(())
}
