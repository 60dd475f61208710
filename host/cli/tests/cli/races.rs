//! Whole programs under the race checker.

use crate::process::{Folder, run};

const MOE: &str = "moe --device cpu --experts 4 --tokens 3 --hidden 64 --topk 2 --iters 1 --json";

#[test]
fn threads_are_checked_and_processes_are_refused() {
    let folder = Folder::new();
    let checked = |words: String| run(folder.command(&words).env("WARPWIRE_CHECK", "1"));
    assert_eq!(checked(format!("{MOE} --ranks 4 --hosts 2 --net tcp")).json()["hosts"], 2);
    checked(format!("run -n 2 -- $BIN {MOE}"))
        .fails(&["WARPWIRE_CHECK needs the ranks to be threads of one process", "`run_threads`"]);
}
