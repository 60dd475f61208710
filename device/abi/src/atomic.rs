//! A remote atomic, as a kernel leaves it in staging for the proxy, and a proxy for the GPU that owns the word.

/// An update of a `u64`, whose old value is the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicUpdate {
    /// Wrapping addition.
    Add(u64),
    /// Replacement. No NIC has this one.
    Swap(u64),
    /// Replacement with the second value, if the word has the first.
    CompareSwap(u64, u64),
}

impl AtomicUpdate {
    /// Its words in staging. The answer takes the place of the first.
    #[inline(always)]
    pub fn encode(self) -> [u64; 3] {
        match self {
            Self::Add(value) => [value, 0, 0],
            Self::Swap(value) => [value, 0, 1],
            Self::CompareSwap(expected, value) => [value, expected, 2],
        }
    }

    /// The reverse of [`encode`](Self::encode). Any words stand for some update, so there is nothing to check.
    #[inline(always)]
    pub fn decode([value, expected, kind]: [u64; 3]) -> Self {
        match kind {
            0 => Self::Add(value),
            1 => Self::Swap(value),
            _ => Self::CompareSwap(expected, value),
        }
    }

    /// What a word that held `old` holds afterwards.
    pub fn after(self, old: u64) -> u64 {
        match self {
            Self::Add(value) => old.wrapping_add(value),
            Self::CompareSwap(expected, _) if expected != old => old,
            Self::Swap(value) | Self::CompareSwap(_, value) => value,
        }
    }
}

const _: () = assert!(size_of::<[u64; 3]>() <= crate::ring::STAGING_UNIT as usize);

/// Who carries out a devcomm's remote atomics. A NIC's are not atomic with a processor's, so all ranks use one kind.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomics {
    /// The devcomm has none.
    None = 0,
    /// GPUs, or on the emulator CPUs: a direct peer's own, or the target's for its proxy.
    ByProcessors,
    /// The target's NIC, also for its direct peers and for itself.
    ByNics,
}
