//! Only ranks with the same secret make a job, and they need no set-up for it.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use crate::job::{check, rank};
use crate::process::{Folder, Running};

/// Starts ranks of one job of two, as torch's `env://` does, each with a home in `folder`.
fn launcher(folder: &Folder) -> impl Fn(usize, &str, &str) -> Running {
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    move |index, home, more| {
        let (home, port) = (folder.path(home), store.local_addr().unwrap().port());
        fs::create_dir_all(&home).unwrap();
        let job = format!("WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}");
        rank(folder, &format!("{job} RANK={index} HOME={} {more}", home.display()))
    }
}

#[test]
fn strangers_who_know_the_ids_are_refused_and_the_job_goes_on() {
    let folder = Folder::new();
    let start = launcher(&folder);
    let first = start(0, "ours", "");
    for (home, more) in [("theirs", ""), ("ours", "WARPWIRE_JOB_KEY=guess")] {
        start(1, home, more).finish().fails(&["different job keys", "set WARPWIRE_JOB_KEY"]);
    }
    let first = check(&folder, vec![first, start(1, "ours", "")], 2, &["direct"]);
    assert_eq!(first.stderr.matches("turned away a caller").count(), 1, "{first}");
    let key = fs::metadata(folder.path("ours/.warpwire/key")).unwrap();
    assert_eq!(key.permissions().mode() & 0o777, 0o600);
}

#[test]
fn the_variable_serves_hosts_that_share_no_home() {
    let folder = Folder::new();
    let start = launcher(&folder);
    let ranks = vec![start(0, "a", "WARPWIRE_JOB_KEY=k"), start(1, "b", "WARPWIRE_JOB_KEY=k")];
    check(&folder, ranks, 2, &["direct"]);
}

#[test]
fn rank_0_names_the_key_as_the_cause_of_its_timeout() {
    let folder = Folder::new();
    let start = launcher(&folder);
    // The second rank dials from before the first listens, and so calls within any deadline.
    let second = start(1, "b", "");
    let first = start(0, "a", "WARPWIRE_TIMEOUT_MS=5000");
    second.finish().fails(&["different job keys"]);
    first.finish().fails(&["turned away rank 1", "different job keys", "set WARPWIRE_JOB_KEY"]);
}

#[test]
fn a_home_that_cannot_be_written_needs_no_set_up_on_one_host() {
    let folder = Folder::new();
    let start = launcher(&folder);
    let ranks = vec![start(0, "a", "HOME=/proc"), start(1, "b", "HOME=/proc/absent")];
    check(&folder, ranks, 2, &["direct"]);
}

#[test]
fn an_empty_key_stands_for_the_users_secret() {
    let builder = warpwire::Communicator::builder().device(warpwire::DeviceKind::Cpu);
    let root = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let job = |key| warpwire::Job::new(1, 2, &root, key);
    let sizes = builder.run_threads(1, |comm| {
        let invitation = comm.invite_at(1, &root, "")?;
        assert_eq!(invitation.jobs()[0].variables(), job("").variables());
        std::thread::scope(|scope| {
            let newcomer = scope.spawn(|| {
                let refusal = builder.join(&job("guess")).unwrap_err();
                assert_eq!(refusal.kind(), warpwire::ErrorKind::Mismatch);
                builder.join(&job(""))
            });
            let grown = comm.grow(invitation)?;
            newcomer.join().unwrap().map(|joined| [grown.size(), joined.size()])
        })
    });
    assert_eq!(sizes.unwrap(), [[2, 2]]);
    assert!(job("").variables().iter().all(|(_, value)| !value.is_empty()));
}
