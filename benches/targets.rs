//! Holds `warpwire bench` and `warpwire moe` to the project's targets, which are for an H100.
//!
//! `targets direct` and `targets compare` run one part each. The second is `warpwire bench compare`,
//! which needs nvcc and MPS, and leaves its table and plots in `WARPWIRE_TEST_OUT`, or else in
//! `compare`. The command is `WARPWIRE_TEST_BIN`, or else `scripts/run`.

use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use serde_json::Value;

enum Goal {
    AtMost(f64),
    AtLeast(f64),
}

use Goal::{AtLeast, AtMost};

const LARGE: (&str, u64) = ("bytes", 64 << 20);

fn main() -> ExitCode {
    let named: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let wanted = |half: &str| named.is_empty() || named.iter().any(|name| name == half);
    let mut results = Vec::new();
    if wanted("direct") {
        results.extend(direct());
        results.extend(decode());
        results.extend(prefill());
        results.push(start());
    }
    if wanted("compare") {
        let comparison = warpwire("bench compare --peers $PEERS --out $OUT");
        results.extend(nvshmem(&comparison));
        results.extend(proxy(&comparison));
        results.extend(collectives(&comparison));
    }
    let mut all_met = !results.is_empty();
    for (what, value, goal) in results {
        let (met, sign, bound) = match goal {
            AtMost(bound) => (value <= bound, "<=", bound),
            AtLeast(bound) => (value >= bound, ">=", bound),
        };
        println!(
            "{what:<52} {value:>9.2}  {sign} {bound:<7} {}",
            if met { "met" } else { "MISSED" }
        );
        all_met &= met;
    }
    if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// A whole job that is too small to take any time, on one core and with nothing in the driver's cache.
fn start() -> (String, f64, Goal) {
    let job =
        "moe --experts 2 --tokens 1 --hidden 128 --topk 1 --iters 1 --ranks 2 --hosts 2 --net tcp";
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", "0"]).arg(binary()).args(job.split(' ')).stdout(Stdio::null());
    command.env("WARPWIRE_DEVICE", "cuda").env("CUDA_CACHE_DISABLE", "1");
    let began = Instant::now();
    assert!(command.status().expect("taskset can be started").success(), "warpwire {job} failed");
    ("starting MoE over TCP on one core, s".into(), began.elapsed().as_secs_f64(), AtMost(2.0))
}

fn direct() -> Vec<(String, f64, Goal)> {
    let bench = warpwire("bench latency bandwidth barrier");
    let whole_gpu = rows(&bench, "put_over_copy", &[]).last().expect("there are put rows");
    vec![
        (
            "8-byte put with signal, round trip, us".into(),
            row(&bench, "round_trip", &[("bytes", 8)]),
            AtMost(2.6),
        ),
        (
            "puts from 24 blocks, GB/s".into(),
            row(&bench, "put", &[("blocks", 24)]),
            AtLeast(1000.0),
        ),
        (
            "bulk puts from 8 warps, over puts from 8 blocks".into(),
            row(&bench, "bulk_put", &[("blocks", 8)]) / row(&bench, "put", &[("blocks", 8)]),
            AtLeast(0.95),
        ),
        ("puts from the whole GPU, over cuMemcpy".into(), whole_gpu, AtLeast(0.9)),
    ]
}

/// FP8 dispatch and BF16 combine. Ten times the tokens may take at most ten times as long.
fn decode() -> Vec<(String, f64, Goal)> {
    let run = |ranks: usize, tokens: usize| {
        let sizes = format!("--ranks {ranks} --experts {} --tokens {tokens}", 32 * ranks);
        warpwire(&format!("moe --dtype fp8 --hidden 7168 --topk 8 {sizes}"))
    };
    let time = |report: &Value| number(&report["dispatch_combine"]["us"]);
    let (one, eight) = (time(&run(1, 128)), run(8, 128));
    let crossed = number(&eight["crossed_bytes"]) / number(&eight["least_crossed_bytes"]);
    vec![
        ("decode, 1 rank, 128 tokens, us".into(), one, AtMost(33.0)),
        ("decode, 1 rank, 8 tokens, us".into(), time(&run(1, 8)), AtMost(14.0)),
        ("decode, 8 ranks, 128 tokens each, us".into(), time(&eight), AtMost(250.0)),
        ("decode, bytes that cross ranks, over the least".into(), crossed, AtMost(1.005)),
        ("decode, 1,280 tokens over 128".into(), time(&run(1, 1280)) / one, AtMost(10.0)),
    ]
}

/// BF16 along a cached routing. DeepEP takes 3,268 + 2,865 us, into and from ordinary buffers.
fn prefill() -> Vec<(String, f64, Goal)> {
    let run =
        |sizes: &str| warpwire(&format!("moe --mode prefill --topk 8 --sms 16 --iters 11 {sizes}"));
    let eight = run("--ranks 8 --experts 256 --hidden 7168 --tokens 4096");
    let [small, large] = [4096, 40_960]
        .map(|tokens| run(&format!("--ranks 4 --experts 32 --hidden 512 --tokens {tokens}")));
    let time = |report: &Value| number(&report["dispatch_combine"]["us"]);
    let staging = |report: &Value| number(&report["prefill"]["staging_bytes"]);
    let in_window = number(&eight["prefill"]["window_dispatch_combine"]["us"]);
    let crossed = number(&eight["crossed_bytes"]) / number(&eight["least_crossed_bytes"]);
    vec![
        ("prefill, rows kept in the window, us".into(), in_window, AtMost(4200.0)),
        ("prefill, ordinary buffers, over DeepEP's".into(), time(&eight) / 6133.0, AtMost(0.9)),
        ("prefill, bytes that cross ranks, over the least".into(), crossed, AtMost(1.0)),
        (
            "prefill, time of 40,960 tokens over 4,096".into(),
            time(&large) / time(&small),
            AtMost(10.5),
        ),
        (
            "prefill, window of 40,960 tokens over 4,096".into(),
            staging(&large) / staging(&small),
            AtMost(10.0),
        ),
    ]
}

/// Processes under MPS on both sides, each with the same share of the GPU.
fn nvshmem(comparison: &Value) -> Vec<(String, f64, Goal)> {
    let ratio = |contest, name, parameters: &[(&str, u64)]| {
        let (ours, theirs) = sides(comparison, contest);
        row(ours, name, parameters) / best(theirs, name, parameters)
    };
    let round_trip = ratio("direct", "round_trip", &[("bytes", 8)]);
    let barrier = ratio("direct-collectives", "barrier", &[("ranks", 8)]);
    let mut results = vec![
        ("8-byte put with signal, round trip, over NVSHMEM's".into(), round_trip, AtMost(0.9)),
        ("barrier of 8 ranks, over NVSHMEM's".into(), barrier, AtMost(0.8)),
    ];
    for blocks in [8, 24] {
        let puts = ratio("direct", "put", &[("blocks", blocks)]);
        results.push((format!("puts from {blocks} blocks, over NVSHMEM's"), puts, AtLeast(1.4)));
    }
    results
}

/// NCCL has its default settings, but for the round trip, where it has its best.
fn proxy(comparison: &Value) -> Vec<(String, f64, Goal)> {
    let ((ring, their_ring), (tcp, their_tcp)) =
        (sides(comparison, "ring"), sides(comparison, "tcp"));
    let rate =
        |report, producers| row(report, "ring_rate", &[("producers", producers), ("fence", 0)]);
    let round_trip = |report| best(report, "round_trip", &[("bytes", 8)]);
    let bandwidth = row(tcp, "put", &[LARGE]) / best(their_tcp, "put", &[LARGE, ("tuned", 0)]);
    let mut results = vec![
        ("ring round trip, over one word's".into(), row(ring, "ring_over_word", &[]), AtMost(2.5)),
        ("ring, 1024 threads, M/s".into(), rate(ring, 1024), AtLeast(40.0)),
        ("ring, 4096 threads, M/s".into(), rate(ring, 4096), AtLeast(40.0)),
        (
            "TCP on loopback, 8-byte round trip, over NCCL's".into(),
            round_trip(tcp) / round_trip(their_tcp),
            AtMost(0.5),
        ),
        ("TCP on loopback, 64 MiB, over NCCL's".into(), bandwidth, AtLeast(1.5)),
        ("idle proxy, % of a core".into(), row(tcp, "idle_cpu", &[]), AtMost(2.0)),
    ];
    for producers in [1, 128, 1024, 4096] {
        let ratio = rate(ring, producers) / rate(their_ring, producers);
        results.push((format!("ring, {producers} producers, over NCCL's"), ratio, AtLeast(1.5)));
    }
    results
}

fn collectives(comparison: &Value) -> Vec<(String, f64, Goal)> {
    let (direct, nvshmem) = sides(comparison, "direct-collectives");
    let (tcp, nccl) = sides(comparison, "tcp-collectives");
    let large = row(direct, "all_reduce", &[LARGE, ("element", 4), ("window", 1)]);
    let mut results = vec![("all-reduce of 64 MiB, windows, us".into(), large, AtMost(1000.0))];
    for (window, place) in [(1, "windows"), (0, "buffers")] {
        let ours = |report, name, bytes| {
            row(report, name, &[("bytes", bytes), ("element", 4), ("window", window)])
        };
        let small = ours(direct, "all_reduce", 1 << 10)
            / best(nvshmem, "all_reduce", &[("bytes", 1 << 10)]);
        results.push((format!("all-reduce of 1 KiB, {place}, over NVSHMEM's"), small, AtMost(0.8)));
        for name in ["all_reduce", "all_to_all"] {
            let speed = row(nccl, name, &[LARGE, ("tuned", 0)]) / ours(tcp, name, 64 << 20);
            results.push((
                format!("{name} on loopback, {place}, speed over NCCL's"),
                speed,
                AtLeast(1.3),
            ));
        }
    }
    results
}

fn checkout(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

fn binary() -> String {
    std::env::var("WARPWIRE_TEST_BIN").unwrap_or_else(|_| checkout("scripts/run"))
}

/// Runs the command on a GPU, and passes its report on to stderr unless that is in a file.
fn warpwire(arguments: &str) -> Value {
    let peers = std::env::var("WARPWIRE_TEST_PEERS").unwrap_or_else(|_| checkout("benches/peers"));
    let out = std::env::var("WARPWIRE_TEST_OUT").unwrap_or_else(|_| "compare".to_owned());
    let words = arguments.split(' ').map(|word| match word {
        "$OUT" => &out,
        "$PEERS" => &peers,
        word => word,
    });
    let mut command = Command::new(binary());
    command.args(words).arg("--json").env("WARPWIRE_DEVICE", "cuda").stderr(Stdio::inherit());
    let output = command.output().expect("warpwire can be started");
    assert!(output.status.success(), "warpwire {arguments} failed");
    let report = serde_json::from_slice(&output.stdout).expect("warpwire prints JSON");
    if !arguments.contains("$OUT") {
        eprintln!("warpwire {arguments}\n{report}");
    }
    report
}

/// Our report and the peer's.
fn sides<'a>(comparison: &'a Value, contest: &str) -> (&'a Value, &'a Value) {
    let reports = &comparison["reports"][contest];
    (&reports["warpwire"], &reports["peer"])
}

/// The shortest of the times, or the highest of the rates of puts.
fn best(report: &Value, name: &str, parameters: &[(&str, u64)]) -> f64 {
    let better = if name == "put" { f64::max } else { f64::min };
    rows(report, name, parameters).fold(row(report, name, parameters), better)
}

fn rows<'a>(
    report: &'a Value,
    name: &'a str,
    parameters: &'a [(&str, u64)],
) -> impl Iterator<Item = f64> + 'a {
    let all = report["rows"].as_array().expect("a report has rows").iter();
    let fits = move |row: &&Value| {
        row["name"] == name
            && parameters.iter().all(|(key, value)| row["parameters"][key] == *value)
    };
    all.filter(fits).map(|row| number(&row["value"]))
}

fn row(report: &Value, name: &str, parameters: &[(&str, u64)]) -> f64 {
    rows(report, name, parameters)
        .next()
        .unwrap_or_else(|| panic!("there is no {name} {parameters:?}"))
}

fn number(value: &Value) -> f64 {
    value.as_f64().expect("a figure is a number")
}
