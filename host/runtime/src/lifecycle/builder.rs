//! Making a communicator.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use warpwire_bootstrap as bootstrap;
use warpwire_bootstrap::{
    Error, Job, Link, OrCannot, Rendezvous, Result, Threads, check_place, limits,
};

use super::founding;
use warpwire_proxy::transport::plugin::{OneSidedTransport, Plugin, Transport};

use crate::communicator::Communicator;
use crate::communicator::lineage::RankConfig;
use crate::network_config;
use crate::settings::{self, DeviceKind, Settings};

/// A rank needs both ends of its control link, its mailbox, its two listeners, and memory that it is about to share.
const DESCRIPTORS_PER_THREAD: usize = 6;

/// Options for a [`Communicator`], like `ncclConfig_t`, and the calls that connect one.
///
/// # Errors
/// Connecting is collective, and can return:
/// - `Invalid` if a setting, the rank, the number of ranks or the GPU's number is wrong, or if more ranks share a
///   device than can run on it;
/// - `Unavailable` if the device, route or plugin that was asked for is missing;
/// - `Mismatch` if the ranks differ in the job's size, in warpwire's version or in a setting that they must share, or
///   if two claim one rank;
/// - `Timeout` if a rank does not arrive in time;
/// - `PeerFailed` if connecting fails on another rank;
/// - `System` if the operating system, the CUDA driver or the NIC refuses.
///
/// A network route is tested before it is used, and a test that fails gives its own error.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    /// The settings that were given to the builder, without the environment's.
    given: Settings,
    timeout_argument: Option<String>,
    gpu: Option<usize>,
    network: network_config::Options,
}

impl Communicator {
    /// Returns a [`Builder`] with the default options, which connects a communicator.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// Sets whether kernels run on a GPU or on the emulator. The default is `WARPWIRE_DEVICE`, or else a GPU if there
    /// is one. A driver that is too old or broken is then an error.
    pub fn device(self, device: DeviceKind) -> Self {
        self.set(settings::DEVICE.0.name, device)
    }

    /// Selects the CUDA device, like `cudaSetDevice` before `ncclCommInitRank`. By default the launcher's local rank,
    /// such as `LOCAL_RANK`, picks one; without that, a machine's ranks take its GPUs round-robin.
    pub fn gpu(self, ordinal: usize) -> Self {
        Self { gpu: Some(ordinal), ..self.device(DeviceKind::Cuda) }
    }

    /// Sets the timeout of kernels' waits and of collective calls. The default is `WARPWIRE_TIMEOUT_MS`, or 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set(settings::TIMEOUT_MS.0.name, settings::Milliseconds(timeout))
    }

    /// Divides the ranks among this many simulated hosts, as evenly as possible. Ranks of different hosts do not map
    /// each other's memory, and use the network. The default is `WARPWIRE_HOSTS`, or 1.
    pub fn hosts(self, hosts: usize) -> Self {
        self.set(settings::HOSTS.0.name, hosts)
    }

    /// Sets the route between hosts, like `NCCL_NET`. If that route does not work, connecting fails and says why. The
    /// default is `WARPWIRE_NET`, or else the plugin if there is one, or else the first of verbs and TCP that works.
    /// [`Route::Direct`](crate::route::Route::Direct) allows no network.
    pub fn net(self, route: crate::route::Route) -> Self {
        self.set(settings::NET.0.name, route)
    }

    /// Seeds the emulator's schedule. The default is `WARPWIRE_SEED`, or that of chaos mode, or 0.
    pub fn seed(self, seed: u64) -> Self {
        self.set(settings::SEED.0.name, seed)
    }

    /// Turns chaos mode on, as `WARPWIRE_CHAOS=<seed>` does. Every operation, to direct peers too,
    /// then goes through the proxy, which delays and reorders all that the contract allows.
    pub fn chaos(self, seed: u64) -> Self {
        // A lone `0` would mean off.
        self.set(settings::CHAOS.0.name, if seed == 0 { "00".to_owned() } else { seed.to_string() })
    }

    /// Turns the race checker on, as `WARPWIRE_CHECK=1` does. Kernels then run on the emulator, and one that races by
    /// the contract's rules fails with [`Kernel`](warpwire_bootstrap::ErrorKind::Kernel), whatever its route.
    pub fn check_races(self) -> Self {
        self.set(settings::CHECK.0.name, 1)
    }

    /// Sets how many proxy threads serve a rank's contexts. The default is `WARPWIRE_PROXY_THREADS`, or 1.
    pub fn proxy_threads(self, threads: usize) -> Self {
        self.set(settings::PROXY_THREADS.0.name, threads)
    }

    /// Sets the network interfaces to use, best first, like `NCCL_SOCKET_IFNAME`. `list` has the form of
    /// `WARPWIRE_INTERFACES`, such as `ib0,eth*,10.0.0.0/8,^docker*`.
    pub fn interfaces(self, list: &str) -> Self {
        self.set(settings::INTERFACES.0.name, list)
    }

    /// Carries the traffic between hosts over `transport`, in place of any `WARPWIRE_PLUGIN`. It has the role of
    /// `NCCL_NET_PLUGIN`, with another interface.
    pub fn plugin(mut self, transport: impl Transport) -> Self {
        self.network.plugin = Some(Plugin::Streams(Arc::new(transport)));
        self
    }

    /// Does the same for a `transport` that writes and reads registered memory in place.
    pub fn one_sided_plugin(mut self, transport: impl OneSidedTransport) -> Self {
        self.network.plugin = Some(Plugin::OneSided(Arc::new(transport)));
        self
    }

    /// Overrides the setting called `name`, such as `WARPWIRE_TCP_SOCKETS`. An empty value restores
    /// the default. A wrong name or value is an error at connect.
    pub fn set(mut self, name: &str, value: impl Display) -> Self {
        self.given.set(name, value);
        self
    }

    /// Returns the settings that connecting now would use: the builder's, and the environment's for the rest.
    pub fn settings(&self) -> Settings {
        self.given.over_env()
    }

    /// Collective: connects this process as the rank of `job`, like `ncclCommInitRankConfig`. The ranks meet over TCP
    /// at rank 0's address.
    ///
    /// # Errors
    /// Returns the [errors of connecting](Builder#errors).
    pub fn join(&self, job: &Job) -> Result<Communicator> {
        self.finish(|timeout| bootstrap::connect(job, timeout))
    }

    /// Collective: connects to the other ranks of `rendezvous`, which carries the bootstrap's messages. It takes the
    /// place of broadcasting an `ncclUniqueId` and calling `ncclCommInitRank`.
    ///
    /// # Errors
    /// Returns the [errors of connecting](Builder#errors), and those of `rendezvous`.
    pub fn connect(&self, rendezvous: &mut dyn Rendezvous) -> Result<Communicator> {
        let addresses = || crate::network_config::own_addresses(&self.settings());
        self.finish(|timeout| bootstrap::connect_through(rendezvous, addresses, timeout))
    }

    /// Connects `ranks` ranks as threads of this process, like `ncclCommInitAll`, calls `rank` on each, and returns
    /// their results in rank order.
    ///
    /// # Errors
    /// Returns the [errors of connecting](Builder#errors), or the error of the first rank to fail, which aborts the
    /// others.
    ///
    /// # Panics
    /// If the first rank to fail panics, that aborts the others too, and the panic is passed on.
    pub fn run_threads<T, E>(
        &self,
        ranks: usize,
        rank: impl Fn(&Communicator) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E>
    where
        T: Send,
        E: From<Error> + Display + Send,
    {
        check_place(0, ranks)?;
        if let Err(refusal) = crate::topology::lanes::lanes_for(ranks, 0)
            && matches!(founding::device_kind(&self.settings()), Ok(DeviceKind::Cpu))
        {
            return Err(refusal.into());
        }
        limits::make_room(ranks * DESCRIPTORS_PER_THREAD, format_args!("its {ranks} ranks"))?;
        let (table, failures) = (Threads::new(ranks), AtomicUsize::new(0));
        let run = |index| {
            let comm = self.connect(&mut table.for_rank(index));
            let outcome =
                catch_unwind(AssertUnwindSafe(|| rank(comm.as_ref().map_err(Error::clone)?)));
            let reason = match &outcome {
                Ok(Ok(_)) => return (None, outcome),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "it panicked".to_owned(),
            };
            // A kernel's fault reaches the peers before its own host, so being first is not enough.
            let secondary = match &comm {
                Ok(comm) => comm.0.control.blamed_a_peer(),
                Err(error) => error.kind() == warpwire_bootstrap::ErrorKind::PeerFailed,
            };
            let order = (secondary, outcome.is_ok(), failures.fetch_add(1, Ordering::Relaxed));
            comm.iter().for_each(|comm| comm.abort(&reason));
            (Some(order), outcome)
        };
        let mut outcomes = std::thread::scope(|scope| {
            let spawn = |index| {
                let thread = std::thread::Builder::new().name(format!("rank-{index}"));
                thread.spawn_scoped(scope, move || run(index)).cannot("start a rank's thread")
            };
            let threads: Result<Vec<_>> = (0..ranks).map(spawn).collect();
            let threads = threads.inspect_err(|_| table.abandon())?;
            Ok::<_, Error>(
                threads
                    .into_iter()
                    .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
                    .collect::<Vec<_>>(),
            )
        })?;
        outcomes.sort_by_key(|(failure, _)| (failure.is_none(), *failure));
        outcomes
            .into_iter()
            .map(|(_, outcome)| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    }

    /// Connects and calls `rank`, with or without a launcher, and returns the results of this process's ranks. Under
    /// a launcher, it joins [`Job::from_env`] as one rank, like `nvshmem_init`. Otherwise it runs `ranks` threads, as
    /// [`run_threads`](Self::run_threads) does.
    ///
    /// # Errors
    /// `Invalid` if the launcher's variables are wrong, the [errors of connecting](Builder#errors), or the error of
    /// `rank`, which aborts the other ranks.
    pub fn run<T, E>(
        &self,
        ranks: usize,
        rank: impl Fn(&Communicator) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E>
    where
        T: Send,
        E: From<Error> + Display + Send,
    {
        let Some(job) = Job::from_env()? else { return self.run_threads(ranks, rank) };
        let comm = self.join(&job)?;
        Ok(vec![rank(&comm).inspect_err(|error| comm.abort(&error.to_string()))?])
    }

    pub(super) fn config(&self) -> RankConfig {
        RankConfig {
            settings: self.settings(),
            timeout_argument: self.timeout_argument.clone(),
            network: self.network.clone(),
            gpu: self.gpu,
            parent: None,
            share: None,
            patience: None,
        }
    }

    fn finish(&self, link: impl FnOnce(Duration) -> Result<Link>) -> Result<Communicator> {
        let config = self.config();
        let _watchdog = crate::watchdog::Lease::new()?;
        let deadline = config.deadline()?;
        let link = link(deadline.span).map_err(|cause| deadline.advise(cause))?;
        config.found(link, None)
    }
}

/// Makes timeout errors advise raising `argument`, which is what a layer above, such as Python, calls the timeout.
pub fn timeout_argument(builder: Builder, argument: &str) -> Builder {
    Builder { timeout_argument: Some(argument.to_owned()), ..builder }
}

/// Returns the GPU that CUDA's runtime would use on this thread, as `cudaGetDevice` does, or `None` if `builder`
/// would connect on the emulator.
pub fn current_gpu(builder: &Builder) -> Result<Option<usize>> {
    match founding::device_kind(&builder.settings())? {
        DeviceKind::Cpu => Ok(None),
        DeviceKind::Cuda => crate::cuda::current_ordinal().map(Some),
    }
}
