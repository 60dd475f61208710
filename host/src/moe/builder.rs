//! Sizing and setting up an exchange.

use std::time::Duration;

use warpwire_kernels::moe::{MAX_TOPK, Shape, THREADS};

use super::buffers::Exchange;
use crate::error::ensure;
use crate::{Communicator, DeviceKind, Moe, Requirements, Result};

/// More lanes would only cost the emulator time.
const EMULATED_THREADS: usize = 64;

/// The sizes of a [`Moe`]. They are the same on all ranks, and each is at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MoeShape {
    /// Experts on all ranks together.
    pub experts: usize,
    /// Elements in a token.
    pub hidden: usize,
    /// Experts that a token selects: up to 32.
    pub topk: usize,
    /// The most tokens that one rank dispatches in one call.
    pub max_tokens: usize,
}

/// Options for a [`Moe`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MoeBuilder {
    shape: MoeShape,
    sms: Option<usize>,
    requirements: Requirements,
}

impl MoeBuilder {
    pub(super) fn new(shape: MoeShape) -> Self {
        Self { shape, sms: None, requirements: Requirements::new() }
    }

    /// The most SMs to use. The default is the rank's whole share.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// The deadline of each wait. The default is the communicator's.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { requirements: self.requirements.timeout(timeout), ..self }
    }

    /// Collective: allocates the exchange.
    pub fn build(self, comm: &Communicator) -> Result<Moe> {
        let MoeShape { experts, hidden, topk, max_tokens } = self.shape;
        let mut call = comm.0.control.begin("Moe::new");
        call.expect("number of experts", experts).expect("hidden size", hidden);
        call.expect("topk", topk).expect("max_tokens", max_tokens);
        // Block b talks to block b, so all ranks use as many as the smallest share allows.
        let blocks = call.gather(self.offer(comm))?.into_iter().fold(max_tokens, usize::min);
        drop(call);

        let shape = Shape {
            ranks: comm.size() as u32,
            blocks: blocks as u32,
            experts: experts as u32,
            experts_per_rank: experts.div_ceil(comm.size()) as u32,
            hidden: hidden as u64,
            topk: topk as u64,
            max_tokens: max_tokens as u32,
            block_tokens: max_tokens.div_ceil(blocks) as u32,
        };
        let threads = if comm.device() == DeviceKind::Cpu { EMULATED_THREADS } else { THREADS };
        let devcomm = comm.devcomm(self.requirements.signals(shape.signals()))?;
        let exchange = Exchange::new(comm, shape);
        let exchange = comm.0.control.begin("Moe::new").all_ok(exchange)?;
        Ok(Moe { devcomm, exchange, threads })
    }

    /// Checks the sizes, and says how many blocks this rank can run.
    fn offer(&self, comm: &Communicator) -> Result<usize> {
        let MoeShape { experts, hidden, topk, max_tokens } = self.shape;
        let sms = self.sms.unwrap_or(usize::MAX);
        for (name, value, most) in [
            ("experts", experts, 1 << 24),
            ("hidden", hidden, 1 << 24),
            ("topk", topk, MAX_TOPK),
            ("max_tokens", max_tokens, 1 << 24),
        ] {
            ensure!((1..=most).contains(&value), "{name} is {value}; it can be 1 to {most}");
        }
        ensure!(sms > 0, "an exchange needs at least one SM");
        let rows = experts.div_ceil(comm.size()) * comm.size() * max_tokens;
        ensure!(
            rows < 1 << 31,
            "{experts} experts with {max_tokens} tokens need {rows} rows; the limit is 2^31"
        );
        Ok(comm.sms().min(sms))
    }
}
