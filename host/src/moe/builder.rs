//! Sizing and setting up an exchange.

use std::time::Duration;

use warpwire_bootstrap::ensure;
use warpwire_kernels::moe::BANKS;
use warpwire_runtime::layer;
use warpwire_runtime::stream::Sequence;

use super::buffers::Exchange;
use crate::{Communicator, Moe, MoeFormat, MoeShape, Requirements, Result};

/// Options for a [`Moe`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct MoeBuilder {
    sms: Option<usize>,
    masking: bool,
    requirements: Requirements,
}

impl MoeBuilder {
    /// The most SMs to use. The default is the rank's whole share.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// The deadline of each wait. The default is the communicator's.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { requirements: self.requirements.timeout(timeout), ..self }
    }

    /// Lets calls go on without a rank that has failed or misses a deadline; see [`Moe::masked`].
    /// The window is then larger, because no two ranks may write to one place in it.
    pub fn masking(self, masking: bool) -> Self {
        Self { masking, ..self }
    }

    /// The bytes that the window needs on each of `ranks` for calls of `shape`, in any format.
    pub fn window_bytes(&self, shape: MoeShape, ranks: usize) -> Result<usize> {
        // FP8's messages are never the longer, once they are padded. The blocks change no size.
        let layout = shape.layout([ranks, 1], MoeFormat::Bf16, self.masking)?;
        Ok(Exchange::bytes(ranks, layout.region_bytes))
    }

    /// Collective: allocates a window of `bytes` on each rank. It serves every shape that fits.
    pub fn build(self, comm: &Communicator, bytes: usize) -> Result<Moe> {
        let mut call = layer::begin(comm, "Moe::new");
        call.expect("size in bytes", bytes).expect("masking", self.masking);
        // Every block signals its mapped peers, so all ranks use as many as the smallest share allows.
        let blocks = call.gather(self.offer(comm, bytes))?.into_iter().fold(usize::MAX, usize::min);
        drop(call);

        let devcomm = comm.devcomm(self.requirements.signals(comm.size() + BANKS))?;
        let parts = Exchange::new(comm, bytes, blocks, self.masking)
            .and_then(|exchange| Ok((exchange, comm.buffer_from(&[1])?)));
        let (exchange, one) = layer::begin(comm, "Moe::new").all_ok(parts)?;
        comm.load_kernels(&["warpwire_kernels::moe::dispatch", "warpwire_kernels::moe::combine"])?;
        Ok(Moe { devcomm, exchange, sequence: Sequence::new(comm), blocks, one })
    }

    /// Checks the options, and says how many blocks this rank can run.
    fn offer(&self, comm: &Communicator, bytes: usize) -> Result<usize> {
        let smallest = MoeShape { experts: 1, hidden: 1, topk: 1, max_tokens: 1 };
        let (least, sms) =
            (self.window_bytes(smallest, comm.size())?, self.sms.unwrap_or(usize::MAX));
        ensure!(bytes >= least, "a window of {bytes} bytes fits no call; the least is {least}");
        ensure!(sms > 0, "an exchange needs at least one SM");
        Ok(comm.sms().min(sms))
    }
}
