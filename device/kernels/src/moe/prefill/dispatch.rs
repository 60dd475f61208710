//! Dispatch: a gateway reads each piece of a row once, and the copy engine writes it to every flow.

use warpwire_device::BulkBuffer;
use warpwire_device::prelude::*;

use super::pass::{self, Direction, Ends};
use super::scatter_list::ScatterList;
use super::{Exchange, Routes, Transfer};

/// Sends the rows of `tokens` along `routes`, and fills `rows` with those that come. If `window` is
/// not empty, `rows` are this rank's part of it, and nothing is staged within a host.
#[kernel(max_threads = 256, barriers_per_block = 1)]
pub fn dispatch(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    routes: Routes,
    transfer: Transfer,
    tokens: Span<u8>,
    rows: Span<u8>,
    window: View<u8>,
) -> Result<()> {
    let ends = Ends { tokens, rows, window: (!window.is_empty()).then_some(window) };
    pass::run((block, comm), (exchange, routes), transfer, ends, Spread)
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
