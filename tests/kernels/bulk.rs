//! Copies by the copy engine.

use warpwire_device::BulkBuffer;
use warpwire_device::prelude::*;

/// Copies each `[from, to, len]` of `ranges` from `source` to `target`: whole if it is longer than
/// the buffer, and otherwise by a load and a store, with its first byte turned over in between.
#[kernel(max_threads = 64)]
pub fn copy_ranges(
    block: Block,
    _: DevComm,
    ranges: Span<[usize; 3]>,
    source: Span<u8>,
    target: Span<u8>,
    each_bytes: usize,
) -> Result<()> {
    let warp = block.warp();
    let memory = block.shared_memory().take(warp.count() * each_bytes);
    let mut buffer = BulkBuffer::new(warp, memory.row(warp.index(), each_bytes));
    for range in warp.deal(ranges.len()) {
        let [from, to, len] = ranges.load(range);
        let (from, to) = (source.slice(from..from + len), target.slice(to..to + len));
        if len > buffer.data().len() {
            buffer.copy(to, from);
            continue;
        }
        buffer.load(from);
        buffer.wait();
        if warp.thread_rank() == 31 {
            buffer.data().store(0, !buffer.data().load(0));
        }
        buffer.store(to);
    }
    Ok(())
}

/// Puts `message` into the next rank's `inbox`, and copies its own to `seen` once that has come.
#[kernel(max_threads = 64, signals_per_block = 1)]
pub fn pass_on(
    block: Block,
    comm: DevComm,
    message: Span<u32>,
    inbox: View<u32>,
    seen: Span<u32>,
) -> Result<()> {
    let mut buffer = BulkBuffer::new(block, block.shared_memory().take(4096));
    let (gin, arrived) = (comm.gin(0)?, comm.signal(0)?);
    gin.put_bulk(&mut buffer, comm.world().neighbour(1), inbox, message, arrived.add(1))?;
    gin.wait(block, arrived, 1)?;
    buffer.copy(seen, inbox.local());
    gin.flush(block)
}

/// Moves `words[0..4]` to `words[4..8]`, and writes what it saw to `seen`: in the buffer before and
/// after its wait, and in the target before and after its flush. `mistake` can stop it instead.
#[kernel(max_threads = 32)]
pub fn peek(
    block: Block,
    _: DevComm,
    words: Span<u32>,
    seen: Span<u32>,
    mistake: u32,
) -> Result<()> {
    let memory = match mistake {
        1 => words.cast().unwrap(),
        2 => block.shared_memory().take(127),
        _ => block.shared_memory().take(128),
    };
    let mut buffer = BulkBuffer::new(block, memory);
    let held = buffer.data().cast::<u32>().unwrap();
    let look = |index, at: Span<u32>| {
        seen.store(index, at.load(0));
        block.sync();
    };
    buffer.load(words.slice(..if mistake == 3 { 33 } else { 4 }));
    look(if mistake == 4 { 4 } else { 0 }, held);
    buffer.wait();
    look(1, held);
    buffer.store(words.slice(4..8));
    buffer.wait();
    look(2, words.at(4));
    buffer.flush();
    look(3, words.at(4));
    Ok(())
}
