//! What a communicator keeps in order to split, shrink and grow.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use warpwire_bootstrap::RecoveryListeners;

use crate::device::Device;
use crate::inspector::Outputs;
use crate::network_config;
use crate::settings::Settings;
use crate::topology::Share;

/// A rank's options for a new communicator.
#[derive(Clone)]
pub(crate) struct RankConfig {
    pub(crate) settings: Settings,
    pub(crate) timeout_argument: Option<String>,
    pub(crate) network: network_config::Options,
    pub(crate) gpu: Option<usize>,
    pub(crate) parent: Option<Parent>,
    /// The most that the rank may use of its device, which other groups of a split use too.
    pub(crate) share: Option<Share>,
    /// How long to wait for all ranks to come, if not the usual deadline.
    pub(crate) patience: Option<Duration>,
}

/// The rank's number, host, device and output files in the parent communicator.
#[derive(Clone)]
pub(crate) struct Parent {
    pub(crate) rank: usize,
    pub(crate) host: usize,
    pub(crate) device: Device,
    pub(crate) outputs: Outputs,
    pub(crate) checked: Option<Arc<warpwire_check::Host>>,
}

/// A communicator's recovery listeners, which the survivors of a failure use to agree on a new membership.
#[derive(Clone)]
pub(crate) struct Roster {
    pub(crate) recovery_listeners: Arc<RecoveryListeners>,
    /// For each rank, the index of its listener. It stays the same through a shrink, which renumbers the ranks.
    pub(crate) candidates: Vec<usize>,
}

/// What a communicator needs in order to split, shrink and grow.
pub(crate) struct Lineage {
    pub(crate) config: RankConfig,
    pub(crate) roster: Roster,
    pub(crate) parent_ranks: Vec<Option<usize>>,
    /// Counts the calls of `abort`, so that a shrink in progress notices a new one.
    pub(crate) aborts: AtomicU64,
    pub(crate) outputs: Outputs,
}
