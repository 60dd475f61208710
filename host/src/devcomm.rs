//! The devcomm, as the host sees it.

use std::any::Any;
use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use warpwire_abi::{CommHeader, Layout, Members, Proxy};
use warpwire_simt::Routes;

use crate::communicator::Topology;
use crate::cuda::retire;
use crate::deadline::Deadline;
use crate::device::Device;
use crate::error::{ensure, error};
use crate::hold::OnFault;
use crate::memory::{Memory, Symmetric};
use crate::stall::Detector;
use crate::status::StatusPage;
use crate::{Communicator, Requirements, Result, report, settings, watchdog};

const OWN_TIMEOUT: &str = "the `timeout` of the devcomm's requirements or of its builder, which \
                           overrides WARPWIRE_TIMEOUT_MS";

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
    /// Which variant of a kernel runs.
    pub(crate) routes: Routes,
    pub(crate) emulation: Emulation,
    /// Whether its kernels that fail are to hold a stream that another library can reach.
    pub(crate) holds: bool,
    version: u32,
    /// All that the header points to.
    _memory: Box<dyn Any + Send + Sync>,
}

/// What the emulator needs to know of a rank.
#[derive(Clone, Copy)]
pub(crate) struct Emulation {
    pub(crate) workers: usize,
    pub(crate) lanes: usize,
    pub(crate) seed: u64,
}

impl Resources {
    /// For the relay kernel, which has no peers and needs only the inbox.
    pub(crate) fn for_relay(device: Device, proxy: Proxy, inbox: Vec<Arc<Memory>>) -> Result<Self> {
        let (wanted, alone) = (Requirements::new(), Members { size: 1, me: 0 });
        let deadline = Deadline::new(Duration::from_secs(1), "the relay's deadline");
        let bare = plan(wanted, (0, 1), [alone; 2], deadline.span)?;
        let memory = Memory::private(device, bare.layout.bytes as usize)?;
        let status = Arc::new(StatusPage::new(device, 0, 0, 1, deadline)?);
        watchdog::watch(&status, Weak::new(), None);
        let header =
            CommHeader { resources: memory.address, status: status.address(), proxy, ..bare };
        memory.initialise(header.as_bytes())?;
        let emulation = Emulation { workers: 1, lanes: warpwire_kernels::relay::THREADS, seed: 0 };
        Ok(Self {
            header,
            status,
            routes: Routes::Proxy,
            emulation,
            holds: false,
            version: wanted.version,
            _memory: Box::new((memory, inbox)),
        })
    }
}

impl Drop for Resources {
    /// The watchdog must look after the kernels in flight, which outlast their handles.
    fn drop(&mut self) {
        self.status.dropped.store(true, Ordering::Relaxed);
        if let Some(gpu) = self.status.device().gpu() {
            let status = self.status.clone();
            retire::later(gpu, move || {
                drop(status);
                Ok(())
            });
        }
    }
}

impl DevComm {
    pub(crate) fn new(comm: &Communicator, wanted: Requirements) -> Result<Self> {
        let Requirements { version, contexts, signals, counters, barriers, first_epoch, .. } =
            wanted;
        let mut call = comm.0.control.begin("devcomm");
        call.expect("version", version).expect("number of contexts", contexts);
        call.expect("number of signals", signals).expect("number of counters", counters);
        call.expect("number of barriers", barriers).expect("first epoch", first_epoch);
        call.expect("traffic class", wanted.traffic_class.map_or(-1, i32::from));
        let number = call.number();

        let (rank, me) = (&comm.0, comm.rank());
        let members = |team: &[usize]| Members {
            size: team.len() as u32,
            me: team.partition_point(|&rank| rank < me) as u32,
        };
        let teams = [members(&rank.topology.direct), members(&rank.topology.rail)];
        let deadline = wanted
            .timeout
            .map_or_else(|| rank.control.deadline.clone(), |span| Deadline::new(span, OWN_TIMEOUT));
        let planned = plan(wanted, (me, comm.size()), teams, deadline.span);
        let bytes = planned.clone().map(|header| header.layout.bytes as usize);
        let registered =
            rank.network.as_ref().map(|network| network.register(&mut call)).transpose()?;
        let (memory, status) = Symmetric::collectively(rank, &mut call, bytes, |memory| {
            let status = StatusPage::new(rank.device, number, me, comm.size(), deadline.clone())?;
            Ok((memory, Arc::new(status)))
        })?;
        rank.control.link.watch(status.clone());
        watchdog::watch(&status, Arc::downgrade(&rank.control), Detector::new(rank));
        let mut header =
            CommHeader { resources: memory.own.address, status: status.address(), ..planned? };
        let queues = rank.network.as_ref().zip(registered.as_ref()).map(|(network, registered)| {
            network.attach(&mut call, registered, wanted, &mut header, (&memory.own, &status))
        });
        let queues = queues.transpose()?;
        let keys = registered.as_ref().map_or(0, |registered| registered.table_prefix()[0]);
        let probe = rank.control.inspector.get().map(|one| one.probe(number, &mut header));
        let filled = fill(comm, &memory, header, keys, first_epoch);
        let probe = call.all_ok(filled.and(probe.transpose()))?;
        let on_fault = rank.settings.value(&settings::ON_FAULT)?;
        let Topology { cores: workers, lanes, .. } = rank.topology;
        let resources = Resources {
            header,
            status,
            routes: rank.network.as_ref().map_or(Routes::Direct, |network| network.plan.routes()),
            emulation: Emulation { workers, lanes, seed: rank.seed },
            holds: on_fault == OnFault::Exit,
            version,
            _memory: Box::new((memory, queues, registered, probe)),
        };
        Ok(Self { comm: comm.clone(), resources: rank.adopt(resources) })
    }

    /// The version that its requirements named.
    pub fn version(&self) -> u32 {
        self.resources.version
    }

    /// The fault or abort that poisoned it, if any so far. It waits for no kernel.
    pub fn check(&self) -> Result<()> {
        self.comm.0.control.link.refuse_child()?;
        report::check(&self.comm.0.control, &self.resources.status)
    }

    /// Poisons it, from any thread. Its waits, here and on the peers, end with an error that gives
    /// `reason`. Other devcomms are undisturbed.
    pub fn abort(&self, reason: &str) {
        self.comm.0.control.link.fail(Some(self.resources.status.devcomm), reason);
    }
}

/// The header, but for its addresses.
fn plan(
    wanted: Requirements,
    (rank, size): (usize, usize),
    [direct, rail]: [Members; 2],
    timeout: Duration,
) -> Result<CommHeader> {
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
    let (contexts, barriers) = (
        limited("contexts", wanted.contexts, 1024)?,
        limited("barriers", wanted.barriers, 1 << 14)?,
    );
    ensure!(contexts > 0, "a devcomm has at least one context");
    if let Some(depth) = wanted.queue_depth {
        ensure!(
            depth.is_power_of_two() && (4..=1 << 20).contains(&depth),
            "a queue's depth is a power of two from 4 to 2^20, not {depth}"
        );
    }
    let timeout = settings::checked_timeout("the devcomm's timeout", timeout)?;
    let layout = Layout::new(size as u32, contexts, signals, counters, barriers);
    Ok(CommHeader {
        resources: 0,
        status: 0,
        inspection: 0,
        timeout_ns: timeout.as_nanos() as u64,
        queues: 0,
        proxy: Proxy::default(),
        rank: rank as u32,
        size: size as u32,
        contexts,
        signals,
        counters,
        barriers,
        direct,
        rail,
        layout: layout.ok_or_else(|| error!(Invalid, "the devcomm would exceed 4 GiB"))?,
    })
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
