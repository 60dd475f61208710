//! What a put with a signal costs the kernel that posts it to a network route. The queues are deep
//! enough for a whole sample, so the time does not depend on who empties them.

use std::time::Duration;

use anyhow::Result;
use warpwire::{Grid, Requirements};
use warpwire_harness_kernels::posts::{WORDS, await_posts, post_flood};

use super::{Bench, Row, compare, random};

/// Blocks, the producers in each, and whether each block has its own context.
const PATTERNS: [(usize, usize, bool); 5] =
    [(1, 1, false), (1, 32, false), (16, 256, false), (32, 1, true), (32, 256, true)];

pub(super) fn run(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let (comm, mut rows) = (bench.comm, Vec::new());
    let (stream, span_ns) = (&bench.stream, comm.buffer::<u64>(2)?);
    for (blocks, producers, own_contexts) in PATTERNS {
        let (blocks, wanted) = match comm.gpu() {
            Some(_) => (blocks.min(comm.sms()), 8192),
            None => (blocks.min(2), 64),
        };
        let (threads, contexts) = (blocks * producers, if own_contexts { blocks } else { 1 });
        let rounds = (wanted / threads).clamp(1, 1024);
        let puts = threads * rounds;
        let depth = (2 * puts / contexts).next_power_of_two() * 2;
        let devcomm =
            comm.devcomm(Requirements::new().contexts(contexts).signals(1).queue_depth(depth))?;
        let (to, from) = (comm.window("to", puts * WORDS)?, comm.window("from", puts * WORDS)?);
        let call = post_flood(&to, &from, [producers, rounds, own_contexts.into()], &span_ns);
        let mut samples = 0;
        let seconds = bench.median(format!("posts, {threads} producers"), || {
            samples += 1;
            let sent = random(puts * WORDS, samples);
            stream.write(&span_ns, &[u64::MAX; 2])?;
            if comm.rank() == 0 {
                stream.write(&from.local(), &sent)?;
                devcomm.launch(stream, Grid::new(blocks, producers.next_multiple_of(32)), &call)?;
            } else if comm.rank() == comm.size() - 1 {
                devcomm.launch(stream, Grid::new(1, 32), await_posts(samples * puts as u64))?;
                compare("a posted row", &stream.read(&to.local())?, &sent)?;
            }
            let span = stream.read(&span_ns)?;
            Ok(Duration::from_nanos((!span[1]).saturating_sub(span[0])))
        })?;
        rows.push(match threads {
            1 => Row::new("post", &[], seconds * 1e9 / puts as f64, "ns"),
            _ => {
                let parameters = [("producers", threads), ("contexts", contexts)];
                Row::new("post_rate", &parameters, puts as f64 / seconds / 1e6, "M/s")
            }
        });
        if let (1, Some(registers)) = (threads, devcomm.registers(&call)?) {
            rows.push(Row::new("post_kernel", &[], registers as f64, "registers"));
        }
    }
    Ok(rows)
}
