//! Sets the verbs transport up: its engines with the communicator, its queue pairs with each devcomm.

use std::sync::Arc;
use std::time::Duration;

use warpwire_abi::CommHeader;
use warpwire_bootstrap::{OrCannot, Result};
use warpwire_proxy::Handle;
use warpwire_proxy::transport::verbs::{
    self, Group, GroupSpec, Groups, Layout, Pinned, Ports, Spread, Verbs, VerbsSpec,
};
use warpwire_rdma::{Nic, Ordering};

use super::{Losses, Network, Registered, connect, keys};
use crate::collective::CollectiveCall;
use crate::cuda::retire::Quiet;
use crate::device::Device;
use crate::memory::Memory;
use crate::rank::Rank;
use crate::requirements::Requirements;
use crate::settings;
use crate::symmetric::Symmetric;

/// What a rank needs to make queue pairs.
pub(super) struct Engines {
    peers: Vec<usize>,
    recovery: Duration,
    timeout: Duration,
    spread: Spread,
    /// One for each engine.
    groups: Vec<Groups>,
}

/// Destroys a devcomm's queue pairs when it is dropped. They serve the peers' requests too, so they
/// last until every rank is done with it.
struct Teardown(u32, Vec<(Groups, Handle)>);

impl Network {
    /// Collective: decides whether to stage, and starts the proxy engines.
    pub(super) fn start_verbs(
        &mut self,
        call: &mut CollectiveCall<'_>,
        rank: &Rank,
        peers: &[usize],
    ) -> Result<()> {
        let Rank { control, topology, .. } = rank;
        let ports = self.ports.clone().expect("a verbs route has a NIC");
        let survey = || {
            let recovery =
                Duration::from_millis(rank.settings.value(&settings::RECOVERY_MS)? as u64);
            let mut reports_psns = true;
            for nic in &ports.nics {
                reports_psns &= verbs::reports_psns(nic, false, control.deadline.span / 3)
                    .cannot("use the NIC")?;
            }
            Ok((recovery, reports_psns))
        };
        let (recovery, reports_psns) = call.all_ok(survey())?;
        if !reports_psns {
            tracing::warn!(nic = %ports.nics[0], "the NIC does not report sequence numbers, so a link that goes down ends the job");
        }
        let spread = self.agree_on_spread(call, rank, (&ports, reports_psns))?;
        if spread.out_of_order {
            // If their trial fails, ordered ones get another.
            self.losses = Losses::new(control, true);
        }
        let reach =
            ports.nics.iter().try_for_each(|nic| reach_windows(rank, nic, self.route.is_soft()));
        if let (Err(cause), false) = (&reach, self.net_config.always_staged) {
            warpwire_bootstrap::warn_once(format_args!(
                "staging all RDMA transfers through host memory: {cause}"
            ));
        }
        let staged = self.net_config.always_staged || reach.is_err();
        (self.net_config.staged, self.net_config.substreams) =
            (call.gather(Ok(staged))?.contains(&true), 1);

        // A devcomm with remote atomics has queue pairs to direct peers too, which also have to recover.
        let is_linked = |other: &usize| {
            peers.binary_search(other).is_ok()
                || (*other != control.link.rank && !self.net_config.staged)
        };
        let linked = Vec::from_iter((0..control.link.size).filter(is_linked));
        let (sockets, directories) =
            match self.net_config.connects_on_use(self.route, control.link.size) {
                true => (Vec::new(), connect::directories(call, rank, &self.net_config, &linked)?),
                false => (
                    connect::sockets(call, control, topology, &self.net_config, &linked)?,
                    Vec::new(),
                ),
            };
        let start = || {
            let receive_ring = self.open_receive_ring(true)?;
            let receive_ring = receive_ring.map(|receive_ring| {
                pin(&ports, &self.receive_ring_memory[0])
                    .map(|memory| (receive_ring, Arc::new(memory)))
            });
            let (receive_ring, mut all) = (receive_ring.transpose()?, Vec::new());
            let (mut sockets, mut directories) = (sockets.into_iter(), directories.into_iter());
            for _ in 0..self.net_config.threads {
                let (transport, groups) = Verbs::new(VerbsSpec {
                    me: control.link.rank,
                    ports: ports.clone(),
                    reports_psns,
                    sockets: sockets
                        .next()
                        .into_iter()
                        .flatten()
                        .map(|(peer, _, socket)| (peer, socket))
                        .collect(),
                    directory: directories.next(),
                    windows: self.registry.windows.clone(),
                    receive_ring: receive_ring.clone(),
                })
                .cannot("start the verbs transport")?;
                self.spawn(transport, rank)?;
                all.push(groups);
            }
            self.verbs = Some(Engines {
                peers: peers.to_vec(),
                recovery,
                timeout: control.deadline.span,
                spread,
                groups: all,
            });
            Ok(())
        };
        call.all_ok(start())
    }

    /// Collective: takes out-of-order queue pairs if they work on every port of every rank, and recover no worse.
    fn agree_on_spread(
        &self,
        call: &mut CollectiveCall<'_>,
        Rank { control, settings, .. }: &Rank,
        (ports, reports_psns): (&Ports, bool),
    ) -> Result<Spread> {
        let works = |nic: &Arc<Nic>| {
            let reports = verbs::reports_psns(nic, true, control.deadline.span / 3);
            let reports = reports
                .inspect_err(|cause| tracing::debug!(%nic, %cause, "no out-of-order queue pairs"));
            reports.is_ok_and(|reports| reports >= reports_psns)
        };
        let pairs = settings.read(&settings::QUEUE_PAIRS)?;
        call.expect(
            "value of WARPWIRE_QUEUE_PAIRS",
            pairs.map_or("unset".into(), |count| count.to_string()),
        );
        let is_able = self.net_config.may_reorder && ports.nics.iter().all(works);
        let out_of_order = !call.gather(Ok(is_able))?.contains(&false);
        let least = if ports.layout == Layout::Striped { 2 } else { 1 };
        Ok(Spread {
            out_of_order,
            pairs: pairs.unwrap_or(if out_of_order { 2 * least } else { least }).max(least),
        })
    }

    /// Whether its queue pairs are out-of-order ones.
    pub(crate) fn reorders(&self) -> bool {
        self.verbs.as_ref().is_some_and(|engines| engines.spread.out_of_order)
    }

    /// Collective: on a verbs route, gives each engine its queue pairs for a new devcomm. They may be
    /// used once another all-gather has followed.
    pub(super) fn connect_queues(
        &self,
        call: &mut CollectiveCall<'_>,
        registered: &Registered,
        wanted: Requirements,
        header: &CommHeader,
        rings: &Arc<Memory>,
    ) -> Result<()> {
        let Some((Engines { peers, recovery, timeout, spread, groups }, ports)) =
            self.verbs.as_ref().zip(self.ports.as_ref())
        else {
            return Ok(());
        };
        let (me, engines) = (header.rank as usize, groups.len().min(wanted.contexts));
        let make = || {
            let staging = Arc::new(pin(ports, rings)?);
            // While the next route has yet to be tried, a dead fabric should not hold it up.
            let recovery = if self.losses.is_tentative() { Duration::ZERO } else { *recovery };
            let lease = ports.await_lease(recovery).cannot("make queue pairs")?;
            let make_one = |engine: usize| {
                let spec = GroupSpec {
                    devcomm: registered.id,
                    me,
                    ranks: ports.addresses.len(),
                    peers,
                    atomics: wanted.remote_atomics,
                    engines,
                    contexts: (wanted.contexts - engine).div_ceil(engines),
                    traffic_class: wanted.traffic_class,
                    spread: *spread,
                    patience: recovery.saturating_add(*timeout),
                    on_use: self.net_config.connects_on_use(self.route, ports.addresses.len()),
                    recovery,
                    staged: self
                        .net_config
                        .staged
                        .then_some(self.net_config.staging_bytes / engines),
                };
                let mail = spec
                    .mailbox_bytes()
                    .map(|bytes| pin(ports, &Arc::new(Memory::pinned(self.device, bytes)?)));
                // SAFETY: the memory is new and pinned, and has that size.
                unsafe { Group::new(&lease, spec, staging.clone(), mail.transpose()?) }
                    .cannot("make queue pairs")
            };
            (0..engines).map(make_one).collect::<Result<Vec<_>>>()
        };
        if self.net_config.staged {
            call.expect("size of staging", self.net_config.staging_bytes);
        }
        let made = make();
        let offers = made.as_ref().map(|all| {
            let to = |rank| (rank, all.iter().map(|group| group.offer(rank)).collect::<Vec<_>>());
            let linked = (0..ports.addresses.len()).map(to);
            linked.filter(|(_, offers)| offers.iter().any(|offer| !offer.is_empty())).collect()
        });
        let offers = call.deal(offers.map_err(Clone::clone))?;

        let handles = self.engines.iter().map(|engine| engine.handle().clone());
        let teardown = Teardown(registered.id, groups.iter().cloned().zip(handles).collect());
        self.registry.keep(registered.id, teardown);
        let connect = |(engine, mut group): (usize, Group)| {
            let offer = |rank| offers.get(&rank).map_or(&[][..], |offers| &offers[engine]);
            let connected = group.connect(offer);
            connected
                .cannot(format_args!("connect port {} of rank {me}", ports.nics[ports.home()]))?;
            groups[engine].attach(group);
            Ok(())
        };
        call.all_ok(made?.into_iter().enumerate().try_for_each(connect))
    }
}

/// Registers pinned memory.
fn pin(ports: &Ports, memory: &Arc<Memory>) -> Result<Pinned> {
    let (bytes, owner) = (memory.bytes, Arc::new(Quiet::new(memory.clone())));
    // SAFETY: the owner holds the memory.
    unsafe { Pinned::new(&ports.nics, memory.address, bytes, owner) }
        .cannot(format_args!("register {bytes} bytes with the NIC (is `ulimit -l` enough?)"))
}

/// Fails, with the reason, unless the NIC can read and write this rank's windows directly (GPUDirect RDMA).
pub(super) fn reach_windows(rank: &Rank, nic: &Arc<Nic>, soft: bool) -> Result<()> {
    const BYTES: usize = 4096;
    let Device::Cuda(gpu) = rank.device else { return Ok(()) };
    gpu.check_rdma_order(soft)?;
    let memory = Symmetric::sample(rank, BYTES)?;
    // SAFETY: the region is dropped at once.
    unsafe { keys::register(nic, &memory, 0..BYTES, Ordering::Strict) }.map(drop)
}

impl Drop for Teardown {
    fn drop(&mut self) {
        for (groups, engine) in &self.1 {
            groups.retire(self.0);
            engine.wake();
        }
    }
}
