//! The host structs that own the memory of the decode kernels' arguments.

use warpwire_kernels::moe::{self as kernels, BANKS, Layout, MAX_EXPERTS, THREADS};

use super::relay::Relay;
use crate::bind::bind_fields;
use crate::placement::Placement;
use crate::{Bf16, Buffer, Communicator, Result, Window};

/// The alignment of each part of a window or a batch. Matrix kernels want at least 128.
pub(super) const ALIGN: usize = 256;

pub(super) struct Exchange {
    notices: Window<u64>,
    pub(super) regions: Window<u8>,
    pub(super) region_bytes: usize,
    calls: Buffer<u64>,
    taken: Buffer<u32>,
    pub(super) mask: Buffer<u32>,
    pub(super) traffic: Buffer<u64>,
    pub(super) relay: Relay,
}

pub(super) struct Routing {
    pub(super) calls: Buffer<[u64; 2]>,
    pub(super) returned: Buffer<u32>,
    pub(super) returns: Buffer<warpwire_device::Vec16>,
    pub(super) selections: Buffer<u64>,
    pub(super) own_rows: Buffer<u32>,
}

pub(super) struct Delivery {
    pub(super) rows: Buffer<u8>,
    pub(super) scales: Buffer<u32>,
    pub(super) counts: Buffer<i32>,
    pub(super) statistics: Buffer<i32>,
}

/// The experts' outputs for a combine, made from a `&Buffer<Bf16>` or a `&Window<Bf16>`. A network sends a window's
/// rows from where they lie, so that form is like DeepEP's `zero_copy`.
#[derive(Clone, Debug)]
pub struct ExpertOutputs {
    pub(super) rows: Buffer<Bf16>,
    pub(super) window: Option<Window<Bf16>>,
}

impl From<&Buffer<Bf16>> for ExpertOutputs {
    fn from(rows: &Buffer<Bf16>) -> Self {
        Self { rows: rows.clone(), window: None }
    }
}

impl From<&Window<Bf16>> for ExpertOutputs {
    fn from(window: &Window<Bf16>) -> Self {
        Self { rows: window.local(), window: Some(window.clone()) }
    }
}

pub(super) struct Outputs {
    pub(super) rows: Buffer<Bf16>,
    pub(super) window: Window<Bf16>,
}

impl Exchange {
    /// The size of a window whose regions have `region_bytes`.
    pub(super) fn bytes(ranks: usize, region_bytes: usize) -> usize {
        (size_of::<u64>() * BANKS * ranks).next_multiple_of(ALIGN) + BANKS * ranks * region_bytes
    }

    /// Collective. With a `placement`, the exchange is hierarchical.
    pub(super) fn new(
        comm: &Communicator,
        bytes: usize,
        blocks: usize,
        masking: bool,
        placement: Option<&Placement>,
    ) -> Result<Self> {
        let (ranks, window) = (comm.size(), comm.window::<u8>("moe", bytes)?);
        let start = Self::bytes(ranks, 0);
        let region_bytes = Layout::region_of((bytes - start) / BANKS, ranks);
        let slots = match placement {
            Some(placement) => Relay::slots(comm, placement, region_bytes)?,
            None => window.slice(..0)?,
        };
        Ok(Self {
            notices: window.slice(..start)?.cast()?,
            regions: window.slice(start..)?,
            region_bytes,
            calls: comm.buffer(blocks)?,
            taken: comm.buffer(MAX_EXPERTS + 2)?,
            mask: comm.buffer(if masking { ranks } else { 0 })?,
            traffic: comm.buffer(blocks * THREADS / 32)?,
            relay: Relay::new(comm, placement, slots, blocks)?,
        })
    }
}

bind_fields!(Exchange { notices, regions, region_bytes, calls, taken, mask, traffic, relay });
bind_fields!(Routing { calls, returned, returns, selections, own_rows });
bind_fields!(Delivery { rows, scales, counts, statistics });
bind_fields!(Outputs { rows, window });
