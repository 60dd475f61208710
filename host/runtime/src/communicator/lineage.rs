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

/// What a rank brings to a new communicator.
#[derive(Clone)]
pub(crate) struct RankConfig {
    pub(crate) settings: Settings,
    pub(crate) timeout_argument: Option<String>,
    pub(crate) network: network_config::Options,
    pub(crate) gpu: Option<usize>,
    pub(crate) parent: Option<Parent>,
    /// The most that it may use of its device, because other groups of a split use that too.
    pub(crate) share: Option<Share>,
    /// How long to wait for all ranks to come, if not the usual deadline.
    pub(crate) patience: Option<Duration>,
}

/// What a rank was in the communicator that this one comes from.
#[derive(Clone)]
pub(crate) struct Parent {
    pub(crate) rank: usize,
    pub(crate) host: usize,
    pub(crate) device: Device,
    pub(crate) outputs: Outputs,
}

/// A communicator's recovery listeners, and the candidate of each of its ranks.
#[derive(Clone)]
pub(crate) struct Roster {
    pub(crate) recovery_listeners: Arc<RecoveryListeners>,
    pub(crate) candidates: Vec<usize>,
}

/// What a communicator needs in order to have children.
pub(crate) struct Lineage {
    pub(crate) config: RankConfig,
    pub(crate) roster: Roster,
    pub(crate) parent_ranks: Vec<Option<usize>>,
    /// Counts the calls of `abort`, which end a shrink too.
    pub(crate) aborts: AtomicU64,
    pub(crate) outputs: Outputs,
}
