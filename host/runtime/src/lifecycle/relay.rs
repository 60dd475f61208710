//! Connects the [`Relay`] of a large job.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use warpwire_bootstrap::{self as bootstrap, OrCannot, Result, limits};
use warpwire_proxy::transport::tcp::{self, Greeting, Interface, Listeners};
use warpwire_task::clock::Instant;

use crate::collective::CollectiveCall;
use crate::control::Control;
use crate::relay::Relay;

/// Up to this many ranks, rank 0 is quicker.
const SMALL_JOB: usize = 32;
/// For all of a rank's calls together, and for each later wait. A firewall that drops the calls costs the job this long.
const PATIENCE: Duration = Duration::from_secs(5);
/// The relay is opened only if the limit has room for this many times its descriptors, since the route needs some too.
const AMPLE: usize = 4;

/// Collective: gives all ranks a relay, or none. A rank listens where its recovery listener will.
pub(super) fn open(
    call: &mut CollectiveCall<'_>,
    Control { link, deadline, .. }: &Control,
) -> Result<Option<Relay>> {
    let (me, size, patience) = (link.rank, link.size, PATIENCE.min(deadline.span / 3));
    if size <= SMALL_JOB {
        return Ok(None);
    }
    let (machines, distances) = (call.gather(bootstrap::machine_id())?, Relay::distances(size));
    let nonce = call.gather((me == 0).then(bootstrap::random_token).transpose())?[0];
    let key = link.derive_key(nonce.ok_or("rank 0 offers no nonce").cannot("connect")?);
    let here = machines.iter().filter(|machine| **machine == machines[me]).count();
    let listen = || {
        // The machine's ranks may all be threads of this process.
        limits::make_room(AMPLE * here * (2 * distances.clone().count() + 1), "the relay")
            .map_err(io::Error::other)?;
        let (own, address) = link.listening_address(here == size);
        let listeners =
            Listeners::open(&[Interface { name: "the way to rank 0".into(), address }])?;
        Ok::<_, io::Error>((SocketAddr::new(own, listeners.addresses()?[0].port()), listeners))
    };
    let (listening, above) = (listen(), distances.clone().map(|distance| (me + distance) % size));
    let offers =
        listening.iter().flat_map(|(address, _)| above.clone().map(|rank| (rank, *address)));
    let addresses = call.deal(Ok(offers.collect()))?;

    // No engine has this number.
    let greeting = |from: usize, to: usize| Greeting {
        from: from as u32,
        to: to as u32,
        engine: u32::MAX,
        substream: 0,
    };
    let expected = HashSet::from_iter(above.clone().map(|rank| greeting(rank, me)));
    let (stop, due) = (AtomicBool::new(false), Instant::now() + patience);
    let dial = |distance| {
        let rank = (me + size - distance) % size;
        let address = *addresses.get(&rank).ok_or(io::ErrorKind::NotFound)?;
        let address =
            if machines[rank] == machines[me] { address } else { link.as_seen_from_here(address) };
        tcp::dial(&[address], greeting(me, rank), &key, due.remaining())
    };
    let (dialled, met, accepted) = std::thread::scope(|scope| {
        let accept =
            || listening.and_then(|(_, listeners)| listeners.accept(expected, &key, &stop));
        let acceptor = std::thread::Builder::new().spawn_scoped(scope, accept);
        let (dialled, met) =
            (distances.map(dial).collect::<io::Result<Vec<_>>>(), call.all_ok(Ok(())));
        stop.store(true, Ordering::Relaxed);
        (
            dialled,
            met,
            acceptor.and_then(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            }),
        )
    });
    met?;
    let relay = accepted.and_then(|mut accepted| {
        let pair = |(below, rank)| {
            let at = accepted.iter().position(|(theirs, _)| *theirs == greeting(rank, me));
            Ok([below, accepted.swap_remove(at.ok_or(io::ErrorKind::NotConnected)?).1])
        };
        Relay::new(dialled?.into_iter().zip(above).map(pair).collect::<io::Result<_>>()?, patience)
    });
    let relay = relay
        .inspect_err(|cause| tracing::info!(%cause, "the ranks' addresses pass through rank 0"));
    let has_failed = call.gather(Ok(relay.is_ok()))?.contains(&false);
    Ok(relay.ok().filter(|_| !has_failed))
}
