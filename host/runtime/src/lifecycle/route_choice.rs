//! Finds the network route of a new communicator. A route is taken only once it has moved real bytes
//! on every rank.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use warpwire_bootstrap::{Error, Result, error, reword, warn_once};
use warpwire_kernels::preflight::{THREADS, WORDS, preflight};

use crate::communicator::{Communicator, Member};
use crate::network::{Network, Registry, descriptors, nic};
use crate::network_config::NetworkConfig;
use crate::queue::Grid;
use crate::requirements::Requirements;
use crate::route::Route;
use crate::settings::{self, SettingSource};

/// The bounds of the trial's timeout. Within them it is a third of the communicator's, so that the ranks still have
/// time to tell each other how it went.
const TRIAL: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(10));
/// The trial's work grows with the job, so the upper bound is at least this much for each rank.
const TRIAL_PER_RANK: Duration = Duration::from_millis(250);

/// Whether any communicator of this process has needed a network.
static NEEDED: AtomicBool = AtomicBool::new(false);

/// Collective: gives `rank`, which has no network yet, the one that it needs.
pub(super) fn establish(mut rank: Member, net_config: &NetworkConfig) -> Result<Member> {
    let apart = rank.topology.direct.len() < rank.control.link.size;
    let last = net_config.net.unwrap_or(Route::Tcp);
    if !apart && !net_config.for_all() {
        if net_config.net.is_some() {
            let nic = nic::open(&rank, last).map_err(|cause| unusable(last, &cause));
            rank.control.begin("connect").all_ok(nic)?;
            explain_unused(&rank, last);
        }
        return Ok(rank);
    }
    NEEDED.store(true, Ordering::Relaxed);
    let registry = Registry::new(&rank.control);
    // GDAKI is not tried unasked, since it has never run on a real NIC.
    if net_config.net.is_none() && apart {
        match attempt(rank, net_config, Route::Verbs, &registry, true) {
            Ok(rank) => return Ok(rank),
            Err(failed) => {
                explain_fallback(&failed);
                rank = failed.rank;
            }
        }
    }
    attempt(rank, net_config, last, &registry, false).map_err(|failed| failed.cause)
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

/// Logs the fallback to TCP, as a warning if a NIC was expected. One machine that simulates several hosts needs none.
fn explain_fallback(Failed { rank, cause, had_nic }: &Failed) {
    let given = |source| source != SettingSource::Default;
    let expected = *had_nic
        || rank.topology.on_machine < rank.control.link.size
        || given(rank.settings.source(&settings::NICS))
        || given(rank.settings.source(&settings::VERBS_LIBRARY));
    let text = format!("falling back to tcp (WARPWIRE_NET=tcp asks for it), because {cause}");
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
    let nic = nic::open(&rank, route);
    let had_nic = nic.is_ok();
    let failed = |rank, cause| Box::new(Failed { rank, cause: unusable(route, &cause), had_nic });
    let connect = || {
        let mut call = rank.control.begin("connect");
        let nic = call.all_ok(nic)?;
        if let Some(nic) = &nic {
            let fabric = if nic.address.ethernet != 0 { "RoCE" } else { "InfiniBand" };
            call.expect("kind of port (see WARPWIRE_NICS)", fabric);
        }
        call.all_ok(descriptors::make_room(&rank, net_config, route))?;
        Network::connect(
            &mut call,
            &rank,
            net_config.clone(),
            (route, nic),
            registry.clone(),
            tentative,
        )
    };
    match connect() {
        Ok(network) => rank.network = Some(network),
        Err(cause) => return Err(failed(rank, cause)),
    }
    let rank = Arc::new(rank);
    let outcome = trial(&Communicator(rank.clone()));
    let mut rank = Arc::into_inner(rank).expect("the trial keeps no handle");
    if let Err(cause) = outcome {
        rank.network = None;
        return Err(failed(rank, cause));
    }
    rank.network.iter().for_each(|network| network.losses.confirm());
    Ok(rank)
}

fn unusable(route: Route, cause: &Error) -> Error {
    reword(cause.clone(), |cause| format!("the {route} route does not work: {cause}"))
}

/// Collective: each rank puts to, signals and gets from every other.
fn trial(comm: &Communicator) -> Result<()> {
    let (me, size) = (comm.rank(), comm.size());
    let words = |rank: usize| (0..WORDS).map(move |word| !((rank * WORDS + word) as u64) / 3);
    let window = comm.window::<u64>("preflight", (1 + 2 * size) * WORDS)?;
    let (offered, arrived) = (window.slice(..WORDS)?, window.slice(WORDS..)?);
    let filled = comm.stream().and_then(|stream| {
        stream.write(&offered.local(), &words(me).collect::<Vec<_>>()).map(|()| stream)
    });
    let deadline = (comm.timeout() / 3).clamp(TRIAL.0, TRIAL.1.max(TRIAL_PER_RANK * size as u32));
    // No rank gets past this before all have filled their part.
    let devcomm = comm.devcomm(Requirements::new().signals(1).queue_depth(64).timeout(deadline))?;
    let outcome = filled.and_then(|stream| {
        devcomm.launch(
            &stream,
            Grid::new(1, THREADS).for_call("connect"),
            preflight(&offered, &arrived),
        )?;
        let (seen, due) = (stream.read(&arrived.local())?, (0..size).flat_map(words).cycle());
        match seen.into_iter().zip(due).position(|(seen, due)| seen != due) {
            None => Ok(()),
            Some(at) => {
                let what = if at < size * WORDS { "a put" } else { "a get" };
                Err(error!(System, "{what} from rank {} brought wrong bytes", at / WORDS % size))
            }
        }
    });
    comm.0.control.begin("connect").all_ok(outcome)
}
