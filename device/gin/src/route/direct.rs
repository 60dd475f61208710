//! The direct route: the calling threads store into the peer's mapped memory.
//!
//! Each call synchronises its group before and after. The first makes the group's stores part of
//! the put. The second puts every thread's share of the copy before the leader's release.

use bytemuck::Pod;
use warpwire_simt::thread::block_faulted;

use crate::comm::Resources;
use crate::fault::verdict;
use crate::{Coop, DevComm, Fault, Notify, Ordering, Peer, Result, SignalAdd, Span, View, fault};

#[inline(always)]
#[track_caller]
pub(crate) fn put<T: Pod>(
    comm: DevComm,
    coop: impl Coop,
    peer: Peer,
    to: View<T>,
    from: Span<T>,
    then: impl Notify,
) -> Result<()> {
    let Some(to) = to.on(peer) else { return Err(no_route(peer)) };
    let theirs = target(comm, peer, then)?;
    coop.sync();
    to.copy_share(coop, from);
    finish(comm, coop, theirs, then)
}

#[inline(always)]
#[track_caller]
pub(crate) fn put_value<T: Pod>(
    comm: DevComm,
    coop: impl Coop,
    peer: Peer,
    to: View<T>,
    value: T,
    then: impl Notify,
) -> Result<()> {
    let Some(to) = to.on(peer) else { return Err(no_route(peer)) };
    let theirs = target(comm, peer, then)?;
    coop.sync();
    if coop.is_leader() {
        to.store(0, value);
    }
    finish(comm, coop, theirs, then)
}

#[inline(always)]
#[track_caller]
pub(crate) fn get<T: Pod>(coop: impl Coop, peer: Peer, to: Span<T>, from: View<T>) -> Result<()> {
    let Some(from) = from.on(peer) else { return Err(no_route(peer)) };
    coop.sync();
    to.copy_share(coop, from);
    verdict(coop.all(!block_faulted()))
}

#[inline(always)]
#[track_caller]
pub(crate) fn signal(comm: DevComm, coop: impl Coop, peer: Peer, add: SignalAdd) -> Result<()> {
    let theirs = target(comm, peer, add)?;
    coop.sync();
    finish(comm, coop, theirs, add)
}

#[inline(always)]
#[track_caller]
pub(crate) fn resources(comm: DevComm, peer: Peer) -> Result<Resources> {
    match comm.resources_of(peer) {
        Some(theirs) => Ok(theirs),
        None => Err(no_route(peer)),
    }
}

/// Looks the peer's signals up ahead of the copy, so that the two loads overlap.
#[inline(always)]
#[track_caller]
fn target(comm: DevComm, peer: Peer, then: impl Notify) -> Result<Option<Resources>> {
    if then.split().0.is_some() { resources(comm, peer).map(Some) } else { Ok(None) }
}

#[inline(always)]
#[track_caller]
fn finish(
    comm: DevComm,
    coop: impl Coop,
    theirs: Option<Resources>,
    then: impl Notify,
) -> Result<()> {
    // After a fault some of the data may be missing, so no signal may vouch for it.
    verdict(coop.all(!block_faulted()))?;
    if coop.is_leader() {
        // Both are released to `Waitable::acquire`.
        let (add, tick) = then.split();
        if let (Some(theirs), Some(SignalAdd { signal, value })) = (theirs, add) {
            theirs.word(comm.header.layout.signal(signal.0)).add(value, Ordering::Release);
        }
        if let Some(tick) = tick {
            tick.0.word(comm).add(1, Ordering::Release);
        }
    }
    Ok(())
}

#[inline(always)]
#[track_caller]
fn no_route(peer: Peer) -> Fault {
    fault!("there is no route to rank {}: its memory cannot be mapped here", peer.0)
}
