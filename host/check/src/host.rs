//! The order of calls on the host, and of the work on its streams.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use warpwire_simt::observer::Site;

use crate::access::{Action, Class, Origin};
use crate::clock::{Clock, View};
use crate::known::{Join, Known, Plane};
use crate::launch::{Kernel, Launch};
use crate::progress::{Progress, Stamp, StreamId};
use crate::shadow::Shadow;
use crate::symmetric::{DevComm, Registry, Window, new_id};
use crate::task::Task;

/// Some bytes of a shadow.
type Bytes<'a> = (&'a Shadow, Range<usize>);

/// Work that runs in order.
struct Timeline {
    id: StreamId,
    /// What comes before its next piece of work, and that one's number.
    state: Mutex<(Clock, u32)>,
}

impl Timeline {
    fn new(id: StreamId) -> Self {
        Self { id, state: Mutex::default() }
    }

    fn now(&self) -> Clock {
        self.state.lock().0.clone()
    }

    fn learn(&self, news: &Clock) {
        let clock = &mut self.state.lock().0;
        *clock = clock.join(news);
    }

    /// Numbers a piece of work, which all later ones follow. Returns that, and what comes before it.
    fn advance(&self) -> (u32, Clock) {
        let (clock, next) = &mut *self.state.lock();
        let before = |launch| Known::of(self.id, Plane::Issued, Progress::before(launch)).into();
        let start = clock.join(&before(*next));
        (*clock, *next) = (start.join(&before(*next + 1)), *next + 1);
        (*next - 1, start)
    }

    fn copy(
        &self,
        rank: usize,
        caller: Site,
        to: Option<Bytes<'_>>,
        from: Option<Bytes<'_>>,
    ) -> Result<(), String> {
        let ((launch, clock), task) =
            (self.advance(), Arc::new(Task { rank, caller, kernel: None }));
        let stamp = Stamp { stream: self.id, launch, block: 0, warp: 0, lanes: 1, tick: 1 };
        for (side, class) in [(from, Class::Read), (to, Class::Write)] {
            let Some((shadow, bytes)) = side else { continue };
            let origin = Origin {
                task: task.clone(),
                stamp,
                site: caller,
                action: Action::Copy,
                class,
                ending: None,
            };
            let checked = shadow.access(
                bytes,
                &origin.into(),
                &View { me: stamp, clock: &clock, near: None, driver: None },
            );
            checked.map_err(|finding| format!("rank {rank} {}", finding.0))?;
        }
        Ok(())
    }
}

/// One GPU's host, which can be a rank of several communicators. Its threads order their calls in ways that the checker
/// cannot see, so those count as made one after another.
pub struct Host {
    calls: Timeline,
    streams: AtomicU32,
}

impl Host {
    /// Returns that of the calling thread's other ranks, or a new one.
    pub fn of_this_thread() -> Arc<Self> {
        thread_local!(static LAST: RefCell<Weak<Host>> = const { RefCell::new(Weak::new()) });
        LAST.with_borrow_mut(|last| {
            last.upgrade().unwrap_or_else(|| {
                let calls = Timeline::new(StreamId { host: new_id(), number: 0 });
                let host = Arc::new(Self { calls, streams: AtomicU32::new(1) });
                *last = Arc::downgrade(&host);
                host
            })
        })
    }
}

struct Job {
    /// What the ranks have brought to their even and odd all-gathers. None is more than one ahead of another.
    gathered: [Mutex<Clock>; 2],
    /// By the number of the collective call that made them.
    windows: Registry<u64, Window>,
    devcomms: Registry<u64, DevComm>,
}

/// A rank of one communicator.
pub struct Rank {
    job: Arc<Job>,
    host: Arc<Host>,
    index: usize,
    size: usize,
    gathers: AtomicUsize,
}

impl Rank {
    /// Returns rank `index` of `size`. They all pass the same `job`, before any drops its result.
    pub fn new(job: [u8; 16], host: Arc<Host>, index: usize, size: usize) -> Self {
        static JOBS: Registry<[u8; 16], Job> = Registry::new();
        let job = JOBS.share(job, || Job {
            gathered: Default::default(),
            windows: Registry::new(),
            devcomms: Registry::new(),
        });
        Self { job, host, index, size, gathers: AtomicUsize::new(0) }
    }

    /// Returns its host.
    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    /// Runs `exchange`, which returns only when every rank has begun it, or fails.
    pub fn gather<T>(&self, exchange: impl FnOnce() -> T) -> T {
        let gathered = &self.job.gathered[self.gathers.fetch_add(1, Ordering::Relaxed) % 2];
        let mut all = gathered.lock();
        *all = all.join(&self.host.calls.now());
        drop(all);
        let outcome = exchange();
        self.host.calls.learn(&gathered.lock());
        outcome
    }

    /// Returns the window of collective call `number`, with these sizes in bytes.
    pub fn window(&self, number: u64, name: &str, element: usize, sizes: &[usize]) -> Arc<Window> {
        self.job.windows.share(number, || Window::new(name, element, sizes))
    }

    /// Returns the devcomm of collective call `number`.
    pub fn devcomm(&self, number: u64, contexts: usize, barriers: usize) -> Arc<DevComm> {
        self.job.devcomms.share(number, || DevComm::new(self.size, contexts, barriers))
    }

    /// Returns a new stream.
    pub fn stream(&self) -> Stream {
        let id = StreamId {
            number: self.host.streams.fetch_add(1, Ordering::Relaxed),
            ..self.host.calls.id
        };
        Stream {
            host: self.host.clone(),
            rank: self.index,
            work: Timeline::new(id),
            finding: Mutex::default(),
        }
    }
}

/// A point that a host or a stream has passed. It starts as one before all else.
#[derive(Clone, Default)]
pub struct Event(Arc<Mutex<Clock>>);

/// A stream. The host makes the calls whose names say so, and the stream's own thread the others.
pub struct Stream {
    host: Arc<Host>,
    rank: usize,
    work: Timeline,
    /// The first race of a copy, which has no devcomm to poison.
    finding: Mutex<Option<String>>,
}

impl Stream {
    /// Returns the point at which the host is.
    pub fn record_on_host(&self) -> Event {
        Event(Arc::new(self.host.calls.now().into()))
    }

    /// Has the host follow `event`.
    pub fn wait_on_host(&self, event: &Event) {
        self.host.calls.learn(&event.0.lock());
    }

    /// Checks a copy that the host makes itself.
    ///
    /// # Errors
    /// The report of a race.
    pub fn copy_on_host(
        &self,
        caller: Site,
        to: Option<Bytes<'_>>,
        from: Option<Bytes<'_>>,
    ) -> Result<(), String> {
        self.host.calls.copy(self.rank, caller, to, from)
    }

    /// Returns the report of the first race of a copy since the last such call.
    pub fn take_finding_on_host(&self) -> Option<String> {
        self.finding.lock().take()
    }

    /// Sets `event` to the point at which the stream is.
    pub fn record(&self, event: &Event) {
        *event.0.lock() = self.work.now();
    }

    /// Has the stream follow `event`.
    pub fn wait(&self, event: &Event) {
        self.work.learn(&event.0.lock());
    }

    /// Checks a copy.
    pub fn copy(&self, caller: Site, to: Option<Bytes<'_>>, from: Option<Bytes<'_>>) {
        if let Err(finding) = self.work.copy(self.rank, caller, to, from) {
            self.finding.lock().get_or_insert(finding);
        }
    }

    /// Has `run` run `kernel` in blocks of `threads`, under the launch that it is given.
    pub fn launch(&self, kernel: &Kernel, threads: u32, run: impl FnOnce(&Launch<'_>)) {
        let (number, start) = self.work.advance();
        let launch = Launch::new(kernel, (self.work.id, number), threads, start);
        run(&launch);
        self.work.learn(&launch.learnt.lock());
    }
}
