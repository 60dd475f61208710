//! A kernel for each kind of parameter that Python passes.
#![no_std]

use warpwire_device::UnevenView;
use warpwire_device::prelude::*;

/// Puts `message` into the next rank's `inbox`, and waits for the `round`th such put to this rank.
#[kernel(signals_per_block = 1)]
pub fn pass_on(
    block: Block,
    comm: DevComm,
    round: u8,
    message: Span<f32>,
    inbox: View<f32>,
) -> Result<()> {
    let (next, gin) = (comm.world().neighbour(1), comm.gin(0)?);
    let arrived = comm.signal(block.index())?;
    gin.put(block, next, inbox.share_of(block), message.share_of(block), arrived.add(1))?;
    gin.wait(block, arrived, round.into())?;
    gin.flush(block)
}

/// Writes what it was given into `out`, and the next rank's length of `ragged`.
#[kernel]
pub fn echo(
    _: Block,
    comm: DevComm,
    small: i16,
    real: f32,
    pair: [u32; 2],
    ragged: UnevenView<u64>,
    out: Span<f64>,
) -> Result<()> {
    out.store(0, small.into());
    out.store(1, real.into());
    out.store(2, pair[1].into());
    out.store(3, ragged.len_on(comm.world().neighbour(1)) as f64);
    Ok(())
}
