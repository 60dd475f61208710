//! The handles of the device API, made from the words that a foreign kernel passes. For warpwire-ffi alone.

use core::marker::PhantomData;

use bytemuck::Pod;
use warpwire_abi::CommHeader;
use warpwire_abi::foreign::{ForeignView, Shape};
use warpwire_simt::foreign::Foreign;
use warpwire_simt::{WARP_SIZE, mem, sync, thread, warp};

use crate::caller::Caller;
use crate::fault;
use crate::sealed::Sealed;
use crate::{
    Arrival, BarrierSession, Block, Coop, DevComm, Fault, LocalMemory, NotSend, Peer, Result, Span,
    Thread, View, Warp,
};

/// A block that has no shared memory of ours, and any number of threads.
#[derive(Clone, Copy)]
pub struct ForeignBlock(NotSend);

impl Sealed for ForeignBlock {}

impl Coop for ForeignBlock {
    #[inline(always)]
    fn thread_rank(self) -> usize {
        Block::new().thread_rank()
    }

    #[inline(always)]
    fn size(self) -> usize {
        Block::new().size()
    }

    #[inline(always)]
    fn sync(self) {
        Block::new().sync();
    }

    #[inline(always)]
    fn all(self, vote: bool) -> bool {
        Block::new().all(vote)
    }

    /// The first warp's votes spell the value out, four bits at each barrier. A fifth says that more follow, so a
    /// zero, which is what a poll usually finds, takes one barrier.
    #[inline(always)]
    fn broadcast<T: Pod>(self, value: T) -> T {
        let (mut bytes, me, threads) = ([0; 8], thread::thread_idx(), thread::block_dim());
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        let mut word = u64::from_ne_bytes(bytes);
        if me < WARP_SIZE {
            let lanes = u32::MAX >> WARP_SIZE.saturating_sub(threads);
            warp::sync_warp(lanes);
            let low = warp::shuffle(lanes, word as u32, 0);
            word = u64::from(warp::shuffle(lanes, (word >> 32) as u32, 0)) << 32 | u64::from(low);
        }
        if threads > WARP_SIZE {
            let (mut rest, mut shift) = (core::mem::take(&mut word), 0);
            loop {
                thread::keep_rolled();
                let digit = rest as u32 & 15 | u32::from(rest > 15) << 4;
                let heard = sync::sync_threads_count(me < digit);
                (word, rest, shift) = (word | u64::from(heard & 15) << shift, rest >> 4, shift + 4);
                if heard < 16 {
                    break;
                }
            }
        }
        bytemuck::pod_read_unaligned(&word.to_ne_bytes()[..size_of::<T>()])
    }
}

/// The local side of a transfer, which lies in a window unless its table is zero.
#[derive(Clone, Copy)]
pub struct Local(ForeignView);

impl Sealed for Local {}

impl LocalMemory<u8> for Local {
    #[inline(always)]
    fn span(self) -> Span<u8> {
        // SAFETY: `Call::range` has checked a window's bounds, and the kernel vouches for other memory.
        unsafe { Span::from_raw_parts(self.0.local as *mut u8, self.0.len as usize) }
    }

    #[inline(always)]
    fn view(self) -> Option<View<u8>> {
        // SAFETY: as above.
        (self.0.table != 0)
            .then(|| unsafe { View::__new(self.0.table, self.0.start as usize, self.span()) })
    }
}

/// Some elements of a view, whose lengths count elements too.
#[derive(Clone, Copy)]
pub struct Elements {
    /// The view.
    pub view: ForeignView,
    /// The first.
    pub offset: u64,
    /// How many.
    pub count: u64,
    /// The bytes in each.
    pub size: u64,
}

/// One call by a foreign kernel.
#[derive(Clone, Copy)]
pub struct Call {
    /// Its devcomm.
    pub comm: DevComm,
}

impl Call {
    /// # Safety
    /// The first three are those of a live devcomm's [`ForeignComm`](warpwire_abi::foreign::ForeignComm), but for
    /// the deadline, and `site` is the address of a [`Site`](warpwire_abi::foreign::Site).
    #[inline(always)]
    pub unsafe fn new(resources: u64, shape: Shape, timeout_ns: u64, site: u64) -> Self {
        const WORDS: usize = size_of::<CommHeader>() / 8;
        let mut words = [0; WORDS];
        // SAFETY: the block starts with its header, which is all integers and never changes. Only the words that
        // the call needs are loaded.
        let header = unsafe {
            for (index, word) in words.iter_mut().enumerate() {
                *word = mem::load_constant((resources as *const u64).add(index));
            }
            shape.over(core::mem::transmute::<[u64; WORDS], CommHeader>(words))
        };
        let comm = DevComm {
            header: CommHeader { resources, timeout_ns: timeout_ns.min(1 << 62), ..header },
            network: shape.has(Shape::NETWORK),
            gdaki: shape.has(Shape::GDAKI),
            caller: Caller(Foreign::new(resources, site)),
            _here: PhantomData,
        };
        Self { comm }
    }

    /// Returns what `body` does, or ends the thread if that fails. The kernel has no way to handle a fault.
    #[inline(always)]
    pub fn run(self, body: impl FnOnce(Self) -> Result<u64>) -> u64 {
        match body(self) {
            Ok(value) => value,
            Err(Fault) => end(self.comm.caller),
        }
    }

    /// Synchronises the group, and fails if the devcomm is poisoned.
    #[inline(always)]
    pub fn check(self, coop: impl Coop) -> Result<()> {
        fault::outcome_of(coop.all(!self.comm.faulted()))
    }

    /// Records a fault, as [`fault!`](crate::fault!) does. The numbers are signed.
    #[inline(always)]
    pub fn fault<const N: usize>(self, message: &str, numbers: [u64; N]) -> Fault {
        self.comm.caller.raise(message, core::array::from_fn::<_, N, _>(|at| (numbers[at], true)))
    }

    /// Records a fault with the kernel's own message.
    ///
    /// # Safety
    /// `message` is the address of a string that ends in a zero byte, and never changes.
    #[inline(always)]
    pub unsafe fn fault_with(self, message: u64, numbers: [u64; 4]) -> Fault {
        // SAFETY: the caller guarantees the string. Its bytes are only copied into the record.
        self.fault(unsafe { core::str::from_utf8_unchecked(fault::c_string(message)) }, numbers)
    }

    /// Returns the block as a group.
    #[inline(always)]
    pub fn block(self) -> Result<ForeignBlock> {
        Ok(ForeignBlock(PhantomData))
    }

    /// Returns the thread's warp, unless that lacks lanes, whose shares of a copy would be left out.
    #[inline(always)]
    pub fn warp(self) -> Result<Warp> {
        match thread::thread_idx() | (WARP_SIZE - 1) < thread::block_dim() {
            true => Ok(Block::new().warp()),
            false => Err(self.fault(
                "the last warp of a block of {} threads is not whole",
                [thread::block_dim().into()],
            )),
        }
    }

    /// Returns the thread as a group.
    #[inline(always)]
    pub fn thread(self) -> Result<Thread> {
        Ok(Thread::new())
    }

    /// Returns the peer of this rank in the world.
    #[inline(always)]
    pub fn peer(self, rank: u64) -> Result<Peer> {
        let size = self.comm.header.size.into();
        match rank < size {
            true => Ok(Peer::new(rank as u32)),
            false => Err(self.fault("peer {} is out of range: the team has {}", [rank, size])),
        }
    }

    /// Returns whether `peer`'s windows are mapped here.
    #[inline(always)]
    pub fn is_mapped(self, peer: Peer) -> bool {
        !self.comm.network || self.comm.resources_of(peer).is_some()
    }

    /// Returns `elements` on this rank.
    ///
    /// # Safety
    /// Their view is a live window's, or else its memory is valid.
    #[inline(always)]
    pub unsafe fn local(self, elements: Elements) -> Result<Local> {
        // SAFETY: the caller guarantees the view.
        unsafe { self.range(self.comm.world().me(), elements) }.map(Local)
    }

    /// Returns `elements`, which every rank has.
    ///
    /// # Safety
    /// Their view is a live window's, or has no table.
    #[inline(always)]
    pub unsafe fn everywhere(self, elements: Elements) -> Result<View<u8>> {
        let Elements { view, offset, count, .. } = elements;
        if offset > view.common || count > view.common - offset {
            let message = "elements {}..{} are out of bounds: not every rank has more than {}";
            return Err(self.fault(message, [offset, offset.wrapping_add(count), view.common]));
        }
        // SAFETY: the caller guarantees the view.
        unsafe { self.remote(self.comm.world().me(), elements) }
    }

    /// Returns `elements`, of which `peer` has all.
    ///
    /// # Safety
    /// Their view is a live window's, or has no table.
    #[inline(always)]
    pub unsafe fn remote(self, peer: Peer, elements: Elements) -> Result<View<u8>> {
        // SAFETY: the caller guarantees the view.
        let range = Local(unsafe { self.range(peer, elements) }?);
        range.view().ok_or_else(|| self.fault("a peer's memory must be a window", []))
    }

    /// The view of just these elements, with its lengths in bytes.
    #[inline(always)]
    unsafe fn range(self, rank: Peer, elements: Elements) -> Result<ForeignView> {
        let Elements { view, offset, count, size } = elements;
        let fits = |len: u64| count <= len && offset <= len - count;
        if !fits(view.common) {
            core::hint::cold_path();
            let mut len = view.len;
            if view.table != 0 {
                // SAFETY: the sizes follow the addresses in a window's table.
                let bytes = unsafe {
                    let sizes = (view.table as *const u64).add(self.comm.header.size as usize);
                    mem::load_constant(sizes.add(rank.rank()))
                };
                len = len.min(bytes.saturating_sub(view.start) / size.max(1));
            }
            if !fits(len) {
                let message = "elements {}..{} are out of bounds: the length is {} on rank {}";
                return Err(
                    self.fault(message, [offset, offset.wrapping_add(count), len, rank.0.into()])
                );
            }
        }
        let (skipped, len) = (offset * size, count * size);
        Ok(ForeignView {
            start: view.start + skipped,
            local: view.local + skipped,
            len,
            common: len,
            ..view
        })
    }
}

/// Returns the arrival that the group has made at `session` in an earlier call.
#[inline(always)]
pub fn arrival<C: Coop>(session: BarrierSession<C>) -> Arrival<C> {
    Arrival(session)
}

/// The fault may be an earlier launch's, and then nothing has kept this one from ending yet.
#[inline(always)]
fn end(caller: Caller) -> ! {
    #[cold]
    #[inline(never)]
    fn hold(caller: Caller) {
        thread::set_block_faulted();
        fault::hold(caller);
    }
    hold(caller);
    thread::exit()
}
