//! The sizes and buffers of a call. The host allocates by the same [`Layout`] that the kernels
//! index by.
//!
//! Each sender owns one *region* of each bank, whatever the shape. For a dispatch that holds a
//! *manifest*, which is the shape and then all the sender's [`Selection`]s, and a *message* for each
//! token. A rank writes its own region, and copies from there to the same place on its peers.

use warpwire_device::prelude::*;
use warpwire_device::{Pod, Zeroable};

use super::quantise::{GROUP, PIECE};
use super::stripes::Divisor;
use super::{MAX_EXPERTS, Relay, THREADS};

/// Words at the start of a manifest, which hold [`Layout::head`].
pub(super) const HEAD: usize = 8;
/// Regions and messages start on a cache line.
const LINE: usize = 128;

/// How rows travel in a dispatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "as in `warpwire::MoeFormat`")]
pub enum Format {
    Bf16,
    Fp8,
    Fp8PowerOfTwo,
    Fp8Ue8m0,
}

/// What one launch does.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Phases(usize);

#[allow(missing_docs, reason = "the names say it")]
impl Phases {
    pub const SEND: Self = Self(1);
    pub const RECEIVE: Self = Self(2);
    pub const BOTH: Self = Self(3);

    #[inline(always)]
    pub(super) fn has(self, phase: Self) -> bool {
        self.0 & phase.0 != 0
    }
}

/// The sizes of a call.
///
/// They are whole words because the compiler reads some as such. A read that straddles two words of a
/// parameter sends it to local memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Layout {
    /// Ranks in the world.
    pub ranks: usize,
    /// Experts in all.
    pub experts: usize,
    /// Experts on each rank, but for the last ones.
    pub experts_per_rank: usize,
    /// Elements in a row.
    pub hidden: usize,
    /// Selections in a token.
    pub topk: usize,
    /// The most tokens of one rank.
    pub max_tokens: usize,
    /// Bytes in a dispatched row.
    pub row_bytes: usize,
    /// Words of scales for each row.
    pub scale_words: usize,
    pub(super) format: usize,
    pub(super) manifest_bytes: usize,
    /// Where a message's scales start, and how far apart messages are.
    pub(super) scales_at: usize,
    pub(super) message_stride: usize,
    /// Rows that a token has room for in a combine: in the whole bank, or in each region if ranks
    /// can be masked. A masked rank may wake and write late, and must then hit nobody else's rows.
    pub places: usize,
    /// Words from one expert's count in [`Exchange::taken`] to the next. Adds to one line queue up.
    pub(super) taken_stride: usize,
    pub(super) by_ranks: Divisor,
    pub(super) by_experts_per_rank: Divisor,
    pub(super) by_topk: Divisor,
    pub(super) by_blocks: Divisor,
    /// The least that a region must hold.
    pub region_bytes: usize,
}

impl Layout {
    /// The sizes are experts, hidden, top-k and most tokens. Each is within its limits.
    #[inline]
    pub fn new(
        [ranks, blocks]: [usize; 2],
        sizes: [usize; 4],
        format: Format,
        masking: bool,
    ) -> Self {
        let [experts, hidden, topk, max_tokens] = sizes;
        let experts_per_rank = experts.div_ceil(ranks);
        let (row_bytes, scale_words) = match format {
            Format::Bf16 => (2 * hidden, 0),
            Format::Fp8 | Format::Fp8PowerOfTwo => (hidden, hidden.div_ceil(GROUP)),
            Format::Fp8Ue8m0 => (hidden, hidden.div_ceil(PIECE)),
        };
        let manifest_bytes = (4 * (HEAD + max_tokens * topk)).next_multiple_of(LINE);
        let scales_at = row_bytes.next_multiple_of(16);
        let message_stride = (scales_at + 4 * scale_words).next_multiple_of(LINE);
        let places = if masking { topk.min(experts_per_rank) } else { topk };
        let rows = max_tokens * places * 2 * hidden;
        let returned = match masking {
            true => rows,
            false => (Self::slot_head(max_tokens * topk) + rows).div_ceil(ranks),
        };
        let dispatched = manifest_bytes + max_tokens * message_stride;
        Self {
            ranks,
            experts,
            experts_per_rank,
            hidden,
            topk,
            max_tokens,
            row_bytes,
            scale_words,
            format: format as usize,
            manifest_bytes,
            scales_at,
            message_stride,
            places,
            taken_stride: (MAX_EXPERTS / experts_per_rank).min(LINE / 4),
            by_ranks: Divisor::new(ranks),
            by_experts_per_rank: Divisor::new(experts_per_rank),
            by_topk: Divisor::new(topk),
            by_blocks: Divisor::new(blocks),
            region_bytes: dispatched.max(returned).next_multiple_of(LINE),
        }
    }

    /// The region of a window whose banks have `bytes` each.
    #[inline]
    pub fn region_of(bytes: usize, ranks: usize) -> usize {
        bytes / ranks / LINE * LINE
    }

    /// The bytes before the rows in an agent's slot, which hold `selections` and their weights. A bank has room for
    /// them too, so that the window's size bounds a slot's.
    #[inline(always)]
    pub(super) fn slot_head(selections: usize) -> usize {
        (12 * selections).next_multiple_of(LINE)
    }

    /// Rows that each expert has room for.
    #[inline(always)]
    pub fn expert_rows(self) -> usize {
        self.ranks * self.max_tokens
    }

    /// Entries in [`Routing::returns`].
    #[inline]
    pub fn returns(self) -> usize {
        (self.ranks - 1) * self.max_tokens * self.topk.min(self.experts_per_rank)
    }

    #[inline(always)]
    pub(super) fn is(self, format: Format) -> bool {
        self.format == format as usize
    }

    /// What all ranks must agree on.
    #[inline(always)]
    pub(super) fn head(self) -> [Vec16; 2] {
        let Self { experts, hidden, topk, max_tokens, format, .. } = self;
        let sizes = [experts as u32, hidden as u32, topk as u32, max_tokens as u32];
        [Vec16(sizes), Vec16([format as u32, 0, 0, 0])]
    }

    /// The bytes of a token's message, within a region.
    #[inline(always)]
    pub(super) fn message(self, token: usize) -> core::ops::Range<usize> {
        let start = self.manifest_bytes + token * self.message_stride;
        start..start + self.message_bytes()
    }

    #[inline(always)]
    pub(super) fn message_bytes(self) -> usize {
        self.scales_at + 4 * self.scale_words
    }
}

/// Shared memory for a block of either kernel.
#[inline]
pub fn shared_bytes(ranks: usize) -> usize {
    (4 * ranks).next_multiple_of(16) + 16 * THREADS + 8
}

/// One of a token's choices, in a word: the expert, its [`Layout::places`] entry, and two flags.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Selection(pub(super) u32);

impl Selection {
    pub(super) const NONE: Self = Self(u32::MAX);

    #[inline(always)]
    pub(super) fn new(expert: u32, place: u32, leads: bool, crosses: bool) -> Self {
        Self(expert | place << 16 | u32::from(!crosses) << 30 | u32::from(!leads) << 31)
    }

    #[inline(always)]
    pub(super) fn expert(self) -> usize {
        self.0 as usize & (MAX_EXPERTS - 1)
    }

    #[inline(always)]
    pub(super) fn place(self) -> usize {
        self.0 as usize >> 16 & 31
    }

    /// Whether it is the token's first on its rank, and so carries the message there.
    #[inline(always)]
    pub(super) fn leads(self) -> bool {
        self.0 >> 31 == 0
    }

    /// Whether it is the token's first through its next hop. In a flat exchange, that is to lead.
    #[inline(always)]
    pub(super) fn crosses(self) -> bool {
        self.0 >> 30 == 0
    }

    #[inline(always)]
    pub(super) fn rank(self, layout: Layout) -> usize {
        layout.by_experts_per_rank.divide(self.expert()).0
    }
}

/// The memory that lasts from call to call.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Exchange {
    /// For each bank and sender: which call it made, and with how many tokens.
    pub notices: View<u64>,
    /// For each bank and sender: a region.
    pub regions: View<u8>,
    /// Bytes in a region.
    pub region_bytes: usize,
    /// For each block: the calls sent so far, above a bit for each of the last two that is yet to be
    /// received. It lives on the device so that a graph can be replayed.
    pub calls: Span<u64>,
    /// Rows given out for each local expert, in [`MAX_EXPERTS`] words; then returns listed, and
    /// blocks that have taken theirs. Zero between calls.
    pub taken: Span<u32>,
    /// For each rank: non-zero if it is masked. Empty if ranks cannot be.
    pub mask: Span<u32>,
    /// For each warp that a grid can have: the bytes that it has sent to other ranks.
    pub traffic: Span<u64>,
    /// What a hierarchical exchange needs besides.
    pub relay: Relay,
}

/// What a dispatch leaves for its combine. It can start with any contents.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Routing {
    /// For each block: the batch's call that is yet to be received, or zero; and its last dispatch.
    pub calls: Span<[u64; 2]>,
    /// One word: how many `returns` there are.
    pub returned: Span<u32>,
    /// For each of the experts' rows that came from another rank: the row, that rank, and its place
    /// among the rows that return there.
    pub returns: Span<Vec16>,
    /// For each of this rank's selections: the selection, with the lane that first names its expert in
    /// the high half.
    pub selections: Span<u64>,
    /// For each of this rank's selections that names a local expert first: its row.
    pub own_rows: Span<u32>,
}
