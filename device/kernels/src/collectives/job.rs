//! A staged call, as a block keeps it in shared memory.
//!
//! The steps read it from there. From the parameters, the compiler would work out all their addresses ahead of the
//! kernel's loop, and run out of registers.

use warpwire_device::prelude::*;
use warpwire_device::{BulkBuffer, LowLatencySlot, ON_GPU};

use super::sum::Sum;
use super::vectors::clip;
use super::{Hosts, Plan, THREADS, VECTOR_BYTES, Workspace};

/// The most terms and targets of a task whose addresses a warp lists. Longer tasks take the general loop.
const MOST_LISTED: usize = 160;

/// How many addresses a warp can list among `ranks`: whole vectors of them.
#[inline(always)]
const fn listed(ranks: usize) -> usize {
    if ranks < MOST_LISTED / 2 { 2 * ranks + 2 } else { MOST_LISTED }
}

const WARPS: usize = THREADS / 32;
/// A shorter copy is over before the copy engine would have started.
const LEAST_BULK_BYTES: usize = 8 << 10;
const JOB_BYTES: usize = size_of::<Job>().next_multiple_of(VECTOR_BYTES);
const TASK_BYTES: usize = size_of::<Sum>().next_multiple_of(VECTOR_BYTES);

/// Returns the shared memory of a block of [`staged`](super::staged()) or [`hierarchical`](super::hierarchical()) among
/// `ranks`: its job, and for each warp a task, a list of addresses, and [`Plan::bulk_bytes`].
#[inline(always)]
pub const fn staged_shared_bytes(ranks: usize, bulk_bytes: usize) -> usize {
    (JOB_BYTES + WARPS * (TASK_BYTES + 8 * listed(ranks))).next_multiple_of(128)
        + WARPS * bulk_bytes
}

/// One block's view of a call.
pub(super) struct Job {
    pub(super) plan: Plan,
    pub(super) output: Span<u8>,
    pub(super) input: Span<u8>,
    pub(super) output_window: View<u8>,
    pub(super) input_window: View<u8>,
    pub(super) slots: View<LowLatencySlot>,
    /// The block's two banks. In a flat call, each has a slot for each sender of each hop.
    pub(super) banks: View<u8>,
    pub(super) hosts: Hosts,
    pub(super) world: Team,
    pub(super) direct: Team,
    pub(super) splits: Span<u64>,
    pub(super) states: Span<u64>,
}

impl Job {
    #[inline(always)]
    pub(super) fn new(
        block: Block,
        comm: DevComm,
        workspace: Workspace,
        plan: Plan,
        [output, input]: [Span<u8>; 2],
        [output_window, input_window]: [View<u8>; 2],
    ) -> Self {
        let Workspace { staging, hosts, splits, states, .. } = workspace;
        let (slots, banks) =
            (workspace.slots(block), staging.row(block.index(), 2 * plan.bank.bytes));
        Self {
            plan,
            output,
            input,
            output_window,
            input_window,
            slots,
            banks,
            hosts,
            world: comm.world(),
            direct: comm.direct(),
            splits,
            states,
        }
    }

    /// The room for the task of the calling thread's warp, and for its list. The kernel has at most [`THREADS`].
    #[inline(always)]
    pub(super) fn task(&self, block: Block) -> (*mut Sum, Span<u64>) {
        let (listed, warp) = (listed(self.hosts.order.len()), block.warp().index());
        let start = block
            .shared_memory()
            .take::<u8>(0)
            .opaque()
            .as_ptr()
            .wrapping_add(JOB_BYTES + warp * (TASK_BYTES + 8 * listed));
        // SAFETY: `share` has checked that the block has this much shared memory.
        (start.cast(), unsafe {
            Span::from_raw_parts(start.wrapping_add(TASK_BYTES).cast(), listed)
        })
    }

    /// The memory for a [`BulkBuffer`] of the calling thread's warp. It can be empty.
    #[inline(always)]
    fn bulk_memory(&self, block: Block) -> Span<u8> {
        let bytes = self.plan.bulk_bytes as usize;
        let start = staged_shared_bytes(self.hosts.order.len(), 0) + block.warp().index() * bytes;
        // SAFETY: `share` has checked that the block has this much shared memory.
        unsafe {
            Span::from_raw_parts(
                block.shared_memory().take::<u8>(0).opaque().as_ptr().add(start),
                bytes,
            )
        }
    }

    /// Has the calling thread's warp copy between spans of one length. The SM's copy engine keeps more bytes in flight
    /// than the lanes' registers can.
    #[inline(always)]
    pub(super) fn copy(&self, block: Block, to: Span<u8>, from: Span<u8>) {
        let is_long = to.len() >= LEAST_BULK_BYTES && self.plan.bulk_bytes > 0;
        let is_aligned = (to.as_ptr().addr() | from.as_ptr().addr()).is_multiple_of(VECTOR_BYTES);
        // The emulator leaves only the start to the GPU's way.
        let most = if ON_GPU { to.len() } else { LEAST_BULK_BYTES } / VECTOR_BYTES * VECTOR_BYTES;
        let bulk = if is_long && is_aligned { most } else { 0 };
        if bulk > 0 {
            BulkBuffer::new(block.warp(), self.bulk_memory(block))
                .copy(clip(to, 0..bulk), clip(from, 0..bulk));
        }
        if bulk < to.len() {
            clip(to, bulk..to.len()).copy_from(block.warp(), clip(from, bulk..to.len()));
        }
    }

    /// Returns the job anew, for one pass of a loop.
    #[inline(always)]
    pub(super) fn again(&self) -> &Self {
        // SAFETY: it is the same address, and nothing is written through it.
        unsafe {
            &*Span::from_raw_parts((&raw const *self).cast_mut().cast::<u8>(), 0)
                .opaque()
                .as_ptr()
                .cast()
        }
    }

    /// Moves it to the block's shared memory.
    #[inline(always)]
    pub(super) fn share<'a>(self, block: Block) -> &'a Self {
        let room = block.shared_memory().take::<Vec16>(
            staged_shared_bytes(self.hosts.order.len(), self.plan.bulk_bytes as usize)
                / VECTOR_BYTES,
        );
        // For the race checker, the first vector stands for the job.
        let (shared, first) = (room.as_ptr().cast::<Self>(), room.slice(..room.len().min(1)));
        if block.is_leader() {
            // SAFETY: the room is aligned and large enough.
            unsafe { shared.write(self) };
            first.note_stores();
        }
        block.sync();
        first.note_loads();
        // SAFETY: the tasks lie behind it, so this stays as the leader wrote it.
        unsafe { &*shared }
    }
}
