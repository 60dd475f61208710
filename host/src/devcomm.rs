//! The devcomm, as the host sees it.

use std::fmt;
use std::sync::Arc;

use warpwire_abi::{CommHeader, Layout, Members};

use crate::error::{ensure, error};
use crate::memory::Symmetric;
use crate::status::StatusPage;
use crate::{Communicator, Requirements, Result, report, settings};

/// The contexts, signals, counters and barriers that kernels use, and the record of their first
/// fault. Every launch runs on one.
///
/// A fault poisons it: launches already queued do nothing, and new ones are refused. Windows are
/// unharmed, so all ranks can make a new devcomm and go on. Clones are the same devcomm.
#[derive(Clone)]
pub struct DevComm {
    pub(crate) comm: Communicator,
    pub(crate) resources: Arc<Resources>,
}

pub(crate) struct Resources {
    pub(crate) header: CommHeader,
    pub(crate) status: Arc<StatusPage>,
    version: u32,
    _memory: Symmetric,
}

impl DevComm {
    pub(crate) fn new(comm: &Communicator, wanted: Requirements) -> Result<Self> {
        let Requirements { version, contexts, signals, counters, barriers, first_epoch, .. } =
            wanted;
        let mut call = comm.0.control.begin("devcomm");
        call.expect("version", version).expect("number of contexts", contexts);
        call.expect("number of signals", signals).expect("number of counters", counters);
        call.expect("number of barriers", barriers).expect("first epoch", first_epoch);
        let number = call.number();

        let planned = plan(comm, wanted);
        let bytes = planned.clone().map(|header| header.layout.bytes as usize);
        let resources = Symmetric::collectively(&comm.0, &mut call, bytes, |memory| {
            let status =
                Arc::new(StatusPage::new(comm.0.device, number, comm.rank(), comm.size())?);
            let header =
                CommHeader { resources: memory.own.address, status: status.address(), ..planned? };
            fill(comm, &memory, header, first_epoch)?;
            comm.0.control.link.watch(status.clone());
            Ok(Resources { header, status, version, _memory: memory })
        })?;
        Ok(Self { comm: comm.clone(), resources: Arc::new(resources) })
    }

    /// The version that its requirements named.
    pub fn version(&self) -> u32 {
        self.resources.version
    }

    /// The fault or abort that poisoned it, if any so far. It waits for no kernel.
    pub fn check(&self) -> Result<()> {
        let status = &self.resources.status;
        match status.fault() {
            Some(record) => Err(report::fault(self, &record)),
            None if status.aborted() => Err(report::abort(self)),
            None => Ok(()),
        }
    }

    /// Poisons it, from any thread. Its waits, here and on the peers, end with an error that gives
    /// `reason`. Other devcomms are undisturbed.
    pub fn abort(&self, reason: &str) {
        self.comm.0.control.link.fail(Some(self.resources.status.devcomm), reason);
    }
}

/// The header, but for its addresses.
fn plan(comm: &Communicator, wanted: Requirements) -> Result<CommHeader> {
    let (version, newest) = (wanted.version, Requirements::VERSION);
    ensure!(
        (1..=newest).contains(&version),
        "devcomm version {version} is unknown: this library makes 1 to {newest}"
    );
    let limited = |what: &str, count: usize, most: usize| -> Result<u32> {
        ensure!(count <= most, "a devcomm has at most {most} {what}, not {count}");
        Ok(count as u32)
    };
    let (signals, counters) = (
        limited("signals", wanted.signals, 1 << 24)?,
        limited("counters", wanted.counters, 1 << 20)?,
    );
    let (barriers, size) = (limited("barriers", wanted.barriers, 1 << 14)?, comm.size() as u32);
    let members = |team: &[usize]| Members {
        size: team.len() as u32,
        me: team.partition_point(|&rank| rank < comm.rank()) as u32,
    };
    let timeout = settings::checked_timeout(
        "the devcomm's timeout",
        wanted.timeout.unwrap_or(comm.timeout()),
    )?;
    Ok(CommHeader {
        resources: 0,
        reserved: 0,
        status: 0,
        timeout_ns: timeout.as_nanos() as u64,
        rank: comm.rank() as u32,
        size,
        contexts: limited("contexts", wanted.contexts, 1024)?,
        signals,
        counters,
        barriers,
        direct: members(&comm.0.topology.direct),
        rail: members(&comm.0.topology.rail),
        layout: Layout::new(size, signals, counters, barriers)
            .ok_or_else(|| error!(Invalid, "the devcomm would exceed 4 GiB"))?,
    })
}

/// Writes the header and the tables into the zeroed resource block.
fn fill(
    comm: &Communicator,
    memory: &Symmetric,
    header: CommHeader,
    first_epoch: u64,
) -> Result<()> {
    let (layout, topology) = (header.layout, &comm.0.topology);
    let mut image = vec![0; layout.signals as usize];
    image[..size_of::<CommHeader>()].copy_from_slice(header.as_bytes());
    let mut place =
        |offset: u32, bytes: &[u8]| image[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    let ranks = |team: &[usize]| team.iter().map(|&rank| rank as u32).collect::<Vec<_>>();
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
