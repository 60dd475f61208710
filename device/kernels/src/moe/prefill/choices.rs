//! From a router's output to the experts that a token selects, each once.

use warpwire_device::prelude::*;

use super::{Choice, Shape};

impl Choice {
    pub(super) const NONE: Self = Self { expert: u32::MAX, weight: 0.0 };
}

impl Shape {
    /// The rank of `expert`, which for [`Choice::NONE`] is no rank's.
    #[inline(always)]
    pub(super) fn rank_of(self, expert: u32) -> u32 {
        if expert < self.experts { expert / self.experts_per_rank.max(1) } else { u32::MAX }
    }

    /// The number of `expert` among those of this `rank`, or `u32::MAX` if it is elsewhere.
    #[inline(always)]
    pub(super) fn local(self, rank: u32, expert: u32) -> u32 {
        let local = expert.wrapping_sub(rank * self.experts_per_rank);
        if expert < self.experts && local < self.local_experts { local } else { u32::MAX }
    }

    /// The host of `expert`, likewise.
    #[inline(always)]
    pub(super) fn host_of(self, hosts: Span<u32>, expert: u32) -> u32 {
        if expert < self.experts { hosts.load(self.rank_of(expert) as usize) } else { u32::MAX }
    }

    /// Selection `at` of `[tokens, topk]`, as an expert or as that of [`Choice::NONE`].
    #[inline(always)]
    pub(super) fn expert_at(self, ids: Span<i64>, at: usize) -> Result<u32> {
        let id = ids.load(at);
        if id < -1 || id >= self.experts.into() {
            return Err(fault!(
                "token {} selects expert {}, which is out of range: there are {} experts",
                at as u32 / self.topk.max(1),
                id,
                self.experts
            ));
        }
        Ok(id as u32)
    }

    /// The selections of the same token that have the same id as the one `at`, itself included.
    #[inline(always)]
    pub(super) fn twins(self, ids: Span<i64>, at: usize) -> impl Iterator<Item = usize> {
        let (id, first) = (ids.load(at), at - (at as u32 % self.topk.max(1)) as usize);
        (first..first + self.topk as usize).filter(move |&other| ids.load(other) == id)
    }
}
