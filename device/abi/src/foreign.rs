//! What a *foreign* kernel, one that is written in Triton or CUDA C++, gets and passes. `warpwire.cuh` declares the
//! same structs.

use crate::{CommHeader, Layout};

/// What a foreign kernel's direct route needs of a [`CommHeader`], in two words. The kernel has them as constants or
/// as parameters, where a load from the header would be a trip to L2.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape(pub u64, pub u64);

impl Shape {
    /// Some peers are reached through a network.
    pub const NETWORK: u64 = 1 << 61;
    /// They are reached by GDAKI.
    pub const GDAKI: u64 = 1 << 60;
    /// The inspector is on.
    pub const INSPECTED: u64 = 1 << 59;

    /// The counts of `header` are within the limits that the host sets. `routes` has the flags for those.
    fn of(header: &CommHeader, routes: u64) -> Self {
        let flags = routes | if header.inspection == 0 { 0 } else { Self::INSPECTED };
        let [size, contexts, signals, counters, barriers] =
            [header.size, header.contexts, header.signals, header.counters, header.barriers]
                .map(u64::from);
        Self(flags | contexts << 32 | size, barriers << 46 | counters << 25 | signals)
    }

    /// Whether it has `flag`.
    #[inline(always)]
    pub fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    /// Returns `header`, with all that follows from the shape taken from that.
    ///
    /// # Safety
    /// This is the shape of `header`.
    #[inline(always)]
    pub unsafe fn over(self, header: CommHeader) -> CommHeader {
        let field = |word: u64, from: u32, bits: u32| (word >> from) as u32 & ((1 << bits) - 1);
        let (size, contexts) = (self.0 as u32, field(self.0, 32, 11));
        let (signals, counters, barriers) =
            (field(self.1, 0, 25), field(self.1, 25, 21), field(self.1, 46, 15));
        // SAFETY: the host has made the header's layout from these counts.
        let layout =
            unsafe { Layout::new(size, contexts, signals, counters, barriers).unwrap_unchecked() };
        CommHeader {
            size,
            contexts,
            signals,
            counters,
            barriers,
            layout,
            inspection: if self.has(Self::INSPECTED) { header.inspection } else { 0 },
            ..header
        }
    }
}

/// A devcomm, as a foreign kernel gets it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ForeignComm {
    /// Address of this rank's resource block.
    pub resources: u64,
    /// Its shape.
    pub shape: Shape,
    /// The deadline of each wait.
    pub timeout_ns: u64,
    /// This rank.
    pub rank: u32,
    /// Ranks in the world.
    pub size: u32,
    /// Contexts reserved.
    pub contexts: u32,
    /// Signals reserved.
    pub signals: u32,
    /// [`Layout::peers`].
    pub peers_at: u32,
    /// [`Layout::signals`].
    pub signals_at: u32,
}

impl ForeignComm {
    /// The devcomm of `header`. `routes` has [`Shape::NETWORK`] and [`Shape::GDAKI`], as far as they apply.
    pub fn of(header: &CommHeader, routes: u64) -> Self {
        let CommHeader { resources, timeout_ns, rank, size, contexts, signals, layout, .. } =
            *header;
        let (shape, peers_at, signals_at) =
            (Shape::of(header, routes), layout.peers, layout.signals);
        Self { resources, shape, timeout_ns, rank, size, contexts, signals, peers_at, signals_at }
    }
}

/// A range of a window, as a foreign kernel gets it. The host counts bytes, and each language then counts elements.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ForeignView {
    /// Address of each rank's address, which each rank's size in bytes follows. Zero for memory outside windows.
    pub table: u64,
    /// Bytes from the start of the window.
    pub start: u64,
    /// Where the range starts on this rank.
    pub local: u64,
    /// Its length on the rank that has the most of it.
    pub len: u64,
    /// Its length on the rank that has the least.
    pub common: u64,
}

/// Where a foreign kernel makes a call. Each string ends in a zero byte.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// Address of the kernel's name.
    pub kernel: u64,
    /// Address of the source file's name.
    pub file: u64,
    /// The source line.
    pub line: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_keeps_the_largest_counts_apart() {
        for [size, contexts, signals, counters, barriers] in [
            [1, 1, 0, 0, 0],
            [4096, 1024, 1 << 24, 1 << 20, 3],
            [2, 1023, (1 << 24) - 1, (1 << 20) - 1, 1 << 14],
        ] {
            let layout = Layout::new(size, contexts, signals, counters, barriers).unwrap();
            // SAFETY: a header is all integers.
            let blank = unsafe { core::mem::zeroed::<CommHeader>() };
            let header =
                CommHeader { size, contexts, signals, counters, barriers, layout, ..blank };
            let shape = Shape::of(&header, Shape::NETWORK | Shape::GDAKI);
            // SAFETY: the counts have a layout.
            assert_eq!(unsafe { shape.over(blank) }.as_bytes(), header.as_bytes());
        }
    }
}
