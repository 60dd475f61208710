//! Block puts from rank 0 to the last rank, beside the device's own copy of as many bytes.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use warpwire::{Grid, Requirements};
use warpwire_kernels::cli::bench::{await_puts, block_puts, bulk_puts};

use super::{Bench, Row, compare, random};
use crate::timing::flying_start;

/// Each case starts this much further into the source, so that none passes on what another left.
const SHIFT: usize = 4096;
/// What a block gives the copy engine.
const BULK_BYTES: usize = 129 << 10;

pub(super) fn run(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let Bench { comm, stream, .. } = bench;
    let (bytes, threads, sms) = match comm.gpu() {
        Some(gpu) => (384 << 20, 1024, gpu.sms),
        None => (4 << 20, 32, comm.sms()),
    };
    // Rank 0 launches the puts, so it is its GPU that they have to fill.
    let grids = BTreeSet::from([1, 8, 24, comm.all_gather(&[sms])?[0][0]]);
    let last = comm.size() - 1;
    let (sends, receives) = (comm.rank() == 0, comm.rank() == last);

    let data = random::<u8>(if sends || receives { bytes + 2 * grids.len() * SHIFT } else { 0 }, 0);
    let source = comm.buffer_from(if sends { &data[..] } else { &[] })?;
    let part = |case: usize| case * SHIFT..case * SHIFT + bytes;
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
    let mut rows = vec![Row::new("copy", &[("bytes", bytes)], copy, "GB/s")];

    let devcomm = comm.devcomm(Requirements::new().signals(1))?;
    let mut signalled = 0;
    let cases = [false, true].into_iter().flat_map(|bulk| grids.iter().map(move |&n| (bulk, n)));
    for (case, (bulk, blocks)) in (1..).zip(cases) {
        let puts = gb_per_s(format!("bandwidth, {blocks} blocks"), &mut || {
            signalled += blocks as u64;
            let from = source.slice(part(case))?;
            if bulk {
                let grid = Grid::new(blocks, 32).shared_bytes(BULK_BYTES);
                return devcomm.launch(stream, grid, bulk_puts(&target, &from, last, BULK_BYTES));
            }
            devcomm.launch(stream, Grid::new(blocks, threads), block_puts(&target, &from, last))
        })?;
        let signalled = comm.all_gather(&[signalled])?[0][0];
        if receives {
            devcomm.launch(stream, Grid::new(1, 32), await_puts(signalled))?;
            check("the target of the puts", case)?;
        }
        if bulk {
            rows.push(Row::new("bulk_put", &[("blocks", blocks), ("bytes", bytes)], puts, "GB/s"));
            continue;
        }
        let parameters = [("blocks", blocks), ("bytes", bytes), ("threads", threads)];
        rows.push(Row::new("put", &parameters, puts, "GB/s"));
        rows.push(Row::new("put_over_copy", &parameters, puts / copy, "ratio"));
    }
    target.close()?;
    Ok(rows)
}
