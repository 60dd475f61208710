//! What the layers above need of the runtime's types, beyond what users see of them.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytemuck::Pod;
use warpwire_abi::FaultRecord;
use warpwire_bootstrap::{Link, Result, Token, error};
use warpwire_proxy::Transport;
use warpwire_proxy::transport::verbs::Layout;
use warpwire_rdma::Port;

pub use crate::caller::Caller;
use crate::collective::CollectiveCall;
use crate::communicator::Communicator;
use crate::cuda::streams;
use crate::devcomm::{Block, DevComm};
use crate::hold::Released;
use crate::lifecycle::Builder;
use crate::memory::Buffer;
use crate::network::fabric;
use crate::queue::Grid;
use crate::settings;
use crate::stream::Stream;
use crate::window::Suspendable;
use crate::window::Window;

/// Where a rank is.
pub struct Whereabouts {
    /// The same for the ranks of one host, be that real or pretended.
    pub host: (String, usize),
    /// Its RDMA ports, its own first.
    pub ports: Vec<Port>,
    /// What the others are for.
    pub layout: Layout,
    /// Whether its queue pairs place writes out of order.
    pub out_of_order: bool,
    /// On the fabric route, its NICs.
    pub domains: Vec<String>,
}

/// Returns a secret that the ranks of `comm` have in common, and that reveals none of its keys.
pub fn shared_secret(comm: &Communicator) -> [u8; 32] {
    comm.0.control.link.derive_key(*b"for a rendezvous")
}

/// Returns what `DevComm::has_network` does in a kernel. Direct peers without atomics have one too.
pub fn has_network(comm: &Communicator) -> bool {
    comm.0.network.is_some()
}

/// Returns the provider of libfabric that `auto` would try, if any.
pub fn fabric_provider(builder: &Builder) -> Result<Option<String>> {
    fabric::provider(&builder.settings())
}

/// Returns this rank's.
pub fn whereabouts(comm: &Communicator) -> Whereabouts {
    let place = &comm.0.topology.places[comm.rank()];
    let ports = comm.0.network.as_ref().and_then(|network| network.ports.as_ref());
    Whereabouts {
        host: (place.machine.clone(), place.host),
        ports: ports.iter().flat_map(|ports| &ports.nics).map(|nic| nic.port.clone()).collect(),
        out_of_order: comm.0.network.as_ref().is_some_and(|network| network.reorders()),
        domains: comm.0.network.iter().flat_map(|network| network.domains.clone()).collect(),
        layout: ports.map_or(Layout::Single, |ports| ports.layout.clone()),
    }
}

/// Returns the mailboxes of the other ranks that map this one's memory. They can write to it for as long as those exist,
/// even after this rank has left. It returns `None` if some are on other hosts, whose mailboxes cannot be seen.
pub fn direct_mailboxes(comm: &Communicator) -> Option<Vec<Token>> {
    let topology = &comm.0.topology;
    let others = topology.direct.iter().filter(|&&peer| peer != comm.rank());
    (!topology.is_across_hosts())
        .then(|| others.map(|&peer| topology.places[peer].mailbox).collect())
}

/// Begins a collective call on the host.
pub fn begin<'a>(comm: &'a Communicator, name: &'static str) -> CollectiveCall<'a> {
    comm.0.control.begin(name)
}

/// Begins a collective call on the host, which waits for the other ranks as long as `devcomm`'s kernels would.
pub fn begin_within<'a>(devcomm: &'a DevComm, name: &'static str) -> CollectiveCall<'a> {
    let control = &devcomm.comm.0.control;
    let span = Duration::from_nanos(devcomm.resources.status.timeout_ns.load(Ordering::Relaxed));
    let mut call = control.begin(name);
    call.allow(Some(control.deadline.with_span(span)));
    call
}

/// Returns whether work on `stream` would go into a CUDA graph.
pub fn is_captured(stream: &Stream) -> Result<bool> {
    stream.is_captured()
}

/// Lets `set_up` make windows while a graph is being captured. They are made at once, and not by the graph.
pub fn beside_captures<T>(set_up: impl FnOnce() -> T) -> T {
    streams::BESIDE_CAPTURES.set(true);
    let made = set_up();
    streams::BESIDE_CAPTURES.set(false);
    made
}

/// Collective: waits up to `patience` for all ranks to reach the call `name`.
pub fn await_ranks(comm: &Communicator, name: &'static str, patience: Duration) -> Result<()> {
    let mut call = comm.0.control.begin(name);
    call.allow(Some(comm.0.control.deadline.with_span(patience)));
    call.all_ok(Ok(()))
}

/// Lets the rank's failed kernels exit for as long as the result lives, for a program that knows of the failure.
pub fn release_streams(comm: &Communicator) -> impl Send + use<> {
    Released::all(&comm.0.control)
}

/// Returns the rank's control link. It fails in a forked child.
pub fn link(comm: &Communicator) -> Result<&Link> {
    comm.0.control.link.refuse_child().map(|()| &comm.0.control.link)
}

/// Fails if one of `ranks` has died or left. An abort alone does not count.
pub fn check_present(comm: &Communicator, ranks: &[usize]) -> Result<()> {
    let gone = link(comm)?.first_gone(ranks);
    gone.map_or(Ok(()), |who| Err(error!(PeerFailed, "{}", comm.0.control.describe(&who))))
}

/// Returns whether the inspector is on for this rank.
pub fn is_inspected(comm: &Communicator) -> bool {
    comm.0.inspector.is_some()
}

/// Returns whether any two ranks are in one process.
pub fn ranks_share_a_process(comm: &Communicator) -> bool {
    let places = &comm.0.topology.places;
    HashSet::<_>::from_iter(places.iter().map(|place| place.process)).len() < places.len()
}

/// Returns the lowest rank whose memory this one maps.
pub fn first_direct_rank(comm: &Communicator) -> usize {
    comm.0.topology.direct[0]
}

/// Returns how many ranks are on this rank's machine.
pub fn ranks_on_machine(comm: &Communicator) -> usize {
    comm.0.topology.on_machine
}

/// Returns the value of `WARPWIRE_ALGORITHM`.
pub fn algorithm(comm: &Communicator) -> Result<Option<settings::Algorithm>> {
    Ok(comm.settings().value(&settings::ALGORITHM)?.0)
}

/// Returns whether `WARPWIRE_MOE_DECODE` asks for a hierarchical exchange, unless it is `auto`.
pub fn hierarchical_decode(comm: &Communicator) -> Result<Option<bool>> {
    let exchange = comm.settings().value(&settings::MOE_DECODE)?.0;
    Ok(exchange.map(|exchange| exchange == settings::Exchange::Hierarchical))
}

/// Returns the value of `WARPWIRE_LINKS`.
pub fn links_file(comm: &Communicator) -> Result<Option<PathBuf>> {
    comm.settings().read(&settings::LINKS)
}

/// Returns whether some byte is in both buffers.
pub fn overlap(one: &Buffer<u8>, other: &Buffer<u8>) -> bool {
    let (first, second) = (one.as_ptr().addr(), other.as_ptr().addr());
    first.max(second) < (first + one.len()).min(second + other.len())
}

/// Enqueues a copy of the window's bytes on the direct `peer` into `to`, which is as long.
pub fn copy_from_peer(
    stream: &Stream,
    to: &Buffer<u8>,
    from: &Window<u8>,
    peer: usize,
) -> Result<()> {
    from.check_on(peer)?;
    let theirs = from
        .registration
        .memory
        .of(peer)
        .ok_or_else(|| error!(Invalid, "rank {peer} is not a direct peer"))?;
    let source = Buffer::whole(theirs.clone(), from.bytes().end).slice(from.bytes())?;
    stream.copy_between(to, &source, &from.local())
}

/// Returns how much of this rank's GPU's memory all processes use, or zero on the emulator.
pub fn gpu_bytes_in_use(comm: &Communicator) -> Result<usize> {
    comm.0.device.gpu().map_or(Ok(0), |gpu| gpu.bytes_in_use())
}

/// Returns the device memory that the resource blocks of this rank's devcomms take.
pub fn devcomm_bytes(comm: &Communicator) -> usize {
    let resident =
        Block::all_of(&comm.0).into_iter().filter(|block| block.memory().mapping().is_mapped(0));
    resident.map(|block| block.memory().own.bytes).sum()
}

/// Returns a key that is unique to the devcomm within the process.
pub fn identity(devcomm: &DevComm) -> (u64, Token) {
    (devcomm.resources.status.devcomm, devcomm.comm.0.id)
}

/// Sets the function that describes those faults of `devcomm` that are mismatches between ranks.
pub fn explain_mismatches(devcomm: &DevComm, explain: fn(&FaultRecord) -> Option<String>) {
    devcomm.resources.status.explain.get_or_init(|| explain);
}

/// Sets the timeout of the devcomm's later launches. Their named barriers and bulk loads keep the old one.
pub fn set_timeout(devcomm: &DevComm, timeout: Duration) -> Result<()> {
    let nanoseconds = settings::checked_timeout("the timeout", timeout)?.as_nanos() as u64;
    devcomm.resources.status.timeout_ns.store(nanoseconds, Ordering::Relaxed);
    Ok(())
}

/// Returns the window's number and the slice's offset in bytes, which are the same on every rank.
pub fn place<T: Pod>(window: &Window<T>) -> (u64, usize) {
    (window.registration.number, window.bytes().start)
}

/// Keeps `owner`, which owns the memory that was registered as `window`, wherever the window cannot keep that alive.
pub fn keep_owner(window: &Window<u8>, owner: impl Send + Sync + 'static) {
    crate::memory::plain::keep(&window.registration.memory.own, Box::new(owner));
}

/// Returns the slice's [`place`], if every rank has all of its elements.
pub fn common_place<T: Pod>(window: &Window<T>) -> Option<(u64, usize)> {
    (0..window.comm.size()).all(|rank| window.check_on(rank).is_ok()).then(|| place(window))
}

/// Returns whether the window has a multicast address, which is the same on all ranks.
pub fn has_multimem<T: Pod>(window: &Window<T>) -> bool {
    window.registration.is_bound()
}

/// Gives context 0 of all later devcomms to `transport`. The communicator has a proxy, and no other handle.
pub fn replace_transport(comm: &mut Communicator, transport: impl Transport) -> Result<()> {
    let member = Arc::get_mut(&mut comm.0);
    let found = member.and_then(|member| Some((member.network.as_mut()?, &member.rank)));
    let (network, rank) =
        found.ok_or_else(|| error!(Invalid, "the transport cannot be replaced"))?;
    network.engines.insert(0, network.engine(transport, rank)?);
    Ok(())
}

/// Has a fault of this launch name the user's call, such as `all_reduce`, before it names a source line.
pub fn for_call(name: &'static str, grid: Grid) -> Grid {
    grid.for_call(name)
}
