//! Runs a job over each way that ranks can reach each other.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::LazyLock;

use warpwire::{Builder, Result, Route as Net};

use crate::common::{Rank, Setup, on_gpu, say_skipped};

/// A way to connect a job's ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Route {
    Direct,
    /// A host for each rank.
    Tcp,
    /// Two hosts.
    Mixed,
    /// One host, where everything goes through the proxy all the same.
    Chaos,
    /// Two hosts, and two proxy threads.
    ChaosMixed,
    /// The emulator stages its transfers, as a GPU always does.
    TcpStaged,
    ChaosStaged,
    /// A host for each rank, and the example plugin.
    Plugin,
    /// A host for each rank, on software NICs whose reads land late.
    GdakiSoft,
    /// Two hosts on software InfiniBand that reorders what it may. The CPU rings the doorbells.
    GdakiSoftMixed,
    /// A host for each rank, with software NICs.
    VerbsSoft,
    /// As where a NIC cannot reach the GPU. Writes pass each other.
    VerbsSoftStaged,
    /// Two hosts, and two proxy threads.
    VerbsSoftChaos,
    /// A host for each rank, whose large puts take two ports.
    VerbsSoftStriped,
    /// Two hosts, on rails that are not routed to each other.
    VerbsSoftRails,
    /// Two hosts, and two proxy threads, which connect when they are first used.
    TcpOnUse,
    /// The same on software NICs with two ports each; and staged.
    VerbsSoftOnUse,
    VerbsSoftStagedOnUse,
    /// One host, whose ranks use no atomics on each other's memory.
    NoAtomics,
    /// Two such hosts, on software NICs.
    NoAtomicsMixed,
    /// One host, whose ranks cannot map each other's memory.
    Shm,
    /// A host for each rank, whose writes pass each other on two ports.
    VerbsSoftOutOfOrder,
    /// A host for each rank, on libfabric's `tcp`.
    Fabric,
    /// Two hosts on its `shm`, with two rails and two proxy threads.
    FabricShm,
    /// Two hosts on `tcp`, where every write is delayed.
    FabricChaos,
    /// The same on `shm`, staged as for a GPU that the NIC cannot reach.
    FabricShmChaos,
    /// A host for each rank, and the one-sided example plugin.
    OneSided,
    /// Two hosts, where it claims no order, and the emulator stages what a GPU would.
    OneSidedUnordered,
    /// The plain, staged and chaotic ones on an RDMA device.
    Verbs,
    VerbsStaged,
    VerbsChaos,
    /// A host for each rank, on a ConnectX.
    Gdaki,
}

const NAMES: [(Route, &str); 32] = [
    (Route::Direct, "direct"),
    (Route::Tcp, "tcp"),
    (Route::Mixed, "mixed"),
    (Route::Chaos, "chaos"),
    (Route::ChaosMixed, "chaos-mixed"),
    (Route::TcpStaged, "tcp-staged"),
    (Route::ChaosStaged, "chaos-staged"),
    (Route::Plugin, "plugin"),
    (Route::GdakiSoft, "gdaki-soft"),
    (Route::GdakiSoftMixed, "gdaki-soft-mixed"),
    (Route::VerbsSoft, "verbs-soft"),
    (Route::VerbsSoftStaged, "verbs-soft-staged"),
    (Route::VerbsSoftChaos, "verbs-soft-chaos"),
    (Route::VerbsSoftStriped, "verbs-soft-striped"),
    (Route::VerbsSoftRails, "verbs-soft-rails"),
    (Route::TcpOnUse, "tcp-on-use"),
    (Route::VerbsSoftOnUse, "verbs-soft-on-use"),
    (Route::VerbsSoftStagedOnUse, "verbs-soft-staged-on-use"),
    (Route::NoAtomics, "no-atomics"),
    (Route::NoAtomicsMixed, "no-atomics-mixed"),
    (Route::Shm, "shm"),
    (Route::VerbsSoftOutOfOrder, "verbs-soft-out-of-order"),
    (Route::Fabric, "fabric"),
    (Route::FabricShm, "fabric-shm"),
    (Route::FabricChaos, "fabric-chaos"),
    (Route::FabricShmChaos, "fabric-shm-chaos"),
    (Route::OneSided, "one-sided"),
    (Route::OneSidedUnordered, "one-sided-unordered"),
    (Route::Verbs, "verbs"),
    (Route::VerbsStaged, "verbs-staged"),
    (Route::VerbsChaos, "verbs-chaos"),
    (Route::Gdaki, "gdaki"),
];

/// What `WARPWIRE_TEST_ROUTES` names, if it is set.
static NAMED: LazyLock<Option<Vec<Route>>> = LazyLock::new(|| {
    let parse = |word: &str| match NAMES.iter().find(|(_, name)| *name == word.trim()) {
        Some(&(route, _)) => route,
        None => panic!("WARPWIRE_TEST_ROUTES has `{word}`; there are {:?}", NAMES.map(|one| one.1)),
    };
    let list = std::env::var("WARPWIRE_TEST_ROUTES").ok().filter(|list| !list.is_empty())?;
    Some(list.split(',').map(parse).collect())
});

impl Route {
    fn name(self) -> &'static str {
        NAMES[self as usize].1
    }

    /// These run only when they are named, as `scripts/test rdma`, `fabric` and `nic` do.
    fn is_extra(self) -> bool {
        self > Self::VerbsSoft
    }

    /// Between them, these have each transport but the plugin, staging, chaos, and hosts of one rank
    /// and of several. The others combine the same things in other ways.
    fn is_main(self) -> bool {
        matches!(self, Self::Direct | Self::Mixed | Self::ChaosMixed | Self::TcpStaged)
            || matches!(self, Self::GdakiSoft | Self::VerbsSoft)
    }

    fn is_selected(self) -> bool {
        NAMED.as_ref().map_or(!self.is_extra(), |named| named.contains(&self))
    }

    /// The simplest route that connects a job of `ranks` in the same way.
    fn folded(self, ranks: usize) -> Self {
        match self {
            Self::ChaosMixed if ranks == 1 => Self::Chaos,
            Self::Chaos | Self::VerbsSoftChaos | Self::VerbsChaos => self,
            Self::FabricChaos | Self::FabricShmChaos => self,
            Self::ChaosStaged => {
                if on_gpu() {
                    Self::Chaos
                } else {
                    self
                }
            }
            _ if ranks == 1 => Self::Direct,
            Self::Mixed if ranks == 2 => Self::Tcp,
            Self::TcpStaged if on_gpu() => Self::Tcp,
            route => route,
        }
    }

    /// The ranks of each direct team.
    pub(crate) fn hosts(self, ranks: usize) -> Vec<Range<usize>> {
        let each = match self {
            Self::Direct | Self::Chaos | Self::ChaosStaged | Self::NoAtomics => ranks,
            Self::NoAtomicsMixed | Self::VerbsSoftOnUse | Self::VerbsSoftStagedOnUse => {
                ranks.div_ceil(2)
            }
            Self::Mixed | Self::ChaosMixed | Self::GdakiSoftMixed => ranks.div_ceil(2),
            Self::Tcp | Self::TcpStaged | Self::Plugin | Self::GdakiSoft | Self::Gdaki => 1,
            Self::VerbsSoftStriped
            | Self::VerbsSoftOutOfOrder
            | Self::Shm
            | Self::Fabric
            | Self::OneSided => 1,
            Self::FabricShm
            | Self::FabricChaos
            | Self::FabricShmChaos
            | Self::OneSidedUnordered => ranks.div_ceil(2),
            Self::VerbsSoftChaos | Self::VerbsChaos | Self::VerbsSoftRails | Self::TcpOnUse => {
                ranks.div_ceil(2)
            }
            Self::VerbsSoft | Self::VerbsSoftStaged | Self::Verbs | Self::VerbsStaged => 1,
        };
        (0..ranks).step_by(each).map(|first| first..ranks.min(first + each)).collect()
    }

    pub(crate) fn configure(self, job: Builder, ranks: usize) -> Builder {
        match self {
            Self::Direct => job,
            Self::Tcp => job.hosts(ranks),
            Self::Mixed => job.hosts(2),
            Self::Chaos => job.chaos(1),
            Self::ChaosMixed => job.hosts(2).chaos(2).proxy_threads(2),
            Self::TcpStaged => job.hosts(ranks).set("WARPWIRE_STAGING", "always"),
            Self::ChaosStaged => job.chaos(3).set("WARPWIRE_STAGING", "always"),
            Self::Plugin => job.hosts(ranks).set("WARPWIRE_PLUGIN", &*crate::plugin::LIBRARY),
            Self::GdakiSoft => {
                job.hosts(ranks).net(Net::GdakiSoft).set("WARPWIRE_SOFTNIC", "late-reads")
            }
            Self::GdakiSoftMixed => {
                let job = job.hosts(2).net(Net::GdakiSoft).set("WARPWIRE_NICS", "softnic1");
                let job = job.set("WARPWIRE_DOORBELL", "cpu");
                job.set("WARPWIRE_SOFTNIC", "reorder,adaptive-routing,no-dmabuf")
            }
            Self::VerbsSoft => Self::Tcp.configure(job, ranks).net(Net::VerbsSoft),
            Self::VerbsSoftStaged => {
                let job = Self::TcpStaged.configure(job, ranks).net(Net::VerbsSoft);
                job.set("WARPWIRE_SOFTNIC", "adaptive-routing")
            }
            Self::VerbsSoftChaos => {
                Self::ChaosMixed.folded(ranks).configure(job, ranks).net(Net::VerbsSoft)
            }
            Self::VerbsSoftStriped => {
                let job = Self::VerbsSoft.configure(job, ranks).set("WARPWIRE_PORTS", 2);
                job.set("WARPWIRE_SOFTNIC", "ports=2,reorder")
            }
            Self::VerbsSoftRails => {
                job.hosts(2).net(Net::VerbsSoft).set("WARPWIRE_SOFTNIC", "ports=3,rails")
            }
            Self::TcpOnUse => job.hosts(2).proxy_threads(2).set("WARPWIRE_CONNECT", "on-use"),
            Self::VerbsSoftOnUse => {
                let job = Self::TcpOnUse
                    .configure(job, ranks)
                    .net(Net::VerbsSoft)
                    .set("WARPWIRE_PORTS", 2);
                job.set("WARPWIRE_SOFTNIC", "ports=2,reorder")
            }
            Self::VerbsSoftStagedOnUse => {
                Self::VerbsSoftOnUse.configure(job, ranks).set("WARPWIRE_STAGING", "always")
            }
            Self::NoAtomics => job.set("WARPWIRE_PEER_ACCESS", "no-atomics"),
            Self::NoAtomicsMixed => {
                Self::NoAtomics.configure(job, ranks).hosts(2).net(Net::VerbsSoft)
            }
            Self::Shm => job.set("WARPWIRE_PEER_ACCESS", "none"),
            Self::VerbsSoftOutOfOrder => Self::VerbsSoftStriped
                .configure(job, ranks)
                .set("WARPWIRE_SOFTNIC", "ports=2,reorder,out-of-order"),
            Self::Fabric => fabric(job, "tcp").hosts(ranks),
            Self::FabricShm => {
                fabric(job, "shm").hosts(2).proxy_threads(2).set("WARPWIRE_PORTS", 2)
            }
            Self::FabricChaos => fabric(job, "tcp").hosts(ranks.min(2)).chaos(5),
            Self::FabricShmChaos => {
                fabric(job, "shm").hosts(ranks.min(2)).chaos(6).set("WARPWIRE_STAGING", "always")
            }
            Self::OneSided => job.hosts(ranks).set("WARPWIRE_PLUGIN", &*crate::plugin::ONE_SIDED),
            Self::OneSidedUnordered => {
                let job = Self::OneSided.configure(job, 2).set("WARPWIRE_STAGING", "gpu");
                job.set("WARPWIRE_PLUGIN_OPTIONS", "unordered")
            }
            Self::Gdaki => job.hosts(ranks).net(Net::Gdaki),
            Self::Verbs => Self::Tcp.configure(job, ranks).net(Net::Verbs),
            Self::VerbsStaged => Self::TcpStaged.configure(job, ranks).net(Net::Verbs),
            Self::VerbsChaos => {
                Self::ChaosMixed.folded(ranks).configure(job, ranks).net(Net::Verbs)
            }
        }
    }
}

pub(crate) fn fabric(job: Builder, provider: &str) -> Builder {
    job.net(Net::Fabric).set("WARPWIRE_FABRIC_PROVIDER", provider)
}

/// Names the route in the output of a test that fails, whichever thread panicked and with what.
struct Witness(Route);

impl Drop for Witness {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("this failed over WARPWIRE_TEST_ROUTES={}", self.0.name());
        }
    }
}

/// A [`Setup`] for each of several routes.
pub(crate) struct Routes {
    setup: Setup,
    routes: Vec<Route>,
}

impl Routes {
    pub(crate) fn all(setup: Setup) -> Self {
        Self { setup, routes: NAMES.map(|(route, _)| route).into() }
    }

    /// On the emulator, only the main routes, unless `WARPWIRE_TEST_ROUTES` names others.
    pub(crate) fn main(mut self) -> Self {
        self.routes.retain(|route| route.is_main() || NAMED.is_some() || on_gpu());
        self
    }

    pub(crate) fn only(self, routes: &[Route]) -> Self {
        Self { routes: routes.into(), ..self }
    }

    /// No other job runs meanwhile.
    pub(crate) fn alone(self) -> Self {
        Self { setup: self.setup.alone(), ..self }
    }

    /// Calls `test` for each route that makes a different job of `ranks`.
    #[track_caller]
    pub(crate) fn each(&self, ranks: usize, mut test: impl FnMut(Route, Setup)) {
        let selected = self.routes.iter().filter(|route| route.is_selected());
        let mut routes: Vec<_> = selected.map(|route| route.folded(ranks)).collect();
        routes.sort_unstable();
        routes.dedup();
        if routes.is_empty() {
            say_skipped("a route that WARPWIRE_TEST_ROUTES leaves out");
        }
        for route in routes {
            let _witness = Witness(route);
            test(route, self.setup.clone().with(|job| route.configure(job, ranks)));
        }
    }

    /// The ranks' results, which all routes must agree on.
    #[track_caller]
    pub(crate) fn run<T: Send + PartialEq + Debug>(
        &self,
        ranks: usize,
        body: impl Fn(&Rank) -> Result<T> + Sync,
    ) -> Vec<T> {
        let mut agreed = None;
        self.each(ranks, |_, setup| {
            let results = setup.run(ranks, &body);
            match &agreed {
                Some(earlier) => assert_eq!(&results, earlier, "the routes disagree"),
                None => agreed = Some(results),
            }
        });
        agreed.unwrap_or_default()
    }
}
