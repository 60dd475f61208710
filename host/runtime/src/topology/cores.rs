//! The CPU cores that a rank can count on.

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// The cores that a process may use.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Cores {
    /// Those that it is bound to, as runs from a first to a last.
    bound: Vec<(usize, usize)>,
    /// How many of them it can keep busy. That is fewer under a quota, as in a container.
    usable: usize,
}

impl Cores {
    pub(super) fn of_this_process() -> Self {
        let mask = sched_getaffinity(None).unwrap_or_default();
        let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core)));
        let bound =
            cores.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1])).collect();
        Self { bound, usable: std::thread::available_parallelism().map_or(1, usize::from) }
    }

    /// Its share among the ranks of its machine, itself included; at least one. A quota is taken to be for all of them.
    pub(super) fn share<'a>(&self, on_machine: impl Iterator<Item = &'a Self>) -> usize {
        let has_quota =
            self.usable != self.bound.iter().map(|(first, last)| last + 1 - first).sum::<usize>();
        let overlaps = |other: &Self| {
            self.bound.iter().any(|a| other.bound.iter().any(|b| a.0 <= b.1 && b.0 <= a.1))
        };
        (self.usable / on_machine.filter(|other| has_quota || overlaps(other)).count()).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(ranks: &[(&[(usize, usize)], usize)]) -> Vec<usize> {
        let all = Vec::from_iter(
            ranks.iter().map(|&(bound, usable)| Cores { bound: bound.into(), usable }),
        );
        all.iter().map(|cores| cores.share(all.iter())).collect()
    }

    #[test]
    fn only_ranks_on_the_same_cores_divide_them() {
        assert_eq!(shares(&[(&[(0, 5), (48, 53)], 12), (&[(6, 11), (54, 59)], 12)]), [12, 12]);
        assert_eq!(shares(&[(&[(0, 23)], 24), (&[(0, 23)], 24), (&[(24, 47)], 24)]), [12, 12, 24]);
        assert_eq!(shares(&[(&[(0, 0)], 1), (&[(0, 0)], 1)]), [1, 1]);
    }

    #[test]
    fn a_containers_quota_is_divided() {
        assert_eq!(shares(&[(&[(0, 47)], 16), (&[(48, 95)], 16)]), [8, 8]);
    }
}
