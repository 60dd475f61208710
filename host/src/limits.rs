//! The system's limits on a process, which a large job meets first.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use warpwire_simt::emulator::MAX_LANES;

use crate::Result;
use crate::error::ensure;

/// For listeners, memory on its way to a peer, and the like.
const SPARE_DESCRIPTORS: usize = 16;
/// What the emulator's stacks leave to the program, and to each rank's threads and windows.
const SPARE_MAPPINGS: usize = 4096;
const MAPPINGS_PER_RANK: usize = 48;
/// A stack and its guard page.
const MAPPINGS_PER_LANE: usize = 2;
/// A rank needs a warp.
const LEAST_LANES: usize = 32;

/// Refuses unless this process can open `count` more descriptors for `purpose`. If they would take
/// it past half of its soft limit, that is first raised to the hard one.
pub(crate) fn make_room(count: usize, purpose: impl Display) -> Result<()> {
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

fn descriptors() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |most| most as usize)
}

fn mappings() -> Option<usize> {
    fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()
}

/// The emulated threads that each of this process's `ranks` can have, beside `reserved` ones.
pub(crate) fn lanes_for(ranks: usize, reserved: usize) -> Result<usize> {
    share_lanes(ranks, reserved, mappings().unwrap_or(usize::MAX))
}

fn share_lanes(ranks: usize, reserved: usize, mappings: usize) -> Result<usize> {
    let (least, usable) = (LEAST_LANES + reserved, mappings.saturating_sub(SPARE_MAPPINGS));
    let most = (usable / (MAPPINGS_PER_RANK + MAPPINGS_PER_LANE * least)).min(MAX_LANES / least);
    ensure!(
        ranks <= most,
        "the emulator runs at most {most} ranks in one process, not {ranks}: it has {MAX_LANES} \
         threads, and the mappings that vm.max_map_count allows; start more processes"
    );
    let mappable = (usable / ranks - MAPPINGS_PER_RANK) / MAPPINGS_PER_LANE;
    Ok(mappable.min(MAX_LANES / ranks) - reserved)
}

/// The limit behind the system error that ends `message`, if there is one.
pub(crate) fn behind(message: &str) -> Option<String> {
    let code = message.strip_suffix(')')?.rsplit_once("(os error ")?.1.parse().ok()?;
    match code {
        libc::EMFILE | libc::ETOOMANYREFS => {
            Some(format!("this process may have {} file descriptors (`ulimit -n`)", descriptors()))
        }
        libc::ENOMEM => {
            let held = BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n');
            let (held, most) = (held.map_while(Result::ok).count(), mappings()?);
            (held >= most)
                .then(|| format!("this process may have {most} mappings (vm.max_map_count)"))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacks_leave_mappings_for_the_ranks_themselves() {
        const DEFAULT: usize = 65_530;
        assert_eq!([1, 64].map(|ranks| share_lanes(ranks, 0, DEFAULT).unwrap()), [MAX_LANES, 448]);
        assert_eq!(share_lanes(2, 256, DEFAULT).unwrap(), MAX_LANES / 2 - 256);
        for (mappings, most) in [(DEFAULT, 548), (usize::MAX, 896)] {
            assert_eq!(share_lanes(most, 0, mappings).unwrap(), LEAST_LANES);
            let refusal = share_lanes(most + 1, 0, mappings).unwrap_err().to_string();
            assert!(refusal.contains(&format!("at most {most} ranks")), "{refusal}");
        }
    }
}
