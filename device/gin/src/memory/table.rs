//! Where symmetric memory is on each rank.

use warpwire_abi::gdaki::Segment;
use warpwire_abi::{NOT_MAPPED, Proxy};
use warpwire_simt::{event, mem, multimem};

use crate::{DevComm, Peer};

/// The address of a window's or a devcomm's table in device memory: each rank's base address, after
/// a word with the address of its keys and one with the window's id. Before those, a window's has its multicast address or zero.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Table(u64);

impl Table {
    /// # Safety
    /// `address` is that of the first rank's entry, in a table that outlives the launch.
    #[inline(always)]
    pub(crate) unsafe fn new(address: u64) -> Self {
        Self(address)
    }

    #[inline(always)]
    pub(crate) fn place(self, offset: usize) -> event::Place {
        event::Place { table: self.0, offset: offset as u64 }
    }

    /// Where `peer`'s part is mapped, if it is.
    #[inline(always)]
    pub(crate) fn base(self, peer: Peer) -> Option<u64> {
        let base = self.entry(peer);
        (base != NOT_MAPPED).then_some(base)
    }

    /// Returns where `peer`'s part is mapped, if `peer`'s route is the direct one.
    ///
    /// Without a network every peer's is, so nothing branches on the entry. A put's load of it then
    /// overlaps the load of the data, which saves a trip to L2.
    #[inline(always)]
    pub(crate) fn direct(self, comm: DevComm, peer: Peer) -> Option<u64> {
        let Proxy { direct_from, direct_span, .. } = comm.header.proxy;
        match comm.network {
            false => Some(self.entry(peer)),
            true if peer.0.wrapping_sub(direct_from) < direct_span => self.base(peer),
            true => None,
        }
    }

    /// Without a network this looks nothing up, so that a put can load its data first.
    #[inline(always)]
    pub(crate) fn is_direct(self, comm: DevComm, peer: Peer) -> bool {
        !comm.network || self.direct(comm, peer).is_some()
    }

    /// Where `peer`'s part is mapped, or [`NOT_MAPPED`].
    #[inline(always)]
    pub(crate) fn entry(self, peer: Peer) -> u64 {
        // SAFETY: the table has an entry for every rank, and only teams make peers. Windows are
        // aligned to 256 bytes.
        unsafe {
            let base = mem::load_constant((self.0 as *const u64).add(peer.rank()));
            core::hint::assert_unchecked(base.is_multiple_of(256));
            base
        }
    }

    /// On the GDAKI route, the address of `rank`'s first [`Segment`].
    #[inline(always)]
    pub(crate) fn keys(self, rank: Peer) -> u64 {
        // SAFETY: that address is part of the table.
        let keys = unsafe { mem::load_constant((self.0 as *const u64).sub(2)) };
        keys + (rank.rank() * size_of::<Segment>()) as u64
    }

    /// The same for `rank` as the target of a request, which it can also be for its own.
    #[inline(always)]
    pub(crate) fn remote_keys(self, comm: DevComm, rank: Peer) -> u64 {
        let own = if rank.0 == comm.header.rank { comm.header.size - rank.0 } else { 0 };
        self.keys(rank) + u64::from(own) * size_of::<Segment>() as u64
    }

    /// The multicast address of a window's first byte, if it has one that this GPU's code can use.
    #[inline(always)]
    pub(crate) fn multicast(self) -> Option<u64> {
        // SAFETY: that word is part of a window's table.
        let base = unsafe { mem::load_constant((self.0 as *const u64).sub(3)) };
        (multimem::AVAILABLE && base != 0).then_some(base)
    }

    #[inline(always)]
    pub(crate) fn window(self) -> u32 {
        // SAFETY: the id is part of the table.
        let id = unsafe { mem::load_constant((self.0 as *const u64).sub(1)) };
        // Otherwise the load would wait until after the fence.
        mem::pin(id) as u32
    }
}
