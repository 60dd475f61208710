//! How every test makes its job, and checks its errors.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io::Write;
use std::ops::Deref;
use std::sync::{Condvar, LazyLock, Mutex};
use std::time::Duration;

use warpwire::{
    Buffer, Builder, Call, Communicator, DevComm, DeviceKind, ErrorKind, Grid, Pod, Requirements,
    Result, Stream,
};
use warpwire_suite::signals;
use warpwire_suite::support::{THREADS, pattern};

use crate::routes::Routes;

/// The deadline of waits that are meant to time out.
pub(crate) const SHORT: Duration = Duration::from_millis(100);

/// Runs a job over every route, so its ranks only put, get, signal and meet at barriers.
#[track_caller]
pub(crate) fn job<T: Send + PartialEq + Debug>(
    ranks: usize,
    body: impl Fn(&Rank) -> Result<T> + Sync,
) -> Vec<T> {
    Setup::any_route().run(ranks, body)
}

/// The same for what is built on the contract, whose own tests take every route: by default, this
/// takes only the [main](Routes::main) ones.
#[track_caller]
pub(crate) fn layer_job<T: Send + PartialEq + Debug>(
    ranks: usize,
    body: impl Fn(&Rank) -> Result<T> + Sync,
) -> Vec<T> {
    Setup::any_route().main().run(ranks, body)
}

/// The options of a job. Its ranks together keep at most 7,168 threads resident, unless it runs
/// [`alone`](Self::alone).
#[derive(Clone)]
pub(crate) struct Setup {
    pub(crate) builder: Builder,
    seats: usize,
}

impl Setup {
    pub(crate) fn any_route() -> Routes {
        Routes::all(Self::mapped())
    }

    /// All ranks map each other's memory.
    pub(crate) fn mapped() -> Self {
        // Jobs do not know of each other, so each would count on all of a GPU's SMs.
        Self { builder: Communicator::builder(), seats: if on_gpu() { SEATS } else { 1 } }
    }

    /// On the emulator, even where there is a GPU.
    pub(crate) fn emulated() -> Self {
        Self { builder: Communicator::builder().device(DeviceKind::Cpu), seats: 1 }
    }

    pub(crate) fn with(self, option: impl FnOnce(Builder) -> Builder) -> Self {
        Self { builder: option(self.builder), ..self }
    }

    /// No other job runs meanwhile.
    pub(crate) fn alone(self) -> Self {
        Self { seats: SEATS, ..self }
    }

    /// Waits for this job's turn. A test that connects its own ranks holds the result meanwhile.
    pub(crate) fn admit(&self) -> Admission {
        let _first_in_line = LINE.lock().unwrap();
        *FREED.wait_while(FREE.lock().unwrap(), |free| *free < self.seats).unwrap() -= self.seats;
        Admission(self.seats)
    }

    pub(crate) fn try_run<T: Send>(
        &self,
        ranks: usize,
        body: impl Fn(&Rank) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let results = Mutex::new(BTreeMap::new());
        self.run_each(ranks, &|rank| {
            let result = body(rank)?;
            results.lock().unwrap().insert(rank.rank(), result);
            Ok(())
        })?;
        Ok(results.into_inner().unwrap().into_values().collect())
    }

    /// It is not generic, since a copy for each test would double the time to compile them.
    fn run_each(&self, ranks: usize, body: &(dyn Fn(&Rank) -> Result<()> + Sync)) -> Result<()> {
        let _admission = self.admit();
        self.builder.run_threads(ranks, |comm| body(&Rank::new(comm)?)).map(drop)
    }

    #[track_caller]
    pub(crate) fn run<T: Send>(
        &self,
        ranks: usize,
        body: impl Fn(&Rank) -> Result<T> + Sync,
    ) -> Vec<T> {
        self.try_run(ranks, body).unwrap()
    }
}

/// The emulator's 28,672 threads are per process, so only this many jobs run at once, however many
/// tests do.
const SEATS: usize = 4;
static FREE: Mutex<usize> = Mutex::new(SEATS);
static FREED: Condvar = Condvar::new();
/// Keeps small jobs from overtaking one that needs every seat.
static LINE: Mutex<()> = Mutex::new(());

pub(crate) struct Admission(usize);

impl Drop for Admission {
    fn drop(&mut self) {
        *FREE.lock().unwrap() += self.0;
        FREED.notify_all();
    }
}

pub(crate) fn on_gpu() -> bool {
    static ON_GPU: LazyLock<bool> = LazyLock::new(|| {
        std::env::var("WARPWIRE_DEVICE").as_deref() != Ok("cpu") && warpwire::gpus().is_ok()
    });
    *ON_GPU
}

/// Runs a job that only a GPU can, or says that it did not.
#[track_caller]
pub(crate) fn gpu_job(ranks: usize, body: impl Fn(&Rank) -> Result<()> + Sync) {
    if have_gpu() {
        Setup::any_route().run(ranks, body);
    }
}

/// Whether a test that needs a GPU can run. If not, this says so.
#[track_caller]
pub(crate) fn have_gpu() -> bool {
    if on_gpu() {
        return true;
    }
    let forbidden = std::env::var("WARPWIRE_TEST_NO_SKIP").as_deref() == Ok("1");
    assert!(!forbidden, "this test needs a GPU, and WARPWIRE_TEST_NO_SKIP is set");
    say_skipped("a GPU");
    false
}

#[track_caller]
pub(crate) fn say_skipped(needs: &str) {
    let test = std::panic::Location::caller();
    // The harness would swallow `eprintln!`.
    let line = format!("skipped: the test at {test} needs {needs}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// A communicator with a stream.
pub(crate) struct Rank {
    comm: Communicator,
    pub(crate) stream: Stream,
}

impl Deref for Rank {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.comm
    }
}

impl Rank {
    pub(crate) fn new(comm: &Communicator) -> Result<Self> {
        Ok(Self { comm: comm.clone(), stream: comm.stream()? })
    }

    pub(crate) fn next(&self) -> usize {
        (self.rank() + 1) % self.size()
    }

    pub(crate) fn previous(&self) -> usize {
        (self.rank() + self.size() - 1) % self.size()
    }

    /// Only chaos mode takes a rank's puts to itself through the proxy.
    pub(crate) fn in_chaos(&self) -> bool {
        self.route(self.rank()) != Some(warpwire::Route::Direct)
    }

    /// Enqueues one block of [`THREADS`].
    pub(crate) fn launch(&self, devcomm: &DevComm, call: Call) -> Result<()> {
        devcomm.launch(&self.stream, Grid::new(1, THREADS), call)
    }

    /// Runs one block of [`THREADS`] to its end.
    pub(crate) fn run(&self, devcomm: &DevComm, call: Call) -> Result<()> {
        self.launch(devcomm, call)?;
        self.stream.synchronize()
    }

    /// Collective: runs a kernel that needs nothing of its devcomm to its end.
    pub(crate) fn compute(&self, grid: Grid, call: Call) -> Result<()> {
        self.devcomm(Requirements::new())?.launch(&self.stream, grid, call)?;
        self.stream.synchronize()
    }

    pub(crate) fn read<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        self.stream.read(buffer)
    }

    /// Collective, once for each devcomm: the first `count` signals, when all that was sent on
    /// context 0 has landed. The devcomm needs one signal more.
    pub(crate) fn settle(&self, devcomm: &DevComm, count: usize) -> Result<Vec<u64>> {
        let values = self.buffer(count)?;
        self.launch(devcomm, signals::settle(&values))?;
        self.read(&values)
    }
}

/// The first `len` elements of a [`pattern`].
pub(crate) fn patterned(rank: usize, round: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| pattern(rank, round, index)).collect()
}

pub(crate) fn random_bytes(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

/// `assert_eq!` for long slices: it shows only the first difference.
#[track_caller]
pub(crate) fn assert_same<T: PartialEq + Debug>(actual: &[T], expected: &[T], case: impl Debug) {
    assert_eq!(actual.len(), expected.len(), "the lengths differ in {case:?}");
    if let Some(at) = actual.iter().zip(expected).position(|(one, other)| one != other) {
        panic!("element {at} is {:?} and should be {:?}, in {case:?}", actual[at], expected[at]);
    }
}

/// Checks that `outcome` is an error of `kind` whose message has each of `words`.
#[track_caller]
pub(crate) fn assert_error<T>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = outcome else { panic!("it succeeded, but should fail with {words:?}") };
    assert_eq!(error.kind(), kind, "the error is: {error}");
    for words in words {
        assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    }
}

/// `kernels/FILE:LINE`, for the line of a kernel file that has the comment `// <marker>`.
macro_rules! place {
    ($file:literal, $marker:expr) => {{
        let source = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kernels/", $file));
        let marker = format!("// <{}>", $marker);
        let line = source.lines().position(|line| line.ends_with(&marker)).expect("no such marker");
        format!("kernels/{}:{}", $file, line + 1)
    }};
}
pub(crate) use place;

/// Launches a kernel that waits `until` something happens, and returns once all its threads are waiting.
pub(crate) fn start_waiting(
    rank: &Rank,
    devcomm: &DevComm,
    [blocks, threads]: [usize; 2],
    until: u32,
) -> Result<()> {
    let (begun, started) = (rank.host_buffer::<u32>(blocks * threads)?, std::time::Instant::now());
    let call = warpwire_suite::signals::announce_and_wait(until, &begun);
    devcomm.launch(&rank.stream, Grid::new(blocks, threads), call)?;
    for thread in 0..begun.len() {
        // SAFETY: the word lies in host memory, and the kernel's store is atomic too.
        let word = unsafe { std::sync::atomic::AtomicU32::from_ptr(begun.as_ptr().add(thread)) };
        while word.load(std::sync::atomic::Ordering::Relaxed) == 0 {
            assert!(started.elapsed() < Duration::from_secs(60), "thread {thread} never began");
            std::thread::yield_now();
        }
    }
    Ok(())
}
