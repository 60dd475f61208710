//! `warpwire run`.

use std::fs::{self, File};

use rustix::process::{Pid, Signal, kill_process};

use crate::process::{Folder, Running, eventually, run};

/// Ends a script: the rank says that it is ready, and then outlasts any test.
const LINGER: &str = "echo $$ > pid$WARPWIRE_RANK; exec sleep 600";

fn pid_of(folder: &Folder, rank: usize) -> u32 {
    pid_in(folder, &format!("pid{rank}"))
}

/// Waits for a process to write its pid into the file `name`.
pub(crate) fn pid_in(folder: &Folder, name: &str) -> u32 {
    let path = folder.path(name);
    eventually("a rank to start", || {
        fs::read_to_string(&path).ok()?.strip_suffix('\n')?.parse().ok()
    })
}

/// An orphan stays a zombie where nothing reaps it.
pub(crate) fn has_ended(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn each_rank_is_told_its_place() {
    let folder = Folder::without_device();
    let places = || {
        let script = "echo $WARPWIRE_RANK $WARPWIRE_WORLD_SIZE $WARPWIRE_ROOT $WARPWIRE_JOB_KEY";
        let outcome = run(&mut folder.script(3, script));
        let lines = outcome.succeeds(&[]).stdout.lines();
        let mut lines: Vec<Vec<_>> =
            lines.map(|line| line.split(' ').map(String::from).collect()).collect();
        lines.sort();
        lines
    };
    let job = places();
    let (root, key) = (&job[0][2], &job[0][3]);
    assert_eq!(job, ["0", "1", "2"].map(|rank| [rank, "3", root, key]));
    assert!(root.starts_with("127.0.0.1:") && key.len() >= 32);
    assert_ne!(&places()[0][3], key);
}

#[test]
fn only_rank_0_reads_stdin() {
    let folder = Folder::without_device();
    folder.write("typed", b"hello");
    // Rank 1 reads first, and would take it all.
    let script = "until [ $WARPWIRE_RANK = 1 ] || [ -e done1 ]; do sleep 0.01; done; \
                  cat > got$WARPWIRE_RANK; touch done$WARPWIRE_RANK";
    run(folder.script(2, script).stdin(File::open(folder.path("typed")).unwrap())).succeeds(&[]);
    assert_eq!([folder.read("got0"), folder.read("got1")], [&b"hello"[..], b""]);
}

#[test]
fn a_failed_rank_is_named_and_the_rest_are_ended() {
    let folder = Folder::without_device();
    // Rank 2 has something to say first, and rank 3 yields only to SIGKILL.
    let script = format!(
        "case $WARPWIRE_RANK in \
           1) until [ -s pid0 ] && [ -s pid3 ]; do sleep 0.01; done; touch failed; exit 7;; \
           2) until [ -e failed ]; do sleep 0.01; done; sleep 0.2; echo last words >&2; exit 0;; \
           3) trap '' TERM;; \
         esac; {LINGER}"
    );
    let outcome = run(&mut folder.script(4, &script));
    outcome.fails(&["rank 1", "status 7", "last words", "SIGKILL"]);
    assert_eq!(outcome.status.code(), Some(7));
    assert!([0, 3].iter().all(|&rank| has_ended(pid_of(&folder, rank))));
}

#[test]
fn a_rank_that_is_killed_is_named() {
    let folder = Folder::without_device();
    let outcome = run(&mut folder.script(2, "[ $WARPWIRE_RANK = 0 ] || kill -KILL $$"));
    assert_eq!(outcome.fails(&["rank 1", "SIGKILL"]).status.code(), Some(137));
}

#[test]
fn signals_reach_the_ranks() {
    let folder = Folder::without_device();
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM")] {
        let script = format!(
            "trap 'touch {name}$WARPWIRE_RANK; exit' {name}; echo $$ > pid$WARPWIRE_RANK; \
             while :; do sleep 0.01; done"
        );
        let launcher = Running::start(&mut folder.script(2, &script));
        for rank in 0..2 {
            pid_of(&folder, rank);
            fs::remove_file(folder.path(&format!("pid{rank}"))).unwrap();
        }
        kill_process(Pid::from_child(&launcher.child), signal).unwrap();
        assert_eq!(launcher.finish().fails(&[name]).status.code(), Some(128 + signal.as_raw()));
        assert!((0..2).all(|rank| folder.path(&format!("{name}{rank}")).exists()));
    }
}

#[test]
fn jobs_that_cannot_start() {
    let folder = Folder::without_device();
    folder.run("run -n 0 -- true").fails(&["'0'", "1..=4096"]);
    folder.run("run -n 4097 -- true").fails(&["'4097'", "1..=4096"]);
    folder.run("run -n 2").fails(&["PROGRAM"]);
    folder.run("run -n 2 -- ./absent").fails(&["./absent", "No such file"]);
}
