//! Which algorithm serves a call, and with how many blocks.

use warpwire_kernels::collectives::VECTOR_BYTES;

use super::builder::{Geometry, LINE};

/// Says how a collective moves its data. By default the fastest is chosen, by size, route and number of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// Sends in one hop, with a flag in every word and no fence, like NCCL's LL protocol. It serves small sizes
    /// among direct peers.
    LowLatency,
    /// Pipelines the data through staging. Every rank sends straight to those that need its data.
    OneHop,
    /// Gives each rank one part of an `all_reduce`, `reduce` or `broadcast`, and has it pass its result on, so no
    /// link carries more than it must. Other collectives take one hop.
    TwoHops,
}

/// The limits below are on the bytes that one hop makes a rank receive, its own included.
/// `warpwire bench algorithms` measures where they belong.
const LOW_LATENCY_BYTES: usize = 1 << 20;
const ONE_HOP_BYTES: usize = 2 << 20;
const NETWORK_ONE_HOP_BYTES: usize = 512 << 10;

/// How a part is divided among the blocks.
pub(super) struct Division {
    pub(super) blocks: usize,
    pub(super) piece_bytes: usize,
}

impl Geometry {
    /// Chooses the algorithm for a collective that, in one hop, would send `part_bytes` from each rank to each
    /// other.
    pub(super) fn choose(&self, part_bytes: usize, wanted: Option<Algorithm>) -> Algorithm {
        let received = part_bytes.saturating_mul(self.ranks);
        let can_flag = !self.networked && part_bytes <= self.blocks * self.flagged_bytes;
        let one_hop_bytes = if self.networked { NETWORK_ONE_HOP_BYTES } else { ONE_HOP_BYTES };
        match wanted {
            Some(Algorithm::LowLatency) if can_flag => Algorithm::LowLatency,
            Some(staged @ (Algorithm::OneHop | Algorithm::TwoHops)) => staged,
            _ if can_flag && received <= LOW_LATENCY_BYTES => Algorithm::LowLatency,
            _ if self.ranks == 1 || received <= one_hop_bytes => Algorithm::OneHop,
            _ => Algorithm::TwoHops,
        }
    }

    /// Divides a `LowLatency` call. While there are blocks to spare, each thread waits for at most one vector.
    pub(super) fn divide_flagged(&self, part_bytes: usize) -> Division {
        let at_once = self.threads.saturating_sub(self.ranks.next_multiple_of(32)) / self.ranks;
        let least = VECTOR_BYTES << at_once.max(1).ilog2();
        let piece_bytes = part_bytes.div_ceil(self.blocks).next_power_of_two().max(least);
        let piece_bytes = piece_bytes.min(self.flagged_bytes);
        Division { blocks: part_bytes.div_ceil(piece_bytes.max(1)).max(1), piece_bytes }
    }

    /// Divides a staged call into equal pieces, as few for each block as the staging allows.
    pub(super) fn divide_staged(&self, part_bytes: usize) -> Division {
        let least = self.least_piece_bytes.min(self.piece_bytes);
        let blocks = (part_bytes / least).clamp(1, self.blocks);
        let pieces = part_bytes.div_ceil(blocks * self.piece_bytes).max(1);
        let piece_bytes = part_bytes.div_ceil(blocks * pieces).max(1).next_multiple_of(LINE);
        Division { blocks, piece_bytes }
    }
}
