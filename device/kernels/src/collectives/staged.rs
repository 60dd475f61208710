//! The flat bandwidth algorithm: a pipeline of pieces through staging, with a barrier after each step.
//!
//! A step writes to one bank of the peers' staging and reads this rank's other. A peer writes to that
//! one again only after the next barrier, even if that is in the next call, so no credits are needed.

use warpwire_device::Gin;
use warpwire_device::prelude::*;

use super::job::Job;
use super::plan::{count_sent, next_bank};
use super::step::{Steps, Turn};
use super::vectors::{clip, clip_view};
use super::{Plan, Workspace};

/// Carries out any flat plan. `output_window` is the output if the plan is zero-copy. `input_window` is the input or
/// empty; from a window, a network can send and direct peers can pull without a copy.
#[kernel(max_threads = 512, barriers_per_block = 1)]
pub fn staged(
    block: Block,
    comm: DevComm,
    workspace: Workspace,
    plan: Plan,
    output: Span<u8>,
    input: Span<u8>,
    output_window: View<u8>,
    input_window: View<u8>,
) -> Result<()> {
    run::<false>(block, comm, workspace, plan, [output, input], [output_window, input_window])
}

/// Carries out a plan among direct peers that is not pullable, and whose arithmetic is not rare. It lacks the loops
/// that make large pieces fast, whose setting up takes some microseconds in every step.
#[kernel(max_threads = 512, barriers_per_block = 1)]
pub fn staged_small(
    block: Block,
    comm: DevComm,
    workspace: Workspace,
    plan: Plan,
    output: Span<u8>,
    input: Span<u8>,
    output_window: View<u8>,
) -> Result<()> {
    if comm.has_network() {
        return Err(fault!("this kernel is for direct peers"));
    }
    run::<true>(block, comm, workspace, plan, [output, input], [output_window; 2])
}

#[inline(always)]
fn run<const SMALL: bool>(
    block: Block,
    comm: DevComm,
    workspace: Workspace,
    plan: Plan,
    operands: [Span<u8>; 2],
    windows: [View<u8>; 2],
) -> Result<()> {
    let (world, gin, network) = (comm.world(), comm.gin(0)?, comm.has_network());
    // In a kernel without the network routes, the compiler knows that this is false.
    let far = comm.direct().size() < world.size();
    let mut bank = next_bank(workspace.states, block).load(0) as u32 % 2;
    let barrier = comm.barrier(block, world, block.index())?;
    let job = Job::new(block, comm, workspace, plan, operands, windows).share(block);
    let steps = Steps { job, block, world };
    // Across a network, only what differs from peer to peer has yet to be compared.
    let mut checked = network && !plan.uneven;
    if !checked {
        send_labels::<SMALL>(gin, steps)?;
    }
    // With uneven parts the threads learn different numbers, of which the largest counts.
    let (mut pieces, mut pulls) = (plan.pieces, false);
    // No operand of a peer is touched before that is known to be in this call, and to agree on it. Its staging can be.
    if !network
        && ((!SMALL && plan.input_identity != 0) || (plan.zero_copy && !plan.has_two_hops()))
    {
        let (_, same) = check_labels::<SMALL>(gin, steps)?;
        (checked, pulls) = (true, !SMALL && block.all(same));
    }
    // To pull is to skip the first hop. It ends with a barrier, after which the inputs are free.
    let (mut step, hops) = (u32::from(pulls), 1 + u32::from(plan.has_two_hops() || pulls));
    loop {
        let steps = Steps { job: job.again(), ..steps };
        let behind = |lag| Some(step.wrapping_sub(lag)).filter(|piece| *piece < plan.pieces);
        match behind(1).filter(|_| plan.reduces) {
            Some(piece) if SMALL => steps.reduce_small(Turn { piece, bank }),
            Some(piece) => steps.reduce(Turn { piece, bank }, pulls),
            None => {}
        }
        let mut collects = !plan.zero_copy && (plan.has_two_hops() || !plan.reduces);
        if pulls && !collects && step < plan.pieces {
            step += 1;
            continue;
        }
        // A loop, so that the copy is compiled once.
        loop {
            if let Some(piece) =
                behind(if collects { hops } else { 0 }).filter(|_| collects || !pulls)
            {
                steps.copy::<SMALL>(collects, Turn { piece, bank: bank ^ u32::from(collects) });
            }
            if !core::mem::take(&mut collects) {
                break;
            }
        }
        let mut hop = if far { hops } else { 0 };
        while hop > 0 {
            if let Some(piece) = behind(hop - 1) {
                put_to_far_peers(gin, steps, hop == 2, Turn { piece, bank })?;
            }
            hop -= 1;
        }
        // Peers that pull the results must have them all before the next call uses this rank's staging.
        let last = pieces + hops - u32::from(SMALL || !steps.job.plan.pulls_results());
        let done = step > 0 && block.all(step >= last);

        // In place and with one hop, the next step overwrites what this one has put.
        if far && (done || (plan.in_place && hops == 1)) {
            gin.flush(block)?;
        }
        if done {
            break;
        }
        let arrival = barrier.arrive();
        // A direct peer that disagrees may be in another kernel, and never reach the barrier. Across
        // a network all are in this one, and the whole block has to wait to take deliveries.
        if !checked && !network {
            pieces = pieces.max(check_labels::<SMALL>(gin, steps)?.0);
        }
        arrival.wait()?;
        if !checked && network {
            pieces = pieces.max(check_labels::<SMALL>(gin, steps)?.0);
        }
        checked = true;
        (step, bank) = (step + 1, bank ^ 1);
    }
    if block.is_leader() {
        next_bank(job.states, block).store(0, bank.into());
    }
    Ok(())
}

#[inline(always)]
fn send_labels<const SMALL: bool>(gin: Gin, steps: Steps<'_>) -> Result<()> {
    let Steps { job: Job { plan, slots, .. }, block, world } = steps;
    let (exchange, me) = (gin.low_latency(block, world, *slots)?, world.me().rank());
    for index in block.each(world.size() << u32::from(!SMALL && plan.pullable)) {
        let is_label = index < world.size();
        let peer = world.peer(if is_label { index } else { index - world.size() })?;
        let (place, value) = match is_label {
            true => (me, steps.label(peer).encode(plan.uneven)),
            false => (world.size() + me, bytemuck::cast([plan.input_identity, 0])),
        };
        exchange.send(peer, place, value)?;
    }
    Ok(())
}

/// Returns, for the peers that fall to the calling thread, the most pieces of an uneven part, and whether their inputs
/// are the same part of a window as this rank's.
#[inline(always)]
fn check_labels<const SMALL: bool>(gin: Gin, steps: Steps<'_>) -> Result<(u32, bool)> {
    let Steps { job: Job { plan, slots, .. }, block, world } = steps;
    // Opened again, it takes no registers during the steps.
    let (mut exchange, mut pieces, mut same) =
        (gin.low_latency(block, world, *slots)?, 0, plan.input_identity != 0);
    for rank in block.each(world.size()) {
        let peer = world.peer(rank)?;
        let theirs = exchange.receive_from(peer, rank)?;
        pieces = pieces.max(steps.label(peer).check(peer, theirs, plan.uneven)?);
        if !SMALL && plan.input_identity != 0 {
            let [theirs, _]: [u64; 2] =
                bytemuck::cast(exchange.receive_from(peer, world.size() + rank)?);
            same &= theirs == plan.input_identity;
        }
    }
    exchange.end_epoch().map(|()| (pieces, same))
}

/// Makes one of the hops to the peers whose memory this rank cannot address.
#[inline(always)]
fn put_to_far_peers(gin: Gin, steps: Steps<'_>, second: bool, turn: Turn) -> Result<()> {
    let Steps { job, block, world } = steps;
    let (plan, me) = (&job.plan, world.me());
    let (senders, targets) =
        if second { (plan.owners, plan.receivers) } else { (plan.senders, plan.owners) };
    for peer in world.peers() {
        if !senders.contains(me, world)
            || !targets.contains(peer, world)
            || job.banks.on(peer).is_some()
        {
            continue;
        }
        let in_input = steps.input_piece(if second { me } else { peer }, turn);
        let piece = clip(job.input, in_input.clone());
        let to =
            clip_view(steps.landing(second, turn, steps.output_piece(me, turn)), 0..piece.len());
        // The peer's second barrier arrival from now shows that it has the slot's bytes, before the slot is
        // reused.
        let from = match second {
            true => clip_view(clip_view(job.banks, steps.slot(turn, true, me)), 0..piece.len()),
            false => clip_view(job.input_window, in_input),
        };
        if !from.is_empty() {
            gin.put(block, peer, to, from, ())?;
        } else if !piece.is_empty() {
            gin.put(block, peer, to, piece, ())?;
        }
        if block.is_leader() {
            count_sent(job.states, block, to.len());
        }
    }
    Ok(())
}
