//! What kernels record for the inspector: counters for each context and peer, and a ring of events.

/// The kind of an operation or wait that a group made.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OpKind {
    /// A put, of a value too.
    Put,
    /// A get.
    Get,
    /// A signal, alone or on a put.
    Signal,
    /// A call of the library's collectives. In place of a line, its [`Deed`] has the number of the call's name.
    Collective,
    /// A send, likewise.
    Send,
    /// A receive, likewise.
    Recv,
    /// A wait for room in a queue.
    Stall,
    /// A wait for a signal.
    WaitSignal,
    /// A wait for a counter.
    WaitCounter,
    /// A wait for a flush.
    Flush,
    /// A wait at a barrier.
    Barrier,
    /// A wait for the kernel's own condition.
    Poll,
}

impl OpKind {
    /// Every kind, in the order of their numbers.
    pub const ALL: [Self; 12] = {
        use OpKind::*;
        [
            Put,
            Get,
            Signal,
            Collective,
            Send,
            Recv,
            Stall,
            WaitSignal,
            WaitCounter,
            Flush,
            Barrier,
            Poll,
        ]
    };

    /// Whether it is a call of the host's, and not something that a kernel did.
    pub fn is_call(self) -> bool {
        (Self::Collective..=Self::Recv).contains(&self)
    }
}

/// An [`OpKind`], its flags and its source line in one word, which is mostly a constant.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct Deed(pub u32);

impl Deed {
    /// The put had a signal.
    pub const SIGNALS: u32 = 1 << 4;
    /// It ended in a fault, or gave up on its peer.
    pub const FAILED: u32 = 1 << 5;

    /// Returns the word for an operation of this kind at source line `line`, with no flag set.
    #[inline(always)]
    pub fn new(kind_of_op: OpKind, line: u32) -> Self {
        Self(kind_of_op as u32 | line << 8)
    }

    /// Returns it with `flag` added, if `set`.
    #[inline(always)]
    #[must_use]
    pub fn with(self, flag: u32, set: bool) -> Self {
        Self(self.0 | if set { flag } else { 0 })
    }

    /// Whether it has `flag`.
    #[inline(always)]
    pub fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    /// Returns the number of its [`OpKind`].
    #[inline(always)]
    pub fn kind_of_op(self) -> u32 {
        self.0 & 15
    }

    /// Returns it with another source line.
    #[inline(always)]
    #[must_use]
    pub fn at(self, line: u32) -> Self {
        Self(self.0 & 0xff | line << 8)
    }

    /// Its source line.
    pub fn line(self) -> u32 {
        self.0 >> 8
    }
}

/// The counters of one kind of operation, on one context, to one peer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OpCounters {
    /// How often.
    pub count: u64,
    /// The bytes of a transfer, or the nanoseconds of a wait.
    pub amount: u64,
    /// How often it failed.
    pub failures: u64,
}

/// One operation or wait, for the timeline.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// One more than its position in the ring. It is stored last, and so is read first.
    pub tag: u64,
    /// When it began, on the device's clock.
    pub began_ns: u64,
    /// When it ended, on the same clock.
    pub ended_ns: u64,
    /// The bytes of a transfer, or the index of a signal, counter or barrier.
    pub detail: u64,
    /// What it was.
    pub deed: Deed,
    /// Its context.
    pub context: u16,
    /// Its peer, or the world's size if it has none.
    pub peer: u16,
    /// The leader's block.
    pub block: u32,
    /// The leader, within its block.
    pub thread: u32,
}

/// The start of a devcomm's inspection block. The counters follow, and then the ring. Only kernels
/// write to it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Inspection {
    /// How many events have been begun.
    pub cursor: u64,
    /// The events in the ring: a power of two, or zero if there is no timeline.
    pub capacity: u64,
}

impl Inspection {
    /// The offset of an [`OpCounters`]. `peer` is `ranks` for an operation that has no peer.
    #[inline(always)]
    pub const fn op_counters(context: u32, peer: u32, kind_of_op: u32, ranks: u32) -> usize {
        let index = (context * (ranks + 1) + peer) * OpKind::ALL.len() as u32 + kind_of_op;
        size_of::<Self>() + index as usize * size_of::<OpCounters>()
    }

    /// The offset of the ring.
    #[inline(always)]
    pub const fn ring(contexts: u32, ranks: u32) -> usize {
        Self::op_counters(contexts, 0, 0, ranks)
    }
}
