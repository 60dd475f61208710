//! Trying a program over a network on one machine, and being told when none is used.

use serde_json::json;

use crate::process::{Folder, run};

const MOE: &str = "moe --device cpu --experts 2 --tokens 1 --hidden 8 --iters 1 --json";

#[test]
fn any_program_can_be_divided_among_hosts() {
    let folder = Folder::new();
    let launched = format!("run -n 2 --hosts 2 -- $BIN {MOE}");
    let threads = format!("{MOE} --ranks 2");
    for (words, hosts) in [(&launched, ""), (&threads, "2"), (&threads, "8")] {
        let mut command = folder.command(words);
        let outcome = run(command.env("WARPWIRE_HOSTS", hosts).env("WARPWIRE_NET", "tcp"));
        let report = outcome.json();
        assert_eq!((&report["routes"], &report["hosts"]), (&json!(["direct", "tcp"]), &json!(2)));
        assert_eq!(outcome.stderr, "");
    }
    let flag = run(folder.command(&format!("{threads} --hosts 1")).env("WARPWIRE_HOSTS", "2"));
    assert_eq!(flag.json()["routes"], json!(["direct"]));
    folder.run("run -n 2 --hosts 3 -- true").fails(&["2 ranks cannot be divided among 3 hosts"]);
}

#[test]
fn a_named_network_that_no_peer_uses_says_so_once() {
    let folder = Folder::new();
    for words in [MOE.to_owned(), format!("{MOE} --ranks 2"), format!("run -n 2 -- $BIN {MOE}")] {
        let outcome = run(folder.command(&words).env("WARPWIRE_NET", "tcp"));
        assert_eq!(outcome.json()["routes"], json!(["direct"]));
        assert_eq!(outcome.stderr.matches("no peer uses it").count(), 1, "{outcome}");
        assert!(outcome.stderr.contains("WARPWIRE_HOSTS"), "{outcome}");
    }
}

#[test]
fn falling_back_to_tcp_says_why() {
    let folder = Folder::new();
    let mut command = folder.command(&format!("{MOE} --ranks 2 --hosts 2"));
    let outcome =
        run(command.env_remove("WARPWIRE_NET").env("WARPWIRE_VERBS_LIBRARY", "absent.so"));
    assert_eq!(outcome.json()["routes"], json!(["direct", "tcp"]));
    let words = ["falling back to tcp", "cannot load absent.so"];
    assert!(words.iter().all(|words| outcome.stderr.contains(words)), "{outcome}");
}
