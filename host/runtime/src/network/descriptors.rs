//! How many file descriptors a route takes, so that too many are refused before any is opened.

use warpwire_bootstrap::{Result, limits};

use super::NetworkConfig;
use crate::rank::Rank;
use crate::route::Route;

/// Checks, and if need be raises, the limit on descriptors for all ranks of this process, before any of them
/// connects.
pub(crate) fn make_room(rank: &Rank, net_config: &NetworkConfig, route: Route) -> Result<()> {
    let (size, teams) = (rank.control.link.size, &rank.topology.teams_in_process);
    let peers = teams.iter().map(|direct| match rank.topology.senders {
        // A rank's connection to itself has two ends.
        _ if net_config.for_all() => size + 1,
        0 => size - direct,
        _ => size - 1,
    });
    let peers: usize = peers.sum();
    let sockets = match route {
        Route::Tcp | Route::Shm => net_config.threads * net_config.substreams,
        Route::Verbs | Route::VerbsSoft => net_config.threads,
        // A plugin's channels need not be descriptors.
        Route::Direct | Route::Gdaki | Route::GdakiSoft | Route::Plugin | Route::Fabric => 0,
    };
    // Each proxy thread needs one descriptor to poll its sockets, and another to be woken.
    let own = teams.len() * 2 * sockets;
    let each = sockets + if route.is_soft() { 2 } else { 0 };
    let fewer = match route {
        Route::Tcp | Route::Shm => " (WARPWIRE_TCP_SOCKETS times WARPWIRE_PROXY_THREADS)",
        _ => "",
    };
    let ranks = teams.len();
    let purpose = format_args!("the network peers of its {ranks} rank(s), at {each} each{fewer}");
    let for_all = limits::make_room(own + peers * each, purpose);
    if !net_config.connects_on_use(route, size) {
        return for_all;
    }
    // The limit has been raised as far as all peers would need. It has to do only for those of the preflight.
    let peers = ranks * (rank.topology.rail.len() - 1);
    limits::make_room(own + 2 * ranks * net_config.threads + peers * each, purpose)
}
