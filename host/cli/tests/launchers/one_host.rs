//! Jobs on one host: under the real mpirun, and with the variables of the other launchers.

use std::net::TcpListener;
use std::process::Command;

use crate::job::{check, doctor, rank, tool, under};
use crate::process::Folder;

#[test]
fn under_open_mpi() {
    let folder = Folder::new();
    let mut mpirun = Command::new(tool(&["mpirun.openmpi", "mpirun"], "openmpi-bin"));
    mpirun.args("--allow-run-as-root --oversubscribe --bind-to none -n 3".split(' '));
    // It asks for ssh even where it has no use for it, unless it is given another agent.
    mpirun.args("--mca plm_rsh_agent false --mca oob_tcp_if_include lo".split(' '));
    check(&folder, vec![under(&folder, mpirun, "")], 3, &["direct"]);
}

#[test]
fn open_mpis_secret_is_enough_for_doctor() {
    let root = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let job = format!(
        "WARPWIRE_DEVICE=cpu WARPWIRE_ROOT={root} OMPI_COMM_WORLD_SIZE=2 OMPI_MCA_orte_precondition_transports=0123-4567"
    );
    let homes = [Folder::new(), Folder::without_device()];
    let start = |rank: usize| {
        doctor(&homes[rank], Command::new("env"), &format!("{job} OMPI_COMM_WORLD_RANK={rank}"))
    };
    let [first, second] = [0, 1].map(start).map(|rank| rank.finish());
    second.succeeds(&[]);
    assert_eq!(first.json()["links"].as_array().unwrap().len(), 2);
}

#[test]
fn with_hydras_variables_and_a_wrapper_around_one_rank() {
    let folder = Folder::new();
    let variables = |rank| format!("PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALNRANKS=2");
    let mut wrapper = Command::new("sh");
    wrapper.args(["-c", "\"$@\"; exit $?", "wrapper"]);
    let ranks = vec![rank(&folder, &variables(0)), under(&folder, wrapper, &variables(1))];
    check(&folder, ranks, 2, &["direct"]);
}

#[test]
fn with_torchruns_variables_and_its_port_taken() {
    let (folder, store) = (Folder::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let job = format!(
        "WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none MASTER_ADDR=localhost MASTER_PORT={}",
        store.local_addr().unwrap().port()
    );
    let ranks = (0..2).map(|index| rank(&folder, &format!("{job} RANK={index}"))).collect();
    assert!(!check(&folder, ranks, 2, &["direct"]).stderr.contains("WARPWIRE_JOB_KEY"));
}

#[test]
fn with_sruns_variables() {
    let folder = Folder::new();
    let job = format!(
        "SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1 \
         SLURM_STEP_NODELIST=localhost",
        std::process::id()
    );
    let ranks = (0..3).map(|index| rank(&folder, &format!("{job} SLURM_PROCID={index}"))).collect();
    check(&folder, ranks, 3, &["direct"]);
}

#[test]
fn a_launcher_inside_a_job_of_one_is_refused() {
    let folder = Folder::new();
    let inner = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=1 $BIN bench; exit $?";
    crate::process::run(&mut folder.script(1, inner)).fails(&["job of one", "WORLD_SIZE"]);
}

#[test]
fn a_batch_script_says_that_it_runs_alone() {
    let folder = Folder::new();
    let outcome = rank(&folder, "SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=8").finish();
    assert!(outcome.json()["ranks"] == 1 && outcome.stderr.contains("with srun"), "{outcome}");
}

#[test]
fn mpirun_across_hosts_asks_for_the_root() {
    let variables = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1";
    rank(&Folder::new(), variables).finish().fails(&["set WARPWIRE_ROOT"]);
}
