//! The devcomm, as the host sees it.

mod block;
mod monitor;

use std::fmt;
use std::sync::Arc;

use warpwire_abi::{CommHeader, Members, SenderWords};
use warpwire_bootstrap::Result;

pub(crate) use self::block::Block;
use crate::communicator::Communicator;
use crate::deadline::Deadline;
use crate::memory::{Location, Residency};
use crate::queue::{Emulation, Resources, header_for};
use crate::report;
use crate::requirements::Requirements;
use crate::settings::{self, OnFault};
use crate::stall::Detector;
use crate::status::StatusPage;
use crate::symmetric::{Source, Symmetric};
use crate::topology::Topology;
use crate::window::Suspendable;

const OWN_TIMEOUT: &str = "the `timeout` of the devcomm's requirements or of its builder, which \
                           overrides WARPWIRE_TIMEOUT_MS";

/// A device communicator, like `ncclDevComm`: the contexts, signals, counters and barriers that kernels use, and the
/// record of their first fault. Every launch runs on one. Dropping the last clone takes the place of
/// `ncclDevCommDestroy`.
///
/// A fault poisons it: launches already queued do nothing, and new ones are refused. Windows are
/// unharmed, so all ranks can make a new devcomm and go on. Clones are the same devcomm.
#[derive(Clone)]
pub struct DevComm {
    pub(crate) comm: Communicator,
    pub(crate) resources: Arc<Resources>,
    pub(crate) residency: Arc<Residency>,
}

impl Communicator {
    /// Collective: creates a devcomm with its own contexts, signals, counters and barriers, like `ncclDevCommCreate`.
    ///
    /// # Errors
    /// - `Invalid` if a value in `wanted` is outside the range that [`Requirements`] gives, if the devcomm would
    ///   exceed 4 GiB or with GDAKI 65,536 queue pairs, or during a graph capture.
    /// - `Mismatch` if the ranks differ in anything in `wanted` but the timeout and the queue depth.
    /// - `Unavailable` if with GDAKI the NIC cannot reach GPU memory.
    /// - The other [errors of a collective call](Communicator#errors).
    pub fn devcomm(&self, wanted: Requirements) -> Result<DevComm> {
        let Requirements { version, contexts, signals, counters, barriers, first_epoch, .. } =
            wanted;
        let mut call = self.0.control.begin("devcomm");
        call.expect("version", version).expect("number of contexts", contexts);
        call.expect("number of signals", signals).expect("number of counters", counters);
        call.expect("number of barriers", barriers).expect("first epoch", first_epoch);
        call.expect("use of remote atomics", wanted.remote_atomics);
        call.expect("traffic class", wanted.traffic_class.map_or(-1, i32::from));
        let number = call.number();

        let (rank, me) = (&self.0, self.rank());
        let members = |team: &[usize]| Members {
            size: team.len() as u32,
            me: team.partition_point(|&rank| rank < me) as u32,
        };
        let teams = [members(&rank.topology.direct), members(&rank.topology.rail)];
        let deadline = wanted
            .timeout
            .map_or_else(|| rank.control.deadline.clone(), |span| Deadline::new(span, OWN_TIMEOUT));
        let proxy = rank.network.as_ref().map(|network| network.proxy).unwrap_or_default();
        let planned = header_for(wanted, (me, self.size()), teams, deadline.span);
        let planned = planned.map(|header| CommHeader { proxy, ..header });
        let bytes = planned.clone().map(|header| SenderWords::of(&header).end() as usize);
        let registered =
            rank.network.as_ref().map(|network| network.register(&mut call)).transpose()?;
        let source = bytes.map(|bytes| Source::New(vec![(Location::Device, bytes)]));
        let memory = Symmetric::new(rank, &mut call, source)?;
        let checked =
            rank.control.checked.get().map(|checker| checker.devcomm(number, contexts, barriers));
        let status =
            call.all_ok(StatusPage::new(rank.device, number, me, self.size(), deadline))?;
        let soft_nic = rank.network.as_ref().is_some_and(|network| network.route.is_soft());
        monitor::start(&status, &rank.control, Detector::new(rank, soft_nic));
        let mut header =
            CommHeader { resources: memory.own.address, status: status.address(), ..planned? };
        if wanted.remote_atomics
            && rank.network.as_ref().is_some_and(|network| network.nic_reaches_windows())
        {
            header.atomics = warpwire_abi::Atomics::ByNics;
        }
        let queues = rank.network.as_ref().zip(registered.as_ref()).map(|(network, registered)| {
            network.attach(
                &mut call,
                registered,
                wanted,
                &mut header,
                (&memory.own, &status),
                rank.inspector.as_ref(),
            )
        });
        let queues = queues.transpose()?;
        let keys = registered.as_ref().map_or(0, |registered| registered.table_prefix()[0]);
        let probe = rank.inspector.as_ref().map(|one| one.probe(number, &mut header));
        let filled = fill(self, &memory, header, keys, first_epoch);
        let probe = call.all_ok(filled.and(probe.transpose()))?;
        let on_fault = rank.settings.value(&settings::ON_FAULT)?;
        let Topology { cores: workers, lanes, .. } = rank.topology;
        let block = Block::new(rank, number, memory, queues.zip(registered));
        let residency = block.residency().clone();
        let resources = Resources {
            header,
            status,
            routes: rank.routes(),
            emulation: Emulation { workers, lanes, seed: rank.seed },
            holds: on_fault == OnFault::Exit,
            version,
            checked,
            _memory: Box::new((block, probe)),
        };
        Ok(DevComm { comm: self.clone(), resources: Arc::new(resources), residency })
    }
}

impl DevComm {
    /// Returns the communicator that the devcomm was created on.
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// Returns the version that was set with [`Requirements::version`].
    pub fn version(&self) -> u32 {
        self.resources.version
    }

    /// Returns the fault or abort that has poisoned the devcomm, if any, like `ncclCommGetAsyncError`. It waits for
    /// no kernel.
    ///
    /// # Errors
    /// - `Kernel` if a kernel panicked, diverged, used a bad index or raised a fault, or if the race checker has found something.
    /// - `Timeout` if a kernel's wait passed its deadline.
    /// - `PeerFailed` if a kernel gave up because another rank had failed or left.
    /// - `Aborted` if this rank aborted the devcomm or its communicator.
    /// - `Mismatch` if a kernel found that the ranks had made different calls.
    /// - `System` if the NIC reported an error to a kernel.
    /// - `Invalid` in a forked child.
    pub fn check(&self) -> Result<()> {
        self.comm.0.control.link.refuse_child()?;
        report::check(&self.comm.0.control, &self.resources.status)
    }

    /// Poisons the devcomm, like `ncclCommAbort` for it alone. Its kernels' waits, here and on the peers, end with an
    /// error that gives `reason`. Any thread can call this, and other devcomms are undisturbed.
    pub fn abort(&self, reason: &str) {
        self.comm.0.control.link.fail(Some(self.resources.status.devcomm), reason);
    }
}

/// Writes the header and the tables into the zeroed resource block.
fn fill(
    comm: &Communicator,
    memory: &Symmetric,
    header: CommHeader,
    keys: u64,
    first_epoch: u64,
) -> Result<()> {
    let (layout, topology) = (header.layout, &comm.0.topology);
    let mut image = vec![0; layout.contexts as usize];
    image[..size_of::<CommHeader>()].copy_from_slice(header.as_bytes());
    let mut place =
        |offset: u32, bytes: &[u8]| image[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    let ranks = |team: &[usize]| team.iter().map(|&rank| rank as u32).collect::<Vec<_>>();
    place(layout.peers - 16, &keys.to_ne_bytes());
    place(layout.peers, bytemuck::cast_slice(&memory.table()));
    place(layout.direct, bytemuck::cast_slice(&ranks(&topology.direct)));
    place(layout.rail, bytemuck::cast_slice(&ranks(&topology.rail)));
    memory.own.initialise(&image)?;
    if first_epoch != 0 {
        let counts =
            vec![first_epoch; (layout.bytes - layout.barriers) as usize / size_of::<u64>()];
        memory.own.initialise_at(layout.barriers as usize, bytemuck::cast_slice(&counts))?;
    }
    Ok(())
}

impl fmt::Debug for DevComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "devcomm {} of {:?}", self.resources.status.devcomm, self.comm)
    }
}

impl Drop for DevComm {
    fn drop(&mut self) {
        if self.comm.0.control.link.is_inherited() {
            std::mem::forget(self.resources.clone());
        }
    }
}
