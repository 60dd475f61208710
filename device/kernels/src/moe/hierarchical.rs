//! The kernels of a [hierarchical exchange](super::Relay). They are apart so that a flat one pays no register for it.

use warpwire_device::prelude::*;

use super::round::{Kind, Round};
use super::{Delivery, Exchange, Layout, Outputs, Phases, Routing};

/// Does what [`dispatch`](super::dispatch()) does, and sends a token once to each host.
#[kernel(max_threads = 512)]
pub fn dispatch(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    layout: Layout,
    routing: Routing,
    phases: Phases,
    tokens: usize,
    x: Span<Bf16>,
    ids: Span<i64>,
    delivery: Delivery,
) -> Result<()> {
    let mut shared = block.shared_memory();
    let context = (block, comm, &mut shared);
    let round = Round::begin(context, (exchange, layout, routing), Kind::Dispatch, phases)?;
    super::dispatch::run(
        by_host(round)?,
        &mut shared,
        (routing, phases),
        (tokens, x, ids),
        delivery,
    )
}

/// Does what [`combine`](super::combine()) does, with one sum from each other host.
#[kernel(max_threads = 512)]
pub fn combine(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    layout: Layout,
    routing: Routing,
    phases: Phases,
    tokens: usize,
    outputs: Outputs,
    weights: Span<f32>,
    y: Span<Bf16>,
) -> Result<()> {
    let returned = routing.returned.load(0) as usize;
    let context = (block, comm, &mut block.shared_memory());
    let round = Round::begin(context, (exchange, layout, routing), Kind::Combine, phases)?;
    super::combine::run(
        by_host(round)?,
        (routing, phases),
        (returned, outputs),
        (tokens, weights, y),
    )
}

#[inline(always)]
fn by_host(round: Round) -> Result<Round> {
    if !round.comm.has_network() {
        return Err(fault!("a hierarchical exchange needs a network"));
    }
    Ok(Round { is_hierarchical: true, ..round })
}
