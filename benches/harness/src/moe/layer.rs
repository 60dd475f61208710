//! Checked MoE layers of random shapes, for the soak.

use anyhow::Result;
use fastrand::Rng;
use warpwire::{Bf16, Communicator};

use super::job::Job;
use super::prefill::rank::{self as prefill, Form};
use super::tokens::{Sizes, Tokens};
use super::workload::Workload;
use super::{Dtype, decode};

/// A decode layer that can run again and again. All ranks give its calls the same `rng`.
pub(crate) struct Decode<'a>(decode::Rank<'a>, decode::Set);

impl<'a> Decode<'a> {
    /// Collective.
    pub(crate) fn new(comm: &'a Communicator, rng: &mut Rng) -> Result<Self> {
        let (sizes, dtype) = any_shape(comm, 12, rng);
        let rank = decode::Rank::new(comm, sizes, dtype)?;
        let set = rank.allocate()?;
        Ok(Self(rank, set))
    }

    /// Collective: runs it on new tokens. Gives the size of this rank's.
    pub(crate) fn run(&mut self, rng: &mut Rng) -> Result<usize> {
        let Self(rank, set) = self;
        rank.checked_round(set, &any_tokens(rank.job.sizes, rng))?;
        Ok(bytes(&rank.job))
    }
}

/// Collective: makes a prefill layer and runs it once. Gives the size of this rank's tokens.
pub(crate) fn prefill(comm: &Communicator, rng: &mut Rng) -> Result<usize> {
    let (sizes, dtype) = any_shape(comm, 80, rng);
    let workload = Workload::given(any_tokens(sizes, rng), sizes.experts, sizes.ranks);
    let mut rank = prefill::Rank::new(comm, dtype, None, &workload, 1)?;
    rank.checked_round(if rng.bool() { Form::Buffer } else { Form::Window }, workload.round(0))?;
    Ok(bytes(&rank.job))
}

fn any_shape(comm: &Communicator, most_tokens: usize, rng: &mut Rng) -> (Sizes, Dtype) {
    let (ranks, grain) = (comm.size(), if rng.bool() { 1 } else { 16 });
    let experts = rng.usize(1..=4 * ranks);
    let sizes = Sizes {
        experts,
        tokens: rng.usize(1..=most_tokens * ranks),
        hidden: rng.usize(1..=768_usize).next_multiple_of(grain),
        topk: rng.usize(1..=experts.min(6)),
        ranks,
    };
    (sizes, if rng.bool() { Dtype::Bf16 } else { Dtype::Fp8 })
}

/// Some of their selections are empty.
fn any_tokens(sizes: Sizes, rng: &mut Rng) -> Tokens {
    let mut tokens = Tokens::random(sizes, rng.u64(..));
    tokens.ids.iter_mut().filter(|_| rng.u8(..8) == 0).for_each(|id| *id = -1);
    tokens
}

fn bytes(job: &Job<'_>) -> usize {
    job.share(job.sizes.hidden).len() * size_of::<Bf16>()
}
