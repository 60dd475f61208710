//! One opened NIC: its objects, and the task that serves them.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use warpwire_rdma::sys::{IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR};
use warpwire_task::{Idler, Runner, Step, Task, Waker};

use super::address::Fabric;
use super::bus::Bus;
use super::completion::Cq;
use super::devx::Umem;
use super::doorbell::{SendRing, Uar};
use super::events::Events;
use super::memory::Regions;
use super::options::Options;
use super::queue::{MASK_24, Qp, Stage};
use super::refusal::{Log, Result, require};
use super::requester::Faults;
use super::wire::Wire;

/// How long the thread polls without napping after any work: with cores to spare, and without.
const ALERT: Duration = Duration::from_millis(2);
const CROWDED_ALERT: Duration = Duration::from_micros(30);
const AMPLE_CORES: usize = 12;

pub(super) struct Port {
    pub(super) up: bool,
    /// When an outage ends.
    pub(super) returns: Option<Instant>,
    /// Until then packets are only delayed, as they would be by being sent again and again.
    pub(super) dark: bool,
}

pub(super) struct State {
    pub(super) device: usize,
    pub(super) fabric: Fabric,
    pub(super) lid: u16,
    pub(super) options: Options,
    pub(super) port: Port,
    pub(super) pds: BTreeSet<u32>,
    pub(super) regions: Regions,
    pub(super) umems: BTreeMap<u32, Umem>,
    pub(super) uars: BTreeMap<u32, Arc<Uar>>,
    pub(super) cqs: BTreeMap<u32, Cq>,
    pub(super) qps: BTreeMap<u32, Qp>,
    pub(super) bus: Bus,
    pub(super) faults: Faults,
    pub(super) log: Log,
    pub(super) events: Events,
    pub(super) dedicated_uars: BTreeSet<u32>,
    last_number: u32,
    /// The thread's, until the NIC is closed.
    pub(super) waker: Option<Waker>,
}

impl State {
    /// A number of 24 bits for a new object. Objects of different kinds have different numbers, and
    /// each NIC starts elsewhere, so that a number in the wrong place names nothing.
    pub(super) fn number(&mut self) -> Result<u32> {
        require!(ENOMEM: self.last_number < MASK_24, "this NIC has made too many objects");
        self.last_number += 1;
        Ok(self.last_number)
    }

    pub(super) fn qp(&mut self, number: u32) -> &mut Qp {
        self.qps.get_mut(&number).expect("a queue pair lasts as long as its handle")
    }

    pub(super) fn destroy_cq(&mut self, number: u32) -> Result {
        let used = self.qps.values().any(|qp| qp.send_cq == number || qp.receive_cq == number);
        require!(EBUSY: !used, "CQ {number:#x} still has a QP");
        self.cqs.remove(&number);
        Ok(())
    }

    pub(super) fn set_port(&mut self, up: bool) {
        self.port = Port { up, returns: None, dark: false };
        self.events.raise(if up { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR });
        self.qps.values_mut().for_each(|qp| qp.retrying_since = None);
        if !up {
            self.qps.values_mut().for_each(|qp| qp.lose(&mut self.log, "the port went down"));
        }
    }

    /// Returns whether there was anything to do.
    fn round(&mut self, wire: &mut Wire) -> std::result::Result<bool, String> {
        if self.port.returns.is_some_and(|then| then <= Instant::now()) {
            self.set_port(true);
        }
        let mut worked = wire.receive();
        if self.port.dark {
            self.answer_doorbells()?;
            self.qps.values_mut().for_each(|qp| qp.retry(&mut self.log));
            return self.complete();
        }
        worked |= self.respond(wire)?;
        worked |= self.take_answers(wire);
        self.bus.land_overdue();
        worked |= self.answer_doorbells()?;
        worked |= self.request(wire)?;
        worked |= wire.flush();
        Ok(self.complete()? || worked)
    }

    /// A GPU is out of reach, so nothing in flight can be trusted.
    fn break_down(&mut self, wire: &mut Wire, cause: &str) {
        self.log.error(format!("cannot reach GPU memory: {cause}"));
        self.bus = Bus::default();
        wire.disconnect();
        self.qps.values_mut().for_each(|qp| qp.stage = Stage::Error);
    }

    /// Whether work can come without a system call to tell of it.
    fn must_watch(&self) -> bool {
        self.has_work() || self.qps.values().any(|qp| qp.ring.is_some())
    }

    fn has_work(&self) -> bool {
        let busy =
            |qp: &Qp| !qp.works.is_empty() || qp.ring.as_ref().is_some_and(SendRing::is_rung);
        self.bus.holds_late() || self.port.returns.is_some() || self.qps.values().any(busy)
    }
}

pub(super) struct Shared(Mutex<State>);

/// Keeps a NIC open.
pub(super) struct Opened {
    pub(super) shared: Arc<Shared>,
    pub(super) async_fd: Arc<OwnedFd>,
    _runner: Runner,
}

impl Shared {
    /// The thread holds the lock for as long as it has any read or write of memory under way.
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// Changes the state, and has the thread look at it.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        let waker = state.waker.clone();
        drop(state);
        waker.iter().for_each(Waker::wake);
        result
    }

    /// The same for a call that can be refused.
    pub(super) fn call<T>(&self, call: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.change(|state| call(state).inspect_err(|refusal| state.log.error(refusal.why.clone())))
    }
}

struct Worker {
    shared: Arc<Shared>,
    wire: Wire,
}

impl Task for Worker {
    fn name(&self) -> &'static str {
        "warpwire-nic"
    }

    fn step(&mut self) -> Step {
        let mut state = self.shared.lock();
        if state.waker.is_none() {
            return Step::Finished;
        }
        let worked = state.round(&mut self.wire).unwrap_or_else(|cause| {
            state.break_down(&mut self.wire, &cause);
            false
        });
        let step = if worked {
            Step::Worked
        } else {
            Step::Idle { watching: state.must_watch(), timer: None }
        };
        MutexGuard::unlock_fair(state);
        step
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        Some(self.wire.events.as_fd())
    }

    /// Whoever holds the lock may be inside a call of CUDA's.
    fn has_work(&mut self) -> bool {
        self.shared.0.try_lock().is_none_or(|state| state.has_work())
    }
}

impl Opened {
    pub(super) fn new(device: usize, options: Options) -> Result<Self> {
        let fabric = Fabric::of(device);
        let (wire, (events, async_fd)) = (Wire::open(fabric)?, Events::new()?);
        let ample = std::thread::available_parallelism().is_ok_and(|n| n.get() >= AMPLE_CORES);
        let idler = Idler::new(if ample { ALERT } else { CROWDED_ALERT })?;
        let name = format!("softnic{device} {:#06x}", wire.lid);
        let shared = Arc::new(Shared(Mutex::new(State {
            device,
            fabric,
            events,
            dedicated_uars: BTreeSet::new(),
            lid: wire.lid,
            port: Port { up: true, returns: None, dark: false },
            pds: BTreeSet::new(),
            regions: Regions::default(),
            umems: BTreeMap::new(),
            uars: BTreeMap::new(),
            cqs: BTreeMap::new(),
            qps: BTreeMap::new(),
            bus: Bus::default(),
            faults: Faults {
                requests: 0,
                planned: options.faults.clone(),
                flaky: options.flaky,
                random: fastrand::Rng::with_seed(options.seed),
            },
            log: Log { nic: name, to_stderr: options.log, errors: Vec::new() },
            options,
            last_number: 0x01_0000 + u32::from(wire.lid) * 0xe1,
            waker: Some(idler.waker()),
        })));
        let _runner = Runner::start(Worker { shared: shared.clone(), wire }, idler)?;
        Ok(Self { shared, async_fd, _runner })
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        let (pds, cqs, umems) = (state.pds.len(), state.cqs.len(), state.umems.len());
        if pds + cqs + umems > 0 {
            state.log.error(format!("closed with {pds} PDs, {cqs} CQs and {umems} umems left"));
        }
        state.waker = None;
    }
}
