//! Whether a job fits. Sizes are estimated in floating point, where no argument can overflow them.

use anyhow::{Context, Result, ensure};
use sysinfo::System;
use warpwire::Communicator;

use super::tokens::Sizes;
use crate::console::bytes;
use crate::setup::{RanksAs, Setup};

/// The most sets of buffers that the timed calls take in turn.
pub(super) const MOST_SETS: usize = 4;

/// What the sets of all ranks on a GPU may take, if there are to be several.
const SETS_BYTES: f64 = (8_u64 << 30) as f64;

/// Collective: how many sets of buffers to use. Several keep a GPU from finding all its data in its
/// L2 cache. Fails if not even one fits.
pub(super) fn choose_sets(comm: &Communicator, setup: &Setup, sizes: Sizes) -> Result<usize> {
    let [experts, ranks, topk] = [sizes.experts, sizes.ranks, sizes.topk].map(|size| size as f64);
    let (own, sharing) = (sizes.shape().max_tokens as f64, setup.ranks_per_device as f64);
    let (all, row, selections) = (ranks * own, 2.0 * sizes.hidden as f64, 12.0 * topk);

    // On the device, for each rank.
    let exchange = 4.0 * (all * (row + selections + 128.0)).max(own * topk * row);
    let set = |expert_rows: f64| 2.0 * (expert_rows + own) * row + (all + own) * 2.0 * selections;
    // On the host: the tokens of each round and the output in each process, and what the check reads.
    let (copies, checkers) = match setup.ranks_as {
        RanksAs::Threads => (1.0, ranks),
        RanksAs::Processes => (sharing, sharing),
    };
    let host = |sets: usize| {
        copies * (sets + 3) as f64 * all * (row + selections)
            + checkers * (all * row + own * (row + selections) + 32.0 * experts)
    };

    let sets = match comm.gpu() {
        Some(gpu) => {
            let set = sharing * set(sizes.experts_per_rank() as f64 * all);
            let (exchange, memory) = (sharing * exchange, gpu.memory_bytes as f64);
            check(exchange + set, memory, &gpu.name)?;
            check_host(host(1))?;
            let room = SETS_BYTES.min((memory - exchange) / 2.0);
            let fits = |&sets: &usize| sets as f64 * set <= room && check_host(host(sets)).is_ok();
            let most = if setup.has_software_nic() { 1 } else { MOST_SETS };
            (2..=most).rev().find(fits).unwrap_or(1)
        }
        // The emulator's pages cost nothing until a row lands in them.
        None => check_host(host(1) + sharing * (exchange + set(own * topk))).map(|()| 1)?,
    };
    Ok(comm.all_gather(&[sets])?.into_iter().flatten().fold(sets, usize::min))
}

pub(super) fn check_host(needed: f64) -> Result<()> {
    let mut system = System::new().context("cannot find how much memory there is")?;
    system.refresh_memory();
    let memory = system.cgroup_limits().map_or(system.total_memory(), |group| group.total_memory);
    check(needed, memory as f64, "this machine")
}

fn check(needed: f64, memory: f64, owner: &str) -> Result<()> {
    ensure!(
        needed <= memory,
        "the job needs about {} of memory, and {owner} has {}",
        bytes(needed),
        bytes(memory)
    );
    Ok(())
}
