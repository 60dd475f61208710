//! Teams and peers.

use core::fmt;
use core::marker::PhantomData;

use warpwire_abi::{BarrierKind, Members};
use warpwire_simt::mem;

use crate::{NotSend, Result, fault};

/// A rank to communicate with, which may be this one. It stands for NCCL's pair of a team and a peer index, or
/// NVSHMEM's PE number. Only a [`Team`] makes one, so it is always in range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Peer(pub(crate) u32, NotSend);

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.0).finish()
    }
}

impl Peer {
    /// `rank` is in the world.
    #[inline(always)]
    pub(crate) fn new(rank: u32) -> Self {
        Self(rank, PhantomData)
    }

    /// Returns the peer's rank in the world, like `ncclTeamRankToWorld`.
    #[inline(always)]
    pub fn rank(self) -> usize {
        self.0 as usize
    }
}

/// A set of one or more ranks in ascending order, like NCCL's `ncclTeam` and NVSHMEM's `nvshmem_team_t`.
#[derive(Clone, Copy, Debug)]
pub struct Team {
    /// Member `i` is entry `first + i * stride` of this list of `u32` ranks, or, where the address
    /// is zero, that rank itself.
    pub(crate) list: u64,
    pub(crate) first: u32,
    pub(crate) stride: u32,
    pub(crate) size: u32,
    /// This rank's position, if it is a member.
    pub(crate) position: Option<u32>,
    pub(crate) me: Peer,
    /// Whose barriers it uses.
    pub(crate) kind: BarrierKind,
}

impl Team {
    #[inline(always)]
    pub(crate) fn world(rank: u32, size: u32) -> Self {
        Self::listed(0, Members { size, me: rank }, rank, BarrierKind::World)
    }

    #[inline(always)]
    pub(crate) fn listed(list: u64, members: Members, rank: u32, kind: BarrierKind) -> Self {
        Self {
            list,
            first: 0,
            stride: 1,
            size: members.size,
            position: Some(members.me),
            me: Peer::new(rank),
            kind,
        }
    }

    /// Returns the number of members, like `nvshmem_team_n_pes`.
    #[inline(always)]
    pub fn size(self) -> usize {
        self.size as usize
    }

    /// Returns this rank as a peer, whether or not it is a member.
    #[inline(always)]
    pub fn me(self) -> Peer {
        self.me
    }

    /// Returns the member at position `index`, like `ncclTeamRankToWorld` and `nvshmem_team_translate_pe`.
    ///
    /// # Errors
    /// Faults if `index` is not below the team's size.
    #[inline(always)]
    #[track_caller]
    pub fn peer(self, index: usize) -> Result<Peer> {
        if index >= self.size() {
            return Err(fault!("peer {} is out of range: the team has {}", index, self.size));
        }
        Ok(self.member(index as u32))
    }

    /// Returns every member once. It starts with this rank, or with the first member if this rank is not one,
    /// so that ranks do not all send to the same peer at the same moment.
    #[inline(always)]
    pub fn peers(self) -> impl ExactSizeIterator<Item = Peer> + Clone {
        (0..self.size).map(move |steps| self.after(steps))
    }

    /// Returns the member `steps` positions after this rank, wrapping around; before it if `steps` is negative.
    /// A rank that is not a member counts from the first member.
    #[inline(always)]
    pub fn neighbour(self, steps: i32) -> Peer {
        self.after(steps.rem_euclid(self.size.cast_signed().max(1)).cast_unsigned())
    }

    /// Returns the position of `peer` in the team, or `None` if it is not a member. Like `ncclTeamRankToTeam`,
    /// and for this rank `nvshmem_team_my_pe`.
    #[inline(always)]
    pub fn index_of(self, peer: Peer) -> Option<usize> {
        let index = if peer == self.me {
            self.position
        } else if self.list == 0 {
            position(peer.0, self.first, self.stride, self.size)
        } else {
            (0..self.size).find(|&index| self.member(index) == peer)
        };
        index.map(|index| index as usize)
    }

    /// Returns the team of the `size` members at positions `first`, `first + stride` and so on. This rank need
    /// not be among them. Like `nvshmem_team_split_strided`, but it involves no other rank.
    ///
    /// # Errors
    /// Faults if `size` or `stride` is zero, or if the last position is past the end of this team.
    #[inline(always)]
    #[track_caller]
    pub fn strided(self, first: usize, stride: usize, size: usize) -> Result<Team> {
        let last =
            size.checked_sub(1).and_then(|steps| steps.checked_mul(stride)?.checked_add(first));
        if stride == 0 || last.is_none_or(|last| last >= self.size()) {
            return Err(fault!(
                "{} members from {} with stride {} do not fit a team of {}",
                size,
                first,
                stride,
                self.size
            ));
        }
        let (first, stride, size) =
            (first as u32, if size == 1 { 1 } else { stride as u32 }, size as u32);
        Ok(Team {
            first: self.first + first * self.stride,
            stride: self.stride * stride,
            size,
            position: self.position.and_then(|mine| position(mine, first, stride, size)),
            ..self
        })
    }

    /// The member `steps` places on, for `steps` below the size.
    #[inline(always)]
    pub(crate) fn after(self, steps: u32) -> Peer {
        let index = self.position.unwrap_or(0) + steps;
        self.member(if index >= self.size { index - self.size } else { index })
    }

    #[inline(always)]
    pub(crate) fn member(self, index: u32) -> Peer {
        let entry = self.first + index * self.stride;
        if self.list == 0 {
            return Peer::new(entry);
        }
        // SAFETY: `strided` keeps every entry within the list, which outlives the launch.
        Peer::new(unsafe { mem::load((self.list as *const u32).add(entry as usize)) })
    }
}

/// Which of `first`, `first + stride` and so on `value` is, among the first `size`.
#[inline(always)]
fn position(value: u32, first: u32, stride: u32, size: u32) -> Option<u32> {
    let distance = value.checked_sub(first)?;
    let index = distance.checked_div(stride)?;
    (index * stride == distance && index < size).then_some(index)
}
