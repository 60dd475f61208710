//! Refuses a job that is too large, for warpwire or for the limits of this process.

use std::fmt::Display;
use std::fs;

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rlimits::descriptors;
pub use crate::rlimits::mappings;
use crate::{Result, ensure};

/// For listeners, memory on its way to a peer, and the like.
const SPARE_DESCRIPTORS: usize = 16;

/// Refuses unless this process can open `count` more descriptors for `purpose`. If they would take
/// it past half of its soft limit, that is first raised to the hard one.
pub fn make_room(count: usize, purpose: impl Display) -> Result<()> {
    static RAISING: Mutex<()> = Mutex::new(());
    let _alone = RAISING.lock();
    // It takes a descriptor to count them.
    let open = fs::read_dir("/proc/self/fd").map_or(descriptors(), Iterator::count);
    let needed = open.saturating_add(count + SPARE_DESCRIPTORS);
    let limit = getrlimit(Resource::Nofile);
    if needed > descriptors() / 2 && limit.current != limit.maximum {
        let raised = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        tracing::debug!(needed, ?limit, ?raised, "raising the limit on descriptors");
    }
    let most = descriptors();
    ensure!(
        needed <= most,
        "this process needs {needed} file descriptors, {count} of them for {purpose}, and may have \
         {most}; raise the hard limit (`ulimit -Hn`)"
    );
    Ok(())
}

/// The most ranks that a communicator can have.
pub const MAX_RANKS: usize = 4096;

/// Refuses a rank or a size that no job can have.
pub fn check_place(rank: usize, size: usize) -> Result<()> {
    ensure!((1..=MAX_RANKS).contains(&size), "a job has 1 to {MAX_RANKS} ranks, not {size}");
    ensure!(rank < size, "rank {rank} is out of range: the job has {size}");
    Ok(())
}
