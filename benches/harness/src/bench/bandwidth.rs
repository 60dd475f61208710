//! Block puts from rank 0 to the last rank, beside the device's own copy of as many bytes.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use warpwire::{Grid, Requirements};
use warpwire_harness_kernels::bench::{await_puts, block_puts, bulk_puts};

use super::{Bench, Row, compare, random};
use crate::timing::flying_start;

/// Each case starts this much further into the source, so that an earlier case's bytes cannot pass its check.
const SHIFT: usize = 4096;
/// What a block gives the copy engine, if the GPU has that much.
const BULK_BYTES: usize = 129 << 10;
/// The blocks whose puts are measured against their size.
const SWEEP_BLOCKS: usize = 24;

/// How each block sends its share.
#[derive(Clone, Copy)]
enum Manner {
    /// In this many puts.
    Puts(usize),
    Bulk,
}

pub(super) fn run(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let Bench { comm, stream, .. } = bench;
    let (bytes, threads, sms, pieces): (_, _, _, &[usize]) = match comm.gpu() {
        Some(gpu) => (384 << 20, 1024, gpu.sms, &[4096, 1024, 256, 64, 16, 4]),
        None => (4 << 20, 32, comm.sms(), &[3]),
    };
    // Rank 0 launches the puts, so it is its GPU that they have to fill.
    let grids = BTreeSet::from([1, 8, 24, comm.all_gather(&[sms])?[0][0]]);
    let whole = [Manner::Puts(1), Manner::Bulk].map(|how| grids.iter().map(move |&n| (how, n)));
    let sweep = pieces.iter().map(|&pieces| (Manner::Puts(pieces), SWEEP_BLOCKS));
    let cases = Vec::from_iter(whole.into_iter().flatten().chain(sweep));
    let last = comm.size() - 1;
    let (sends, receives) = (comm.rank() == 0, comm.rank() == last);

    let data = random::<u8>(if sends || receives { bytes + cases.len() * SHIFT } else { 0 }, 0);
    let source = comm.buffer_from(if sends { &data[..] } else { &[] })?;
    let part = |case: usize| case * SHIFT..case * SHIFT + bytes;
    let piece_bytes = |pieces: usize| bytes.div_ceil(pieces).next_multiple_of(128);
    let target = comm.window::<u8>("target", bytes)?;
    let check = |what, case| compare(what, &stream.read(&target.local())?, &data[part(case)]);
    // The other ranks wait on the host, where they hold no SM.
    let gb_per_s = |label, work: &mut dyn FnMut() -> warpwire::Result<()>| -> Result<f64> {
        let sample = || Ok(if sends { flying_start(stream, &mut *work)? } else { Duration::ZERO });
        Ok(bytes as f64 / bench.median(label, sample)? / 1e9)
    };

    let copy = gb_per_s("bandwidth, copy".to_owned(), &mut || {
        stream.copy(&target.local(), &source.slice(part(0))?)
    })?;
    if sends {
        check("the copy", 0)?;
    }
    let mut rows = vec![Row::new("copy", &[("total_bytes", bytes)], copy, "GB/s")];

    let devcomm = comm.devcomm(Requirements::new().signals(1))?;
    let mut signalled = 0;
    for (case, (manner, blocks)) in (1..).zip(cases) {
        let from = source.slice(if sends { part(case) } else { 0..0 })?;
        let (grid, call, each) = match manner {
            Manner::Puts(n) => {
                let call = block_puts(&target, &from, last, n as u32, piece_bytes(blocks * n));
                (Grid::new(blocks, threads), call, n)
            }
            Manner::Bulk => {
                let call = |bytes| bulk_puts(&target, &from, last, bytes);
                let bytes = BULK_BYTES.min(devcomm.max_shared_bytes(&call(0))? & !1023);
                (Grid::new(blocks, 32).shared_bytes(bytes), call(bytes), 1)
            }
        };
        let puts = gb_per_s(format!("bandwidth, {blocks} blocks"), &mut || {
            signalled += (blocks * each) as u64;
            devcomm.launch(stream, grid, &call)
        })?;
        let signalled = comm.all_gather(&[signalled])?[0][0];
        if receives {
            devcomm.launch(stream, Grid::new(1, 32), await_puts(signalled))?;
            check("the target of the puts", case)?;
        }
        let mut parameters = [("blocks", blocks), ("bytes", bytes), ("threads", threads)];
        match manner {
            Manner::Bulk => rows.push(Row::new("bulk_put", &parameters[..2], puts, "GB/s")),
            Manner::Puts(1) => rows.extend([
                Row::new("put", &parameters, puts, "GB/s"),
                Row::new("put_over_copy", &parameters, puts / copy, "ratio"),
            ]),
            Manner::Puts(pieces) => {
                parameters[1].1 = piece_bytes(blocks * pieces);
                rows.push(Row::new("put_pieces", &parameters, puts, "GB/s"));
            }
        }
    }
    target.close()?;
    Ok(rows)
}
