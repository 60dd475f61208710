//! Who is where: hosts, devices, and the teams that follow from them.

mod cores;
pub(crate) mod lanes;

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use warpwire_bootstrap as bootstrap;
use warpwire_bootstrap::{Result, Token, warn_once};

use self::cores::Cores;
use crate::collective::CollectiveCall;
use crate::cuda::reach::Clique;
use crate::cuda::{self, Gpu};
use crate::device::Device;
use crate::network_config::NetworkConfig;
use crate::route::Route;
use crate::settings::{DeviceKind, NvlinkReach, PeerAccess};

/// The emulator offers few SMs: more blocks bring it no speed, only stacks.
const EMULATED_SMS: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) machine: String,
    pub(crate) process: Token,
    pub(crate) mailbox: Token,
    pub(crate) address: String,
    /// Its simulated host. Ranks of one machine use the network if they differ in this.
    pub(crate) host: usize,
    /// The UUID of the GPU that it had in the parent communicator.
    kept: Option<[u8; 16]>,
    /// The number that a launcher gave its process on its host.
    pub(crate) local_rank: Option<usize>,
    cores: Cores,
}

/// A rank's part of its device.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    on_device: usize,
    sms: usize,
    lanes: usize,
    cores: usize,
}

/// What a rank asks of its device.
pub(crate) struct Wishes {
    pub(crate) kind: DeviceKind,
    pub(crate) ordinal: Option<usize>,
    /// The most that it may have.
    pub(crate) share: Option<Share>,
    /// The most that a direct team may span.
    pub(crate) reach: NvlinkReach,
    /// The clique that it is to be taken for a member of.
    pub(crate) clique: Option<Clique>,
}

pub(crate) struct Topology {
    pub(crate) places: Vec<Place>,
    /// The ranks whose memory this one maps, in order, itself included.
    pub(crate) direct: Vec<usize>,
    pub(crate) rail: Vec<usize>,
    /// If any direct peers lack atomics, none use them. This is then the size of the largest direct team, and otherwise zero.
    pub(crate) senders: usize,
    /// The ranks that a network has to reach, in order. Without atomics that includes direct peers, for remote atomics.
    pub(crate) network_peers: Vec<usize>,
    /// Whether any host has several ranks that are not direct peers with atomics.
    pub(crate) needs_proxy_within_host: bool,
    /// What this rank's direct team spans, and the most that any of the communicator does.
    pub(crate) span: NvlinkReach,
    pub(crate) widest: NvlinkReach,
    /// Whether the members of its direct team all have different GPUs.
    pub(crate) has_gpu_each: bool,
    /// The GPUs of the direct ranks in this process, which all use one mapping of each window.
    pub(crate) local_gpus: Vec<&'static Gpu>,
    /// For each rank of this process, the size of its direct team.
    pub(crate) teams_in_process: Vec<usize>,
    pub(crate) on_machine: usize,
    pub(crate) on_device: usize,
    /// The ranks of this communicator that use this rank's device, itself included.
    pub(crate) sharers: Vec<usize>,
    pub(crate) sms: usize,
    /// Emulated threads that this rank can have resident. Zero on a GPU.
    pub(crate) lanes: usize,
    /// Its share of the machine's CPU cores; at least one.
    pub(crate) cores: usize,
}

impl Place {
    pub(crate) fn here(mailbox: Token, host: usize, kept: Option<[u8; 16]>) -> Result<Self> {
        let address = format!("pid {} on {}", std::process::id(), bootstrap::hostname());
        Ok(Self {
            machine: bootstrap::machine_id()?,
            process: bootstrap::process_id()?,
            mailbox,
            address,
            host,
            kept,
            local_rank: bootstrap::local_rank().ok().flatten(),
            cores: Cores::of_this_process(),
        })
    }

    pub(crate) fn shares_host_with(&self, other: &Self) -> bool {
        (&self.machine, self.host) == (&other.machine, other.host)
    }

    /// Its share of its machine's cores among `all`; at least one.
    pub(crate) fn cores_among(&self, all: &[Self]) -> usize {
        self.cores.share(
            all.iter().filter(|other| other.machine == self.machine).map(|other| &other.cores),
        )
    }
}

/// Gives each rank its device, and finds the teams.
pub(crate) fn discover(
    call: &mut CollectiveCall<'_>,
    me: usize,
    places: Vec<Place>,
    Wishes { kind, ordinal, share, reach, clique }: Wishes,
    net_config: &NetworkConfig,
) -> Result<(Device, Topology)> {
    let size = places.len();
    let neighbours: Vec<_> =
        (0..size).filter(|&rank| places[rank].machine == places[me].machine).collect();
    let in_process = |rank: &usize| places[*rank].process == places[me].process;

    let gpu = (kind == DeviceKind::Cuda).then(|| {
        if let Some(ordinal) = ordinal {
            return Gpu::open(ordinal);
        }
        let local_ranks = neighbours.iter().map(|&rank| places[rank].local_rank);
        if let Some(ordinal) =
            by_local_rank(bootstrap::local_rank()?, local_ranks, cuda::gpus()?.len())
        {
            return Gpu::open(ordinal);
        }
        let kept =
            |uuid| neighbours.iter().filter(|&&rank| places[rank].kept == Some(uuid)).count();
        let users = cuda::gpus()?.iter().map(|gpu| kept(gpu.uuid)).collect();
        let turn = neighbours.iter().filter(|&&rank| rank < me && places[rank].kept.is_none());
        Gpu::open(least_used(users, turn.count()))
    });
    let gpu = gpu.transpose();
    let describe = |gpu: Option<&Gpu>| {
        let may_leave_host = reach > NvlinkReach::Host
            && places.iter().any(|place| place.machine != places[0].machine);
        let real = || gpu.filter(|_| may_leave_host).and_then(|gpu| cuda::reach::clique(&gpu.info));
        (gpu.map(|gpu| gpu.info.uuid), clique.or_else(real))
    };
    let (uuids, cliques): (Vec<_>, Vec<_>) =
        call.gather_distinct(gpu.clone().map(describe))?.into_iter().unzip();
    let gpu = gpu?;
    let on_device: Vec<_> =
        neighbours.iter().copied().filter(|&rank| uuids[rank] == uuids[me]).collect();

    let on_host = neighbours.iter().copied().filter(|&rank| places[rank].host == places[me].host);
    let on_host: Vec<_> = on_host.collect();
    let atomics = |rank: usize| {
        let link = gpu.zip(uuids[rank]).map(|(gpu, it)| cuda::reach::atomics(&gpu.info, it));
        if rank == me { Ok(true) } else { atomics_within(link.unwrap_or(Ok(true)), net_config) }
    };
    let is_reached = |&rank: &usize| match on_host.binary_search(&rank) {
        Ok(_) => (uuids[rank] == uuids[me] || reach > NvlinkReach::Gpu) && atomics(rank).is_ok(),
        // Hosts that are only pretended are meant to use the network, unless the cliques are pretended too.
        Err(_) => {
            (clique.is_some() || places[rank].host == places[me].host)
                && span_between(cliques[me], cliques[rank]).is_some_and(|span| span <= reach)
        }
    };
    let reached = Vec::from_iter((0..size).filter(is_reached));
    let without_atomics = on_host.iter().copied().filter(|&rank| atomics(rank) == Ok(false));
    let (reached, without_atomics): (Vec<_>, Vec<Vec<_>>) =
        call.gather(Ok((reached, without_atomics.collect())))?.into_iter().unzip();
    let groups = groups(&reached);
    let (direct, rail) = teams(&groups, me);
    let senders = if net_config.for_all() { 0 } else { senders(&groups, &without_atomics) };
    let is_network_peer = |rank: &usize| {
        net_config.for_all() || direct.binary_search(rank).is_err() || (senders > 0 && *rank != me)
    };
    let network_peers = Vec::from_iter((0..size).filter(is_network_peer));
    let mut hosts = HashSet::new();
    let is_divided =
        |team: &Vec<usize>| !hosts.insert((&places[team[0]].machine, places[team[0]].host));
    let needs_proxy_within_host = senders > 0 || groups.iter().any(is_divided);
    let span_of = |team: &[usize]| {
        let first = team[0];
        let to = |&rank: &usize| match places[rank].shares_host_with(&places[first]) {
            true if uuids[rank] == uuids[first] => NvlinkReach::Gpu,
            true => NvlinkReach::Host,
            false => span_between(cliques[first], cliques[rank]).unwrap_or(NvlinkReach::Domain),
        };
        team.iter().map(to).max().unwrap_or(NvlinkReach::Gpu)
    };
    let (span, widest) = (span_of(&direct), groups.iter().map(|team| span_of(team)).max());
    let has_gpu_each =
        direct.iter().map(|&rank| uuids[rank]).collect::<HashSet<_>>().len() == direct.len();
    if reach > NvlinkReach::Gpu
        && net_config.peer_access != PeerAccess::None
        && on_host[0] == me
        && on_host.iter().any(|rank| !direct.contains(rank))
    {
        let why = on_host.iter().find_map(|&rank| atomics(rank).err());
        warn_of_detour(why.unwrap_or("not all of their GPUs can map each other's memory"));
    }
    let here = &places[me].machine;
    let is_next_door = |rank: usize| {
        bootstrap::are_containers(&places[rank].machine, here) && !direct.contains(&rank)
    };
    if neighbours[0] == me && (0..size).any(is_next_door) {
        warn_of_detour("they are in different network namespaces, as containers are");
    }
    let teams_in_process = groups
        .iter()
        .flat_map(|group| group.iter().copied().filter(in_process).map(|_| group.len()));
    let teams_in_process: Vec<_> = teams_in_process.collect();

    let network = !network_peers.is_empty();
    let sharing = gpu.map_or(Ok(()), |gpu| {
        gpu.check_sharing(
            on_device.len(),
            on_device.iter().copied().filter(in_process).count(),
            network,
        )
    });
    let progress =
        if network && net_config.staged { warpwire_kernels::progress::THREADS } else { 0 };
    let lanes = sharing.and_then(|()| match gpu {
        Some(_) => Ok(0),
        None => lanes::lanes_for(teams_in_process.len(), progress),
    });
    let lanes = call.all_ok(lanes)?;

    let cores = places[me].cores_among(&places);
    let local_gpus =
        direct.iter().copied().filter(in_process).filter_map(|rank| Gpu::opened(uuids[rank]?));
    let mut local_gpus: Vec<_> = local_gpus.collect();
    local_gpus.sort_by_key(|gpu| gpu.info.ordinal);
    local_gpus.dedup();
    let sms = gpu.map_or((lanes / 1024).clamp(1, EMULATED_SMS), |gpu| {
        gpu.sms_each(on_device.len(), on_device.iter().copied().filter(in_process).count())
    });
    let mut topology = Topology {
        places,
        direct,
        rail,
        senders,
        network_peers,
        needs_proxy_within_host,
        span,
        widest: widest.unwrap_or(span),
        has_gpu_each,
        local_gpus,
        teams_in_process,
        on_machine: neighbours.len(),
        on_device: on_device.len(),
        sharers: on_device,
        sms,
        lanes,
        cores,
    };
    share.into_iter().for_each(|share| topology.limit(share));
    Ok((gpu.map_or(Device::Cpu, Device::Cuda), topology))
}

impl Topology {
    /// Whether this rank's direct team shares memory by fabric handles.
    pub(crate) fn is_across_hosts(&self) -> bool {
        self.span > NvlinkReach::Host
    }

    /// Whether any direct team does.
    pub(crate) fn any_across_hosts(&self) -> bool {
        self.widest > NvlinkReach::Host
    }

    /// Whether any has links between GPUs, which have to prove themselves.
    pub(crate) fn has_links(&self) -> bool {
        self.widest > NvlinkReach::Gpu
    }

    /// Whether `peer` is on the host of rank `me`.
    pub(crate) fn is_on_host(&self, me: usize, peer: usize) -> bool {
        self.places[me].shares_host_with(&self.places[peer])
    }

    /// How many ranks of `me`'s process use its device, itself included.
    pub(crate) fn threads_on_device(&self, me: usize) -> usize {
        let is_thread = |rank: &&usize| self.places[**rank].process == self.places[me].process;
        self.sharers.iter().filter(is_thread).count()
    }

    pub(crate) fn share(&self) -> Share {
        Share { on_device: self.on_device, sms: self.sms, lanes: self.lanes, cores: self.cores }
    }

    fn limit(&mut self, Share { on_device, sms, lanes, cores }: Share) {
        (self.on_device, self.sms) = (self.on_device.max(on_device), self.sms.min(sms));
        (self.lanes, self.cores) = (self.lanes.min(lanes), self.cores.min(cores));
    }
}

/// Whether a link that has or lacks `atomics` is to use them, or why it is not to be used at all.
fn atomics_within(
    atomics: Result<bool, &'static str>,
    net_config: &NetworkConfig,
) -> Result<bool, &'static str> {
    match (atomics?, net_config.peer_access) {
        (_, PeerAccess::None) => Err("WARPWIRE_PEER_ACCESS is none"),
        (true, PeerAccess::Auto) => Ok(true),
        _ if net_config.net.is_some_and(Route::is_gdaki) => Err(
            "the link between their GPUs has no native atomics, which GDAKI's direct peers need",
        ),
        _ => Ok(false),
    }
}

/// See [`Topology::senders`]. Each rank has listed the ranks that it reaches `without_atomics`.
fn senders(groups: &[Vec<usize>], without_atomics: &[Vec<usize>]) -> usize {
    let lacks = |team: &Vec<usize>| {
        team.iter().flat_map(|&rank| &without_atomics[rank]).any(|peer| team.contains(peer))
    };
    if groups.iter().any(lacks) { groups.iter().map(Vec::len).fold(0, usize::max) } else { 0 }
}

/// What a direct team with GPUs of these cliques spans, if NVLink joins them at all.
fn span_between(a: Option<Clique>, b: Option<Clique>) -> Option<NvlinkReach> {
    let (a, b) = a.zip(b).filter(|(a, b)| a.domain == b.domain)?;
    Some(if a.id == b.id { NvlinkReach::Clique } else { NvlinkReach::Domain })
}

pub(crate) fn warn_of_detour(why: &str) {
    warn_once(format_args!(
        "some ranks of this machine go through host memory or the network in place of the direct route, which is many times faster, because {why}"
    ));
}

/// Returns the GPU of local rank `mine`, among the `visible` ones. If local ranks repeat on a machine, they were only
/// inherited, by threads or through a launcher that sets none, and this returns `None`.
fn by_local_rank(
    mine: Option<usize>,
    on_machine: impl Iterator<Item = Option<usize>>,
    visible: usize,
) -> Option<usize> {
    let mut seen = HashSet::new();
    let distinct = on_machine.flatten().all(|local_rank| seen.insert(local_rank));
    mine.filter(|_| distinct).map(|mine| mine % visible)
}

/// The GPU of the rank that comes after `turn` others, when each takes the one with the fewest `users`.
fn least_used(mut users: Vec<usize>, turn: usize) -> usize {
    let take = |_| {
        let gpu = (0..users.len()).min_by_key(|&gpu| users[gpu])?;
        users[gpu] += 1;
        Some(gpu)
    };
    (0..=turn).filter_map(take).fold(0, |_, gpu| gpu)
}

/// Consecutive ranks share a host, and the first hosts take the remainder.
pub(crate) fn host_of(rank: usize, size: usize, hosts: usize) -> usize {
    let (small, larger) = (size / hosts, size % hosts);
    let in_larger = larger * (small + 1);
    if rank < in_larger { rank / (small + 1) } else { larger + (rank - in_larger) / small }
}

/// Divides the ranks, given whose memory each can map, into groups whose members all reach each
/// other. Every rank computes the same division.
fn groups(reach: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let mutual = |a: usize, b: usize| {
        reach[a].binary_search(&b).is_ok() && reach[b].binary_search(&a).is_ok()
    };
    // Each group stands at its first rank.
    let mut groups = vec![Vec::new(); reach.len()];
    for (rank, reached) in reach.iter().enumerate() {
        let fits =
            |group: &[usize]| !group.is_empty() && group.iter().all(|&one| mutual(rank, one));
        let first = reached.iter().copied().find(|&first| fits(&groups[first]));
        groups[first.unwrap_or(rank)].push(rank);
    }
    groups.retain(|group| !group.is_empty());
    groups
}

/// The direct and rail teams of `me`.
fn teams(groups: &[Vec<usize>], me: usize) -> (Vec<usize>, Vec<usize>) {
    let mine = groups.iter().find_map(|group| Some((group, group.binary_search(&me).ok()?)));
    let (direct, position) = mine.expect("every rank is in a group");
    let mut rail: Vec<_> = groups.iter().filter_map(|group| group.get(position).copied()).collect();
    rail.sort_unstable();
    (direct.clone(), rail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_divide_evenly_and_in_order() {
        let hosts =
            |size, hosts| (0..size).map(|rank| host_of(rank, size, hosts)).collect::<Vec<_>>();
        assert_eq!(hosts(3, 2), [0, 0, 1]);
        assert_eq!(hosts(7, 3), [0, 0, 0, 1, 1, 2, 2]);
        assert_eq!(hosts(2, 2), [0, 1]);
    }

    #[test]
    fn a_new_rank_takes_the_gpu_that_a_dead_one_left() {
        assert_eq!([0, 1, 2, 3].map(|turn| least_used(vec![0; 3], turn)), [0, 1, 2, 0]);
        assert_eq!([0, 1].map(|turn| least_used(vec![1, 0, 1, 1], turn)), [1, 0]);
    }

    #[test]
    fn the_local_rank_picks_the_gpu() {
        let gpus = |local_ranks: [Option<usize>; 2], visible| {
            local_ranks.map(|mine| by_local_rank(mine, local_ranks.into_iter(), visible))
        };
        assert_eq!(gpus([Some(5), Some(2)], 8), [Some(5), Some(2)]);
        assert_eq!(gpus([Some(5), Some(2)], 2), [Some(1), Some(0)]);
        assert_eq!(gpus([Some(5), Some(2)], 1), [Some(0); 2]);
        assert_eq!(gpus([Some(3); 2], 8), [None; 2]);
        assert_eq!(gpus([None; 2], 8), [None; 2]);
    }

    #[test]
    fn ranks_dealt_out_in_turn_still_form_teams() {
        let reach = [vec![0, 2, 4], vec![1, 3], vec![0, 2, 4], vec![1, 3], vec![0, 2, 4]];
        assert_eq!(teams(&groups(&reach), 3), (vec![1, 3], vec![2, 3]));
        assert_eq!(teams(&groups(&reach), 4), (vec![0, 2, 4], vec![4]));
    }

    #[test]
    fn four_pcie_gpus_are_one_team_without_atomics_even_if_bridges_join_them_in_pairs() {
        let (all, none) = (vec![vec![0, 1, 2, 3]; 4], vec![vec![]; 4]);
        let bridged = [vec![2, 3], vec![2, 3], vec![0, 1], vec![0, 1]];
        assert_eq!(teams(&groups(&all), 2).0, [0, 1, 2, 3]);
        assert_eq!([senders(&groups(&all), &bridged), senders(&groups(&all), &none)], [4, 0]);
        // A link that no team uses does not count.
        assert_eq!(senders(&[vec![0, 1], vec![2, 3]], &bridged), 0);
    }

    #[test]
    fn peer_access_must_be_mutual_and_complete() {
        // 1 reaches 0 but not the reverse; 2 reaches both.
        let reach = [vec![0, 2], vec![0, 1, 2], vec![0, 1, 2]];
        assert_eq!(teams(&groups(&reach), 2).0, [0, 2]);
        assert_eq!(teams(&groups(&reach), 1).0, [1]);
    }
}
