//! What a rank's set-up costs as a job grows: `cargo bench --bench scale -- ROUTE RANKS...`.
//!
//! Each host is a process of eight emulated ranks. The figures are those of the last host, divided by
//! eight; the control messages and the queue pairs are the last rank's.

#[path = "../tests/suite/host/tap.rs"]
mod tap;

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Command;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use tap::Tap;
use warpwire::{Collectives, Communicator, DeviceKind, Job, ReduceOp, Requirements, Rma, Stream};
use warpwire_softnic as softnic;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PER_HOST: usize = 8;
/// Long enough for what is freed in the background.
const SETTLING: Duration = Duration::from_millis(300);

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|one| one != "--bench").collect();
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["--host", host, route, ranks, root] => {
            run_host(host.parse()?, route, ranks.parse()?, root.parse()?)
        }
        [] => table(&["tcp", "verbs-soft", "gdaki-soft"], &["32", "64"]),
        [route, sizes @ ..] => table(&[route], sizes),
    }
}

fn table(routes: &[&str], sizes: &[&str]) -> Result {
    println!(
        "| Route | Ranks | Step | Wall ms | CPU ms | Messages sent | Bytes sent | Bytes received \
         | Descriptors | Threads | Mappings | Resident KiB | Queue pairs |\n|{}",
        "---|".repeat(13)
    );
    for (route, ranks) in routes.iter().flat_map(|route| sizes.iter().map(move |n| (route, n))) {
        let count: usize = ranks.parse()?;
        if count < 3 * PER_HOST || !count.is_multiple_of(PER_HOST) {
            return Err(format!("{count} ranks are not three or more hosts of {PER_HOST}").into());
        }
        let root = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.to_string();
        let start = |host: usize| {
            let arguments = ["--host", &host.to_string(), route, ranks, &root];
            Command::new(std::env::current_exe()?).args(arguments).spawn()
        };
        let hosts: Vec<_> = (0..count / PER_HOST).map(start).collect();
        let ends: Vec<_> = hosts.into_iter().map(|host| host?.wait()).collect();
        for end in ends {
            end?.success().then_some(()).ok_or("a host failed")?;
        }
    }
    Ok(())
}

/// Microseconds of CPU, descriptors, threads, mappings and resident KiB of this process.
fn census() -> Result<[f64; 5]> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    let status = fs::read_to_string("/proc/self/status")?;
    let kib = |name| {
        let line = status.lines().find_map(|line| line.strip_prefix(name));
        line.and_then(|line| line.trim_end_matches("kB").trim().parse::<usize>().ok()).ok_or(name)
    };
    let counts = [
        (time.tv_sec * 1_000_000 + time.tv_nsec / 1000) as usize,
        fs::read_dir("/proc/self/fd")?.count(),
        fs::read_dir("/proc/self/task")?.count(),
        fs::read_to_string("/proc/self/maps")?.lines().count(),
        kib("RssAnon:")? + kib("RssShmem:")?,
    ];
    Ok(counts.map(|count| count as f64 / PER_HOST as f64))
}

struct Rank<'a> {
    host: &'a Barrier,
    /// Only the last rank has one, and reports.
    tap: Option<Tap>,
    label: String,
}

impl Rank<'_> {
    /// Prints what `work` costs, and what it adds. It also says how many queue pairs it made.
    fn step<T>(&self, name: &str, work: impl FnOnce() -> Result<(T, usize)>) -> Result<T> {
        self.host.wait();
        let before = self.tap.as_ref().map(|_| census()).transpose()?;
        self.host.wait();
        let Some((tap, before)) = self.tap.as_ref().zip(before) else {
            let (made, _) = work()?;
            self.host.wait();
            return Ok(made);
        };
        let started = Instant::now();
        let (made, [sent, received]) = tap.during(work);
        let ((made, pairs), wall) = (made?, started.elapsed().as_millis());
        self.host.wait();
        let cpu = (census()?[0] - before[0]) / 1000.0;
        std::thread::sleep(SETTLING);
        let after = census()?;
        let added = (1..5).map(|at| format!("{:.0}", after[at] - before[at]));
        println!(
            "| {} | {name} | {wall} | {cpu:.1} | {} | {} | {} | {} | {pairs} |",
            self.label,
            sent.messages,
            sent.bytes,
            received.bytes,
            added.collect::<Vec<_>>().join(" | ")
        );
        Ok(made)
    }

    fn run(&self, builder: &warpwire::Builder, job: &Job) -> Result {
        let count = |nics: &[softnic::Nic]| nics.iter().map(softnic::Nic::queue_pairs).sum();
        let (comm, nics) = self.step("connect", || {
            let (comm, nics) = softnic::with(Default::default(), || builder.join(job));
            Ok(((comm?, nics), 0))
        })?;
        self.step("barrier", || Ok((comm.barrier()?, 0)))?;
        let _window = self.step("window", || Ok((comm.window::<u8>("scale", 4096)?, 0)))?;
        let stream = comm.stream()?;
        let _collectives = self.step("all-reduce", || {
            let (collectives, len) = (Collectives::new(&comm)?, 1 << 16);
            for data in [comm.buffer_from(&[1_u32])?, comm.buffer_from(&vec![1; len])?] {
                collectives.all_reduce(&stream, &data, &data, ReduceOp::Sum)?;
                let is_right = stream.read(&data)?.iter().all(|&sum| sum as usize == comm.size());
                is_right.then_some(()).ok_or("a sum is wrong")?;
            }
            Ok((collectives, 0))
        })?;
        let devcomm = |contexts| {
            self.step(&format!("devcomm, {contexts} context(s)"), || {
                let before: usize = count(&nics);
                let devcomm = comm.devcomm(Requirements::new().contexts(contexts).barriers(1))?;
                Ok((devcomm, count(&nics) - before))
            })
        };
        let _devcomms = (devcomm(1)?, devcomm(8)?);
        let rma = Rma::new(&comm)?;
        comm.barrier()?;
        self.lose_a_host(&comm, &rma, &stream)
    }

    /// The second host's process ends without a word. The last rank is connected to only one of its ranks, and waits for
    /// another.
    fn lose_a_host(&self, comm: &Communicator, rma: &Rma, stream: &Stream) -> Result {
        let began = Instant::now();
        if comm.rank() / PER_HOST == 1 {
            self.host.wait();
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(0) };
        }
        let outcome = rma.wait_signal(stream, [PER_HOST], 0, 1).and_then(|()| stream.synchronize());
        let error = outcome.err().ok_or("a signal came from nowhere")?.to_string();
        if self.tap.is_some() {
            error.contains(&format!("rank {PER_HOST} ")).then_some(()).ok_or(error)?;
            println!(
                "| {} | naming a dead rank | {} |{}",
                self.label,
                began.elapsed().as_millis(),
                " |".repeat(9)
            );
        }
        Ok(())
    }
}

fn run_host(host: usize, route: &str, ranks: usize, root: SocketAddr) -> Result {
    let builder = Communicator::builder().device(DeviceKind::Cpu).net(route.parse()?);
    let builder = builder.hosts(ranks / PER_HOST).timeout(Duration::from_secs(120));
    let together = Barrier::new(PER_HOST);
    let run = |rank: usize| {
        let tap = (rank == ranks - 1).then(|| Tap::before(root, |_| ()));
        let root = tap.as_ref().map_or(root, |tap| tap.address);
        let job = Job::new(rank, ranks, root.to_string(), "scale");
        let this = Rank { host: &together, tap, label: format!("{route} | {ranks}") };
        // The host's other ranks would wait for this one for ever.
        this.run(&builder, &job).unwrap_or_else(|cause| {
            eprintln!("rank {rank}: {cause}");
            std::process::exit(1)
        });
    };
    std::thread::scope(|scope| {
        for rank in host * PER_HOST..(host + 1) * PER_HOST {
            scope.spawn(move || run(rank));
        }
    });
    Ok(())
}
