//! The bandwidth algorithm: a pipeline of pieces through staging, with a barrier after each step.
//!
//! A step writes to one bank of the peers' staging and reads this rank's other. A peer writes to that
//! one again only after the next barrier, even if that is in the next call, so no credits are needed.

use warpwire_device::Gin;
use warpwire_device::prelude::*;

use super::plan::{count_sent, next_bank};
use super::step::{Job, Steps, Turn, clip_view};
use super::vectors::clip;
use super::{Plan, Workspace};

/// The shared memory of a block of [`staged`].
pub const STAGED_SHARED_BYTES: usize = size_of::<Job>().next_multiple_of(super::VECTOR_BYTES);

/// Carries out any plan but those of [`staged_rare`]. `output_window` is the output if the plan is zero-copy. `input_window` is
/// the input or empty; from a window, a network can send without a copy.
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

/// Carries out a plan whose arithmetic is rare. In [`staged`], that code would slow every other reduction by a
/// tenth. With half the threads, this kernel has the registers for it.
#[kernel(max_threads = 256, barriers_per_block = 1)]
pub fn staged_rare(
    block: Block,
    comm: DevComm,
    workspace: Workspace,
    plan: Plan,
    output: Span<u8>,
    input: Span<u8>,
    output_window: View<u8>,
    input_window: View<u8>,
) -> Result<()> {
    run::<true>(block, comm, workspace, plan, [output, input], [output_window, input_window])
}

#[inline(always)]
fn run<const RARE: bool>(
    block: Block,
    comm: DevComm,
    workspace: Workspace,
    plan: Plan,
    [output, input]: [Span<u8>; 2],
    [output_window, input_window]: [View<u8>; 2],
) -> Result<()> {
    let (world, gin) = (comm.world(), comm.gin(0)?);
    // In a kernel without the network routes, the compiler knows that this is false.
    let far = comm.direct().size() < world.size();
    let Workspace { staging, bank_bytes, splits, states, .. } = workspace;
    let splits = if plan.uneven { splits } else { splits.slice(..0) };
    let banks = staging.row(block.index(), 2 * bank_bytes);
    let mut bank = next_bank(states, block).load(0) as u32 % 2;
    let barrier = comm.barrier(block, world, block.index())?;
    let slots = workspace.slots(block);
    let exchange = gin.low_latency(block, world, slots)?;
    let job =
        Job { plan, output, input, output_window, input_window, slots, banks, splits, states };
    let job = job.share(block);
    let steps = Steps { job, block, world, far };
    for rank in block.each(world.size()) {
        let peer = world.peer(rank)?;
        exchange.send(peer, world.me().rank(), steps.label(peer).encode(job.plan.uneven))?;
    }

    // No window is written to before its rank is known to be in this call, and to agree on it.
    let idle = u32::from(plan.zero_copy && !plan.has_two_hops());
    let hops = 1 + u32::from(plan.has_two_hops());
    // With uneven parts the threads learn different numbers, of which the largest counts.
    let (mut pieces, mut step) = (plan.pieces, 0_u32);
    loop {
        let behind = |lag| Some(step.wrapping_sub(lag)).filter(|piece| *piece < plan.pieces);
        let reduced = behind(1).filter(|_| plan.reduces);
        if let Some(piece) = reduced {
            steps.reduce(Turn { piece, bank }, RARE.then_some(workspace.splits));
        }
        // A loop, so that the copy is compiled once.
        let mut collects = !plan.zero_copy && (plan.has_two_hops() || !plan.reduces);
        loop {
            if let Some(piece) = behind(if collects { hops } else { idle }) {
                steps.copy(collects, Turn { piece, bank: bank ^ u32::from(collects) });
            }
            if !core::mem::take(&mut collects) {
                break;
            }
        }
        let mut hop = if far { hops } else { 0 };
        while hop > 0 {
            if let Some(piece) = if hop == 2 { reduced } else { behind(idle) } {
                put_to_far_peers(gin, steps, hop == 2, Turn { piece, bank })?;
            }
            hop -= 1;
        }
        let done = step > 0 && block.all(step >= idle + pieces + hops - 1);

        let mut arrival = (!done).then(|| barrier.arrive());
        // In place and with one hop, the next step overwrites what this one has put.
        if far && (done || (plan.in_place && hops == 1)) {
            gin.flush(block)?;
        }
        // A direct peer that disagrees may be in the other kernel, and never reach the barrier. Across
        // a network there is only this kernel, and the whole block has to wait to take deliveries.
        let mut checked = step > 0;
        while arrival.is_some() || !checked {
            if let Some(arrival) = arrival.take_if(|_| checked || plan.networked) {
                arrival.wait()?;
                continue;
            }
            // Opened again, it takes no registers during the steps.
            let mut exchange = gin.low_latency(block, world, job.slots)?;
            for rank in block.each(world.size()) {
                let peer = world.peer(rank)?;
                let theirs = exchange.receive_from(peer, rank)?;
                // From the parameter, `uneven` would hold a register through every step.
                pieces = pieces.max(steps.label(peer).check(peer, theirs, job.plan.uneven)?);
            }
            exchange.end_epoch()?;
            checked = true;
        }
        if done {
            break;
        }
        (step, bank) = (step + 1, bank ^ 1);
    }
    if block.is_leader() {
        next_bank(job.states, block).store(0, bank.into());
    }
    Ok(())
}

/// Makes one of the hops to the peers whose memory this rank cannot address.
#[inline(always)]
fn put_to_far_peers(gin: Gin, steps: Steps<'_>, second: bool, turn: Turn) -> Result<()> {
    let Steps { job, block, world, .. } = steps;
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
