//! Kernels that reduce.

use warpwire_device::prelude::*;
use warpwire_device::{F16, Reducible, Reduction, reduce_copy};

/// Some spans of one buffer: how many, the first one's start, and the distance between starts.
pub type Rows = [usize; 3];

/// Reduces rows of `memory` into others. `element` counts the types in the order below.
#[kernel(max_threads = 128)]
pub fn rows(
    block: Block,
    _: DevComm,
    [element, reduction, len]: [usize; 3],
    targets: Rows,
    sources: Rows,
    memory: Span<u8>,
) -> Result<()> {
    let reduction = match reduction {
        0 => Reduction::Sum,
        1 => Reduction::Product,
        2 => Reduction::Min,
        _ => Reduction::Max,
    };
    macro_rules! dispatch {
        ($($index:literal $element:ty),*) => {
            match element {
                $($index => rows_of::<$element>(block, reduction, len, targets, sources, memory),)*
                _ => Err(fault!("there is no type {}", element)),
            }
        };
    }
    dispatch!(0 u8, 1 i8, 2 u16, 3 i16, 4 u32, 5 i32, 6 u64, 7 i64, 8 f32, 9 f64, 10 F16, 11 Bf16)
}

#[inline(always)]
fn rows_of<T: Reducible>(
    block: Block,
    reduction: Reduction,
    len: usize,
    targets: Rows,
    sources: Rows,
    memory: Span<u8>,
) -> Result<()> {
    let memory = memory.cast::<T>().ok_or_else(|| fault!("the memory is not aligned"))?;
    let spans = |[count, first, step]: Rows| {
        (count, move |index| memory.slice(first + index * step..first + index * step + len))
    };
    reduce_copy(block, reduction, spans(targets), spans(sources))
}

/// Makes both `a` and `b` into `a + b + a`, each warp its share, with `a` read from shared memory.
#[kernel(max_threads = 128)]
pub fn through_shared(block: Block, _: DevComm, a: Span<f32>, b: Span<f32>) -> Result<()> {
    let warp = block.warp();
    let shared = block.shared_memory().take(a.len()).share_of(warp);
    let (a, b) = (a.share_of(warp), b.share_of(warp));
    reduce_copy(warp, Reduction::Sum, shared, a)?;
    reduce_copy(warp, Reduction::Sum, [a, b], [shared, b, shared])
}

/// Sums `data` over every `stride`th rank, in place. Each member reduces one chunk and sends it on.
#[kernel(max_threads = 128, barriers_per_block = 1, signals_per_block = 1)]
pub fn all_reduce(
    block: Block,
    comm: DevComm,
    [stride, members]: [usize; 2],
    data: View<Bf16>,
    scratch: View<Bf16>,
) -> Result<()> {
    let (team, gin) = (comm.world().strided(0, stride, members)?, comm.gin(0)?);
    if team.index_of(team.me()).is_none() {
        return Ok(());
    }
    let (mine, arrived) =
        (data.chunk(team.me(), team).share_of(block), comm.signal(block.index())?);
    let scratch = scratch.row(block.index(), scratch.len() / block.count().max(1));
    comm.barrier(block, team, block.index())?.sync()?;
    gin.reduce(block, team, Reduction::Sum, mine, mine, scratch)?;
    gin.put_to_all(block, team, mine, mine, arrived.add(1))?;
    gin.wait(block, arrived, members as u64)?;
    gin.flush(block)
}

/// Rounds each of `values` into `narrow`, and widens that again in its place.
#[kernel]
pub fn through_f16(block: Block, _: DevComm, values: Span<f32>, narrow: Span<F16>) -> Result<()> {
    for i in block.each(values.len()) {
        narrow.store(i, F16::from_f32(values.load(i)));
        values.store(i, narrow.load(i).to_f32());
    }
    Ok(())
}
