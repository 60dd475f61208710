//! Reads a job from the variables that its launcher set.

mod hostlist;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::net::Ipv6Addr;
use std::ops::Range;
use std::str::FromStr;

use crate::error::{ensure, error};
use crate::{Result, settings};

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
    pub(super) key: String,
    /// The job may span hosts, and its key can be guessed.
    pub(super) exposed: bool,
}

pub(super) fn find_here() -> Result<Option<Found>> {
    Environment { lookup: &settings::foreign, pmi_server: &pmi_server }.find()
}

/// The nearest ancestor that is not itself a PMI rank, as a wrapper script would be. All ranks of
/// one host have the same.
fn pmi_server() -> Option<u32> {
    let mut pid = std::os::unix::process::parent_id();
    loop {
        let variables = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        if !variables.split(|&byte| byte == 0).any(|entry| entry.starts_with(b"PMI_RANK=")) {
            return Some(pid);
        }
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        pid = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?;
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Launcher {
    Torchrun,
    OpenMpi,
    Pmi,
    Srun,
}

impl Launcher {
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
}

impl Environment<'_> {
    fn find(&self) -> Result<Option<Found>> {
        let launcher = self.launcher();
        if launcher.is_none() && !self.has("WARPWIRE_RANK") && !self.has("WARPWIRE_WORLD_SIZE") {
            return Ok(None);
        }
        // Without a launcher there is nothing to fall back on, so the explicit variable is missed.
        let fallback = |explicit| launcher.filter(|_| !self.has(explicit));
        let name = |explicit, which: usize| {
            fallback(explicit).map_or(explicit, |launcher| launcher.place()[which])
        };
        let (rank_name, size_name) = (name("WARPWIRE_RANK", 0), name("WARPWIRE_WORLD_SIZE", 1));
        let (rank, size) = (self.required(rank_name)?, self.required(size_name)?);
        ensure!(rank < size, "{rank_name} is {rank}, but {size_name} is {size}");

        let root = match fallback("WARPWIRE_ROOT") {
            Some(launcher) => self.root(launcher, size)?,
            None => self.required("WARPWIRE_ROOT")?,
        };
        let (key, exposed) = match fallback("WARPWIRE_JOB_KEY") {
            Some(launcher) => {
                let secret = self.secret(launcher);
                let exposed = secret.is_none() && !self.on_one_host(launcher, size)?;
                (self.identity(launcher, size)? + &secret.unwrap_or_default(), exposed)
            }
            None => (self.required("WARPWIRE_JOB_KEY")?, false),
        };
        Ok(Some(Found { rank, size, root, key, exposed }))
    }

    /// The innermost launcher: torchrun starts under mpirun, and both under srun.
    fn launcher(&self) -> Option<Launcher> {
        use Launcher::*;
        [Torchrun, OpenMpi, Pmi, Srun].into_iter().find(|&launcher| {
            launcher.place().iter().all(|name| self.has(name))
                && match launcher {
                    // Scripts and container images export `RANK` and `WORLD_SIZE` for many reasons.
                    Torchrun => self.has("TORCHELASTIC_RUN_ID"),
                    OpenMpi => true,
                    // `srun --mpi=pmi2` sets PMI's variables too, but not Hydra's own.
                    Pmi => self.has("MPI_LOCALNRANKS") || !self.is_slurm_task(),
                    Srun => self.is_slurm_task(),
                }
        })
    }

    fn is_slurm_task(&self) -> bool {
        let number = |name| self.read::<i64>(name).ok().flatten();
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

    fn read<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        settings::parse(name, (self.lookup)(name))
    }

    fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        self.read(name)?
            .ok_or_else(|| error!(Invalid, "this process is a rank, but {name} is not set"))
    }
}
