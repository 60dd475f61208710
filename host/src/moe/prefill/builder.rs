//! Sizing and setting up a `Prefill`.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use warpwire_bootstrap::ensure;
use warpwire_kernels::moe::prefill::Shape;
use warpwire_kernels::moe::{MAX_EXPERTS, MAX_TOPK};
use warpwire_runtime::layer;
use warpwire_runtime::stream::Sequence;

use super::Prefill;
use super::buffers::{Exchange, Parts};
use super::flows::Hosts;
use crate::{Bf16, Communicator, MAX_RANKS, MoeShape, Requirements, Result};

const DEFAULT_SMS: usize = 24;
const DEFAULT_STEP_BYTES: usize = 256 << 10;

/// Sets the options of a [`Prefill`], much as DeepEP's `Config` does.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PrefillBuilder {
    shape: MoeShape,
    sms: usize,
    step_bytes: usize,
    requirements: Requirements,
}

impl PrefillBuilder {
    pub(super) fn new(shape: MoeShape) -> Self {
        let requirements = Requirements::new();
        Self { shape, sms: DEFAULT_SMS, step_bytes: DEFAULT_STEP_BYTES, requirements }
    }

    /// Sets the most SMs that a call uses. It never uses more than the smallest share of a GPU that any rank has.
    /// The default is 24.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms, ..self }
    }

    /// Sets how many bytes an SM stages for one peer before it synchronises with its peers. A step always has room
    /// for one row. Larger steps take a larger window and less time in synchronisation. The default is 256 KiB.
    pub fn step_bytes(self, step_bytes: usize) -> Self {
        Self { step_bytes, ..self }
    }

    /// Sets how long each wait in a kernel may take. The default is the communicator's timeout.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { requirements: self.requirements.timeout(timeout), ..self }
    }

    /// Returns the size of the window that [`build`](Self::build) makes on each rank, if the ranks have all the SMs
    /// asked for. `hosts` says how many ranks each host has, in order. It is like DeepEP's
    /// `get_nvl_buffer_size_hint`.
    ///
    /// # Errors
    /// `Invalid` unless `hosts` adds up to between 1 and [`MAX_RANKS`], or if `build` would refuse the shape or an
    /// option.
    pub fn window_bytes(&self, hosts: &[usize]) -> Result<usize> {
        let ranks = hosts.iter().fold(0_usize, |sum, &ranks| sum.saturating_add(ranks));
        ensure!((1..=MAX_RANKS).contains(&ranks), "a job has 1 to {MAX_RANKS} ranks, not {ranks}");
        self.check(ranks)?;
        let labels = hosts.iter().enumerate().flat_map(|(host, &ranks)| vec![host; ranks]);
        let hosts = Hosts::new(&labels.collect::<Vec<_>>());
        Ok(Parts::of(self.sizes(&hosts, 0, self.sms)).staging.end)
    }

    /// Allocates the window and returns the [`Prefill`], like making DeepEP's `Buffer`. Every rank must call it.
    ///
    /// # Errors
    /// - `Invalid` if the shape is past the limits of [`MoeShape`], `sms` is 0, or `step_bytes` is 0 or over 1 GiB.
    /// - `Mismatch` if the ranks differ in the shape or in `step_bytes`.
    /// - Those of [`Communicator::devcomm`] and [`Communicator::window`], such as `System` if memory runs out,
    ///   `Timeout` if a rank does not call, and `PeerFailed` if the call fails on another rank.
    pub fn build(self, comm: &Communicator) -> Result<Prefill> {
        let MoeShape { experts, hidden, topk, max_tokens } = self.shape;
        let mut call = layer::begin(comm, "Prefill::new");
        call.expect("number of experts", experts).expect("hidden size", hidden);
        call.expect("topk", topk).expect("max_tokens", max_tokens);
        call.expect("step_bytes", self.step_bytes);
        let offer = (comm.sms().min(self.sms), layer::first_direct_rank(comm));
        let offers = call.gather(self.check(comm.size()).map(|()| offer))?;
        drop(call);

        // Block b talks to block b, so all ranks use as many as the smallest share allows.
        let (shares, labels): (Vec<usize>, Vec<usize>) = offers.into_iter().unzip();
        let hosts = Hosts::new(&labels);
        let shape = self.sizes(&hosts, comm.rank(), shares.into_iter().fold(self.sms, usize::min));
        let blocks = shape.blocks as usize;
        let devcomm = comm.devcomm(
            self.requirements.barriers(blocks).signals(blocks * shape.network_slots as usize),
        )?;
        let exchange = Exchange::new(comm, shape, &hosts);
        let exchange = layer::begin(comm, "Prefill::new").all_ok(exchange)?;
        comm.load_kernels(&["warpwire_kernels::moe::prefill"])?;
        let (sequence, routed) = (Sequence::new(comm), AtomicU64::new(0));
        Ok(Prefill { devcomm, exchange, sequence, hosts, shape: self.shape, routed })
    }

    fn check(&self, ranks: usize) -> Result<()> {
        let MoeShape { experts, hidden, topk, max_tokens } = self.shape;
        for (name, value, most) in [
            ("experts", experts, MAX_EXPERTS),
            ("hidden", hidden, 1 << 24),
            ("topk", topk, MAX_TOPK),
            ("max_tokens", max_tokens, (1 << 24).min((1 << 30) / ranks)),
            ("step_bytes", self.step_bytes, 1 << 30),
        ] {
            ensure!((1..=most).contains(&value), "{name} is {value}; it can be 1 to {most}");
        }
        ensure!(self.sms > 0, "an exchange needs at least one SM");
        Ok(())
    }

    fn sizes(&self, hosts: &Hosts, me: usize, sms: usize) -> Shape {
        let MoeShape { experts, topk, max_tokens, .. } = self.shape;
        let (ranks, blocks) = (hosts.ranks(), sms.min(max_tokens));
        let (block_tokens, experts_per_rank) =
            (max_tokens.div_ceil(blocks), experts.div_ceil(ranks));
        let row = max_row_bytes(self.shape);
        let most = |of: &dyn Fn(usize) -> usize| (0..ranks).map(of).fold(0, usize::max) as u32;
        Shape {
            slot_bytes: self.step_bytes.clamp(row, row * block_tokens).next_multiple_of(128) as u64,
            ranks: ranks as u32,
            hosts: hosts.count() as u32,
            blocks: blocks as u32,
            experts: experts as u32,
            experts_per_rank: experts_per_rank as u32,
            topk: topk as u32,
            block_tokens: block_tokens as u32,
            // A host has a branch for each of its arrivals, so some rank has at least as many.
            direct_slots: most(&|rank| hosts.sources(rank).len() * hosts.neighbours(rank).len()),
            network_slots: most(&|rank| hosts.count() - 1 + hosts.sources(rank).len() - 1),
            neighbours: hosts.neighbours(me).len() as u32,
            sources: hosts.sources(me).len() as u32,
            local_experts: self.shape.experts_of(me, ranks).len() as u32,
        }
    }
}

/// A row is at most `hidden` BF16s, or `topk` weights.
pub(super) fn max_row_bytes(shape: MoeShape) -> usize {
    (shape.hidden * size_of::<Bf16>()).max(shape.topk * size_of::<f32>())
}
