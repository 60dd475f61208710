//! Scoped atomics and fences. They are inline PTX because `core`'s read-modify-writes lose their
//! ordering and scope on this target.

use core::arch::asm;
use core::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};

use crate::{Reach, Scope, Update, Word};

/// `$op.$order.<scope>$rest`
macro_rules! scoped {
    ($scope:expr, $op:literal, $order:literal, $rest:expr $(, $($operands:tt)*)?) => {
        match $scope {
            Scope::Block => asm!(concat!($op, $order, ".cta", $rest), $($($operands)*,)? options(nostack)),
            Scope::Gpu => asm!(concat!($op, $order, ".gpu", $rest), $($($operands)*,)? options(nostack)),
            Scope::System => asm!(concat!($op, $order, ".sys", $rest), $($($operands)*,)? options(nostack)),
        }
    };
}

/// `atom.<order>.<scope>$rest`
macro_rules! atom {
    ($order:expr, $scope:expr, $($rest:tt)*) => {
        match lower($order, $scope) {
            Relaxed => scoped!($scope, "atom", ".relaxed", $($rest)*),
            Acquire => scoped!($scope, "atom", ".acquire", $($rest)*),
            Release => scoped!($scope, "atom", ".release", $($rest)*),
            _ => scoped!($scope, "atom", ".acq_rel", $($rest)*),
        }
    };
}

/// Orders this thread's accesses as `core::sync::atomic::fence` does, within `scope`.
#[inline(always)]
pub fn fence(order: Ordering, scope: Scope) {
    // SAFETY: a fence touches no memory.
    unsafe {
        match order {
            Relaxed => {}
            SeqCst => scoped!(scope, "fence", ".sc", ";"),
            _ => scoped!(scope, "fence", ".acq_rel", ";"),
        }
    }
}

/// PTX spells a sequentially consistent access as a fence and an acquire-release one.
#[inline(always)]
fn lower(order: Ordering, scope: Scope) -> Ordering {
    if order != SeqCst {
        return order;
    }
    fence(SeqCst, scope);
    AcqRel
}

macro_rules! word {
    ($word:ty, $bits:literal, $reg:ident) => {
        impl Word for $word {
            #[inline(always)]
            unsafe fn load(at: *mut Self, order: Ordering, Reach { scope, global }: Reach) -> Self {
                let value;
                macro_rules! ld {
                    ($order:literal, $space:literal) => {
                        scoped!(scope, "ld", $order, concat!($space, ".u", $bits, " {}, [{}];"),
                            out($reg) value, in(reg64) at)
                    };
                }
                // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
                unsafe {
                    match (lower(order, scope), global) {
                        (Relaxed, true) => ld!(".relaxed", ".global"),
                        (Relaxed, false) => ld!(".relaxed", ""),
                        (_, true) => ld!(".acquire", ".global"),
                        (_, false) => ld!(".acquire", ""),
                    }
                }
                value
            }

            #[inline(always)]
            unsafe fn store(at: *mut Self, value: Self, order: Ordering, scope: Scope) {
                macro_rules! st {
                    ($order:literal) => {
                        scoped!(scope, "st", $order, concat!(".u", $bits, " [{}], {};"),
                            in(reg64) at, in($reg) value)
                    };
                }
                // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
                unsafe { if lower(order, scope) == Relaxed { st!(".relaxed") } else { st!(".release") } }
            }

            #[inline(always)]
            unsafe fn update(at: *mut Self, how: Update, by: Self, order: Ordering, Reach { scope, global }: Reach) -> Self {
                let old;
                macro_rules! rmw {
                    ($op:literal) => {
                        atom!(order, scope, concat!($op, $bits, " {}, [{}], {};"),
                            out($reg) old, in(reg64) at, in($reg) by)
                    };
                }
                // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
                unsafe {
                    match how {
                        Update::Add if global => rmw!(".global.add.u"),
                        Update::Add => rmw!(".add.u"),
                        Update::Min => rmw!(".min.u"),
                        Update::Max => rmw!(".max.u"),
                        Update::And => rmw!(".and.b"),
                        Update::Or => rmw!(".or.b"),
                        Update::AddFloat => rmw!(".add.f"),
                        Update::Swap => rmw!(".exch.b"),
                    }
                }
                old
            }

            #[inline(always)]
            unsafe fn add(at: *mut Self, value: Self, order: Ordering, Reach { scope, global }: Reach) {
                macro_rules! red {
                    ($order:literal, $space:literal) => {
                        scoped!(scope, "red", $order, concat!($space, ".add.u", $bits, " [{}], {};"),
                            in(reg64) at, in($reg) value)
                    };
                }
                // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
                unsafe {
                    match (lower(order, scope), global) {
                        (Relaxed, true) => red!(".relaxed", ".global"),
                        (Relaxed, false) => red!(".relaxed", ""),
                        (_, true) => red!(".release", ".global"),
                        (_, false) => red!(".release", ""),
                    }
                }
            }

            #[inline(always)]
            unsafe fn swap_if(at: *mut Self, old: Self, new: Self, order: Ordering, scope: Scope) -> Self {
                let seen;
                // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
                unsafe {
                    atom!(order, scope, concat!(".cas.b", $bits, " {}, [{}], {}, {};"),
                        out($reg) seen, in(reg64) at, in($reg) old, in($reg) new);
                }
                seen
            }
        }
    };
}

word!(u32, "32", reg32);
word!(u64, "64", reg64);

/// Reads two words in one access. Each is a relaxed or an acquire load at system scope.
///
/// # Safety
/// `at` is aligned to 16 bytes and valid for reads.
#[inline(always)]
pub unsafe fn load_pair(at: *mut u64, order: Ordering) -> [u64; 2] {
    let (a, b);
    // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
    unsafe {
        if order == Relaxed {
            asm!("ld.relaxed.sys.v2.u64 {{{}, {}}}, [{}];",
                out(reg64) a, out(reg64) b, in(reg64) at, options(nostack));
        } else {
            asm!("ld.acquire.sys.v2.u64 {{{}, {}}}, [{}];",
                out(reg64) a, out(reg64) b, in(reg64) at, options(nostack));
        }
    }
    [a, b]
}

/// Writes two words in one access. Each is a relaxed store at system scope.
///
/// # Safety
/// `at` is aligned to 16 bytes and valid for writes.
#[inline(always)]
pub unsafe fn store_pair(at: *mut u64, [a, b]: [u64; 2]) {
    // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
    unsafe {
        asm!("st.relaxed.sys.v2.u64 [{}], {{{}, {}}};",
            in(reg64) at, in(reg64) a, in(reg64) b, options(nostack));
    }
}

/// Writes a device's register, in exactly one access.
///
/// # Safety
/// `at` is aligned, valid for writes, and not in shared memory.
#[inline(always)]
pub unsafe fn store_register(at: *mut u64, value: u64) {
    // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
    unsafe {
        asm!("st.mmio.relaxed.sys.global.u64 [{}], {};", in(reg64) at, in(reg64) value, options(nostack))
    };
}
