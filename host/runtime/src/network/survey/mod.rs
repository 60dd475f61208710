//! Finds out what the RDMA fabric can do, and so how the ranks use their ports.
//!
//! Each rank tests a few paths: to a peer on its own rail, to one on another, and from its second port. Ports of the same
//! name are taken to be on one rail, as they are where all machines are built alike.

mod probes;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use warpwire_bootstrap::{OrCannot, Result, error, warn_once};
use warpwire_proxy::transport::verbs::{Layout, MAX_PORTS, Ports};
use warpwire_rdma::sys::{IBV_MTU_1024, IBV_MTU_4096};
use warpwire_rdma::{Address, Nic};

use self::probes::{Path, Prober};
use super::nic::LocalPorts;
use super::verbs::reach_windows;
use crate::collective::CollectiveCall;
use crate::rank::Rank;
use crate::route::Route;
use crate::settings::{self, PortCount};

/// The exponents of the acknowledgement's timeout: 67 ms for the first test, and half a second for what has failed that.
const QUICK: u8 = 14;
const PATIENT: u8 = 17;
/// Packets of this size fit in any Ethernet frame.
const LEAST_MTU: u8 = IBV_MTU_1024 as u8;

/// The ports of all ranks, by rank and then by port.
struct Directory {
    names: Vec<Vec<String>>,
    addresses: Vec<Vec<Address>>,
}

impl Directory {
    /// Collective.
    fn gather(call: &mut CollectiveCall<'_>, nics: &[Arc<Nic>]) -> Result<Self> {
        let describe =
            |nic: &Arc<Nic>| (nic.to_string(), bytemuck::bytes_of(&nic.address).to_vec());
        let (mut names, mut addresses) = (Vec::new(), Vec::new());
        for ports in call.gather_distinct(Ok(Vec::from_iter(nics.iter().map(describe))))? {
            let read = ports.iter().map(|(_, bytes)| bytemuck::try_pod_read_unaligned(bytes));
            addresses.push(read.collect::<Result<_, _>>().cannot("read a rank's address")?);
            names.push(ports.into_iter().map(|(name, _)| name).collect());
        }
        Ok(Self { names, addresses })
    }

    fn rail(&self, rank: usize) -> &str {
        &self.names[rank][0]
    }

    /// The paths that `me` tests, at the MTU that their ends agree on.
    fn paths(&self, me: usize, peers: &[usize], with_second: bool) -> Vec<Path> {
        let (before, after) = peers.split_at(peers.partition_point(|&peer| peer <= me));
        let next = |alike| {
            let mut others = after.iter().chain(before).copied().filter(|&peer| peer != me);
            others.find(|&peer| (self.rail(peer) == self.rail(me)) == alike)
        };
        let partners = Vec::from_iter([true, false].into_iter().filter_map(next));
        let seconds = partners
            .first()
            .filter(|_| with_second)
            .into_iter()
            .flat_map(|&peer| [(1, peer, 0), (1, peer, 1)]);
        let path = |(from, peer, to): (usize, usize, usize)| {
            let mtu = self.addresses[me][from].mtu.min(self.addresses[peer][to].mtu);
            Path { from: (me, from), to: (peer, to), mtu }
        };
        partners.iter().map(|&peer| (0, peer, 0)).chain(seconds).map(path).collect()
    }

    fn describe(&self, (Path { from, to, .. }, cause): &(Path, String)) -> String {
        let [from, to] = [from, to]
            .map(|&(rank, port)| format!("port {} of rank {rank}", self.names[rank][port]));
        format!("{from} cannot reach {to} ({cause})")
    }
}

/// Collective: opens the ports that `route` will use to reach `peers`.
pub(super) fn survey(
    call: &mut CollectiveCall<'_>,
    rank: &Rank,
    (route, local): (Route, &LocalPorts),
    peers: &[usize],
) -> Result<Arc<Ports>> {
    let (me, own) = (rank.control.link.rank, &local.own);
    let warn = |text: &dyn Display| (me == 0).then(|| warn_once(text));
    let count = rank.settings.value(&settings::PORTS)?.0;
    let second = (route.is_verbs() && count != Some(PortCount::One))
        .then(|| second_port(rank, route, local))
        .flatten();
    call.expect("kind of port (see WARPWIRE_NICS)", own.port.kind())
        .expect(
            "partition (see WARPWIRE_PKEY)",
            own.partition.map_or("none".into(), |key| key.to_string()),
        )
        .expect(
            "value of WARPWIRE_PORTS",
            count.map_or("auto".into(), |count| (count as u8 + 1).to_string()),
        );
    let seconds = call.gather(Ok(second.is_some().then_some(local.assignment.owns_second)))?;
    let with_second = seconds.iter().all(Option::is_some);
    let mut nics = Vec::from_iter([own.clone()].into_iter().chain(second.filter(|_| with_second)));
    let mut directory = Directory::gather(call, &nics)?;

    let prober = Prober {
        nics: &nics,
        addresses: &directory.addresses,
        patience: rank.control.deadline.span / 3,
    };
    let paths = directory.paths(me, peers, with_second);
    let mut failed = prober.test(call, &paths, QUICK)?;
    if !failed.is_empty() {
        let again = paths.iter().filter(|path| failed.iter().any(|(known, _)| known == *path));
        let smaller = |&path: &Path| {
            (LEAST_MTU.min(path.mtu)..=path.mtu).map(move |mtu| Path { mtu, ..path })
        };
        failed = prober.test(call, &Vec::from_iter(again.flat_map(smaller)), PATIENT)?;
    }
    let is_cut = |path: &Path| {
        failed.iter().any(|(it, _)| (it.from, it.to) == (path.from, path.to) && it.mtu <= LEAST_MTU)
    };
    let (cut, narrow): (Vec<_>, Vec<_>) = failed.iter().partition(|(path, _)| is_cut(path));
    let (cut_first, cut_second): (Vec<_>, Vec<_>) =
        cut.into_iter().partition(|(path, _)| path.from.1 == 0);
    let is_one_rail =
        |(path, _): &&&(Path, String)| directory.rail(path.from.0) == directory.rail(path.to.0);
    if let Some(broken) = cut_first.iter().find(is_one_rail) {
        return Err(error!(System, "{}", directory.describe(broken)));
    }
    let narrowest = narrow.into_iter().min_by_key(|(path, _)| path.mtu);
    let mtu = narrowest.map_or(IBV_MTU_4096 as u8, |(path, _)| path.mtu - 1);
    if let Some(narrowest) = narrowest {
        warn(&format_args!(
            "RDMA packets are cut to {} bytes, which costs some bandwidth. A switch must have a smaller MTU than the \
             hosts: with larger ones, {}",
            128 << mtu,
            directory.describe(narrowest)
        ));
    }

    let layout = if let Some(apart) = cut_first.first() {
        let why = directory.describe(apart);
        let rails;
        (nics, rails) = call.all_ok(open_rails(route, local, &directory, &why))?;
        directory = Directory::gather(call, &nics)?;
        warn(&format_args!(
            "the rails are not routed to each other: {why}. A rank sends to another rail through a port that is farther \
             from its GPU, and slower to reach"
        ));
        Layout::Rails(rails)
    } else if let Some(alone) = cut_second.first() {
        warn(&format_args!(
            "a job will not outlast the loss of a port, because {}",
            directory.describe(alone)
        ));
        nics.truncate(1);
        Layout::Single
    } else if !with_second {
        Layout::Single
    } else if count.is_some() || seconds.iter().all(|owns| *owns == Some(true)) {
        Layout::Striped
    } else {
        Layout::Standby
    };
    directory.addresses.iter_mut().flatten().for_each(|address| address.mtu = address.mtu.min(mtu));
    Ok(Ports::new(nics, directory.addresses, layout))
}

/// The port that can take over from the rank's own, if that works as well.
fn second_port(rank: &Rank, route: Route, local: &LocalPorts) -> Option<Arc<Nic>> {
    let port = local.assignment.second.as_ref()?;
    let reach = |nic: &Arc<Nic>| reach_windows(rank, nic, route.is_soft());
    let opened = local.open(port).and_then(|nic| match reach(&nic) {
        Err(cause) if reach(&local.own).is_ok() => Err(cause),
        _ => Ok(nic),
    });
    opened.inspect_err(|cause| tracing::info!("port {port} cannot stand by: {cause}")).ok()
}

/// Opens this machine's port on every rank's rail. Returns them, the rank's own first, and each rank's rail among them.
fn open_rails(
    route: Route,
    local: &LocalPorts,
    all: &Directory,
    why: &str,
) -> Result<(Vec<Arc<Nic>>, Vec<usize>)> {
    let refuse = |also: &dyn Display| error!(System, "{why}, and {also}");
    if route.is_gdaki() {
        return Err(refuse(
            &"GDAKI needs rails that are routed to each other; the verbs route does not",
        ));
    }
    let (ranks, own) = (0..all.names.len(), local.own.to_string());
    let others: BTreeSet<_> =
        ranks.clone().map(|rank| all.rail(rank)).filter(|rail| *rail != own).collect();
    if others.len() >= MAX_PORTS {
        return Err(refuse(&format_args!("there are more than {MAX_PORTS} rails")));
    }
    let mut nics = vec![local.own.clone()];
    for rail in &others {
        let port = local.usable.iter().find(|port| port.to_string() == *rail);
        nics.push(local.open(port.ok_or_else(|| {
            refuse(&format_args!("this machine has no port {rail} to use instead"))
        })?)?);
    }
    let index =
        |rank| others.iter().position(|rail| *rail == all.rail(rank)).map_or(0, |place| place + 1);
    Ok((nics, ranks.map(index).collect()))
}
