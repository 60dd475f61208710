//! Machines whose CUDA driver is a stand-in, which goes as far as the choice of a GPU.

use std::process::Command;

use crate::job::{rank, tool};
use crate::process::{Folder, Outcome, run};

const DRIVER: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int given(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
int cuInit(unsigned flags) { return given("INIT", 0); }
int cuDriverGetVersion(int *version) { *version = given("VERSION", 13000); return 0; }
int cuGetErrorName(int code, const char **name) { return 1; }
int cuDeviceGetCount(int *count) { *count = given("GPUS", 4); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int length, int device) { strcpy(name, "Tesla Stand-in"); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? given("MAJOR", 9) : which == 76 ? given("MINOR", 0) : 9;
    return 0;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, device, 16); return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) {
    fprintf(stderr, "opening GPU %d\n", device);
    return 2;
}
"#;

fn machine() -> Folder {
    let folder = Folder::new();
    folder.write("driver.c", DRIVER.as_bytes());
    let mut cc = Command::new(tool(&["cc"], "gcc"));
    run(cc.args("-shared -fPIC -o libcuda.so driver.c".split(' ')).current_dir(folder.path("")))
        .succeeds(&[]);
    folder
}

fn on(folder: &Folder, words: &str, variables: &str) -> Outcome {
    let mut command = folder.command(words);
    command.env_remove("WARPWIRE_DEVICE").env_remove("CUDA_VISIBLE_DEVICES");
    command.envs(variables.split_whitespace().map(|word| word.split_once('=').unwrap()));
    run(command.env("LD_LIBRARY_PATH", folder.path("")))
}

const MOE: &str = "moe --experts 2 --tokens 1 --hidden 8 --iters 1";

#[test]
fn a_faulty_driver_is_an_error_and_not_the_emulator() {
    let folder = machine();
    for (state, words) in [("VERSION=12020", "CUDA 12.2, and 12.3"), ("INIT=803", "error 803")] {
        on(&folder, MOE, state).fails(&[words, "WARPWIRE_DEVICE=cpu"]);
        on(&folder, MOE, &format!("{state} WARPWIRE_DEVICE=cpu")).succeeds(&["the emulator"]);
    }
    let doctor = on(&folder, "doctor", "INIT=999");
    assert!(
        doctor.status.code() == Some(1) && doctor.stdout.contains("gpu        BROKEN"),
        "{doctor}"
    );
    // The job's own flag asks for the emulator.
    let with_driver = format!("INIT=999 LD_LIBRARY_PATH={}", folder.path("").display());
    rank(&folder, &with_driver).finish().succeeds(&[]);
}

#[test]
fn a_gpu_before_ampere_is_refused_by_name() {
    let folder = machine();
    let words = ["GPU 0 (Tesla Stand-in) is sm_75", "needs sm_80", "WARPWIRE_DEVICE=cpu"];
    on(&folder, MOE, "MAJOR=7 MINOR=5").fails(&words);
    on(&folder, MOE, "MAJOR=8 MINOR=0").fails(&["opening GPU 0"]);
}

#[test]
fn no_visible_gpu_is_the_emulator() {
    let folder = machine();
    for state in ["INIT=100", "GPUS=0", "INIT=999 CUDA_VISIBLE_DEVICES="] {
        on(&folder, MOE, state).succeeds(&["the emulator"]);
    }
}

#[test]
fn the_local_rank_picks_the_gpu() {
    let folder = machine();
    for (variables, gpu) in [
        ("", 0),
        ("LOCAL_RANK=2", 2),
        ("LOCAL_RANK=7", 3),
        ("LOCAL_RANK=2 GPUS=1", 0),
        ("LOCAL_RANK=-1 OMPI_COMM_WORLD_LOCAL_RANK=1", 1),
        ("MPI_LOCALRANKID=3", 3),
        ("SLURM_STEP_ID=0 SLURM_LOCALID=2", 2),
    ] {
        on(&folder, MOE, variables).fails(&[&format!("opening GPU {gpu}\n")]);
    }
    on(&folder, MOE, "LOCAL_RANK=first").fails(&["LOCAL_RANK is `first`"]);
    // Ranks that only inherit one take the GPUs in turn.
    for words in [format!("{MOE} --ranks 2"), format!("run -n 2 -- $BIN {MOE}")] {
        on(&folder, &words, "LOCAL_RANK=3").fails(&["opening GPU 0\n", "opening GPU 1\n"]);
    }
}
