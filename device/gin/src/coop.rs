//! Groups of threads that make a call together.

use core::marker::PhantomData;
use core::ops::Range;

use bytemuck::Pod;
use warpwire_simt::{NAMED_BARRIERS, WARP_SIZE, mem, sync, thread, warp};

use crate::fault::{Number, stop};
use crate::sealed::Sealed;
use crate::wait::Interrupt;
use crate::{DevComm, SharedMemory};

/// A group of threads within a block.
///
/// All its threads reach each [`sync`](Self::sync) or vote at the same line. The emulator reports
/// those that do not. Once a thread of the block has faulted, nobody waits for it any longer.
pub trait Coop: Copy + Sealed {
    /// The calling thread's position in the group.
    fn thread_rank(self) -> usize;

    /// How many threads the group has.
    fn size(self) -> usize;

    /// Waits for the whole group. What each thread stored before is visible to all after.
    #[track_caller]
    fn sync(self);

    /// Like [`sync`](Self::sync), and says whether every thread voted true.
    #[track_caller]
    fn all(self, vote: bool) -> bool;

    /// Like [`sync`](Self::sync), and says whether any thread voted true.
    #[inline(always)]
    #[track_caller]
    fn any(self, vote: bool) -> bool {
        !self.all(!vote)
    }

    /// Like [`sync`](Self::sync), and gives every thread the leader's `value`, of up to 8 bytes.
    #[inline(always)]
    #[track_caller]
    fn broadcast<T: Pod>(self, value: T) -> T {
        const { assert!(size_of::<T>() <= 8, "broadcast takes up to 8 bytes") };
        // Groups that span warps start at a warp, and each warp has a word.
        let word =
            thread::warp_word((thread::thread_idx() - self.thread_rank() as u32) / WARP_SIZE)
                .cast();
        if self.is_leader() {
            // SAFETY: the word is aligned and large enough.
            unsafe { mem::store(word, value) };
        }
        self.sync();
        // SAFETY: as above.
        let value = unsafe { mem::load(word) };
        self.sync();
        value
    }

    /// Whether the calling thread is the group's first.
    #[inline(always)]
    fn is_leader(self) -> bool {
        self.thread_rank() == 0
    }

    /// The indices below `count` that fall to the calling thread when they are dealt out in turn.
    #[inline(always)]
    fn each(self, count: usize) -> impl Iterator<Item = usize> {
        Dealt { next: self.thread_rank(), step: self.size(), count }
    }
}

/// A group that is one of several equal parts: a block of the grid, or a warp, tile or thread of
/// the block.
pub trait Part: Coop {
    /// Which part this is.
    fn index(self) -> usize;

    /// How many parts there are.
    fn count(self) -> usize;

    /// The indices below `count` that fall to this part when they are dealt out in turn. All its
    /// threads get the same ones.
    #[inline(always)]
    fn deal(self, count: usize) -> impl Iterator<Item = usize> {
        Dealt { next: self.index(), step: self.count(), count }
    }
}

/// `step_by`, without its division and its panic.
struct Dealt {
    next: usize,
    step: usize,
    count: usize,
}

impl Iterator for Dealt {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let index = self.next;
        (index < self.count).then(|| {
            self.next = index + self.step;
            index
        })
    }
}

/// Keeps a group on the thread that it was made for.
type NotSend = PhantomData<*const ()>;

/// The calling thread's block.
#[derive(Clone, Copy, Debug)]
pub struct Block(NotSend);

/// The calling thread alone.
#[derive(Clone, Copy, Debug)]
pub struct Thread(NotSend);

/// `N` neighbouring lanes of a warp, where `N` is a power of two.
#[derive(Clone, Copy, Debug)]
pub struct Tile<const N: usize>(NotSend);

/// The calling thread's warp.
pub type Warp = Tile<32>;

/// Consecutive warps that meet at a named barrier. They wait there for at most twice the devcomm's
/// deadline, even if one of them has a longer one of its own.
#[derive(Clone, Copy, Debug)]
pub struct WarpGroup {
    barrier: u32,
    first: u32,
    warps: u32,
    _here: NotSend,
}

impl Thread {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self(PhantomData)
    }
}

impl Block {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self(PhantomData)
    }

    /// The calling thread.
    #[inline(always)]
    pub fn thread(self) -> Thread {
        Thread::new()
    }

    /// The calling thread's warp.
    #[inline(always)]
    pub fn warp(self) -> Warp {
        self.tile()
    }

    /// The calling thread's tile.
    #[inline(always)]
    pub fn tile<const N: usize>(self) -> Tile<N> {
        const { assert!(N.is_power_of_two() && N <= 32, "a tile is a power of two, up to 32") };
        Tile(PhantomData)
    }

    /// The group of `warps`, for a thread that is in it. It meets at named barrier `barrier`, from 0
    /// to 15, which no other group of warps may use until the whole block has synchronised.
    ///
    /// Stops the thread if the barrier or the warps do not exist.
    #[inline(always)]
    #[track_caller]
    pub fn warp_group(self, barrier: usize, warps: Range<usize>) -> Option<WarpGroup> {
        let warp = self.warp();
        if barrier >= NAMED_BARRIERS as usize {
            stop!("named barrier {} is out of range: a block has {}", barrier, NAMED_BARRIERS);
        }
        if warps.end > warp.count() {
            stop!(
                "warps {}..{} are out of range: the block has {}",
                warps.start,
                warps.end,
                warp.count()
            );
        }
        warps.contains(&warp.index()).then(|| WarpGroup {
            barrier: barrier as u32,
            first: warps.start as u32,
            warps: warps.len() as u32,
            _here: PhantomData,
        })
    }

    /// All the shared memory that the launch asked for. It starts with arbitrary contents.
    #[inline(always)]
    pub fn shared_memory(self) -> SharedMemory {
        SharedMemory::new()
    }
}

impl<const N: usize> Tile<N> {
    /// The tile's first lane in its warp.
    #[inline(always)]
    fn first(self) -> u32 {
        (thread::thread_idx() % WARP_SIZE) & !(N as u32 - 1)
    }

    #[inline(always)]
    fn mask(self) -> u32 {
        (u32::MAX >> (32 - N)) << self.first()
    }

    /// Bit `i` is the vote of the tile's thread `i`.
    #[inline(always)]
    #[track_caller]
    pub fn ballot(self, vote: bool) -> u32 {
        (warp::ballot(self.mask(), vote) & self.mask()) >> self.first()
    }

    /// Bit `i` says whether the tile's thread `i` passed the same `value` as the caller.
    #[inline(always)]
    #[track_caller]
    pub fn matching(self, value: u32) -> u32 {
        (warp::match_any(self.mask(), value) & self.mask()) >> self.first()
    }

    /// The `value` that the tile's thread `source` passed. `source` wraps around the tile.
    #[inline(always)]
    #[track_caller]
    pub fn shuffle<T: Pod>(self, mut value: T, source: usize) -> T {
        let lane = self.first() + (source % N) as u32;
        for bytes in bytemuck::bytes_of_mut(&mut value).chunks_mut(4) {
            let mut word = [0; 4];
            word[..bytes.len()].copy_from_slice(bytes);
            word = warp::shuffle(self.mask(), u32::from_ne_bytes(word), lane).to_ne_bytes();
            bytes.copy_from_slice(&word[..bytes.len()]);
        }
        value
    }
}

impl Sealed for Block {}
impl Sealed for Thread {}
impl Sealed for WarpGroup {}
impl<const N: usize> Sealed for Tile<N> {}

impl Coop for Block {
    #[inline(always)]
    fn thread_rank(self) -> usize {
        thread::thread_idx() as usize
    }

    #[inline(always)]
    fn size(self) -> usize {
        thread::block_dim() as usize
    }

    #[inline(always)]
    fn sync(self) {
        sync::sync_threads();
    }

    #[inline(always)]
    fn all(self, vote: bool) -> bool {
        sync::sync_threads_and(vote)
    }
}

impl Coop for Thread {
    #[inline(always)]
    fn thread_rank(self) -> usize {
        0
    }

    #[inline(always)]
    fn size(self) -> usize {
        1
    }

    #[inline(always)]
    fn sync(self) {}

    #[inline(always)]
    fn all(self, vote: bool) -> bool {
        vote
    }

    #[inline(always)]
    fn broadcast<T: Pod>(self, value: T) -> T {
        value
    }
}

impl<const N: usize> Coop for Tile<N> {
    #[inline(always)]
    fn thread_rank(self) -> usize {
        thread::thread_idx() as usize % N
    }

    #[inline(always)]
    fn size(self) -> usize {
        N
    }

    #[inline(always)]
    fn sync(self) {
        warp::sync_warp(self.mask());
    }

    #[inline(always)]
    fn all(self, vote: bool) -> bool {
        // A vote alone orders no memory.
        self.sync();
        self.ballot(!vote) == 0
    }

    #[inline(always)]
    fn broadcast<T: Pod>(self, value: T) -> T {
        self.sync();
        self.shuffle(value, 0)
    }
}

impl Coop for WarpGroup {
    #[inline(always)]
    fn thread_rank(self) -> usize {
        (thread::thread_idx() - self.first * WARP_SIZE) as usize
    }

    #[inline(always)]
    fn size(self) -> usize {
        (self.warps * WARP_SIZE) as usize
    }

    #[inline(always)]
    fn sync(self) {
        self.all(true);
    }

    #[inline(always)]
    fn all(self, vote: bool) -> bool {
        let (mut polls, mut started) = (0_u32, 0);
        let all = sync::sync_named(self.barrier, self.first, self.warps, vote, || {
            polls = polls.wrapping_add(1);
            polls.is_multiple_of(1024) && overdue(&mut started)
        });
        match all {
            Some(all) => all,
            None => stranded(self.barrier),
        }
    }
}

/// A warp that is missing from a named barrier may be in a wait of its own, whose report says more.
/// So the barrier takes twice the devcomm's deadline.
#[inline(always)]
fn named_barrier_limit_ns() -> u64 {
    2 * DevComm::current().header.timeout_ns
}

#[inline(always)]
fn overdue(started: &mut u64) -> bool {
    let now = thread::now_ns() | 1;
    if *started == 0 {
        *started = now;
    }
    now.saturating_sub(*started) >= named_barrier_limit_ns()
}

/// The group is out of step for good, so the thread cannot go on.
#[cold]
#[inline(never)]
#[track_caller]
fn stranded(barrier: u32) -> ! {
    Interrupt::timeout(named_barrier_limit_ns())
        .raise("waiting for the other warps at named barrier {}", [barrier.encode()]);
    thread::exit()
}

impl Part for Block {
    #[inline(always)]
    fn index(self) -> usize {
        thread::block_idx() as usize
    }

    #[inline(always)]
    fn count(self) -> usize {
        thread::grid_dim() as usize
    }
}

impl Part for Thread {
    #[inline(always)]
    fn index(self) -> usize {
        thread::thread_idx() as usize
    }

    #[inline(always)]
    fn count(self) -> usize {
        thread::block_dim() as usize
    }
}

impl<const N: usize> Part for Tile<N> {
    #[inline(always)]
    fn index(self) -> usize {
        thread::thread_idx() as usize / N
    }

    #[inline(always)]
    fn count(self) -> usize {
        thread::block_dim() as usize / N
    }
}
