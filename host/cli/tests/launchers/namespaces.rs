//! Jobs on two hosts, which are network namespaces joined by veth pairs.

use std::io::Read;
use std::process::{Child, Command, Stdio};

use crate::job::{check, doctor, tool, under};
use crate::process::{Folder, Outcome, Running, run};

/// Less than the rows that the second host is sent, and more than it hears from rank 0's bootstrap root, which
/// includes the 96 KiB of the output.
const ROWS_BYTES: u64 = 512 << 10;

/// A network namespace. It has no name, and lasts as long as a process that waits for this one to
/// close a pipe, so even a test that is killed leaves nothing behind.
struct Host(Child);

impl Host {
    /// Both are in one new user namespace, whose root may link them.
    fn pair() -> [Self; 2] {
        let unshare = tool(&["unshare"], "util-linux");
        let first = Self::hold(Command::new(&unshare).args(["--user", "--map-root-user", "--net"]));
        let second = Self::hold(first.enter().arg(unshare).arg("--net"));
        [first, second]
    }

    fn hold(unshare: &mut Command) -> Self {
        unshare.args(["sh", "-c", "echo; exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut host = Self(unshare.spawn().unwrap());
        let ready = host.0.stdout.as_mut().unwrap().read_exact(&mut [0]);
        ready.expect(
            "unshare failed: this user must be allowed to make user and network namespaces",
        );
        host.ip("link set lo up");
        host
    }

    /// Runs the program that is added to it on this host.
    fn enter(&self) -> Command {
        let mut nsenter = Command::new(tool(&["nsenter"], "util-linux"));
        nsenter.arg(format!("--target={}", self.0.id()));
        nsenter.args(["--user", "--net", "--preserve-credentials"]);
        nsenter
    }

    fn ip(&self, words: &str) {
        run(self.enter().arg(tool(&["ip"], "iproute2")).args(words.split_whitespace()))
            .succeeds(&[]);
    }

    fn received_bytes(&self, link: &str) -> u64 {
        let table = std::fs::read_to_string(format!("/proc/{}/net/dev", self.0.id())).unwrap();
        let row = table.lines().find_map(|row| row.trim().strip_prefix(link)?.strip_prefix(':'));
        row.unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Joins the hosts by a link on which they have the addresses `prefix` + 1 and `prefix` + 2.
fn link(hosts: &[Host; 2], name: &str, prefix: &str) {
    hosts[0].ip(&format!("link add {name} type veth peer name {name} netns {}", hosts[1].0.id()));
    // An IPv6 address cannot be bound while the kernel looks for duplicates.
    let rest = if prefix.contains(':') { "/64 nodad" } else { "/24" };
    for (host, number) in hosts.iter().zip(1..) {
        host.ip(&format!("address add dev {name} {prefix}{number}{rest}"));
        host.ip(&format!("link set {name} up"));
    }
}

/// Runs two ranks on the first host and one on the second. `rank_name` is the variable for a rank.
#[track_caller]
fn check_job(hosts: &[Host; 2], rank_name: &str, variables: &str) -> Outcome {
    let folder = Folder::new();
    let start = |rank: usize| {
        under(&folder, hosts[rank / 2].enter(), &format!("{variables} {rank_name}={rank}"))
    };
    check(&folder, (0..3).map(start).collect(), 3, &["direct", "tcp"])
}

#[test]
fn over_ipv4_with_sruns_variables() {
    let hosts = Host::pair();
    link(&hosts, "wire", "192.0.2.");
    let job = "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=2 \
               SLURM_STEP_NODELIST=192.0.2.[1-2]";
    let first = check_job(&hosts, "SLURM_PROCID", job);
    for words in ["different network namespaces", "falling back to tcp"] {
        assert!(first.stderr.contains(words), "no `{words}` from {first}");
    }
    assert!(hosts[1].received_bytes("wire") > ROWS_BYTES);
}

#[test]
fn over_ipv6_with_torchruns_variables() {
    let hosts = Host::pair();
    link(&hosts, "wire", "2001:db8::");
    let job = "WORLD_SIZE=3 TORCHELASTIC_RUN_ID=none MASTER_ADDR=2001:db8::1 MASTER_PORT=29500 \
               WARPWIRE_JOB_KEY=secret";
    let first = check_job(&hosts, "RANK", job);
    assert!(!first.stderr.contains("WARPWIRE_JOB_KEY"), "a needless warning from {first}");
    assert!(hosts[1].received_bytes("wire") > ROWS_BYTES);
}

#[test]
fn a_subnet_chooses_the_link() {
    let hosts = Host::pair();
    link(&hosts, "slow", "192.0.2.");
    link(&hosts, "fast", "198.51.100.");
    let job = "WARPWIRE_WORLD_SIZE=3 WARPWIRE_ROOT=192.0.2.1:20000 WARPWIRE_JOB_KEY=secret \
               WARPWIRE_INTERFACES=198.51.100.0/24";
    check_job(&hosts, "WARPWIRE_RANK", job);
    let [slow, fast] = ["slow", "fast"].map(|link| hosts[1].received_bytes(link));
    assert!(slow < ROWS_BYTES && fast > ROWS_BYTES, "slow carried {slow} bytes and fast {fast}");
}

/// `doctor` makes its second communicator through an all-gather, and no host's name leads anywhere here.
#[test]
fn ranks_that_meet_through_an_all_gather_find_rank_0_by_its_addresses() {
    let (hosts, folder) = (Host::pair(), Folder::new());
    // The first address of rank 0 leads to the caller's own host.
    for host in &hosts {
        host.ip("link add docker0 up type veth peer name inside");
        host.ip("address add dev docker0 203.0.113.1/24");
    }
    link(&hosts, "wire", "192.0.2.");
    let job = "WARPWIRE_WORLD_SIZE=2 WARPWIRE_ROOT=192.0.2.1:20000 WARPWIRE_JOB_KEY=secret WARPWIRE_DEVICE=cpu \
               WARPWIRE_INTERFACES=docker0,wire WARPWIRE_CONNECT=on-use";
    let start =
        |rank: usize| doctor(&folder, hosts[rank].enter(), &format!("{job} WARPWIRE_RANK={rank}"));
    let [first, second] = [0, 1].map(start).map(Running::finish);
    second.succeeds(&[]);
    assert_eq!(first.json()["links"].as_array().unwrap().len(), 2);
}

/// The emulator's fabric handles name processes, which ranks in other PID namespaces cannot see.
#[test]
fn hosts_of_one_clique_are_direct_peers_unless_their_handles_do_not_work() {
    let hosts = Host::pair();
    link(&hosts, "wire", "192.0.2.");
    let job = "WARPWIRE_WORLD_SIZE=2 WARPWIRE_ROOT=192.0.2.1:20000 WARPWIRE_JOB_KEY=secret WARPWIRE_CLIQUE=1:0";
    for (is_hidden, routes) in [(false, &["direct"][..]), (true, &["direct", "tcp"])] {
        let folder = Folder::new();
        let start = |rank: usize| {
            let mut launcher = hosts[rank].enter();
            if is_hidden {
                launcher.arg(tool(&["unshare"], "util-linux")).args(["--pid", "--kill-child"]);
            }
            under(&folder, launcher, &format!("{job} WARPWIRE_RANK={rank}"))
        };
        let first = check(&folder, (0..2).map(start).collect(), 2, routes);
        let warning = "in place of NVLink, which is many times faster, because the direct route does not work";
        assert_eq!(first.stderr.contains(warning), is_hidden, "{first}");
    }
}
