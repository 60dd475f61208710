//! One range of addresses that stands for a symmetric allocation on every rank of the direct team.

use std::os::fd::AsFd;

use warpwire_bootstrap::{ErrorKind, Mailbox, OrCannot, Result, warn_once};
use warpwire_simt::multimem::Binding;

use super::{Symmetric, mapping};
use crate::collective::CollectiveCall;
use crate::memory::{Location, Memory, Physical, Shape, multicast};
use crate::rank::Rank;

pub(crate) struct Multicast {
    /// On the emulator. It is dropped before its addresses.
    _binding: Option<Binding>,
    pub(crate) range: Memory,
    /// On a GPU.
    object: Option<Physical>,
}

impl Multicast {
    /// Lets the memory go, which no rank uses.
    pub(crate) fn unbind(self) {
        if let Some(Err(cause)) =
            self.object.as_ref().map(|object| multicast::unbind(object, self.range.bytes))
        {
            tracing::warn!("a suspended window may keep its memory: {cause}");
        }
    }
}

impl Symmetric {
    /// Whether it is one allocation of device memory on this rank.
    pub(crate) fn is_one_device_part(&self) -> bool {
        let parts = self.own.mapping().map(|mapping| Vec::from_iter(mapping.parts()));
        self.deferred.is_none()
            && matches!(parts.as_deref(), Some([(_, part)]) if part.location == Location::Device)
    }

    /// Collective: binds the first `bytes` of every rank's memory, which is [one device part](Self::is_one_device_part).
    /// A rank that is alone in its direct team gets `None`.
    pub(crate) fn bind(
        &self,
        rank: &Rank,
        call: &mut CollectiveCall<'_>,
        bytes: usize,
    ) -> Result<Option<Multicast>> {
        let (team, gpu) = (&rank.topology.direct, rank.device.gpu());
        let reserve = || {
            Shape::plan(rank.device, &[(Location::Device, bytes)])?
                .reserve(rank.device, gpu.as_slice())
        };
        let range = call.all_ok((team.len() > 1).then(reserve).transpose())?;
        if gpu.is_none() {
            let table = self.table();
            let members = Vec::from_iter(team.iter().map(|&peer| table[peer]));
            return Ok(range.map(|range| Multicast {
                _binding: Some(Binding::new(range.address, &members)),
                range,
                object: None,
            }));
        }
        let object = share_object(rank, call, range.as_ref().map(|range| range.bytes))?;
        // Binding blocks until all have joined, so none may have failed to.
        call.all_ok(object.iter().try_for_each(multicast::join))?;
        call.all_ok(object.iter().zip(&range).try_for_each(|(object, range)| {
            multicast::bind(object, self.own.address, range.bytes)?;
            mapping(range).map(0, object)
        }))?;
        Ok(range.map(|range| Multicast { _binding: None, range, object }))
    }
}

/// Turns a failure that all ranks know of into a warning.
pub(crate) fn or_warn(rank: &Rank, outcome: Result<()>) -> Result<bool> {
    let Err(cause) = outcome else { return Ok(true) };
    if rank.control.link.check().is_err() || cause.kind() == ErrorKind::Mismatch {
        return Err(cause);
    }
    if rank.control.link.rank == 0 {
        warn_once(format_args!(
            "multimem is not used, so its calls cost one access for each direct peer: {cause}"
        ));
    }
    Ok(false)
}

/// Collective: the first rank of each team makes a multicast object of `bytes`, and the others import it.
fn share_object(
    rank: &Rank,
    call: &mut CollectiveCall<'_>,
    bytes: Option<usize>,
) -> Result<Option<Physical>> {
    let (topology, label) = (&rank.topology, u128::from(call.number()).to_le_bytes());
    let (team, across_hosts) = (&topology.direct, topology.is_across_hosts());
    let make = |(gpu, bytes)| {
        let object = multicast::create(gpu, team.len(), bytes, across_hosts)?;
        let offer = |&peer: &usize| {
            if !across_hosts {
                Mailbox::post(topology.places[peer].mailbox, label, object.export()?.as_fd())
                    .cannot(format_args!("share a multicast object with rank {peer}"))?;
            }
            Ok((peer, across_hosts.then(|| object.export_to_fabric()).transpose()?))
        };
        let offers = team[1..].iter().map(offer).collect::<Result<Vec<_>>>()?;
        Ok((object, offers))
    };
    let made: Result<Option<_>> =
        rank.device.gpu().zip(bytes).filter(|_| team[0] == call.rank()).map(make).transpose();
    let offers =
        made.as_ref().map(|made| made.as_ref().map_or(Vec::new(), |(_, offers)| offers.clone()));
    let offered = call.deal(offers.map_err(Clone::clone));
    // The mailbox is emptied even after a failure.
    let posted = rank.mailbox.collect().cannot("receive a multicast object");
    let import = |handle| match handle {
        Some(handle) => Physical::import_from_fabric(rank.device, handle),
        None => {
            let found = posted?.into_iter().find(|(known, _)| *known == label);
            Physical::import(
                rank.device,
                found.ok_or("it did not arrive").cannot("receive a multicast object")?.1,
            )
        }
    };
    let imported = call.all_ok(offered?.into_values().next().map(import).transpose())?;
    Ok(imported.or(made?.map(|(object, _)| object)))
}
