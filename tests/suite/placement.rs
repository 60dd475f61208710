//! Which ranks share a host, and what crosses between hosts.

use std::collections::BTreeMap;

use warpwire::Result;
use warpwire_runtime::layer;

use crate::common::{Rank, Setup};
use crate::host::inspector::{metrics, sum};

/// Collective: each host's ranks, in the order in which they are reduced.
pub(crate) fn hosts_of(rank: &Rank) -> Result<Vec<Vec<usize>>> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for (member, first) in
        rank.all_gather(&[layer::first_direct_rank(rank)])?.into_iter().enumerate()
    {
        hosts.entry(first).or_default().push(member);
    }
    Ok(hosts.into_values().collect())
}

/// Runs `work` on a job of `ranks` as `hosts`, and returns the sum of a metric over all that goes to other hosts.
pub(crate) fn crossing(
    setup: Setup,
    [ranks, hosts]: [usize; 2],
    metric: &str,
    work: impl Fn(&Rank) -> Result<()> + Sync,
) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("{rank}.prom").display().to_string();
    let placement =
        setup.with(|job| job.hosts(hosts).set("WARPWIRE_METRICS", path)).run(ranks, |rank| {
            work(rank)?;
            hosts_of(rank)
        });
    let pairs = placement[0].iter().flat_map(|host| host.iter().map(move |&rank| (host, rank)));
    let sent = pairs.flat_map(|(host, rank)| {
        let text = metrics(folder.path(), rank);
        let far = (0..ranks).filter(|peer| !host.contains(peer));
        far.map(move |peer| sum(&text, metric, &format!("peer={peer} kind=put")))
    });
    sent.sum()
}
