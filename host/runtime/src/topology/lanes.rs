//! How many threads the emulator can give each rank.

use warpwire_bootstrap::limits::mappings;
use warpwire_bootstrap::{Result, ensure};
use warpwire_simt::emulator::MAX_LANES;

/// The memory mappings (see `vm.max_map_count`) that the emulator's stacks leave to the program, and to each rank's
/// threads and windows.
const SPARE_MAPPINGS: usize = 4096;
const MAPPINGS_PER_RANK: usize = 48;
/// A stack and its guard page.
const MAPPINGS_PER_LANE: usize = 2;
/// A rank needs a warp.
const LEAST_LANES: usize = 32;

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
