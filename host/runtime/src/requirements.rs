//! What a devcomm must provide.

use std::time::Duration;

/// The resources that a devcomm must provide, like `ncclDevCommRequirements`. By default it has one context and
/// nothing else. The ranges below are checked by
/// [`Communicator::devcomm`](crate::communicator::Communicator::devcomm).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Requirements {
    pub(crate) version: u32,
    pub(crate) contexts: usize,
    pub(crate) signals: usize,
    pub(crate) counters: usize,
    pub(crate) barriers: usize,
    pub(crate) remote_atomics: bool,
    pub(crate) queue_depth: Option<usize>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) first_epoch: u64,
}

impl Default for Requirements {
    fn default() -> Self {
        Self::new()
    }
}

impl Requirements {
    /// The newest version of devcomm that this library makes.
    pub const VERSION: u32 = warpwire_abi::VERSION;

    /// Returns the default requirements, like `NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER`.
    pub fn new() -> Self {
        Self {
            version: Self::VERSION,
            contexts: 1,
            signals: 0,
            counters: 0,
            barriers: 0,
            remote_atomics: false,
            queue_depth: None,
            timeout: None,
            traffic_class: None,
            first_epoch: 0,
        }
    }

    /// Sets the version of devcomm that the kernels were written for. A library whose [`VERSION`](Self::VERSION) is
    /// older refuses it.
    pub fn version(self, version: u32) -> Self {
        Self { version, ..self }
    }

    /// Sets the number of contexts, from 1 to 1,024, like `ginContextCount`.
    pub fn contexts(self, contexts: usize) -> Self {
        Self { contexts, ..self }
    }

    /// Sets the number of signals, up to 2^24, like `ginSignalCount`.
    pub fn signals(self, signals: usize) -> Self {
        Self { signals, ..self }
    }

    /// Sets the number of counters, up to 2^20, like `ginCounterCount`.
    pub fn counters(self, counters: usize) -> Self {
        Self { counters, ..self }
    }

    /// Sets the number of barriers, up to 2^14, like `barrierCount`. Groups that synchronise at the same time need
    /// one each.
    pub fn barriers(self, barriers: usize) -> Self {
        Self { barriers, ..self }
    }

    /// Lets its kernels call `fetch_add`, `swap` and `compare_swap`. On the RDMA routes it then has queue pairs to direct
    /// peers too, since a NIC's atomics are atomic only with its own.
    pub fn remote_atomics(self) -> Self {
        Self { remote_atomics: true, ..self }
    }

    /// Sets how many operations each context's queue to the proxy holds, like `ginQueueDepth`: a power of two from 4
    /// to 2^20. The default is 4,096, or fewer where there are many contexts. With GDAKI it is the depth of each
    /// queue pair, up to 2^15.
    pub fn queue_depth(self, slots: usize) -> Self {
        Self { queue_depth: Some(slots), ..self }
    }

    /// Sets the timeout of each wait in a kernel: above zero, and at most a year. The default is the communicator's.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets the traffic class of the devcomm's packets on the RDMA routes, like `ginTrafficClass`. On RoCE it is four
    /// times the DSCP. On InfiniBand, a class below 16 is the service level too. The default is `WARPWIRE_TRAFFIC_CLASS`, or 0.
    pub fn traffic_class(self, class: u8) -> Self {
        Self { traffic_class: Some(class), ..self }
    }
}

/// Starts the internal counts of barriers and rings at `first_epoch`, so that tests can see them wrap.
pub fn starting_at(first_epoch: u64, requirements: Requirements) -> Requirements {
    Requirements { first_epoch, ..requirements }
}
