//! The host structs that own the memory of the prefill kernels' arguments.

use std::ops::Range;

use warpwire_kernels::moe::prefill::{self as kernels, Choice, Flow, Form, Shape};

use super::flows::Hosts;
use crate::bind::bind_fields;
use crate::{Buffer, Communicator, Result, Window};

/// The experts that some tokens or rows select, and their weights: DeepEP's `topk_idx` and `topk_weights`.
#[derive(Clone, Copy, Debug)]
pub struct TopK<'a> {
    /// The experts' ids, `[tokens, topk]`. An id of -1 selects none.
    pub ids: &'a Buffer<i64>,
    /// The weight of each selection, `[tokens, topk]`.
    pub weights: &'a Buffer<f32>,
}

/// The buffers into which [`Prefill::layout`](crate::Prefill::layout) writes how many of this rank's tokens each
/// destination gets. They match the results of DeepEP's `get_dispatch_layout`.
#[derive(Clone, Copy, Debug)]
pub struct PrefillLayout<'a> {
    /// The number of tokens for each rank, `[ranks]`.
    pub per_rank: &'a Buffer<i32>,
    /// The number of tokens for each host, `[hosts]`. Hosts are in the order of their first ranks.
    pub per_host: &'a Buffer<i32>,
    /// The number of tokens for each expert, `[experts]`.
    pub per_expert: &'a Buffer<i32>,
    /// Whether each token goes to each rank, as 1 or 0, `[tokens, ranks]`.
    pub in_rank: &'a Buffer<u8>,
}

pub(super) struct Exchange {
    pub(super) shape: Shape,
    flows: Buffer<Flow>,
    host_of: Buffer<u32>,
    tags: Window<u64>,
    choices: Window<Choice>,
    first_rows: Window<u32>,
    leads: Window<u32>,
    landings: Window<u64>,
    pub(super) staging: Window<u8>,
    block_counts: Buffer<u32>,
    tallies: Buffer<u32>,
    arrived: Buffer<u64>,
    pub(super) traffic: Buffer<u64>,
}

pub(super) struct Routes {
    running: Buffer<u32>,
    first_rows: Buffer<u32>,
    longest: Buffer<u32>,
    pub(super) counts: Buffer<i32>,
    pub(super) form: usize,
    pub(super) origins: Buffer<i32>,
    order: Buffer<u32>,
    leads: Buffer<u32>,
    extents: Buffer<[u32; 2]>,
}

pub(super) struct Index {
    pub(super) token_stride: usize,
    pub(super) source_ends: Buffer<i32>,
    pub(super) expert_ends: Buffer<i32>,
    pub(super) expert_rows: Buffer<i32>,
    pub(super) statistics: Buffer<i32>,
}

/// The bytes of the window that each part takes.
pub(super) struct Parts {
    tags: Range<usize>,
    choices: Range<usize>,
    first_rows: Range<usize>,
    leads: Range<usize>,
    landings: Range<usize>,
    /// The last part. If its end overflows it saturates, and the window is then refused as too large.
    pub(super) staging: Range<usize>,
}

impl Parts {
    pub(super) fn of(shape: Shape) -> Self {
        let mut end = 0_usize;
        let mut part = |block_bytes: usize| {
            let start = end.next_multiple_of(256);
            end = start.saturating_add(block_bytes.saturating_mul(shape.blocks as usize));
            start..end
        };
        Self {
            tags: part(shape.block_tags() * size_of::<u64>()),
            choices: part(shape.ranks as usize * shape.mailbox() * size_of::<Choice>()),
            first_rows: part(shape.direct_slots as usize * size_of::<u32>()),
            leads: part(
                shape.direct_slots as usize * shape.block_tokens as usize * size_of::<u32>(),
            ),
            landings: part(shape.direct_slots as usize * size_of::<u64>()),
            staging: part(shape.block_slots() * shape.slot_bytes as usize),
        }
    }
}

impl Exchange {
    pub(super) fn new(comm: &Communicator, shape: Shape, hosts: &Hosts) -> Result<Self> {
        let parts = Parts::of(shape);
        let window = comm.window::<u8>("prefill", parts.staging.end)?;
        let host_of: Vec<_> = (0..comm.size()).map(|rank| hosts.host_of(rank) as u32).collect();
        Ok(Self {
            shape,
            flows: comm.buffer_from(&hosts.flows(comm.rank()))?,
            host_of: comm.buffer_from(&host_of)?,
            tags: window.slice(parts.tags)?.cast()?,
            choices: window.slice(parts.choices)?.cast()?,
            first_rows: window.slice(parts.first_rows)?.cast()?,
            leads: window.slice(parts.leads)?.cast()?,
            landings: window.slice(parts.landings)?.cast()?,
            staging: window.slice(parts.staging)?,
            block_counts: comm.buffer(shape.ranks as usize * shape.blocks as usize)?,
            tallies: comm.buffer(shape.tally_words() * shape.blocks as usize)?,
            arrived: comm.buffer(1)?,
            traffic: comm.buffer(2)?,
        })
    }
}

impl Routes {
    /// Where each part ends, in words. The counts come first.
    pub(super) fn ends(shape: Shape) -> [usize; 7] {
        let (blocks, mut end) = (shape.blocks as usize, 0);
        let tokens = blocks * shape.block_tokens as usize;
        [
            1 + shape.local_experts as usize,
            blocks,
            blocks * shape.flows(),
            blocks * shape.block_counts(),
            tokens * shape.topk as usize,
            tokens * shape.branches().len(),
            2 * (shape.local_experts as usize + 1),
        ]
        .map(|words| {
            end += words;
            end
        })
    }

    pub(super) fn within(memory: &Buffer<u32>, shape: Shape) -> Result<Self> {
        let [counts, longest, first_rows, running, order, leads, extents] = Self::ends(shape);
        Ok(Self {
            running: memory.slice(first_rows..running)?,
            first_rows: memory.slice(longest..first_rows)?,
            longest: memory.slice(counts..longest)?,
            counts: memory.slice(..counts)?.cast()?,
            form: Form::Plain as usize,
            origins: memory.slice(..0)?.cast()?,
            order: memory.slice(running..order)?,
            leads: memory.slice(order..leads)?,
            extents: memory.slice(leads..extents)?.cast()?,
        })
    }

    pub(super) fn is(&self, form: Form) -> bool {
        self.form == form as usize
    }
}

bind_fields!(Exchange {
    shape,
    flows,
    host_of,
    tags,
    choices,
    first_rows,
    leads,
    landings,
    staging,
    block_counts,
    tallies,
    arrived,
    traffic
});
bind_fields!(Routes { running, first_rows, longest, counts, form, origins, order, leads, extents });
bind_fields!(Index { token_stride, source_ends, expert_ends, expert_rows, statistics });
bind_fields!(TopK<'_> => TopK { ids, weights });
bind_fields!(PrefillLayout<'_> => Demand { per_rank, per_host, per_expert, in_rank });
