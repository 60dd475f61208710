//! Tests some paths between the ranks' ports, all at once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use warpwire_bootstrap::{OrCannot, Result};
use warpwire_proxy::transport::verbs::{Probe, ProbeOffer};
use warpwire_rdma::{Address, Nic};
use warpwire_task::clock::Instant;

use crate::collective::CollectiveCall;

/// A path to test. Each end is a rank and the index of its port.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Path {
    pub(super) from: (usize, usize),
    pub(super) to: (usize, usize),
    /// As `ibv_mtu` encodes it.
    pub(super) mtu: u8,
}

/// How a rank tests paths.
pub(super) struct Prober<'a> {
    pub(super) nics: &'a [Arc<Nic>],
    /// By rank, and then by port.
    pub(super) addresses: &'a [Vec<Address>],
    /// How long to wait for a NIC that reports nothing at all.
    pub(super) patience: Duration,
}

fn by_rank<T>(all: impl IntoIterator<Item = (usize, T)>) -> Vec<(usize, Vec<T>)> {
    let mut grouped = BTreeMap::<_, Vec<_>>::new();
    all.into_iter().for_each(|(rank, one)| grouped.entry(rank).or_default().push(one));
    grouped.into_iter().collect()
}

impl Prober<'_> {
    /// Collective: tests `paths`, which start at this rank. Returns those of all ranks that failed, each with the cause.
    pub(super) fn test(
        &self,
        call: &mut CollectiveCall<'_>,
        paths: &[Path],
        ack_timeout: u8,
    ) -> Result<Vec<(Path, String)>> {
        let make = |port: usize| Probe::new(&self.nics[port]).cannot("make a queue pair");
        let address =
            |(rank, port): (usize, usize), mtu| Address { mtu, ..self.addresses[rank][port] };
        let ours = paths.iter().map(|path| make(path.from.1)).collect::<Result<Vec<_>>>();
        let asked = ours.as_ref().map_err(Clone::clone).map(|ours| {
            by_rank(paths.iter().zip(ours).map(|(path, probe)| (path.to.0, (*path, probe.offer()))))
        });
        let asked: BTreeMap<_, Vec<(Path, ProbeOffer)>> = call.deal(asked)?;

        // Connecting fails by itself where RoCE has no route.
        let (mut failed, mut targets) = (Vec::new(), Vec::new());
        let answered = asked.into_values().flatten().try_for_each(|(path, theirs)| {
            let mut probe = make(path.to.1)?;
            match probe.connect(address(path.from, path.mtu), theirs, ack_timeout) {
                Ok(()) => targets.push((path, probe)),
                Err(cause) => failed.push((path, cause.to_string())),
            }
            Ok(())
        });
        let offers =
            || by_rank(targets.iter().map(|(path, probe)| (path.from.0, (*path, probe.offer()))));
        let offers =
            Vec::from_iter(call.deal(answered.map(|()| offers()))?.into_values().flatten());

        let (mut ours, mut started) = (ours?, Vec::new());
        for (path, probe) in paths.iter().zip(&mut ours) {
            let Some(&(_, theirs)) = offers.iter().find(|(answered, _)| answered == path) else {
                continue;
            };
            let connected = probe.connect(address(path.to, path.mtu), theirs, ack_timeout);
            started.push((*path, connected.and_then(|()| probe.start(theirs)), probe));
        }
        let due = Instant::now() + self.patience;
        for (path, began, probe) in started {
            failed.extend(
                began.and_then(|()| probe.finish(due)).err().map(|cause| (path, cause.to_string())),
            );
        }
        let mut failed = call.gather(Ok(failed))?.concat();
        targets.retain(|(path, probe)| {
            !probe.has_received() && failed.iter().all(|(known, _)| known != path)
        });
        let garbled = targets.iter().map(|(path, _)| (*path, "wrong bytes arrived".to_owned()));
        failed.extend(call.gather(Ok(Vec::from_iter(garbled)))?.concat());
        Ok(failed)
    }
}
