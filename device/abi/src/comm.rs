//! A devcomm in device memory: its header, and where its signals, counters and barriers lie.

use crate::Atomics;
use crate::ring::Geometry;

/// In a table of per-rank addresses: that rank's memory is not mapped here. The word before a
/// window's table holds the window's id; before a devcomm's, [`OWN_DEVCOMM`](crate::OWN_DEVCOMM).
/// On the GDAKI route, the word before that holds the address of its [keys](crate::gdaki::Segment).
pub const NOT_MAPPED: u64 = 0;

/// Describes one rank's devcomm. Kernels get it by value. A copy starts the resource block, for
/// the cold paths that have only that block's address.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CommHeader {
    /// Address of this rank's resource block, which `layout` describes.
    pub resources: u64,
    /// Address of the [`Status`](crate::Status), in host memory.
    pub status: u64,
    /// Address of the [`Inspection`](crate::Inspection), or zero if the inspector is off.
    pub inspection: u64,
    /// The deadline of each wait.
    pub timeout_ns: u64,
    /// On the GDAKI route, the address of a [`Queue`](crate::gdaki::Queue) for each context and rank.
    pub queues: u64,
    /// Which of the library's calls this launch serves, or zero. A fault's record repeats it.
    pub call: u64,
    /// How this launch folds its blocks and threads.
    pub dimensions: Dimensions,
    /// Who carries out its remote atomics.
    pub atomics: Atomics,
    /// How to reach the proxy.
    pub proxy: Proxy,
    /// This rank.
    pub rank: u32,
    /// Ranks in the world.
    pub size: u32,
    /// Contexts reserved.
    pub contexts: u32,
    /// Signals reserved.
    pub signals: u32,
    /// Counters reserved.
    pub counters: u32,
    /// Barriers reserved.
    pub barriers: u32,
    /// The ranks whose memory is mapped here.
    pub direct: Members,
    /// The ranks with this rank's position in their direct team.
    pub rail: Members,
    /// The same on every rank.
    pub layout: Layout,
}

impl CommHeader {
    /// The header as it lies in memory.
    pub fn as_bytes(&self) -> &[u8] {
        const { assert!(size_of::<Self>() == core::mem::offset_of!(Self, layout) + size_of::<Layout>()) };
        // SAFETY: the fields are integers in descending size, and no padding follows the last.
        unsafe { core::slice::from_raw_parts(core::ptr::from_ref(self).cast(), size_of::<Self>()) }
    }
}

/// The sizes of a grid and of its blocks along y and z. The GPU runs every launch in one dimension, so that only a kernel
/// that asks for its coordinates has to work them out.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimensions(pub u64);

impl Dimensions {
    /// Those of a launch in one dimension.
    pub const FLAT: Self = Self::new([1, 1], [1, 1]);

    /// No size is zero.
    pub const fn new(blocks: [u16; 2], threads: [u16; 2]) -> Self {
        Self(
            blocks[0] as u64
                | (blocks[1] as u64) << 16
                | (threads[0] as u64) << 32
                | (threads[1] as u64) << 48,
        )
    }

    /// The sizes along x, y and z of a grid of `count` blocks.
    #[inline(always)]
    pub fn of_grid(self, count: u32) -> [u32; 3] {
        let (y, z) = (u32::from(self.0 as u16).max(1), u32::from((self.0 >> 16) as u16).max(1));
        [count / y / z, y, z]
    }

    /// Those of a block of `count` threads.
    #[inline(always)]
    pub fn of_block(self, count: u32) -> [u32; 3] {
        Self(self.0 >> 32).of_grid(count)
    }
}

/// The proxy route of a devcomm. All zero if every peer is direct. GDAKI uses only `direct_from` and `direct_span`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Proxy {
    /// Address of the contexts' host memory, [`Geometry::bytes`] each.
    pub rings: u64,
    /// Address of the rank's [`ReceiveRingLayout`](crate::ReceiveRingLayout). Zero if the proxy or its NIC makes all
    /// writes and additions in place.
    pub receive_ring: u64,
    /// Address of the rank's [`ReceiveRingState`](crate::ReceiveRingState).
    pub receive_ring_state: u64,
    /// The sizes of each context.
    pub geometry: Geometry,
    /// The first of the `direct_span` consecutive ranks that can have the direct route. Kernels need not look
    /// up any other.
    pub direct_from: u32,
    /// The length of that range. Zero if mapped peers, and this rank, are reached through the proxy too.
    pub direct_span: u32,
    /// Non-zero if the proxy cannot send from a window, so that kernels stage every source.
    pub stages_sources: u32,
    /// Each signal's [`SenderWords`]; or zero if direct peers can use atomics on each other's memory.
    pub senders: u32,
}

/// Where direct peers have no atomics, each has a word of its own in every signal, to which it stores the total of its
/// adds. These words follow the [`Layout`]'s, and each rank's [`Outgoing`]s follow them.
#[derive(Clone, Copy, Debug)]
pub struct SenderWords {
    first: u64,
    signals: u64,
    senders: u64,
}

/// A rank's adds to one signal of one direct peer. Only that rank's kernels touch it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    /// Their sum.
    pub total: u64,
    /// How many there have been.
    pub adds: u64,
    /// Twice the number of them that the peer's word includes, plus one while a thread is storing it.
    pub stored: u64,
}

impl SenderWords {
    /// Those of the devcomm with this header.
    #[inline(always)]
    pub fn of(header: &CommHeader) -> Self {
        let [first, signals, senders] =
            [header.layout.bytes, header.signals, header.proxy.senders].map(u64::from);
        Self { first, signals, senders }
    }

    /// The offset of the word in `signal` of the sender at `position` in the direct team.
    #[inline(always)]
    pub fn word(self, signal: u64, position: u64) -> u64 {
        self.first + 8 * (signal * self.senders + position)
    }

    /// The offset of the [`Outgoing`] for `signal` on the peer at `position`.
    #[inline(always)]
    pub fn outgoing(self, signal: u64, position: u64) -> u64 {
        self.words_end() + size_of::<Outgoing>() as u64 * (signal * self.senders + position)
    }

    /// The end of what peers can touch.
    #[inline(always)]
    pub fn words_end(self) -> u64 {
        self.word(self.signals, 0)
    }

    /// The size of the whole resource block.
    pub fn end(self) -> u64 {
        self.outgoing(self.signals, 0)
    }
}

/// A signal or a counter. Its value is the sum of one word for each kind of writer, because a GPU's
/// atomics are not atomic with a CPU's or a NIC's.
#[repr(C, align(64))]
#[derive(Clone, Copy, Debug)]
pub struct SignalWords {
    /// Added to by kernels.
    pub direct: u64,
    /// Added to on behalf of the proxy, or by this rank's NIC.
    pub proxy: u64,
    /// What this rank's kernels expect the value to reach. Nobody else writes it.
    pub shadow: u64,
    /// Bit `i`: a GDAKI queue whose index is `i` modulo 64 may owe this counter a tick.
    pub queues: u64,
    /// Room for more kinds of writer.
    pub spare: [u64; 4],
}

/// Barriers of different kinds share nothing, even at one index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BarrierKind {
    /// On the world, or part of it.
    World,
    /// On the direct team, or part of it.
    Direct,
    /// On the rail, or part of it.
    Rail,
    /// The steps of a hybrid barrier.
    Hybrid,
}

/// A team whose ascending world ranks are listed in the resource block. Hosts can be uneven and
/// ranks dealt out in any order, so no stride describes these teams.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Members {
    /// Ranks in the team.
    pub size: u32,
    /// This rank's position in it.
    pub me: u32,
}

/// One barrier's state towards one peer. Counting per pair lets any teams share a barrier index.
///
/// A network peer arrives once on each context. Its next arrival on a fast context could then pass
/// for this one on a slow context, so its rounds use the two banks in turn. A direct peer uses the first.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BarrierSlot {
    /// How often the peer has arrived. Only the peer changes these.
    pub arrived: [u64; 2],
    /// What `arrived` has to reach. Only this rank touches this and `round`.
    pub due: [u64; 2],
    /// How many rounds this rank has begun with a network peer.
    pub round: u64,
}

/// The state of the clock of a devcomm's deadlines. Only this rank's kernels touch it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// When a thread last looked at the host's running time.
    pub looked: u64,
    /// What it saw.
    pub host: u64,
    /// How far the clock is behind the machine's.
    pub skipped: u64,
    /// Where it stops, unless the host's time moves on.
    pub ceiling: u64,
}

/// Byte offsets into a resource block.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// A `u64` per rank: the address of its resource block, or [`NOT_MAPPED`].
    pub peers: u32,
    /// The direct team's ranks, as `u32`s.
    pub direct: u32,
    /// The rail team's ranks, as `u32`s.
    pub rail: u32,
    /// For each context, its reserved position and, a [`Self::LINE`] later, its cached credit. On the
    /// GDAKI route, the count of its flushes.
    pub contexts: u32,
    /// The signals, [`Self::LINE`] apart.
    pub signals: u32,
    /// The counters, [`Self::LINE`] apart.
    pub counters: u32,
    /// A [`BarrierSlot`] per barrier, kind and rank. The words of the grid's barriers end the block.
    pub barriers: u32,
    /// The size of the block, without any [`SenderWords`].
    pub bytes: u32,
}

impl Layout {
    /// The room for one signal or counter: a cache line, so that waiters do not disturb each other.
    pub const LINE: u32 = size_of::<SignalWords>() as u32;
    /// A `u32` that the rank's first faulting thread sets. It then owns the fault record.
    pub const POISON: u32 = 192;
    /// A `u32` that a faulting direct peer sets to its rank plus one, if it is still zero.
    pub const FIRST_FAULTED: u32 = 196;
    /// A `u64`: when a waiting thread last read the [`Status`](crate::Status) on behalf of all waiters.
    pub const LOOKED: u32 = 200;
    /// A `u32` that is set once such a read has found an abort, a failure or a rank that has left.
    pub const NEWS: u32 = 208;
    /// The [`Clock`].
    pub const CLOCK: u32 = 216;
    /// A `u64`: when a waiting thread last set [`Status::long_wait`](crate::Status::long_wait).
    pub const NOTED: u32 = 248;
    /// A `u32` per rank, which that rank sets when it faults.
    pub const FAULTED: u32 = 256;

    /// The layout for these counts, or `None` if the block would pass 4 GiB.
    #[inline(always)]
    pub fn new(
        ranks: u32,
        contexts: u32,
        signals: u32,
        counters: u32,
        barriers: u32,
    ) -> Option<Self> {
        let after = |start: u32, count: u32, stride: u32| {
            start.checked_add(count.checked_mul(stride)?)?.checked_next_multiple_of(2 * Self::LINE)
        };
        let peers = after(Self::FAULTED, ranks.checked_add(4)?, 4)?;
        let direct = after(peers, ranks, 8)?;
        let rail = after(direct, ranks, 4)?;
        let first_context = after(rail, ranks, 4)?;
        let first_signal = after(first_context, contexts, 2 * Self::LINE)?;
        let first_counter = after(first_signal, signals, Self::LINE)?;
        let first_barrier = after(first_counter, counters, Self::LINE)?;
        let slots = barriers.checked_mul(ranks)?.checked_mul(BARRIER_KINDS)?;
        let first_of_grid = after(first_barrier, slots, size_of::<BarrierSlot>() as u32)?;
        Some(Self {
            peers,
            direct,
            rail,
            contexts: first_context,
            signals: first_signal,
            counters: first_counter,
            barriers: first_barrier,
            bytes: after(first_of_grid, barriers, 4)?,
        })
    }

    /// The offset of a context's words.
    #[inline(always)]
    pub fn context(&self, index: u32) -> u32 {
        self.contexts + index * 2 * Self::LINE
    }

    /// The offset of a signal.
    #[inline(always)]
    pub fn signal(&self, id: u32) -> u32 {
        self.signals + id * Self::LINE
    }

    /// The offset of a counter.
    #[inline(always)]
    pub fn counter(&self, id: u32) -> u32 {
        self.counters + id * Self::LINE
    }

    /// The offset of the `u32` at which a grid's blocks meet in barrier `id`.
    #[inline(always)]
    pub fn grid_barrier(&self, id: u32) -> u32 {
        self.bytes - 4 * (id + 1)
    }

    /// The offset of the slot in which `peer` arrives at barrier `id`.
    #[inline(always)]
    pub fn barrier(&self, id: u32, kind: BarrierKind, peer: u32, ranks: u32) -> u32 {
        self.barriers
            + ((id * BARRIER_KINDS + kind as u32) * ranks + peer) * size_of::<BarrierSlot>() as u32
    }
}

const BARRIER_KINDS: u32 = BarrierKind::Hybrid as u32 + 1;
const _: () = assert!(size_of::<CommHeader>() <= Layout::POISON as usize);
const _: () = assert!(Layout::CLOCK + size_of::<Clock>() as u32 <= Layout::NOTED);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regions_do_not_overlap() {
        let layout = Layout::new(5, 2, 3, 2, 7).unwrap();
        assert!(Layout::FAULTED + 5 * 4 + 16 <= layout.peers);
        assert!(layout.peers + 5 * 8 <= layout.direct);
        assert!(layout.direct + 5 * 4 <= layout.rail);
        assert!(layout.rail + 5 * 4 <= layout.context(0));
        assert!(layout.context(1) + 2 * Layout::LINE <= layout.signal(0));
        assert!(layout.signal(2) + Layout::LINE <= layout.counter(0));
        assert!(layout.counter(1) + Layout::LINE <= layout.barrier(0, BarrierKind::World, 0, 5));
        assert!(layout.barrier(6, BarrierKind::Hybrid, 4, 5) + 40 <= layout.grid_barrier(6));
    }

    #[test]
    fn a_block_past_4_gib_is_refused() {
        assert_eq!(Layout::new(2, 1, 1 << 26, 0, 0), None);
        assert_eq!(Layout::new(1 << 16, 1, 0, 0, 1 << 16), None);
    }
}
