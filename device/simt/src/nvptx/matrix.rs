//! The tensor cores.

use core::arch::asm;

/// PTX's `mma.sync.aligned.m16n8k16` of BF16s or F16s, with `f32` sums. Every lane of the warp calls it.
#[inline(always)]
pub fn mma(is_bf16: bool, a: [u32; 4], b: [u32; 2], mut c: [f32; 4]) -> [f32; 4] {
    macro_rules! mma {
        ($half:literal) => {
            asm!(
                concat!("mma.sync.aligned.m16n8k16.row.col.f32.", $half, ".", $half, ".f32 "),
                "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};",
                inout(reg32) c[0], inout(reg32) c[1], inout(reg32) c[2], inout(reg32) c[3],
                in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg32) b[0], in(reg32) b[1],
                options(nomem, nostack),
            )
        };
    }
    // The lanes must be at one instruction. LLVM does not know that of inline PTX, but copies no block with this.
    super::warp::sync_warp(u32::MAX);
    // SAFETY: registers only.
    unsafe { if is_bf16 { mma!("bf16") } else { mma!("f16") } }
    c
}
