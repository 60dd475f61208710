//! Accesses to multicast addresses, each of which stands for the same bytes on several GPUs, from sm_90 on.
//!
//! Every function needs an address that is aligned for its access, in a multicast mapping.
#![allow(clippy::missing_safety_doc, reason = "stated once, above")]

use core::arch::asm;

use crate::Lanes;

/// Whether the GPU has the instructions. Without them, no function may be called.
pub const AVAILABLE: bool = cfg!(target_feature = "sm_90");

/// `asm!` that older GPUs never see.
macro_rules! switch {
    ($($asm:tt)*) => {
        if AVAILABLE {
            // SAFETY: the caller guarantees the address.
            unsafe { asm!($($asm)*, options(nostack)) }
        }
    };
}

/// Orders this thread's accesses through a multicast address with those through the memory's own.
#[inline(always)]
pub fn fence() {
    switch!("fence.proxy.alias;");
}

/// Stores 16 bytes on every GPU. The type changes no bit.
#[inline(always)]
pub unsafe fn store(at: u64, [a, b, c, d]: [u32; 4]) {
    switch!("multimem.st.relaxed.sys.global.v4.f32 [{}], {{{}, {}, {}, {}}};",
        in(reg64) at, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d);
}

/// Adds to a `u64` on every GPU.
#[inline(always)]
pub unsafe fn add(at: u64, value: u64) {
    switch!("multimem.red.relaxed.sys.global.add.u64 [{}], {};", in(reg64) at, in(reg64) value);
}

/// Sums every GPU's 16 bytes lane by lane, in `f32` and in no fixed order. Only the emulator needs the closure.
#[inline(always)]
pub unsafe fn sum(
    at: u64,
    lanes: Lanes,
    _: impl FnOnce(&mut dyn Iterator<Item = [u32; 4]>) -> [u32; 4],
) -> [u32; 4] {
    let [mut a, mut b, mut c, mut d] = [0; 4];
    macro_rules! load {
        ($types:literal) => {
            switch!(concat!("multimem.ld_reduce.relaxed.sys.global.add.", $types, " {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) at)
        };
    }
    match lanes {
        Lanes::F32 => load!("v4.f32"),
        Lanes::F16 => load!("acc::f32.v4.f16x2"),
        Lanes::Bf16 => load!("acc::f32.v4.bf16x2"),
    }
    [a, b, c, d]
}
