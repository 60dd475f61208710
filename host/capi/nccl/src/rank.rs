//! A communicator once it is connected: the objects that serve NCCL's calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use warpwire::__private::{growing, is_busy};
use warpwire::{Buffer, Collectives, Communicator, Result, Rma};
use warpwire_bootstrap::{error, random_token};
use warpwire_capi_common::handles::Handles;
use warpwire_capi_common::windows::{Placed, Symmetric};
use warpwire_runtime::stream::Sequence;
use warpwire_runtime::{layer, rma};

use crate::options::Options;

/// The longest sleep between two looks at calls in flight.
const NAP: Duration = Duration::from_millis(2);

pub(crate) static WINDOWS: Handles<Registered> = Handles::new("window");

pub(crate) struct Rank {
    pub(crate) comm: Communicator,
    pub(crate) options: Options,
    /// The same on all ranks of the communicator, and different in any other.
    pub(crate) hash: u64,
    pub(crate) collectives: Collectives,
    pub(crate) rma: Rma,
    pub(crate) phase: Mutex<Phase>,
    pub(crate) symmetric: Symmetric,
    /// Holds what a group sends from memory that it also receives into. The sequence orders its uses.
    pub(crate) scratch: (Sequence, Mutex<Option<Buffer<u8>>>),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    Active,
    Suspended,
    Finalized,
    Revoked,
}

pub(crate) struct Registered {
    pub(crate) placed: Arc<Placed>,
    pub(crate) owner: Owner,
}

/// Tells a rank from all others in the process.
pub(crate) type Owner = (u64, usize);

impl Rank {
    /// Collective.
    pub(crate) fn new(comm: Communicator, options: Options) -> Result<Self> {
        let builder = Collectives::builder().timeout(options.patience);
        // Growing waits for all ranks, which neither a non-blocking one may do, nor a thread that drives several.
        let blocking = layer::begin(&comm, "connect").gather(Ok(options.blocking))?;
        let grows = !blocking.contains(&false) && !layer::ranks_share_a_process(&comm);
        let builder = if grows { growing(builder, || false) } else { builder };
        let collectives =
            options.sms.into_iter().fold(builder, |builder, sms| builder.sms(sms)).build(&comm)?;
        let signals = options.contexts * options.signals;
        let rma = Rma::builder().signals(signals).timeout(options.patience).build(&comm)?;
        let hash = layer::begin(&comm, "connect").gather(random_token())?[0];
        let routes =
            (0..comm.size()).filter_map(|peer| comm.route(peer).map(|route| route.to_string()));
        let routes = std::collections::BTreeSet::from_iter(routes);
        tracing::info!(?routes, "connected {comm:?}");
        Ok(Self {
            options,
            hash: u128::from_le_bytes(hash) as u64,
            collectives,
            rma,
            phase: Mutex::new(Phase::Active),
            symmetric: Symmetric::default(),
            scratch: (Sequence::new(&comm), Mutex::default()),
            comm,
        })
    }

    pub(crate) fn owner(&self) -> Owner {
        (self.hash, self.comm.rank())
    }

    /// Refuses unless the communicator can take operations.
    pub(crate) fn check_active(&self) -> Result<()> {
        let word = match *self.phase.lock() {
            Phase::Active => return Ok(()),
            Phase::Suspended => "suspended",
            Phase::Finalized => "finalized",
            Phase::Revoked => "revoked",
        };
        Err(error!(Unavailable, "the communicator has been {word}"))
    }

    /// Returns the fault of one of this rank's operations, if any.
    pub(crate) fn check_own(&self) -> Result<()> {
        self.collectives.check().and_then(|()| self.rma.check())
    }

    pub(crate) fn is_busy(&self) -> bool {
        is_busy(&self.collectives) || rma::is_busy(&self.rma)
    }

    /// Collective: waits for the other ranks to reach the call `name`, as long as NCCL would.
    pub(crate) fn await_ranks(&self, name: &'static str) -> Result<()> {
        layer::await_ranks(&self.comm, name, self.options.patience)
    }

    /// Waits for the operations in flight, and returns their fault.
    pub(crate) fn finish(&self) -> Result<()> {
        self.wait_while(|| self.check_own().is_ok());
        self.check_own().inspect_err(|_| self.drain())
    }

    /// Waits for the operations in flight, and lets those that fail unblock their streams.
    pub(crate) fn drain(&self) {
        let _released = layer::release_streams(&self.comm);
        self.wait_while(|| true);
    }

    fn wait_while(&self, goes_on: impl Fn() -> bool) {
        let began = Instant::now();
        while self.is_busy() && goes_on() {
            std::thread::sleep((began.elapsed() / 16).min(NAP));
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        WINDOWS.remove_if(|window| window.owner == self.owner());
    }
}
