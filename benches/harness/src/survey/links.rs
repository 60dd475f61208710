//! Measures the links of a job with gets, which need nothing of the other end and whose bytes the caller can check.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use warpwire::{Buffer, Communicator, Rma, Stream, Window};

use super::{CONNECT_REMEDY, Finding, Seat, Status};
use crate::console::describe;
use crate::ranks::gather;
use crate::setup::Setup;

/// Up to this many ranks, every pair is measured.
const ALL_PAIRS: usize = 32;
/// A link is slow below this part of its route's median.
const SLOW: f64 = 0.5;
/// The most slow links that are measured again alone.
const SECOND_LOOKS: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Link {
    /// The rank whose bytes are fetched.
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) route: String,
    pub(super) status: Status,
    pub(super) gb_per_s: f64,
    /// Of a get of 8 bytes, with its launch.
    pub(super) latency_us: f64,
    error: Option<String>,
}

/// In each round every rank gets from the one that is so far ahead. A large job has the rounds that cover each host, and
/// those that go along the rails by powers of two.
fn shifts(ranks: usize, per_host: usize) -> BTreeSet<usize> {
    let is_near = |shift: usize| shift.min(ranks - shift) <= per_host;
    let is_along_rail =
        |shift: usize| shift.is_multiple_of(per_host) && (shift / per_host).is_power_of_two();
    (1..ranks)
        .filter(|&shift| ranks <= ALL_PAIRS || is_near(shift) || is_along_rail(shift))
        .collect()
}

struct Gauge<'a> {
    comm: &'a Communicator,
    stream: Stream,
    rma: Rma,
    offered: Window<u64>,
    fetched: Window<u64>,
    repeats: usize,
}

fn words(rank: usize, len: usize) -> impl Iterator<Item = u64> {
    (0..len).map(move |word| !((rank * len + word) as u64) / 3)
}

impl<'a> Gauge<'a> {
    /// Collective.
    fn new(comm: &'a Communicator, len: usize, repeats: usize) -> Result<Self> {
        let (offered, fetched) = (comm.window("offered", len)?, comm.window("fetched", len)?);
        let (rma, stream) = (Rma::new(comm)?, comm.stream()?);
        stream.write(&offered.local(), &Vec::from_iter(words(comm.rank(), len)))?;
        stream.synchronize()?;
        Ok(Self { comm, stream, rma, offered, fetched, repeats })
    }

    /// The least seconds that a get of `len` words takes.
    fn time(&self, from: usize, len: usize) -> Result<f64> {
        let (to, theirs) = (self.fetched.slice(..len)?, self.offered.slice(..len)?);
        let mut least = f64::INFINITY;
        for _ in 0..=self.repeats {
            let began = Instant::now();
            self.rma.get(&self.stream, from, &to, &theirs)?;
            self.stream.synchronize()?;
            least = least.min(began.elapsed().as_secs_f64());
        }
        let arrived: Buffer<u64> = to.local();
        let due = words(from, self.offered.len()).take(len);
        ensure!(self.stream.read(&arrived)?.into_iter().eq(due), "wrong bytes arrived");
        Ok(least)
    }

    fn measure(&self, from: usize) -> Link {
        let (len, route) =
            (self.offered.len(), self.comm.route(from).map(|route| route.to_string()));
        let (status, (short, long), error) =
            match self.time(from, 1).and_then(|short| Ok((short, self.time(from, len)?))) {
                Ok(times) => (Status::Works, times, None),
                Err(error) => (Status::Broken, (0.0, f64::INFINITY), Some(describe(&error))),
            };
        let (to, route, gb_per_s) =
            (self.comm.rank(), route.unwrap_or_default(), (8 * len) as f64 / long / 1e9);
        Link { from, to, route, status, gb_per_s, latency_us: short * 1e6, error }
    }
}

/// Collective: measures the links of `comm`, up to the first round in which one is broken. All ranks measure at once, and a
/// link that seems slow is then measured alone.
pub(super) fn measure(
    job: &Communicator,
    comm: &Communicator,
    setup: &Setup,
    (per_host, repeats): (usize, usize),
) -> Result<Vec<Link>> {
    let (me, ranks, bytes) =
        (comm.rank(), comm.size(), if setup.is_fast() { 64 << 20 } else { 1 << 20 });
    let (gauge, mut links) = (Gauge::new(comm, bytes / 8, repeats)?, Vec::<Link>::new());
    job.barrier()?;
    for shift in shifts(ranks, per_host) {
        links.extend(gather(job, &gauge.measure((me + shift) % ranks))?);
        if links.iter().any(|link| link.status == Status::Broken) {
            return Ok(links);
        }
    }
    let limits = limits(&links);
    let suspects = links.iter_mut().zip(limits).filter(|(link, limit)| link.gb_per_s < *limit);
    for (index, (link, limit)) in suspects.enumerate() {
        if index < SECOND_LOOKS {
            let again = gather(job, &(link.to == me).then(|| gauge.measure(link.from)))?;
            again.into_iter().flatten().for_each(|again| *link = again);
        }
        if link.status == Status::Works && link.gb_per_s < limit {
            link.status = Status::Slow;
        }
    }
    Ok(links)
}

/// The median of the links of `route` that are not broken.
pub(super) fn median(links: &[Link], route: &str, of: impl Fn(&Link) -> f64) -> f64 {
    let alike = links.iter().filter(|link| link.route == route && link.status != Status::Broken);
    let mut all = Vec::from_iter(alike.map(of));
    all.sort_by(f64::total_cmp);
    all.get(all.len() / 2).copied().unwrap_or(0.0)
}

pub(super) fn routes(links: &[Link]) -> BTreeSet<&str> {
    links.iter().map(|link| &link.route[..]).collect()
}

/// For each link, the GB/s below which it is slow.
fn limits(links: &[Link]) -> Vec<f64> {
    let of_route = |route| (route, SLOW * median(links, route, |link| link.gb_per_s));
    let limits: std::collections::BTreeMap<_, _> =
        routes(links).into_iter().map(of_route).collect();
    links.iter().map(|link| limits[&link.route[..]]).collect()
}

/// Blames a rank for its slow links if they are most of its links on that route, and lists the others one by one.
pub(super) fn explain(links: &[Link], seats: &[Seat]) -> Vec<Finding> {
    let name = |rank: usize, route: &str| {
        let Seat { host_name, device, ports, .. } = &seats[rank];
        format!(
            "rank {rank} ({host_name}, {})",
            ports.first().filter(|_| route != "direct").unwrap_or(device)
        )
    };
    let mut findings = Vec::new();
    for route in routes(links) {
        let alike = Vec::from_iter(links.iter().filter(|link| link.route == route));
        let (usual, remedy) = (median(links, route, |link| link.gb_per_s), remedy(route));
        let mut slow = Vec::from_iter(alike.iter().filter(|link| link.status == Status::Slow));
        for rank in 0..seats.len() {
            let touches = |link: &Link| link.from == rank || link.to == rank;
            let count = slow.iter().filter(|link| touches(link)).count();
            let all = alike.iter().filter(|link| touches(link)).count();
            if count > 2 && 2 * count >= all {
                let detail = format!(
                    "{count} of the {all} {route} links of {} have under half of the usual {usual:.1} GB/s",
                    name(rank, route)
                );
                findings.push(Finding { status: Status::Slow, detail, remedy });
                slow.retain(|link| !touches(link));
            }
        }
        let ends = |link: &Link| {
            format!("the {route} link from {} to {}", name(link.from, route), name(link.to, route))
        };
        findings.extend(slow.into_iter().map(|link| Finding {
            status: Status::Slow,
            detail: format!(
                "{} has {:.1} GB/s, and the usual is {usual:.1}",
                ends(link),
                link.gb_per_s
            ),
            remedy,
        }));
        findings.extend(alike.iter().filter_map(|link| {
            let detail = format!("{} failed: {}", ends(link), link.error.as_ref()?);
            Some(Finding {
                status: Status::Broken,
                detail,
                remedy: if route == "direct" { remedy } else { CONNECT_REMEDY },
            })
        }));
    }
    findings
}

fn remedy(route: &str) -> &'static str {
    match route {
        "direct" => {
            "check the GPUs' links with `nvidia-smi nvlink --status` and `nvidia-smi topo -m`, and that nothing else runs on them"
        }
        "tcp" | "plugin" => {
            "check the interface's speed with ethtool, WARPWIRE_INTERFACES, and that the rank has cores for its proxy"
        }
        _ => {
            "check the port's rate and errors with ibstat and perfquery, and its PCIe link with `lspci -vv`; WARPWIRE_NICS can leave it out"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_job_measures_within_its_hosts_and_along_its_rails() {
        assert_eq!(shifts(32, 8).len(), 31);
        let due = (1..=8).chain([16, 32, 64]).chain(120..128);
        assert_eq!(shifts(128, 8), due.collect());
    }

    /// The findings among 8 hosts, whose links have 40 GB/s unless they are `slow`.
    fn findings(slow: impl Fn(usize, usize) -> bool) -> Vec<String> {
        let pairs = (0..8)
            .flat_map(|from| (0..8).map(move |to| (from, to)))
            .filter(|(from, to)| from != to);
        let link = |(from, to)| {
            let (route, gb_per_s) = ("verbs".to_owned(), if slow(from, to) { 12.0 } else { 40.0 });
            Link { from, to, route, status: Status::Works, gb_per_s, latency_us: 9.0, error: None }
        };
        let mut links = Vec::from_iter(pairs.map(link));
        for (limit, link) in limits(&links).into_iter().zip(&mut links) {
            link.status = if link.gb_per_s < limit { Status::Slow } else { Status::Works };
        }
        let seat = |host| Seat {
            host,
            host_name: format!("node{host}"),
            device: "gpu".into(),
            ports: vec!["mlx5_0:1".into()],
        };
        explain(&links, &Vec::from_iter((0..8).map(seat)))
            .into_iter()
            .map(|finding| finding.detail)
            .collect()
    }

    #[test]
    fn a_slow_port_is_named_once_and_a_slow_path_by_both_ends() {
        assert_eq!(findings(|_, _| false), [""; 0]);
        assert_eq!(
            findings(|from, to| from == 5 || to == 5 || (from, to) == (1, 2)),
            [
                "14 of the 14 verbs links of rank 5 (node5, mlx5_0:1) have under half of the usual 40.0 GB/s",
                "the verbs link from rank 1 (node1, mlx5_0:1) to rank 2 (node2, mlx5_0:1) has 12.0 GB/s, and the usual is 40.0",
            ]
        );
    }
}
