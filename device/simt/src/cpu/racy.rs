//! Accesses to memory that other threads may be using: windows and buffers.
//!
//! Safe code can make two blocks, two streams, or the host and a kernel touch the same bytes at once.
//! Between Rust's own accesses, volatile ones too, that is undefined behaviour, and so it is between
//! atomics of different sizes. So these are assembly, as on the GPU. To the compiler they are relaxed
//! atomic accesses to single bytes, and a race gives stale values and nothing worse.

use std::arch::asm;
use std::mem::MaybeUninit;

use bytemuck::Pod;

/// Reads `at`. Up to 8 bytes that are aligned to their size are read in one access.
///
/// # Safety
/// `at` is valid for reads.
#[inline(always)]
pub unsafe fn load<T: Pod>(at: *const T) -> T {
    let (mut value, at) = (MaybeUninit::<T>::uninit(), at.cast::<u8>());
    let to = value.as_mut_ptr();
    // SAFETY: each arm fills `value` from as many bytes, and any bytes are a `Pod`.
    unsafe {
        match size_of::<T>() {
            1 => to.cast::<u8>().write_unaligned(read(at, 1) as u8),
            2 => to.cast::<u16>().write_unaligned(read(at, 2) as u16),
            4 => to.cast::<u32>().write_unaligned(read(at, 4) as u32),
            8 => to.cast::<u64>().write_unaligned(read(at, 8)),
            16 => to.cast::<Vector>().write_unaligned(read_vector(at)),
            bytes => copy(to.cast(), at, bytes),
        }
        value.assume_init()
    }
}

/// Writes `at`. Up to 8 bytes that are aligned to their size are written in one access.
///
/// # Safety
/// `at` is valid for writes.
#[inline(always)]
pub unsafe fn store<T: Pod>(at: *mut T, value: T) {
    let (from, at) = (&raw const value, at.cast::<u8>());
    // SAFETY: each arm moves the bytes of one `T`, which has no padding.
    unsafe {
        match size_of::<T>() {
            1 => write(at, 1, from.cast::<u8>().read_unaligned().into()),
            2 => write(at, 2, from.cast::<u16>().read_unaligned().into()),
            4 => write(at, 4, from.cast::<u32>().read_unaligned().into()),
            8 => write(at, 8, from.cast::<u64>().read_unaligned()),
            16 => write_vector(at, from.cast::<Vector>().read_unaligned()),
            bytes => copy(at, from.cast(), bytes),
        }
    }
}

/// Copies `bytes` bytes, at any alignment. The ranges may overlap.
///
/// # Safety
/// `from` is valid for reads and `to` for writes of that many bytes.
pub unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize) {
    let (backwards, mut left) = (to.addr().wrapping_sub(from.addr()) < bytes, bytes);
    let mut pieces = |width: usize| {
        while left >= width {
            let at = if backwards { left - width } else { bytes - left };
            left -= width;
            // SAFETY: the piece lies within both ranges.
            unsafe {
                match width {
                    LINE => copy_line(to.add(at), from.add(at)),
                    _ => write(to.add(at), width, read(from.add(at), width)),
                }
            }
        }
    };
    pieces(LINE);
    pieces(8);
    pieces(4);
    pieces(1);
}

const LINE: usize = 64;

/// Sixteen bytes in a register.
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint8x16_t;

/// Takes the instruction for each width, of 1, 2, 4 and 8 bytes.
macro_rules! by_width {
    ($width:expr, [$one:literal, $two:literal, $four:literal, $eight:literal], $($operands:tt)*) => {
        match $width {
            1 => asm!($one, $($operands)*),
            2 => asm!($two, $($operands)*),
            4 => asm!($four, $($operands)*),
            _ => asm!($eight, $($operands)*),
        }
    };
}

/// # Safety
/// `at` is valid for reads of `width` bytes, which is 1, 2, 4 or 8.
#[inline(always)]
unsafe fn read(at: *const u8, width: usize) -> u64 {
    let word: u64;
    // SAFETY: the caller guarantees that `at` is valid for an access of this width.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => by_width!(
                width,
                ["movzx {:e}, byte ptr [{}]", "movzx {:e}, word ptr [{}]", "mov {:e}, [{}]", "mov {}, [{}]"],
                lateout(reg) word, in(reg) at, options(readonly, nostack, preserves_flags)
            ),
            target_arch = "aarch64" => by_width!(
                width,
                ["ldrb {:w}, [{}]", "ldrh {:w}, [{}]", "ldr {:w}, [{}]", "ldr {}, [{}]"],
                lateout(reg) word, in(reg) at, options(readonly, nostack, preserves_flags)
            ),
        }
    }
    word
}

/// # Safety
/// `at` is valid for writes of `width` bytes, which is 1, 2, 4 or 8.
#[inline(always)]
unsafe fn write(at: *mut u8, width: usize, word: u64) {
    // SAFETY: the caller guarantees that `at` is valid for an access of this width.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => by_width!(
                width,
                ["mov [{1}], {0:l}", "mov [{1}], {0:x}", "mov [{1}], {0:e}", "mov [{1}], {0}"],
                in(reg) word, in(reg) at, options(nostack, preserves_flags)
            ),
            target_arch = "aarch64" => by_width!(
                width,
                ["strb {:w}, [{}]", "strh {:w}, [{}]", "str {:w}, [{}]", "str {}, [{}]"],
                in(reg) word, in(reg) at, options(nostack, preserves_flags)
            ),
        }
    }
}

/// # Safety
/// `at` is valid for reads of 16 bytes.
#[inline(always)]
unsafe fn read_vector(at: *const u8) -> Vector {
    let vector: Vector;
    // SAFETY: the caller guarantees that `at` is valid for an access of this width.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => asm!(
                "movups {}, [{}]", out(xmm_reg) vector, in(reg) at, options(readonly, nostack, preserves_flags)
            ),
            target_arch = "aarch64" => asm!(
                "ldr {:q}, [{}]", out(vreg) vector, in(reg) at, options(readonly, nostack, preserves_flags)
            ),
        }
    }
    vector
}

/// # Safety
/// `at` is valid for writes of 16 bytes.
#[inline(always)]
unsafe fn write_vector(at: *mut u8, vector: Vector) {
    // SAFETY: the caller guarantees that `at` is valid for an access of this width.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => asm!(
                "movups [{}], {}", in(reg) at, in(xmm_reg) vector, options(nostack, preserves_flags)
            ),
            target_arch = "aarch64" => asm!(
                "str {:q}, [{}]", in(vreg) vector, in(reg) at, options(nostack, preserves_flags)
            ),
        }
    }
}

/// Reads a [`LINE`] whole, and then writes it.
///
/// # Safety
/// `from` is valid for reads and `to` for writes of that many bytes.
#[inline(always)]
unsafe fn copy_line(to: *mut u8, from: *const u8) {
    // SAFETY: the caller guarantees that `from` is valid for reads, and `to` for writes, of a whole line.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => asm!(
                "movups {0}, [{from}]", "movups {1}, [{from} + 16]",
                "movups {2}, [{from} + 32]", "movups {3}, [{from} + 48]",
                "movups [{to}], {0}", "movups [{to} + 16], {1}",
                "movups [{to} + 32], {2}", "movups [{to} + 48], {3}",
                out(xmm_reg) _, out(xmm_reg) _, out(xmm_reg) _, out(xmm_reg) _,
                from = in(reg) from, to = in(reg) to, options(nostack, preserves_flags)
            ),
            target_arch = "aarch64" => asm!(
                "ldp {0:q}, {1:q}, [{from}]", "ldp {2:q}, {3:q}, [{from}, #32]",
                "stp {0:q}, {1:q}, [{to}]", "stp {2:q}, {3:q}, [{to}, #32]",
                out(vreg) _, out(vreg) _, out(vreg) _, out(vreg) _,
                from = in(reg) from, to = in(reg) to, options(nostack, preserves_flags)
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_is_exact_at_any_offsets_and_overlap() {
        let original: Vec<u8> = (0..6000_u32).map(|at| (at % 251) as u8).collect();
        let offsets = || (0..18).chain([63, 64, 65, 3000]);
        for (to, from) in offsets().flat_map(|to| offsets().map(move |from| (to, from))) {
            for bytes in (0..80).chain([127, 128, 205, 2048, 2999]) {
                let (mut actual, mut expected) = (original.clone(), original.clone());
                expected.copy_within(from..from + bytes, to);
                let start = actual.as_mut_ptr();
                // SAFETY: both ranges lie in the vector.
                unsafe { super::copy(start.add(to), start.add(from), bytes) };
                assert!(actual == expected, "{bytes} bytes from {from} to {to}");
            }
        }
    }

    #[test]
    fn loads_and_stores_of_each_width_touch_only_their_element() {
        fn check<T: bytemuck::Pod + PartialEq + std::fmt::Debug>(value: T) {
            let mut three = [T::zeroed(); 3];
            // SAFETY: the element lies in the array.
            let loaded = unsafe {
                super::store(&raw mut three[1], value);
                super::load(&raw const three[1])
            };
            assert_eq!((loaded, three), (value, [T::zeroed(), value, T::zeroed()]));
        }
        check([1_u8, 2, 0xff]);
        check([0x0102_u16, 0xfffe]);
        check(0xfe_u8);
        check(-2_i16);
        check(-1.5_f32);
        check(-3_i64);
        check(u128::MAX / 7);
    }
}
