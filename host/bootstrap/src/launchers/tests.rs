use std::collections::HashMap;

use super::*;

// Each is rank 1 of a job on several hosts.
const TORCHRUN: &str = "RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=29500 \
                        TORCHELASTIC_RUN_ID=none";
const TORCH_ENV: &str = "RANK=1 WORLD_SIZE=3 MASTER_ADDR=head MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=5 OMPI_COMM_WORLD_LOCAL_SIZE=3 \
                        PMIX_NAMESPACE=188481537";
const HYDRA: &str = "PMI_RANK=1 PMI_SIZE=6 MPI_LOCALNRANKS=3";
const SRUN: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=7 SLURM_NTASKS=64 SLURM_JOB_ID=91 SLURM_STEP_ID=0 \
                    SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[08-09] SLURM_JOB_NODELIST=gpu[01-09]";

const ROOT: &str = "WARPWIRE_ROOT=there:7";

/// Later assignments replace earlier ones. `parent` stands for the PMI server's pid, and `inner`
/// for the rank variable of a launcher that runs inside the others.
fn find(assignments: &[&str]) -> Result<Option<Found>> {
    let words = assignments.iter().flat_map(|words| words.split_whitespace());
    let variables: HashMap<_, _> = words.map(|word| word.split_once('=').unwrap()).collect();
    let lookup = |name: &str| variables.get(name).map(|value| value.to_string());
    let nested = |inner: &str, _: &str| lookup("inner").as_deref() == Some(inner);
    let pmi_server = || lookup("parent")?.parse().ok();
    Environment { lookup: &lookup, pmi_server: &pmi_server, nested: &nested }.find()
}

#[track_caller]
fn job(assignments: &[&str]) -> Found {
    find(assignments).unwrap().expect("a job")
}

impl Found {
    fn host(&self) -> &str {
        self.root.rsplit_once(':').unwrap().0
    }

    fn port(&self) -> u16 {
        self.root.rsplit_once(':').unwrap().1.parse().unwrap()
    }
}

#[test]
fn ordinary_processes_are_no_ranks() {
    for variables in [
        &[""][..],
        &["RANK=high"],
        &["WORLD_SIZE=1"],
        &["RANK=0 WORLD_SIZE=1 LOCAL_RANK=0"],
        &["MASTER_ADDR=head MASTER_PORT=29500"],
        &["TORCHELASTIC_RUN_ID=none"],
        &["WARPWIRE_RANK= WARPWIRE_WORLD_SIZE= WARPWIRE_JOB_KEY=k", ROOT],
        // A batch script, salloc's shell in both spellings, and `srun --pty bash`.
        &["SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=91 SLURM_JOB_NODELIST=gpu[01-09]"],
        &[SRUN, "SLURM_PROCID=0 SLURM_STEP_ID=4294967290"],
        &[SRUN, "SLURM_PROCID=0 SLURM_STEP_ID=-6"],
        &[SRUN, "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=40000"],
    ] {
        assert_eq!(find(variables).unwrap(), None, "{variables:?}");
    }
}

#[test]
fn jobs_on_several_hosts_meet_at_rank_0() {
    for (variables, size, host) in [
        (&[TORCHRUN][..], 4, "head"),
        (&[TORCH_ENV], 3, "head"),
        (&["RANK=1 WORLD_SIZE=3", ROOT], 3, "there"),
        (&[TORCHRUN, "MASTER_ADDR=fd00::1"], 4, "[fd00::1]"),
        (&[TORCHRUN, "MASTER_ADDR=[fd00::1]"], 4, "[fd00::1]"),
        (&[OPEN_MPI, ROOT], 5, "there"),
        (&[HYDRA, ROOT], 6, "there"),
        (&["PMI_RANK=1 PMI_SIZE=6", ROOT], 6, "there"),
        (&[SRUN], 7, "gpu08"),
        (&[SRUN, "SLURM_PTY_PORT=40000"], 7, "gpu08"),
    ] {
        let job = job(variables);
        assert_eq!((job.rank, job.size, job.host()), (1, size, host));
    }
}

#[test]
fn jobs_on_one_host_stay_on_loopback() {
    for variables in [
        [TORCHRUN, "LOCAL_WORLD_SIZE=4"],
        [OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=5"],
        [HYDRA, "MPI_LOCALNRANKS=6"],
        [SRUN, "SLURM_STEP_NUM_NODES=1"],
    ] {
        let job = job(&variables);
        assert_eq!(job.host(), "127.0.0.1", "{variables:?}");
        assert!(PORTS.contains(&job.port()));
    }
}

#[test]
fn ranks_of_a_job_agree_and_jobs_differ() {
    let open_mpi = format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=5");
    let hydra = format!("{HYDRA} MPI_LOCALNRANKS=6 parent=100");
    for (base, other_rank, other_job) in [
        (TORCHRUN, "RANK=3 TORCHELASTIC_RESTART_COUNT=1", "MASTER_PORT=29501"),
        (TORCHRUN, "RANK=3 LOCAL_WORLD_SIZE=1", "TORCHELASTIC_RUN_ID=other"),
        (&open_mpi, "OMPI_COMM_WORLD_RANK=3", "PMIX_NAMESPACE=prterun-head-77@1"),
        (&hydra, "PMI_RANK=3", "parent=101"),
        (SRUN, "SLURM_PROCID=3", "SLURM_STEP_ID=1"),
        (SRUN, "SLURM_PROCID=3", "SLURM_JOB_ID=92"),
    ] {
        let (me, peer, stranger) =
            (job(&[base]), job(&[base, other_rank]), job(&[base, other_job]));
        assert_eq!((peer.rank, &peer.root, &peer.identity), (3, &me.root, &me.identity));
        assert!(stranger.root != me.root && stranger.identity != me.identity, "{other_job}");
    }
    assert_eq!(job(&[HYDRA, ROOT, "parent=1"]), job(&[HYDRA, ROOT, "parent=2"]));
}

#[test]
fn the_port_of_torchruns_store_is_never_taken() {
    // With these ids, several of the ports hash to themselves.
    for (id, store) in (0..8).flat_map(|id| PORTS.map(move |store| (id, store))) {
        let port =
            job(&[TORCHRUN, &format!("TORCHELASTIC_RUN_ID={id} MASTER_PORT={store}")]).port();
        assert!(port != store && PORTS.contains(&port), "{port} for {store}");
    }
}

#[test]
fn open_mpis_secret_is_in_the_key() {
    let secret = "OMPI_MCA_orte_precondition_transports=0123-abcd";
    let found = job(&[OPEN_MPI, ROOT, secret]);
    assert!(found.key.contains("0123-abcd"));
    // Sites set it to a constant for the sake of srun.
    assert_eq!(job(&[SRUN, secret]).key, "");
}

#[test]
fn the_innermost_launcher_wins() {
    assert_eq!(job(&[SRUN, OPEN_MPI, TORCHRUN]).size, 4);
    assert_eq!(job(&[SRUN, OPEN_MPI, ROOT]).size, 5);
    assert_eq!(job(&[SRUN, HYDRA, ROOT]).size, 6);
    assert_eq!(job(&[SRUN, OPEN_MPI, TORCH_ENV]).size, 3);
    assert_eq!(job(&[SRUN, "RANK=0 WORLD_SIZE=1 MASTER_ADDR=head MASTER_PORT=1"]), job(&[SRUN]));
    assert_eq!(job(&[SRUN, "PMI_RANK=1 PMI_SIZE=7 RANK=0 WORLD_SIZE=2"]), job(&[SRUN]));
}

#[test]
fn explicit_variables_win_one_by_one() {
    let with = |explicit| job(&[SRUN, explicit]);
    assert_eq!(with("WARPWIRE_RANK=2"), Found { rank: 2, ..with("") });
    assert_eq!(with("WARPWIRE_WORLD_SIZE=9"), Found { size: 9, ..with("") });
    assert_eq!(with(ROOT), Found { root: "there:7".into(), ..with("") });
    assert_eq!(with("WARPWIRE_JOB_KEY=k"), Found { key: "k".into(), ..with("") });

    let all = "WARPWIRE_RANK=0 WARPWIRE_WORLD_SIZE=2 WARPWIRE_JOB_KEY=k";
    let broken = "RANK=x WORLD_SIZE=x LOCAL_WORLD_SIZE=x MASTER_PORT=x";
    assert_eq!(job(&[TORCHRUN, broken, all, ROOT]), job(&[all, ROOT]));
}

#[test]
fn one_of_several_ranks_is_never_a_job_of_one() {
    const ONE_TASK: &str = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
    const ONE_RANK: &str = "WARPWIRE_RANK=0 WARPWIRE_WORLD_SIZE=1";
    for (variables, words) in [
        (&["RANK=0"][..], "RANK is 0"),
        (&["RANK=1 WORLD_SIZE=1"], "RANK is 1"),
        (&["WORLD_SIZE=8 MASTER_ADDR=head MASTER_PORT=29500"], "WORLD_SIZE is 8"),
        (&["RANK=0 WORLD_SIZE=2"], "MASTER_PORT is not set"),
        (&[TORCH_ENV, "MASTER_ADDR="], "MASTER_ADDR is not set"),
        (&[TORCH_ENV, "RANK=high"], "RANK is `high`"),
        (&["PMI_RANK=0"], "PMI_RANK is 0"),
        (&["OMPI_COMM_WORLD_SIZE=2"], "OMPI_COMM_WORLD_SIZE is 2"),
        (&["MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2"], "MV2_COMM_WORLD_SIZE is 2"),
        (&["SLURM_PROCID=1 SLURM_JOB_ID=91"], "SLURM_PROCID is 1"),
        (&["SLURM_PROCID=0 SLURM_NTASKS=2"], "SLURM_NTASKS is 2"),
        (&[SRUN, "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS="], "SLURM_NTASKS is 64"),
        (&[SRUN, ONE_TASK, "WORLD_SIZE=8"], "WORLD_SIZE is 8"),
        (&[SRUN, ONE_TASK, "RANK=0 WORLD_SIZE=8"], "MASTER_PORT is not set"),
        (&[ONE_RANK, ROOT, TORCHRUN, "inner=RANK"], "job of one"),
        (&[SRUN, "PMI_RANK=0 PMI_SIZE=1 MPI_LOCALNRANKS=1 inner=SLURM_PROCID"], "job of one"),
    ] {
        let error = find(variables).expect_err(words);
        assert_eq!(error.kind(), crate::ErrorKind::Invalid);
        assert!(error.to_string().contains(words), "no `{words}` in: {error}");
    }
    // Each task of a larger job can start a job of its own.
    assert_eq!(job(&[ONE_RANK, ROOT, TORCHRUN]).size, 1);
    let alone = job(&[SRUN, TORCHRUN, "RANK=0 WORLD_SIZE=1"]);
    assert_eq!((alone.size, &*alone.root), (1, "127.0.0.1:0"));
}

#[test]
fn bad_and_missing_values_are_named() {
    for (variables, words) in [
        ([TORCHRUN, "RANK=-1"], "RANK is `-1`"),
        ([TORCHRUN, "RANK=4"], "RANK is 4, but WORLD_SIZE is 4"),
        ([TORCHRUN, "MASTER_PORT=70000"], "MASTER_PORT is `70000`"),
        ([TORCHRUN, "MASTER_ADDR="], "MASTER_ADDR is not set"),
        ([TORCHRUN, "LOCAL_WORLD_SIZE=two"], "LOCAL_WORLD_SIZE is `two`"),
        ([OPEN_MPI, "OMPI_COMM_WORLD_SIZE=0"], "OMPI_COMM_WORLD_SIZE is 0"),
        ([OPEN_MPI, ""], "set WARPWIRE_ROOT"),
        ([HYDRA, ""], "set WARPWIRE_ROOT"),
        ([HYDRA, "PMI_SIZE=many"], "PMI_SIZE is `many`"),
        ([SRUN, "SLURM_STEP_NODELIST=gpu[1"], "SLURM_STEP_NODELIST is `gpu[1`"),
        ([SRUN, "WARPWIRE_RANK=7"], "WARPWIRE_RANK is 7, but SLURM_STEP_NUM_TASKS is 7"),
        (["WARPWIRE_RANK=0", "WORLD_SIZE=2"], "WARPWIRE_WORLD_SIZE is not set"),
        (["WARPWIRE_RANK=0", "WARPWIRE_WORLD_SIZE=2"], "WARPWIRE_ROOT is not set"),
    ] {
        let error = find(&variables).unwrap_err();
        assert_eq!(error.kind(), crate::ErrorKind::Invalid);
        assert!(error.to_string().contains(words), "no `{words}` in: {error}");
    }
}
