//! Makes sure that a process which seems to be alone is not one of several ranks.

use super::{Environment, Launcher};
use crate::{Result, error};

/// Variables that show a process to be one of several, and the least value that does. A rank of 0
/// counts where its launcher always gives a size too.
const SIGNS: [(&str, i64); 16] = [
    ("WORLD_SIZE", 2),
    ("RANK", 0),
    ("LOCAL_WORLD_SIZE", 2),
    ("OMPI_COMM_WORLD_SIZE", 2),
    ("OMPI_COMM_WORLD_RANK", 0),
    ("PMI_SIZE", 2),
    ("PMI_RANK", 0),
    ("SLURM_PROCID", 1),
    ("PMIX_RANK", 1),
    ("PMI_ID", 1),
    ("PALS_RANKID", 1),
    ("PALS_LOCAL_SIZE", 2),
    ("ALPS_APP_PE", 1),
    ("MV2_COMM_WORLD_SIZE", 2),
    ("FLUX_JOB_SIZE", 2),
    ("JSM_NAMESPACE_SIZE", 2),
];

impl Environment<'_> {
    /// Checks that a process without any launcher's full set of variables shows no sign of being a rank.
    pub(super) fn check_no_rank(&self) -> Result<()> {
        let says_one = |name: &str| {
            name == "RANK" && self.number(name) == Some(0) && self.number("WORLD_SIZE") == Some(1)
        };
        // A batch script has the first task's variables too, but always the job's id and no step's.
        let is_task =
            self.has("SLURM_PROCID") && (self.is_slurm_task() || !self.has("SLURM_JOB_ID"));
        let tasks = ["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"].map(|name| (name, 2));
        let mut signs = SIGNS.into_iter().chain(tasks.into_iter().filter(|_| is_task));
        let shows = |&(name, least): &(&str, i64)| {
            !says_one(name) && self.number(name).is_some_and(|value| value >= least)
        };
        signs.find(shows).map_or(Ok(()), |(name, _)| Err(self.incomplete(name)))
    }

    /// Checks that the only rank of a job, whose number is in the variable `rank_name`, really is alone. Its
    /// program may be another launcher, or a script that has set only some of torch's variables.
    pub(super) fn check_only_rank(&self, rank_name: &str) -> Result<()> {
        let several = |name| self.number(name).is_some_and(|size| size > 1);
        for [rank, size] in Launcher::ALL.map(Launcher::place) {
            if rank != rank_name
                && several(size)
                && self.has(rank)
                && (self.nested)(rank, rank_name)
            {
                return Err(error!(
                    Invalid,
                    "{rank_name} puts this process in a job of one, but the launcher that runs inside \
                     that job set {size} to more; unset {rank_name} and its size, or start that \
                     launcher by itself"
                ));
            }
        }
        if !rank_name.starts_with("WARPWIRE_") && several("WORLD_SIZE") && !self.has("RANK") {
            return Err(self.incomplete("WORLD_SIZE"));
        }
        Ok(())
    }

    /// The tasks of a Slurm allocation, if it has several and this process is none of them.
    pub(super) fn unused_tasks(&self) -> Option<i64> {
        self.number("SLURM_NTASKS").filter(|&tasks| tasks > 1 && self.has("SLURM_PROCID"))
    }

    fn incomplete(&self, name: &str) -> crate::Error {
        error!(
            Invalid,
            "{name} is {}, so this process seems to be one of several ranks, but the variables that \
             lead to the others are missing. Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or \
             WARPWIRE_RANK, WARPWIRE_WORLD_SIZE and WARPWIRE_ROOT; to run alone, unset {name}",
            self.number(name).unwrap_or_default()
        )
    }
}
