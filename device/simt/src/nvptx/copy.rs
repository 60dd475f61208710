//! A copy that a group of threads shares.

use bytemuck::{Pod, Zeroable};

use super::mem::{load, store};
use super::thread::{keep_rolled, late_zero};

/// Loads that each thread has in flight. At four, a block of 1,024 threads saturates its SM.
const IN_FLIGHT: usize = 4;

#[repr(C, align(16))]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Wide([u32; 4]);

/// Does the part of a copy that falls to thread `rank` of `threads`. It does not synchronise.
///
/// # Safety
/// `from` is valid for reads and `to` for writes of `bytes` bytes.
#[inline(always)]
pub unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize, rank: usize, threads: usize) {
    // SAFETY: the caller guarantees that `from` is valid for reads, and `to` for writes, of `bytes` bytes.
    unsafe { copy_to(move || to, to.addr(), from, bytes, rank, threads) }
}

/// A [`copy`] from host memory, whose latency takes twice the loads in flight to hide.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub unsafe fn copy_from_host(
    to: *mut u8,
    from: *const u8,
    bytes: usize,
    rank: usize,
    threads: usize,
) {
    // SAFETY: the caller guarantees both ranges, and the wide words are aligned.
    unsafe {
        match (to.addr() | from.addr() | bytes).is_multiple_of(16) {
            true => {
                words::<Wide, { 2 * IN_FLIGHT }>(to.cast(), from.cast(), bytes / 16, rank, threads)
            }
            false => uneven(to, from, bytes, rank as u32, threads as u32),
        }
    }
}

/// A [`copy`] whose target has to be looked up. Its alignment is known beforehand, from `like`, so no
/// branch waits for the look-up, and the loads of a short copy overlap it.
///
/// # Safety
/// As for [`copy`], and the target is `like` modulo 16.
#[inline(always)]
pub unsafe fn copy_to(
    to: impl Fn() -> *mut u8 + Copy,
    like: usize,
    from: *const u8,
    bytes: usize,
    rank: usize,
    threads: usize,
) {
    let bits = like | from.addr() | bytes;
    // SAFETY: each arm stays within `bytes`, at a width that `bits` allows.
    unsafe {
        if bits.is_multiple_of(16) && bytes <= 16 * threads {
            single::<Wide>(to, from, bytes, rank);
        } else if bits.is_multiple_of(16) {
            words::<Wide, IN_FLIGHT>(to().cast(), from.cast(), bytes / 16, rank, threads);
        } else if bits.is_multiple_of(8) && bytes <= 8 * threads {
            single::<u64>(to, from, bytes, rank);
        } else if bits.is_multiple_of(4) && bytes <= 4 * threads {
            single::<u32>(to, from, bytes, rank);
        } else {
            uneven(to(), from, bytes, rank as u32, threads as u32);
        }
    }
}

/// Copies at the widest width to which both sides can be aligned, and the ends byte by byte. Its
/// registers count against every caller, so it keeps less in flight.
#[inline(never)]
unsafe fn uneven(to: *mut u8, from: *const u8, bytes: usize, rank: u32, threads: u32) {
    let shift = ((to.addr() ^ from.addr()) | 16).trailing_zeros();
    let head = (to.addr().wrapping_neg() & ((1 << shift) - 1)).min(bytes);
    let count = (bytes - head) >> shift;
    let tail = head + (count << shift);
    // SAFETY: head, body and tail divide `bytes`, and the body is aligned on both sides.
    unsafe {
        let mut end = rank;
        while end < (head + (bytes - tail)) as u32 {
            keep_rolled();
            let at = end as usize + if end < head as u32 { 0 } else { tail - head };
            store(to.add(at), load(from.add(at)));
            end += threads;
        }
        let (to, from, rank, threads) =
            (to.add(head), from.add(head), rank as usize, threads as usize);
        match shift {
            0 => words::<u8, 2>(to, from, count, rank, threads),
            1 => words::<u16, 2>(to.cast(), from.cast(), count, rank, threads),
            2 | 3 => words::<u32, 2>(to.cast(), from.cast(), count << (shift - 2), rank, threads),
            _ => words::<Wide, 2>(to.cast(), from.cast(), count, rank, threads),
        }
    }
}

#[inline(always)]
unsafe fn single<W: Pod>(to: impl Fn() -> *mut u8, from: *const u8, bytes: usize, rank: usize) {
    // A thread has at most 16 bytes, so the numbers are small.
    let at = rank as u32 * size_of::<W>() as u32;
    if at < bytes as u32 {
        // SAFETY: the word is in range.
        unsafe {
            let word: W = load(from.add(at as usize).cast());
            // Without the zero, the assembler may wait for the look-up before it starts the load: two trips to L2.
            store(to().add((at | late_zero()) as usize).cast(), word);
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "iterating would put the array in local memory")]
unsafe fn words<W: Pod, const N: usize>(
    to: *mut W,
    from: *const W,
    count: usize,
    rank: usize,
    threads: usize,
) {
    let mut at = rank;
    let mut held = [W::zeroed(); N];
    // SAFETY: every index is tested against `count`.
    unsafe {
        while at + (N - 1) * threads < count {
            keep_rolled();
            for i in 0..N {
                held[i] = load(from.add(at + i * threads));
            }
            for i in 0..N {
                store(to.add(at + i * threads), held[i]);
            }
            at += N * threads;
        }
        for i in 0..N - 1 {
            if at + i * threads < count {
                held[i] = load(from.add(at + i * threads));
            }
        }
        for i in 0..N - 1 {
            if at + i * threads < count {
                store(to.add(at + i * threads), held[i]);
            }
        }
    }
}
