//! Which ranks share a host, and who acts for whom.
//!
//! A *host* is a direct team. Hosts are numbered in the order of their lowest ranks. On each host, every rank of the job
//! has one *agent*, through which its data enters and leaves that host, and whose *client* it is. On its own host a rank is
//! its own agent, and among hosts of one size its agents are its rail.

use warpwire_device::prelude::*;

use super::Ranks;

/// Marks the entry of [`Hosts::order`] that is the last of its host.
pub const ENDS_HOST: u32 = 1 << 31;

/// The tables of one rank. Entries with two numbers have the first in their high half.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Hosts {
    /// All ranks, host by host. Values are reduced in this order.
    pub order: Span<u32>,
    /// Where each host starts in `order`, and the last ends.
    pub starts: Span<u32>,
    /// For each rank: its host, and its position in `order`.
    pub places: Span<u32>,
    /// For each rank: its agent on this host, and which of that agent's clients it is.
    pub seats: Span<u32>,
    /// This rank's clients, itself among them.
    pub clients: Span<u32>,
    /// This rank's agent on each host.
    pub agents: Span<u32>,
    /// The ranks of this host, and this rank's clients and agents, in ascending order.
    pub neighbours: Span<u32>,
    /// This rank's host.
    pub host: u32,
    /// Where that starts in `order`.
    pub start: u32,
    /// How many ranks it has.
    pub members: u32,
    /// Which of them this rank is.
    pub member: u32,
}

impl Hosts {
    #[inline(always)]
    pub(super) fn count(&self) -> u32 {
        self.agents.len() as u32
    }

    /// The rank at `position` in the order.
    #[inline(always)]
    pub(super) fn rank_at(&self, position: u32) -> u32 {
        entry(self.order, position) & !ENDS_HOST
    }

    /// Where `host` starts in the order, and how many ranks it has.
    #[inline(always)]
    pub(super) fn extent(&self, host: u32) -> (u32, u32) {
        let start = entry(self.starts, host);
        (start, entry(self.starts, host + 1).wrapping_sub(start))
    }

    /// The host of `rank`, and its position in the order.
    #[inline(always)]
    pub(super) fn place(&self, rank: u32) -> (u32, u32) {
        halves(entry(self.places, rank))
    }

    /// The agent of `rank` on this host, and which of its clients that rank is.
    #[inline(always)]
    pub(super) fn seat(&self, rank: u32) -> (u32, u32) {
        halves(entry(self.seats, rank))
    }

    /// Whether `host` may have some of `ranks`. Only for a single rank does it look.
    #[inline(always)]
    pub(super) fn may_have(&self, host: u32, ranks: Ranks) -> bool {
        ranks.count > 1 || (ranks.count == 1 && self.place(ranks.first).0 == host)
    }
}

#[inline(always)]
fn halves(entry: u32) -> (u32, u32) {
    (entry >> 16, entry & 0xffff)
}

/// Zero past the table's end. It cannot fail, so it costs no code for a fault.
#[inline(always)]
pub(super) fn entry(table: Span<u32>, index: u32) -> u32 {
    if (index as usize) < table.len() { table.load(index as usize) } else { 0 }
}
