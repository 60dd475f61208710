//! Signals and counters, and what a put does to them.

use crate::sealed::Sealed;
use crate::{Atomic, DevComm, Ordering, Scope};

/// A 64-bit count on each rank that peers add to. It starts at zero and wraps around.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal(pub(crate) u32);

/// A 64-bit count of this rank's puts whose sources can be reused. It starts at zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter(pub(crate) u32);

/// Asks a put to add to a signal on its peer once the data is visible there.
#[derive(Clone, Copy, Debug)]
#[must_use = "pass this to a put, or to Gin::signal"]
pub struct SignalAdd {
    pub(crate) signal: Signal,
    pub(crate) value: u64,
}

/// Asks a put to add one to a local counter once its source can be reused.
#[derive(Clone, Copy, Debug)]
#[must_use = "pass this to a put"]
pub struct CounterTick(pub(crate) Counter);

impl Signal {
    /// The request to add `value`.
    #[inline(always)]
    #[expect(clippy::should_implement_trait, reason = "this makes a request, not a sum")]
    pub fn add(self, value: u64) -> SignalAdd {
        SignalAdd { signal: self, value }
    }
}

impl Counter {
    /// The request to add one.
    #[inline(always)]
    pub fn tick(self) -> CounterTick {
        CounterTick(self)
    }
}

/// What follows a put: `()`, a [`SignalAdd`], a [`CounterTick`], or a pair of the two.
pub trait Notify: Copy + Sealed {
    #[doc(hidden)]
    fn split(self) -> (Option<SignalAdd>, Option<CounterTick>);
}

macro_rules! notify {
    ($($ty:ty: |$this:pat_param| $parts:expr;)*) => {$(
        impl Sealed for $ty {}
        impl Notify for $ty {
            #[inline(always)]
            fn split(self) -> (Option<SignalAdd>, Option<CounterTick>) {
                let $this = self;
                $parts
            }
        }
    )*};
}

notify! {
    (): |()| (None, None);
    SignalAdd: |add| (Some(add), None);
    CounterTick: |tick| (None, Some(tick));
    (SignalAdd, CounterTick): |(add, tick)| (Some(add), Some(tick));
}

/// A [`Signal`] or a [`Counter`].
pub trait Waitable: Copy + Sealed {
    /// The message of a failed wait, with room for the id, the context, the goal and the value.
    #[doc(hidden)]
    const WAITING: &'static str;
    /// Whether peers add to it.
    #[doc(hidden)]
    const REMOTE: bool;
    #[doc(hidden)]
    fn id(self) -> u32;
    /// The value on this rank. This acquires the release of every add that it includes.
    #[doc(hidden)]
    fn acquire(self, comm: DevComm) -> u64;
}

impl Sealed for Signal {}
impl Waitable for Signal {
    const WAITING: &'static str = "waiting for signal {} on context {} to reach {}; it is {}";
    const REMOTE: bool = true;

    #[inline(always)]
    fn id(self) -> u32 {
        self.0
    }

    #[inline(always)]
    fn acquire(self, comm: DevComm) -> u64 {
        comm.word(comm.header.layout.signal(self.0), Scope::System).load(Ordering::Acquire)
    }
}

impl Counter {
    #[inline(always)]
    pub(crate) fn word(self, comm: DevComm) -> Atomic<u64> {
        comm.word(comm.header.layout.counter(self.0), Scope::Gpu)
    }
}

impl Sealed for Counter {}
impl Waitable for Counter {
    const WAITING: &'static str = "waiting for counter {} on context {} to reach {}; it is {}";
    const REMOTE: bool = false;

    #[inline(always)]
    fn id(self) -> u32 {
        self.0
    }

    #[inline(always)]
    fn acquire(self, comm: DevComm) -> u64 {
        self.word(comm).load(Ordering::Acquire)
    }
}
