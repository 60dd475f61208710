//! A communicator once it is connected: the objects that serve NCCL's calls.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use warpwire::__private::{growing, is_busy};
use warpwire::{Buffer, Collectives, Communicator, DevComm, Result, Rma};
use warpwire_bootstrap::{error, random_token};
use warpwire_capi_common::handles::Handles;
use warpwire_capi_common::windows::{Placed, Symmetric};
use warpwire_runtime::stream::Sequence;
use warpwire_runtime::{foreign, layer, rma};

use crate::options::Options;
use crate::types::Handle;

/// The longest sleep between two looks at calls in flight.
const NAP: Duration = Duration::from_millis(2);

pub(crate) static WINDOWS: Handles<Registered> = Handles::new("window");
pub(crate) static DEVCOMMS: Handles<Created> = Handles::new("devcomm");

pub(crate) struct Rank {
    pub(crate) comm: Communicator,
    pub(crate) options: Options,
    /// The same on all ranks of the communicator, and different in any other.
    pub(crate) hash: u64,
    /// The ranks of its LSA team, which in NCCL are consecutive, and as many in every team.
    pub(crate) lsa: Range<usize>,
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
    pub(crate) lsa: Range<usize>,
    /// The `ncclWindow_vidmem`, whose address is the handle.
    _description: Buffer<u64>,
}

/// A devcomm for the program's own kernels.
pub(crate) struct Created {
    pub(crate) devcomm: DevComm,
    /// The handle of its resource buffers' window, or zero.
    pub(crate) resource_window: usize,
    pub(crate) owner: Owner,
}

/// Tells a rank from all others in the process.
pub(crate) type Owner = (u64, usize);

/// Returns how many consecutive ranks, with this one among them, are direct peers.
fn direct_run(comm: &Communicator) -> usize {
    let mut runs = foreign::direct_team(comm).chunk_by(|rank, next| rank + 1 == *next);
    runs.find(|run| run.contains(&comm.rank())).map_or(1, <[_]>::len)
}

impl Rank {
    /// Collective.
    pub(crate) fn new(comm: Communicator, options: Options) -> Result<Self> {
        let builder = Collectives::builder().timeout(options.patience);
        let builder = if options.no_ctas && layer::algorithm(&comm)?.is_none() {
            builder.algorithm(warpwire::Algorithm::CopyEngines)
        } else {
            builder
        };
        // Growing waits for all ranks, which neither a non-blocking one may do, nor a thread that drives several.
        let all =
            layer::begin(&comm, "connect").gather(Ok((options.blocking, direct_run(&comm))))?;
        let (blocking, runs): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let lsa_size =
            (1..=runs[0]).rfind(|size| runs.iter().all(|run| run % size == 0)).unwrap_or(1);
        let first = comm.rank() / lsa_size * lsa_size;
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
            lsa: first..first + lsa_size,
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

    /// The emulator counts as device 0.
    pub(crate) fn device(&self) -> usize {
        self.comm.gpu().map_or(0, |gpu| gpu.ordinal)
    }

    /// Returns an `ncclWindow_t`, which kernels can follow too.
    pub(crate) fn register(&self, placed: Arc<Placed>) -> Result<Handle> {
        let (view, lsa, me) = (foreign::view(&placed.window), self.lsa.clone(), self.comm.rank());
        let mut words = vec![view.table, view.start, view.local, view.len, view.common];
        words.extend([me, me - lsa.start, lsa.len()].map(|number| number as u64));
        words.extend(&foreign::addresses(&placed.window)[lsa.clone()]);
        let description = foreign::constant(&self.comm, &words)?;
        let address = description.as_ptr().addr();
        let window = Registered { placed, owner: self.owner(), lsa, _description: description };
        Ok(WINDOWS.insert_at(address, window))
    }

    pub(crate) fn devcomms(&self) -> Vec<Arc<Created>> {
        let mut all = DEVCOMMS.all();
        all.retain(|one| one.owner == self.owner());
        all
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
        self.collectives.check().and_then(|()| self.rma.check())?;
        self.devcomms().iter().try_for_each(|one| one.devcomm.check())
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
        if !self.devcomms().is_empty()
            && let Err(cause) = foreign::await_kernels(&self.comm)
        {
            tracing::warn!(%cause, "cannot wait for the program's kernels");
        }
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
        DEVCOMMS.remove_if(|devcomm| devcomm.owner == self.owner());
        WINDOWS.remove_if(|window| window.owner == self.owner());
    }
}
