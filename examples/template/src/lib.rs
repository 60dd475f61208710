//! The kernels. This library is compiled twice: for the host and its emulator, and for the GPU.
#![no_std]

use warpwire_device::prelude::*;

/// Puts `message` into the next rank's `inbox`, and waits until this rank's own is full.
#[kernel(signals_per_block = 1)]
pub fn pass_on(block: Block, comm: DevComm, message: Span<u32>, inbox: View<u32>) -> Result<()> {
    let (next, gin) = (comm.world().neighbour(1), comm.gin(0)?);
    let arrived = comm.signal(block.index())?;
    gin.put(block, next, inbox.share_of(block), message.share_of(block), arrived.add(1))?;
    gin.wait(block, arrived, 1)?;
    gin.flush(block)
}
