//! Dispatch: a gateway reads each piece of a row once, and the copy engine writes it to every flow.

use warpwire_device::BulkBuffer;
use warpwire_device::prelude::*;

use super::pass::{self, Direction, Ends};
use super::scatter_list::ScatterList;
use super::{Exchange, Routes, Transfer};

/// Sends the rows of `tokens` along `routes`, and fills `rows` with those that come. Unless `landing` is
/// [`STAGED`](super::STAGED), `rows` start there in `pool`, and the gateways write them in place. If `zero_padding`
/// is not zero, it clears the expanded rows that only align an expert's.
#[kernel(max_threads = 256, barriers_per_block = 1)]
pub fn dispatch(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    routes: Routes,
    transfer: Transfer,
    tokens: Span<u8>,
    rows: Span<u8>,
    pool: View<u8>,
    landing: u64,
    zero_padding: usize,
) -> Result<()> {
    let none = tokens.slice(..0);
    let ends = Ends { tokens, rows, pool, landing, first_bias: none, second_bias: none };
    pass::run((block, comm), (exchange, routes), transfer, ends, Spread)?;
    let experts = if zero_padding != 0 { exchange.shape.local_experts as usize } else { 0 };
    for expert in block.deal(experts) {
        let byte = |row: u32| row as usize * transfer.row_bytes as usize;
        let (end, next) = (routes.extents.load(expert)[1], routes.extents.load(expert + 1)[0]);
        let gap = rows.slice(byte(end)..byte(next));
        match gap.cast::<Vec16>().filter(|_| gap.len().is_multiple_of(size_of::<Vec16>())) {
            Some(gap) => block.each(gap.len()).for_each(|at| gap.store(at, Vec16([0; 4]))),
            None => block.each(gap.len()).for_each(|at| gap.store(at, 0)),
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Spread;

impl Direction for Spread {
    const OUTWARD: bool = true;

    #[inline(always)]
    fn fan(
        self,
        _: Warp,
        buffer: &mut BulkBuffer<Warp>,
        trunk: Span<u8>,
        scatter_list: ScatterList<u8>,
    ) {
        if scatter_list.count() > 0 {
            buffer.load(trunk);
        }
        for index in 0..scatter_list.count() {
            buffer.store(scatter_list.get(index));
        }
    }
}
