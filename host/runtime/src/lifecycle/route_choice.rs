//! Finds the network route of a new communicator. A route is taken only once it has moved real bytes
//! on every rank.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use warpwire_bootstrap::{Error, Result, error, reword, warn_once};
use warpwire_kernels::preflight::{THREADS, preflight};

use crate::communicator::{Communicator, Member};
use crate::loading;
use crate::network::{Network, Nics, Registry, descriptors, fabric};
use crate::network_config::NetworkConfig;
use crate::queue::Grid;
use crate::requirements::Requirements;
use crate::route::Route;
use crate::settings::{self, NvlinkReach, SettingSource};
use crate::topology::{self, Wishes};

/// The bounds of the trial's timeout. Within them it is a third of the communicator's, so that the ranks still have
/// time to tell each other how it went.
const TRIAL: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(10));
/// The trial's work grows with the job, so the upper bound is at least this much for each rank.
const TRIAL_PER_RANK: Duration = Duration::from_millis(250);

/// The words that each rank sends in the trial: too many to be inlined in a work request, and by RDMA, more than the longest
/// packet has.
const WORDS: usize = 8;
const RDMA_WORDS: usize = 4096 / 8 + 1;

/// Whether any communicator of this process has needed a network.
static NEEDED: AtomicBool = AtomicBool::new(false);

/// Collective: gives `rank`, which has no network yet, the one that it needs. If the trial fails while direct teams span
/// hosts, it tries again with the network between those; and then likewise for GPUs.
pub(super) fn establish(mut rank: Member, net_config: &NetworkConfig) -> Result<Member> {
    let (registry, mut setbacks) =
        (Registry::new(&rank.control), Vec::<(NvlinkReach, Error)>::new());
    let rank = loop {
        let failed = match choose(rank, net_config, &registry) {
            Ok(rank) => break rank,
            Err(failed) => *failed,
        };
        rank = failed.rank;
        let reach =
            if rank.topology.any_across_hosts() { NvlinkReach::Host } else { NvlinkReach::Gpu };
        setbacks.push((reach, failed.cause));
        if !failed.in_trial
            || !rank.topology.has_links()
            || narrow(&mut rank, net_config, reach).is_err()
        {
            return Err(setbacks.swap_remove(0).1);
        }
    };
    match setbacks.pop().filter(|_| rank.control.link.rank == 0) {
        Some((NvlinkReach::Gpu, cause)) => {
            topology::warn_of_detour(&format!("with peer access, {cause}"))
        }
        Some((_, cause)) => warn_once(format_args!(
            "hosts use the network in place of NVLink, which is many times faster, because {cause}. Check IMEX with \
             `nvidia-imex-ctl -N`, and that /dev/nvidia-caps-imex-channels has a channel"
        )),
        None => {}
    }
    Ok(rank)
}

/// Collective: finds the direct teams again, which may now span no more than `reach`.
fn narrow(
    Member { rank, .. }: &mut Member,
    net_config: &NetworkConfig,
    reach: NvlinkReach,
) -> Result<()> {
    let (mut call, me) = (rank.control.begin("connect"), rank.control.link.rank);
    let (ordinal, share) =
        (rank.device.gpu().map(|gpu| gpu.info.ordinal), Some(rank.topology.share()));
    let wishes = Wishes { kind: rank.device.kind(), ordinal, share, reach, clique: None };
    (_, rank.topology) =
        topology::discover(&mut call, me, rank.topology.places.clone(), wishes, net_config)?;
    rank.device.gpu().map_or(Ok(()), |gpu| {
        loading::at_connect(&mut call, gpu, net_config.routes(), &rank.topology)
    })
}

fn choose(
    mut rank: Member,
    net_config: &NetworkConfig,
    registry: &Arc<Registry>,
) -> Result<Member, Box<Failed>> {
    let last = net_config.net.unwrap_or(Route::Tcp);
    if rank.topology.network_peers.is_empty() {
        if net_config.net.is_some() {
            let ports = Nics::find(&rank, net_config, last).map_err(|cause| unusable(last, &cause));
            let found = rank.control.begin("connect").all_ok(ports);
            if let Err(cause) = found {
                return Err(Box::new(Failed { rank, cause, had_nic: false, in_trial: false }));
            }
            explain_unused(&rank, last);
        }
        return if rank.topology.has_links() {
            put_on_trial(rank, Route::Direct)
        } else {
            Ok(rank)
        };
    }
    NEEDED.store(true, Ordering::Relaxed);
    let untold = if net_config.net.is_none() { candidates(&rank) } else { Vec::new() };
    for route in untold {
        match attempt(rank, net_config, route, registry, true) {
            Ok(rank) => return Ok(rank),
            Err(failed) => {
                explain_fallback(route, &failed);
                rank = failed.rank;
            }
        }
    }
    attempt(rank, net_config, last, registry, false)
}

/// The routes that `auto` tries before TCP, which are the same for all ranks. GDAKI is not among them, since it has never run
/// on a real NIC.
fn candidates(rank: &Member) -> Vec<Route> {
    let topology = &rank.topology;
    let are_apart = topology.direct.len() < topology.places.len()
        && (0..topology.places.len()).any(|peer| !topology.is_on_host(0, peer));
    let candidates = [
        (Route::Fabric, are_apart),
        (Route::Verbs, are_apart),
        (Route::Shm, topology.needs_proxy_within_host),
    ];
    candidates.into_iter().filter_map(|(route, applies)| applies.then_some(route)).collect()
}

/// Warns that the route that was named is unused. That is no error, since one environment serves jobs of every size.
/// A group that is part of a job with a network, such as the ranks of one host, gives no warning.
fn explain_unused(rank: &Member, route: Route) {
    let inherited = rank.settings.source(&settings::NET) != SettingSource::Builder;
    let is_part =
        rank.lineage.config.parent.is_some() || (inherited && NEEDED.load(Ordering::Relaxed));
    if route != Route::Direct && !is_part && rank.control.link.rank == 0 {
        warn_once(format_args!(
            "WARPWIRE_NET names the {route} route, but no peer uses it: all ranks are on one host. \
             To try it here, set WARPWIRE_HOSTS=2 or use `warpwire run --hosts 2`, with several ranks"
        ));
    }
}

/// Logs that `route` is passed over, as a warning if it was expected to work. One machine that simulates several hosts needs no NIC.
fn explain_fallback(route: Route, Failed { rank, cause, had_nic, .. }: &Failed) {
    let given = |source| source != SettingSource::Default;
    let (expected, what) = match route {
        Route::Fabric => (
            fabric::provider(&rank.settings).is_ok_and(|name| name.is_some()),
            "trying verbs and then tcp",
        ),
        _ => (
            *had_nic
                || rank.topology.on_machine < rank.control.link.size
                || given(rank.settings.source(&settings::NICS))
                || given(rank.settings.source(&settings::VERBS_LIBRARY)),
            "falling back to tcp",
        ),
    };
    let text = format!("{what} (WARPWIRE_NET=tcp asks for it), because {cause}");
    match rank.control.link.rank {
        0 if expected => warn_once(text),
        _ => tracing::info!("{text}"),
    }
}

struct Failed {
    /// The rank, with its network removed again.
    rank: Member,
    cause: Error,
    had_nic: bool,
    /// Only then can the direct route be to blame.
    in_trial: bool,
}

/// Collective: connects `route` and runs its trial. While it is `tentative`, a peer that it cannot reach does not
/// count as lost.
fn attempt(
    mut rank: Member,
    net_config: &NetworkConfig,
    route: Route,
    registry: &Arc<Registry>,
    tentative: bool,
) -> Result<Member, Box<Failed>> {
    let ports = Nics::find(&rank, net_config, route);
    let had_nic = ports.is_ok();
    let connect = || {
        let mut call = rank.control.begin("connect");
        let ports = call.all_ok(ports)?;
        call.all_ok(descriptors::make_room(&rank, net_config, route))?;
        Network::connect(
            &mut call,
            &rank,
            net_config.clone(),
            (route, ports),
            registry.clone(),
            tentative,
        )
    };
    match connect() {
        Ok(network) => rank.network = Some(network),
        Err(cause) => {
            return Err(Box::new(Failed {
                rank,
                cause: unusable(route, &cause),
                had_nic,
                in_trial: false,
            }));
        }
    }
    if !rank.network.as_ref().is_some_and(Network::reorders) {
        return put_on_trial(rank, route);
    }
    put_on_trial(rank, route).or_else(|failed| {
        let mut ordered = net_config.clone();
        ordered.may_reorder = false;
        let rank = attempt(failed.rank, &ordered, route, registry, tentative)?;
        if rank.control.link.rank == 0 {
            warn_once(format_args!(
                "each queue pair keeps to one path, which costs bandwidth in a busy network, because with out-of-order ones {}",
                failed.cause
            ));
        }
        Ok(rank)
    })
}

fn put_on_trial(rank: Member, route: Route) -> Result<Member, Box<Failed>> {
    let rank = Arc::new(rank);
    let outcome = trial(&Communicator(rank.clone()));
    let mut rank = Arc::into_inner(rank).expect("the trial keeps no handle");
    if let Err(cause) = outcome {
        let had_nic = rank.network.take().is_some();
        return Err(Box::new(Failed {
            rank,
            cause: unusable(route, &cause),
            had_nic,
            in_trial: true,
        }));
    }
    rank.network.iter().for_each(|network| network.losses.confirm());
    Ok(rank)
}

fn unusable(route: Route, cause: &Error) -> Error {
    reword(cause.clone(), |cause| format!("the {route} route does not work: {cause}"))
}

/// The ranks that a rank's trial involves, itself included: all, unless the route connects on use. Then they are its direct
/// peers and its rail.
fn partners(rank: &Member) -> Vec<u32> {
    let (topology, size) = (&rank.topology, rank.control.link.size);
    let on_use =
        rank.network.as_ref().is_some_and(|it| it.net_config.connects_on_use(it.route, size));
    let is_near = |peer: &usize| {
        [&topology.direct, &topology.rail].iter().any(|team| team.binary_search(peer).is_ok())
    };
    (0..size).filter(|peer| !on_use || is_near(peer)).map(|peer| peer as u32).collect()
}

/// Collective: each rank puts to, signals and gets from each of its partners.
fn trial(comm: &Communicator) -> Result<()> {
    let (me, size, partners) = (comm.rank(), comm.size(), partners(&comm.0));
    let is_rdma = comm
        .0
        .network
        .as_ref()
        .is_some_and(|network| network.ports.is_some() || network.is_one_sided());
    let len = if is_rdma { RDMA_WORDS } else { WORDS };
    let words = |rank: usize| (0..len).map(move |word| !((rank * len + word) as u64) / 3);
    let window = comm.window::<u64>("preflight", (1 + 2 * size) * len)?;
    let (offered, arrived) = (window.slice(..len)?, window.slice(len..)?);
    let filled = comm.stream().and_then(|stream| {
        stream.write(&offered.local(), &words(me).collect::<Vec<_>>())?;
        Ok((stream, comm.buffer_from(&partners)?))
    });
    let deadline = (comm.timeout() / 3).clamp(TRIAL.0, TRIAL.1.max(TRIAL_PER_RANK * size as u32));
    // No rank gets past this before all have filled their part.
    let devcomm = comm.devcomm(Requirements::new().signals(1).queue_depth(64).timeout(deadline))?;
    let outcome = filled.and_then(|(stream, listed)| {
        devcomm.launch(
            &stream,
            Grid::new(1, THREADS).for_call("connect"),
            preflight(&listed, &offered, &arrived),
        )?;
        let seen = stream.read(&arrived.local())?;
        for (what, rows) in ["a put", "a get"].into_iter().zip(seen.chunks(size * len)) {
            let is_wrong = |&&peer: &&u32| {
                !words(peer as usize).eq(rows[peer as usize * len..][..len].iter().copied())
            };
            if let Some(peer) = partners.iter().find(is_wrong) {
                return Err(error!(System, "{what} from rank {peer} brought wrong bytes"));
            }
        }
        Ok(())
    });
    comm.0.control.begin("connect").all_ok(outcome)
}
