//! Stores to, sums over and signals to the whole direct team at once, by NVLink's multicast.
//!
//! A window has a multicast address once the host has called `Window::multimem`. Without one, each call here goes to the peers
//! one by one, so a kernel that uses them runs anywhere.

use bytemuck::Pod;
use warpwire_simt::event::Barrier;
use warpwire_simt::{Lanes, mem, multimem, thread};

use crate::fault::outcome_of;
use crate::reduce::reduce_unchecked;
use crate::{
    Bf16, Coop, DevComm, F16, Gin, LocalMemory, Ordering, Reducible, Reduction, Result, Scope,
    Signal, SignalAdd, SignalCell, Span, Vec16, View, check, fault, fence,
};

const VECTOR_BYTES: usize = size_of::<Vec16>();
/// Reducing loads that a thread makes before it uses any.
const IN_FLIGHT: usize = 4;

/// The elements that a switch can sum: `f32`, [`F16`] and [`Bf16`].
pub trait Summable: Reducible<Wide = f32> {
    #[doc(hidden)]
    const LANES: Lanes;
}

impl Summable for f32 {
    const LANES: Lanes = Lanes::F32;
}

impl Summable for F16 {
    const LANES: Lanes = Lanes::F16;
}

impl Summable for Bf16 {
    const LANES: Lanes = Lanes::Bf16;
}

impl<T: Pod> View<T> {
    /// Returns whether the window has a multicast address, so that the `multimem_` calls of [`DevComm`] and [`Gin`] take one
    /// access for all direct peers.
    #[inline(always)]
    pub fn has_multimem(self) -> bool {
        self.table.multicast().is_some()
    }

    /// The multicast address of its first element, and how many vectors from there on it and `local` have. Those are none
    /// unless both start on one.
    #[inline(always)]
    fn vectors(self, local: Span<T>) -> (u64, usize) {
        let is_aligned = (self.offset | local.as_ptr() as usize).is_multiple_of(VECTOR_BYTES);
        match self.table.multicast() {
            Some(base) if is_aligned => {
                (base + self.offset as u64, self.len() * size_of::<T>() / VECTOR_BYTES)
            }
            _ => (0, 0),
        }
    }
}

#[inline(always)]
#[track_caller]
fn check_lengths(to: usize, from: usize) -> Result<()> {
    match to == from {
        true => Ok(()),
        false => {
            Err(fault!("a multimem call's source has {} elements and its target {}", from, to))
        }
    }
}

#[inline(always)]
#[track_caller]
fn bytes_of<T: Pod>(view: View<T>, span: Span<T>) -> Result<(View<u8>, Span<u8>)> {
    view.cast().zip(span.cast()).ok_or_else(|| fault!("the elements have no size"))
}

impl DevComm {
    /// Copies `from` into `to` on every rank of the direct team, this one too, like NCCL's `ncclMultimemCopy`. The group is
    /// synchronised before and after. As with any direct store, a peer sees the data after a later signal to it, or a barrier.
    ///
    /// The data leaves the GPU only once if the window [has a multicast address](View::has_multimem), and both ranges start
    /// on a multiple of 16 bytes. `from` may be exactly this rank's `to`.
    ///
    /// # Errors
    /// Faults if the lengths differ, and fails if a thread of the block has faulted.
    #[inline(always)]
    #[track_caller]
    pub fn multimem_store<T: Pod>(
        self,
        coop: impl Coop,
        to: View<T>,
        from: impl LocalMemory<T>,
    ) -> Result<()> {
        check_lengths(to.len(), from.span().len())?;
        let ((to, from), team) = (bytes_of(to, from.span())?, self.direct());
        let (start, vectors) = to.vectors(from);
        check::copy(coop, to.local(), from);
        coop.sync();
        let mut next = coop.thread_rank();
        if next < vectors {
            multimem::fence();
            while next < vectors {
                thread::keep_rolled();
                // SAFETY: the vector lies in both ranges, which are aligned, and the window is bound to that address.
                unsafe {
                    let value = mem::load(from.as_ptr().cast::<Vec16>().add(next));
                    multimem::store(start + (next * VECTOR_BYTES) as u64, bytemuck::cast(value));
                }
                next += coop.size();
            }
            multimem::fence();
        }
        let (to, from) = (to.slice(vectors * VECTOR_BYTES..), from.slice(vectors * VECTOR_BYTES..));
        let on = |member: usize| to.mapped_at(to.table.entry(team.member(member as u32)));
        reduce_unchecked(coop, Reduction::Sum, (team.size(), on), from)?;
        outcome_of(coop.all(!self.faulted()))
    }

    /// Sums `from` over the ranks of the direct team into `to` on this rank, like NCCL's `ncclMultimemReduceSum`. The group is
    /// synchronised before and after. It is one-sided, as [`Gin::reduce`] is, and 16-bit floats are rounded once.
    ///
    /// The switch does the sum if the window [has a multicast address](View::has_multimem), and both ranges start on a
    /// multiple of 16 bytes. **It adds in an order of its own**, so the last bits can differ from those of `Gin::reduce`,
    /// and between ranks that sum the same elements.
    ///
    /// # Errors
    /// Faults if the lengths differ, and fails if a thread of the block has faulted.
    #[inline(always)]
    #[track_caller]
    #[allow(clippy::needless_range_loop, reason = "iterators would put the array in local memory")]
    pub fn multimem_sum<T: Summable>(
        self,
        coop: impl Coop,
        to: impl LocalMemory<T>,
        from: View<T>,
    ) -> Result<()> {
        let (to, team) = (to.span(), self.direct());
        check_lengths(to.len(), from.len())?;
        let (start, vectors) = from.vectors(to);
        check::copy(coop, to, from.local());
        coop.sync();
        let (mut next, step) = (coop.thread_rank(), coop.size());
        if next < vectors {
            multimem::fence();
        }
        while next < vectors {
            thread::keep_rolled();
            let mut sums = [[0; 4]; IN_FLIGHT];
            for i in 0..IN_FLIGHT {
                if next + i * step < vectors {
                    let at = start + ((next + i * step) * VECTOR_BYTES) as u64;
                    // SAFETY: the vector lies in `from`, which is aligned, and the window is bound to that address.
                    sums[i] = unsafe { multimem::sum(at, T::LANES, emulate_sum::<T>) };
                }
            }
            for i in 0..IN_FLIGHT {
                if next + i * step < vectors {
                    // SAFETY: it lies in `to` too, which is aligned.
                    unsafe {
                        mem::store(
                            to.as_ptr().cast::<Vec16>().add(next + i * step),
                            bytemuck::cast(sums[i]),
                        )
                    };
                }
            }
            next += IN_FLIGHT * step;
        }
        let done = vectors * VECTOR_BYTES / size_of::<T>();
        let (to, from) = (to.slice(done..), from.slice(done..));
        let on = |member: usize| from.mapped_at(from.table.entry(team.member(member as u32)));
        reduce_unchecked(coop, Reduction::Sum, to, (team.size(), on))?;
        outcome_of(coop.all(!self.faulted()))
    }
}

fn emulate_sum<T: Summable>(members: &mut dyn Iterator<Item = [u32; 4]>) -> [u32; 4] {
    // The sum of negative zeroes is one.
    let (mut totals, mut sum) = ([-0.0; VECTOR_BYTES], [0; 4]);
    for vector in members {
        let lanes = bytemuck::cast_slice::<_, T>(&vector);
        totals.iter_mut().zip(lanes).for_each(|(total, lane)| *total += lane.widen());
    }
    let lanes = bytemuck::cast_slice_mut::<_, T>(&mut sum);
    lanes.iter_mut().zip(totals).for_each(|(lane, total)| *lane = T::narrow(total));
    sum
}

impl Gin {
    /// Adds to a signal on every rank of the direct team, this one too, as [`signal`](Self::signal) would on each. That takes
    /// one add if the signal lies in a window that [has a multicast address](View::has_multimem).
    ///
    /// # Errors
    /// The same as for [`signal`](Self::signal).
    #[inline(always)]
    #[track_caller]
    pub fn multimem_signal(self, coop: impl Coop, add: SignalAdd) -> Result<()> {
        // The checker has to see the signal to each peer.
        let Some((word, value)) = add.for_switch().filter(|_| !check::is_on()) else {
            for peer in self.comm.direct().peers() {
                thread::keep_rolled();
                self.signal(coop, peer, add)?;
            }
            return Ok(());
        };
        coop.sync();
        let sound = coop.all(!self.comm.faulted());
        if sound && coop.is_leader() {
            // Released to `Words::acquire`, which reads the word by its own address.
            fence(Ordering::Release, Scope::System);
            // SAFETY: the word lies in the window, which is bound to that address.
            unsafe { multimem::add(word, value) };
            multimem::fence();
        }
        outcome_of(sound)
    }

    /// Waits until one group of every rank of the direct team has called this on `signal`, which serves for nothing else. Their
    /// earlier direct stores are then visible, but it covers no puts. Like NCCL's `ncclLsaBarrierSession` with multimem.
    ///
    /// Arriving is a [`multimem_signal`](Self::multimem_signal). So unlike [`DevComm::barrier`] it takes one add, and cannot
    /// say which rank is missing.
    ///
    /// # Errors
    /// A [wait fault](crate::Fault#wait-faults) if a rank does not arrive.
    #[inline(always)]
    #[track_caller]
    pub fn multimem_barrier(self, coop: impl Coop, signal: Signal) -> Result<()> {
        let (team, index) = (
            self.comm.direct(),
            signal.add(1).for_checker().0.offset / size_of::<SignalCell>() as u64,
        );
        let barrier = Barrier {
            kind: Barrier::ON_SIGNAL,
            index: index as u32,
            contexts: [0; 2],
            may_use_queues: false,
        };
        check::arrive(coop, barrier, team);
        self.multimem_signal(coop, signal.add(1))?;
        // The next call's leader changes the shadow only after the group has synchronised in this wait.
        if coop.is_leader() {
            self.expect(signal, team.size() as u64);
        }
        coop.sync();
        self.wait(coop, signal, self.shadow(signal))?;
        check::arrived(coop, barrier, team, 1);
        if check::is_on() {
            coop.sync();
        }
        Ok(())
    }
}
