//! Setting up the stream-ordered calls.

use std::time::Duration;

use warpwire_bootstrap::{Result, ensure};

use crate::communicator::Communicator;
use crate::requirements::Requirements;
use crate::rma::Rma;
use crate::stream::Sequence;

const MOST_SIGNALS: usize = 4096;

/// Options for an [`Rma`]. NCCL has no equivalent.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmaBuilder {
    signals: usize,
    sms: usize,
    requirements: Requirements,
}

impl Default for RmaBuilder {
    fn default() -> Self {
        Self { signals: 8, sms: usize::MAX, requirements: Requirements::new() }
    }
}

impl RmaBuilder {
    /// Sets the number of signals: up to 4,096, and 8 by default. All ranks must give the same.
    pub fn signals(self, signals: usize) -> Self {
        Self { signals, ..self }
    }

    /// Sets the most SMs that a transfer uses. The default is the rank's whole share.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms, ..self }
    }

    /// Sets the timeout of each wait. The default is the communicator's.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { requirements: self.requirements.timeout(timeout), ..self }
    }

    pub(crate) fn contexts(self, contexts: usize) -> Self {
        Self { requirements: self.requirements.contexts(contexts), ..self }
    }

    /// Collective: creates the [`Rma`] on `comm`.
    ///
    /// # Errors
    /// - `Invalid` if there are over 4,096 signals or no SMs, if the timeout is zero or over a year, or during a
    ///   graph capture.
    /// - `Mismatch` if the ranks differ in the number of signals.
    /// - `Unavailable` if its kernels cannot run on this GPU.
    /// - The other errors of [`Communicator::devcomm`].
    pub fn build(self, comm: &Communicator) -> Result<Rma> {
        let Self { signals, sms, requirements } = self;
        let prepare = || {
            ensure!(
                signals <= MOST_SIGNALS,
                "an Rma has at most {MOST_SIGNALS} signals, not {signals}"
            );
            ensure!(sms > 0, "an Rma needs at least one SM");
            comm.0.refuse_capture()?;
            comm.buffer(0)
        };
        let nothing = comm
            .0
            .control
            .begin("Rma::new")
            .expect("number of signals", signals)
            .all_ok(prepare())?;
        let devcomm = comm.devcomm(requirements.signals(signals * comm.size()).barriers(1))?;
        comm.load_kernels(&["warpwire_kernels::rma"])?;
        let (sms, sequence) = (sms.min(comm.sms()), Sequence::new(comm));
        let (waits, lists, polling) = Default::default();
        Ok(Rma { devcomm, signals, sms, nothing, sequence, waits, lists, polling })
    }
}
