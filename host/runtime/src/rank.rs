//! One rank, before it has a network.

use std::sync::{Arc, OnceLock};

use warpwire_bootstrap::{Mailbox, Result, Token};

use crate::control::Control;
use crate::cuda::streams;
use crate::device::Device;
use crate::settings::Settings;
use crate::topology::Topology;

pub(crate) struct Rank {
    /// Tells this rank's windows and streams from those of others in the process.
    pub(crate) id: Token,
    pub(crate) control: Arc<Control>,
    pub(crate) mailbox: Mailbox,
    pub(crate) device: Device,
    pub(crate) topology: Topology,
    pub(crate) seed: u64,
    /// `WARPWIRE_SHARED_BYTES`, parsed once so that launches need not.
    pub(crate) max_shared_bytes: usize,
    pub(crate) settings: Settings,
    /// Whether multimem works, once a window has asked for it.
    pub(crate) multimem: OnceLock<bool>,
}

impl Rank {
    pub(crate) fn refuse_capture(&self) -> Result<()> {
        streams::refuse_capture(self.device.gpu(), self.mailbox.name)
    }
}
