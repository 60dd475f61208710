//! Loads, stores, copies and shared memory.
//!
//! Accesses are inline PTX for two reasons: a racing access then gives a stale value rather than
//! undefined behaviour, and LLVM would split a 16-byte access in two.

use core::arch::asm;
use core::mem::MaybeUninit;

use bytemuck::Pod;

pub use super::copy::{copy, copy_from_host, copy_to};

#[cfg(not(feature = "foreign"))]
core::arch::global_asm!(".extern .shared .align 128 .b8 warpwire_shared[];");

/// The block's dynamic shared memory, aligned to 128 bytes, and its size.
#[inline(always)]
pub fn shared() -> (*mut u8, usize) {
    let (base, bytes): (*mut u8, u32);
    // SAFETY: takes an address and reads a special register.
    unsafe {
        asm!("cvta.shared.u64 {}, warpwire_shared;", "mov.u32 {}, %dynamic_smem_size;",
            out(reg64) base, out(reg32) bytes, options(pure, nomem, nostack));
    }
    (base, bytes as usize)
}

/// Reads `at`, in accesses as wide as `T`'s alignment, up to 16 bytes.
///
/// # Safety
/// `at` is aligned and valid for reads.
#[inline(always)]
pub unsafe fn load<T: Pod>(at: *const T) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    let width = align_of::<T>().min(16);
    for piece in 0..size_of::<T>() / width {
        // SAFETY: each piece is aligned to its width, and lies within both `T`s.
        unsafe {
            let from = at.byte_add(piece * width);
            let to = value.as_mut_ptr().byte_add(piece * width);
            let (a, b, c, d): (u32, u32, u32, u32);
            match width {
                1 => {
                    asm!("ld.u8 {}, [{}];", out(reg32) a, in(reg64) from, options(nostack));
                    to.cast::<u8>().write(a as u8);
                }
                2 => {
                    asm!("ld.u16 {}, [{}];", out(reg32) a, in(reg64) from, options(nostack));
                    to.cast::<u16>().write(a as u16);
                }
                4 => {
                    asm!("ld.b32 {}, [{}];", out(reg32) a, in(reg64) from, options(nostack));
                    to.cast::<u32>().write(a);
                }
                8 => {
                    let wide: u64;
                    asm!("ld.b64 {}, [{}];", out(reg64) wide, in(reg64) from, options(nostack));
                    to.cast::<u64>().write(wide);
                }
                _ => {
                    asm!("ld.v4.b32 {{{}, {}, {}, {}}}, [{}];", out(reg32) a, out(reg32) b,
                        out(reg32) c, out(reg32) d, in(reg64) from, options(nostack));
                    to.cast::<[u32; 4]>().write([a, b, c, d]);
                }
            }
        }
    }
    // SAFETY: every byte was written, and any bytes are a `Pod`.
    unsafe { value.assume_init() }
}

/// Writes `at`, in accesses as wide as `T`'s alignment, up to 16 bytes.
///
/// # Safety
/// `at` is aligned and valid for writes.
#[inline(always)]
pub unsafe fn store<T: Pod>(at: *mut T, value: T) {
    let width = align_of::<T>().min(16);
    for piece in 0..size_of::<T>() / width {
        // SAFETY: each piece is aligned to its width, and lies within both `T`s.
        unsafe {
            let from = (&raw const value).byte_add(piece * width);
            let to = at.byte_add(piece * width);
            match width {
                1 => asm!("st.u8 [{}], {};", in(reg64) to,
                    in(reg32) u32::from(from.cast::<u8>().read()), options(nostack)),
                2 => asm!("st.u16 [{}], {};", in(reg64) to,
                    in(reg32) u32::from(from.cast::<u16>().read()), options(nostack)),
                4 => asm!("st.b32 [{}], {};", in(reg64) to,
                    in(reg32) from.cast::<u32>().read(), options(nostack)),
                8 => asm!("st.b64 [{}], {};", in(reg64) to,
                    in(reg64) from.cast::<u64>().read(), options(nostack)),
                _ => {
                    let [a, b, c, d] = from.cast::<[u32; 4]>().read();
                    asm!("st.v4.b32 [{}], {{{}, {}, {}, {}}};", in(reg64) to,
                        in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(nostack));
                }
            }
        }
    }
}

/// Reads a table entry that cannot change during the launch, so that the compiler may merge or
/// drop such loads. Each acquire empties L1, which makes the next one a trip to L2.
///
/// # Safety
/// `at` is aligned, lies in global memory, and is not written during the launch.
#[inline(always)]
pub unsafe fn load_constant(at: *const u64) -> u64 {
    let value;
    // SAFETY: the caller guarantees that `at` is aligned, in global memory and never written during the launch.
    // So the result depends on `at` alone.
    unsafe {
        asm!("ld.global.nc.b64 {}, [{}];", out(reg64) value, in(reg64) at as u64, options(pure, nomem, nostack));
    }
    value
}

/// Makes the compiler have `value` by here, instead of computing it where it is first used.
#[inline(always)]
pub fn pin(value: u64) -> u64 {
    let pinned;
    // SAFETY: registers only.
    unsafe { asm!("mov.b64 {}, {};", out(reg64) pinned, in(reg64) value, options(nostack)) };
    pinned
}
