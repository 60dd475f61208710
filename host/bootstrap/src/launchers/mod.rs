//! Reads a job from the variables that its launcher set.

mod alone;
mod ancestry;
mod hostlist;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::net::Ipv6Addr;
use std::ops::Range;
use std::str::FromStr;

use crate::{Result, ensure, error, variables, warn_once};

/// Below the ephemeral ports of Linux (32768 up), Kubernetes' node ports (30000 up) and PyTorch's
/// defaults (29400 and 29500).
const PORTS: Range<u16> = 20000..29000;

/// Slurm's ids from here up stand for a batch script, `salloc`'s shell and the like.
const FIRST_SPECIAL_STEP: i64 = 0xffff_fff0;

#[cfg_attr(test, derive(Debug, PartialEq))]
pub(super) struct Found {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) root: String,
    /// Empty if neither the environment nor the launcher has a secret.
    pub(super) key: String,
    /// What is mixed with the secret, so that a user's jobs keep apart.
    pub(super) identity: String,
}

const HERE: Environment<'static> = Environment {
    lookup: &variables::variable,
    pmi_server: &|| ancestry::starter("PMI_RANK"),
    nested: &ancestry::runs_within,
};

pub(super) fn find_here() -> Result<Option<Found>> {
    HERE.find()
}

/// The number of this process among those that its launcher started on this host.
pub fn local_rank() -> Result<Option<usize>> {
    HERE.local_rank()
}

/// Warns if this process runs alone in a Slurm job of several tasks. It is no error, since a batch script's only
/// process may well be meant to.
pub(super) fn warn_of_unused_tasks() {
    if let Some(tasks) = HERE.unused_tasks() {
        warn_once(format_args!(
            "this Slurm job has {tasks} tasks, but this process is none of them and runs alone; \
             start it with srun to make it a rank"
        ));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Launcher {
    /// Or any other that sets the variables of torch's `env://`.
    Torchrun,
    OpenMpi,
    Pmi,
    Srun,
}

impl Launcher {
    /// From the innermost: torchrun starts under mpirun, and both under srun.
    const ALL: [Self; 4] = [Self::Torchrun, Self::OpenMpi, Self::Pmi, Self::Srun];

    /// Its variables for the rank and the size.
    fn place(self) -> [&'static str; 2] {
        match self {
            Self::Torchrun => ["RANK", "WORLD_SIZE"],
            Self::OpenMpi => ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
            Self::Pmi => ["PMI_RANK", "PMI_SIZE"],
            Self::Srun => ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
        }
    }

    /// Variables that are the same on all ranks, and tell one job from another.
    fn ids(self) -> &'static [&'static str] {
        match self {
            // Not the restart count, on which the hosts of an elastic job can differ.
            Self::Torchrun => &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
            Self::OpenMpi => &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
            Self::Pmi => &[],
            Self::Srun => &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        }
    }
}

/// All that a job is read from. A launcher's variable is parsed only if it is needed.
struct Environment<'a> {
    lookup: &'a dyn Fn(&str) -> Option<String>,
    pmi_server: &'a dyn Fn() -> Option<u32>,
    /// Whether the launcher that set the first variable was started with the second.
    nested: &'a dyn Fn(&str, &str) -> bool,
}

impl Environment<'_> {
    fn find(&self) -> Result<Option<Found>> {
        let launcher = self.launcher();
        if launcher.is_none() && !self.has("WARPWIRE_RANK") && !self.has("WARPWIRE_WORLD_SIZE") {
            return self.check_no_rank().map(|()| None);
        }
        // Without a launcher there is nothing to fall back on, so an error names the `WARPWIRE_` variable.
        let fallback = |explicit| launcher.filter(|_| !self.has(explicit));
        let name = |explicit, which: usize| {
            fallback(explicit).map_or(explicit, |launcher| launcher.place()[which])
        };
        let (rank_name, size_name) = (name("WARPWIRE_RANK", 0), name("WARPWIRE_WORLD_SIZE", 1));
        let (rank, size) = (self.required(rank_name)?, self.required(size_name)?);
        ensure!(rank < size, "{rank_name} is {rank}, but {size_name} is {size}");
        if size == 1 {
            self.check_only_rank(rank_name)?;
        }

        let root = match fallback("WARPWIRE_ROOT") {
            Some(launcher) => self.root(launcher, size)?,
            None => self.required("WARPWIRE_ROOT")?,
        };
        // Ranks that were told all that they need may have come from different launchers.
        let told = |name| fallback(name).is_none();
        let placed = told("WARPWIRE_RANK") && told("WARPWIRE_WORLD_SIZE");
        let launcher =
            launcher.filter(|_| !(told("WARPWIRE_ROOT") && (placed || told("WARPWIRE_JOB_KEY"))));
        let secrets = [(self.lookup)("WARPWIRE_JOB_KEY"), launcher.and_then(|it| self.secret(it))];
        let key = secrets.into_iter().flatten().collect();
        let identity = launcher.map_or(Ok(String::new()), |it| self.identity(it, size))?;
        Ok(Some(Found { rank, size, root, key, identity }))
    }

    /// The innermost launcher.
    fn launcher(&self) -> Option<Launcher> {
        use Launcher::*;
        let mut present = Launcher::ALL.into_iter().filter(|&launcher| {
            launcher.place().iter().all(|name| self.has(name))
                && match launcher {
                    // Container images export a `WORLD_SIZE` of 1, which leaves nobody to join.
                    Torchrun => {
                        self.has("TORCHELASTIC_RUN_ID") || self.number("WORLD_SIZE") != Some(1)
                    }
                    OpenMpi => true,
                    // `srun --mpi=pmi2` sets PMI's variables too, but not Hydra's own.
                    Pmi => self.has("MPI_LOCALNRANKS") || !self.is_slurm_task(),
                    Srun => self.is_slurm_task(),
                }
        });
        let first = present.next()?;
        // Scripts often export only some of torch's variables. Those yield to a launcher of several ranks.
        let whole =
            self.has("TORCHELASTIC_RUN_ID") || (self.has("MASTER_ADDR") && self.has("MASTER_PORT"));
        let several = |other: &Launcher| self.number(other.place()[1]) != Some(1);
        Some(if first == Torchrun && !whole {
            present.find(several).unwrap_or(first)
        } else {
            first
        })
    }

    /// torch's variable counts under any launcher, since scripts set it for the purpose.
    fn local_rank(&self) -> Result<Option<usize>> {
        let names = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"];
        let mut names = names.into_iter().chain(self.is_slurm_task().then_some("SLURM_LOCALID"));
        // Training scripts write -1 for none.
        let name = names.find(|name| self.has(name) && self.number(name) != Some(-1));
        name.map_or(Ok(None), |name| self.read(name))
    }

    fn is_slurm_task(&self) -> bool {
        let number = |name| self.number(name);
        // Some versions print the special ids as negative numbers.
        let special =
            number("SLURM_STEP_ID").is_some_and(|id| !(0..FIRST_SPECIAL_STEP).contains(&id));
        // `srun --pty bash`. The terminal alone says nothing, since steps started there inherit it.
        let shell = self.has("SLURM_PTY_PORT") && number("SLURM_STEP_NUM_TASKS") == Some(1);
        self.has("SLURM_STEP_ID") && !special && !shell
    }

    fn on_one_host(&self, launcher: Launcher, size: usize) -> Result<bool> {
        let all_in = |name| Ok(self.read(name)? == Some(size));
        match launcher {
            _ if size == 1 => Ok(true),
            Launcher::Torchrun => all_in("LOCAL_WORLD_SIZE"),
            Launcher::OpenMpi => all_in("OMPI_COMM_WORLD_LOCAL_SIZE"),
            Launcher::Pmi => all_in("MPI_LOCALNRANKS"),
            Launcher::Srun => {
                Ok(self.read("SLURM_STEP_NUM_NODES")? == Some(1) && all_in("SLURM_STEP_NUM_TASKS")?)
            }
        }
    }

    fn root(&self, launcher: Launcher, size: usize) -> Result<String> {
        // Nobody has to find a job of one, and any number of them can run at once.
        if size == 1 {
            return Ok("127.0.0.1:0".to_owned());
        }
        let hash = blake3::hash(self.identity(launcher, size)?.as_bytes());
        let [a, b, c, d, ..] = *hash.as_bytes();
        let mut port = PORTS.start + (u32::from_le_bytes([a, b, c, d]) % PORTS.len() as u32) as u16;
        // PyTorch's store listens there. The range starts at an even port and ends at an odd one.
        if launcher == Launcher::Torchrun && self.required::<u16>("MASTER_PORT")? == port {
            port ^= 1;
        }
        let host = match launcher {
            _ if self.on_one_host(launcher, size)? => "127.0.0.1".to_owned(),
            Launcher::Torchrun => self.required("MASTER_ADDR")?,
            Launcher::Srun => {
                let name = "SLURM_STEP_NODELIST";
                let list: String = self.required(name)?;
                hostlist::first(&list)
                    .ok_or_else(|| error!(Invalid, "{name} is `{list}`, which is no host list"))?
            }
            // Open MPI 4 does name the host of mpirun, but that is often a login node with no rank.
            Launcher::OpenMpi | Launcher::Pmi => {
                return Err(error!(
                    Invalid,
                    "this job may span hosts, and mpirun does not say which has rank 0: set \
                     WARPWIRE_ROOT to that host and a free port on every rank, as with \
                     `-x WARPWIRE_ROOT=node1:{port}` (Open MPI) or `-genv WARPWIRE_ROOT node1:{port}` (MPICH)"
                ));
            }
        };
        let bare_ipv6 = host.parse::<Ipv6Addr>().is_ok();
        Ok(if bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }

    /// What all ranks of this job can work out, and few other jobs share. It is no secret.
    fn identity(&self, launcher: Launcher, size: usize) -> Result<String> {
        let mut ids: Vec<_> = launcher.ids().iter().map(|name| (self.lookup)(name)).collect();
        // Hydra gives a job's id only to those who speak its protocol.
        if launcher == Launcher::Pmi && self.on_one_host(launcher, size)? {
            ids.push((self.pmi_server)().map(|pid| pid.to_string()));
        }
        Ok(ids.into_iter().flatten().fold(format!("{launcher:?} "), |all, id| all + &id + " "))
    }

    /// Open MPI 4 draws 128 random bits for each job, as the key of its own transports.
    fn secret(&self, launcher: Launcher) -> Option<String> {
        (self.lookup)("OMPI_MCA_orte_precondition_transports")
            .filter(|secret| launcher == Launcher::OpenMpi && !secret.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        (self.lookup)(name).is_some_and(|value| !value.is_empty())
    }

    fn number(&self, name: &str) -> Option<i64> {
        self.read(name).ok().flatten()
    }

    fn read<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        variables::parse(name, (self.lookup)(name))
    }

    fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        self.read(name)?
            .ok_or_else(|| error!(Invalid, "this process is a rank, but {name} is not set"))
    }
}
