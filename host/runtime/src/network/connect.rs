//! Connects a rank to its network peers. It dials the ranks up to its own number, and accepts the rest.

use std::collections::HashSet;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use serde::de::DeserializeOwned;
use warpwire_bootstrap as bootstrap;
use warpwire_bootstrap::{OrCannot, Result, Token};
use warpwire_proxy::transport::tcp::{self, Greeting, Listeners};
use warpwire_rdma::explained;

use super::NetworkConfig;
use crate::collective::CollectiveCall;
use crate::control::Control;
use crate::topology::Topology;

/// One proxy engine's connections, each as its peer, its substream and its socket.
pub(super) type Sockets<S = TcpStream> = Vec<(usize, usize, S)>;

pub(super) fn sockets(
    call: &mut CollectiveCall<'_>,
    control: &Control,
    topology: &Topology,
    net_config: &NetworkConfig,
    peers: &[usize],
) -> Result<Vec<Sockets>> {
    let me = control.link.rank;
    let same_machine = |peer: usize| topology.places[peer].machine == topology.places[me].machine;
    let listen = || {
        let one_machine = (0..control.link.size).all(same_machine);
        let listeners =
            Listeners::open(&net_config.interfaces.choose(&tcp::interfaces()?, one_machine)?)?;
        Ok::<_, io::Error>((listeners.addresses()?, listeners))
    };
    let (addresses, listeners) = call.all_ok(listen().cannot("listen for network peers"))?;
    let dial = |peer, addresses: &mut Vec<SocketAddr>, greeting, key: &_| {
        addresses.retain(|address| same_machine(peer) || !address.ip().is_loopback());
        let socket = tcp::dial(addresses, greeting, key, control.deadline.span)?;
        *addresses = vec![socket.peer_addr()?];
        Ok(socket)
    };
    let accept = |expected, key: &_, stop: &_| listeners.accept(expected, key, stop);
    all_peers(call, (control, net_config, peers), addresses, dial, accept)
}

/// Collective: connects each engine's substreams to all `peers`. This rank listens at `address`. `dial` may narrow a
/// peer's address down to the one that worked, for the next connection.
pub(super) fn all_peers<A: Serialize + DeserializeOwned, S: Send>(
    call: &mut CollectiveCall<'_>,
    (control, net_config, peers): (&Control, &NetworkConfig, &[usize]),
    address: A,
    dial: impl Fn(usize, &mut A, Greeting, &[u8; 32]) -> io::Result<S>,
    accept: impl FnOnce(HashSet<Greeting>, &[u8; 32], &AtomicBool) -> io::Result<Vec<(Greeting, S)>>
    + Send,
) -> Result<Vec<Sockets<S>>> {
    let me = control.link.rank;
    let mut offers: Vec<(A, Token)> =
        call.gather(bootstrap::random_token().map(|nonce| (address, nonce)))?;
    let key = control.link.derive_key(offers[0].1);

    let greetings = |from: usize, to: usize| {
        let each = (0..net_config.threads as u32).flat_map(|engine| {
            (0..net_config.substreams as u32).map(move |substream| (engine, substream))
        });
        each.map(move |(engine, substream)| Greeting {
            from: from as u32,
            to: to as u32,
            engine,
            substream,
        })
    };
    let mut dial_all = || {
        let mut dialled = Vec::new();
        // Nearest first, so that the ranks do not all start with rank 0.
        for &peer in peers.iter().rev().filter(|&&peer| peer <= me) {
            for greeting in greetings(me, peer) {
                let due = warpwire_task::clock::Instant::now() + control.deadline.span;
                let socket = dial(peer, &mut offers[peer].0, greeting, &key).map_err(|cause| {
                    match due.remaining().is_zero() {
                        true => explained(format!("{cause}; {}", control.deadline.advice()), cause),
                        false => cause,
                    }
                });
                let socket = socket.cannot(format_args!("connect rank {me} to rank {peer}"))?;
                dialled.push((peer, greeting, socket));
            }
        }
        Ok(dialled)
    };

    let expected =
        peers.iter().filter(|&&peer| peer >= me).flat_map(|&peer| greetings(peer, me)).collect();
    let stop = AtomicBool::new(false);
    let (dialled, accepted) = std::thread::scope(|scope| {
        let acceptor = scope.spawn(|| accept(expected, &key, &stop));
        // Once every rank has dialled, there is nothing left to accept.
        let dialled = call.all_ok(dial_all());
        stop.store(true, Ordering::Relaxed);
        (dialled, acceptor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let accepted = accepted.cannot("accept network peers");
    let dialled = dialled.map_err(|error| accepted.as_ref().err().cloned().unwrap_or(error))?;
    let accepted = call
        .all_ok(accepted)?
        .into_iter()
        .map(|(greeting, socket)| (greeting.from as usize, greeting, socket));

    let mut engines: Vec<Sockets<S>> = (0..net_config.threads).map(|_| Vec::new()).collect();
    for (peer, Greeting { engine, substream, .. }, socket) in dialled.into_iter().chain(accepted) {
        engines[engine as usize].push((peer, substream as usize, socket));
    }
    Ok(engines)
}
