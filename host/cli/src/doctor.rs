//! `warpwire doctor`: what this machine has, and whether it works when tried.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use warpwire::{Communicator, DeviceKind, ErrorKind, GpuInfo, Route};
use warpwire_harness::bench::latency::PingPong;
use warpwire_harness::{console, fabric_provider};

const DEADLINE: Duration = Duration::from_secs(10);

/// Tries one thing for real.
type Trial = fn() -> Verdict;

const CHECKS: &[(&str, Trial)] = &[
    ("emulator", emulator),
    ("gpu", gpu),
    ("tcp", || {
        network(
            Route::Tcp,
            "check WARPWIRE_INTERFACES, that loopback is up, and the limit on open files",
        )
    }),
    ("verbs", || network(Route::Verbs, VERBS_REMEDY)),
    ("gdaki", || network(Route::Gdaki, GDAKI_REMEDY)),
    ("fabric", fabric),
    ("verbs-soft", || network(Route::VerbsSoft, SOFT_REMEDY)),
    ("gdaki-soft", || network(Route::GdakiSoft, SOFT_REMEDY)),
];

const NO_GPU_REMEDY: &str = "the emulator needs none; to use an NVIDIA GPU, install a driver with \
    CUDA 12.3 or later, and check CUDA_VISIBLE_DEVICES";
const DRIVER_REMEDY: &str = "install a driver with CUDA 12.3 or later, and see that nvidia-smi works; \
    after an update, its kernel module must be loaded again";
const VERBS_REMEDY: &str = "it needs an RDMA NIC with a port that is up, rdma-core (libibverbs1 and \
    ibverbs-providers), access to /dev/infiniband, and `ulimit -l unlimited`; see WARPWIRE_NICS and \
    WARPWIRE_GID_INDEX";
const GDAKI_REMEDY: &str = "it needs all that verbs does, a ConnectX-5 or later with libmlx5, and for \
    GPU memory either NVIDIA's open kernel modules or nvidia-peermem";
const NO_FABRIC_REMEDY: &str =
    "only those networks need it; WARPWIRE_FABRIC_PROVIDER names another provider of libfabric";
const FABRIC_REMEDY: &str = "it needs the vendor's libfabric, 1.15 or later (see WARPWIRE_FABRIC_LIBRARY), and \
    `ulimit -l unlimited`; EFA needs a security group that admits itself, and Slingshot 2.5 with FI_CXI_ENABLE_WRITEDATA=1; \
    with FI_LOG_LEVEL=warn, libfabric says more";
const SOFT_REMEDY: &str = "check WARPWIRE_SOFTNIC, and that Unix sockets are allowed here";

#[derive(Serialize)]
struct Report {
    version: &'static str,
    cpu_cores: usize,
    /// The CUDA version of the driver.
    driver: Option<String>,
    gpus: Vec<Gpu>,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Gpu {
    ordinal: usize,
    name: String,
    capability: String,
    sms: usize,
    memory_bytes: usize,
    mps: bool,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    verdict: Verdict,
}

#[derive(Serialize)]
struct Verdict {
    status: Status,
    /// What was done, or why it could not be.
    detail: String,
    remedy: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Works,
    /// The machine lacks it, which is no failure.
    Absent,
    Broken,
}

pub(crate) fn main(json: bool) -> Result<()> {
    let gpus = warpwire::gpus().unwrap_or_default();
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        cpu_cores: std::thread::available_parallelism().map_or(1, usize::from),
        driver: gpus.first().map(|gpu| dotted(gpu.driver)),
        gpus: gpus.iter().map(Gpu::from).collect(),
        checks: CHECKS.iter().map(|&(name, check)| Check { name, verdict: check() }).collect(),
    };
    console::report(&report, json)?;
    let broken = report.checks.iter().filter(|check| check.verdict.status == Status::Broken);
    let broken: Vec<_> = broken.map(|check| check.name).collect();
    ensure!(broken.is_empty(), "present but broken: {}", broken.join(", "));
    Ok(())
}

fn emulator() -> Verdict {
    let remedy = "check the WARPWIRE_ variables, and that memfds and Unix sockets are allowed here";
    exchange(Communicator::builder().device(DeviceKind::Cpu).hosts(1), remedy, false)
}

fn gpu() -> Verdict {
    if let Err(why) = warpwire::gpus() {
        let (status, remedy) = match why.kind() {
            ErrorKind::Unavailable => (Status::Absent, NO_GPU_REMEDY),
            _ => (Status::Broken, DRIVER_REMEDY),
        };
        return Verdict { status, detail: why.to_string(), remedy: Some(remedy) };
    }
    let remedy = "follow the message if it names a cure; else see whether nvidia-smi shows the GPU \
                  busy, full or in exclusive mode";
    exchange(Communicator::builder().device(DeviceKind::Cuda).hosts(1), remedy, false)
}

fn fabric() -> Verdict {
    let Ok(Some(provider)) = fabric_provider(&Communicator::builder()) else {
        let detail = "this machine has no EFA or Slingshot NIC".to_owned();
        return Verdict { status: Status::Absent, detail, remedy: Some(NO_FABRIC_REMEDY) };
    };
    let verdict = network(Route::Fabric, FABRIC_REMEDY);
    Verdict { detail: format!("with the provider {provider}, {}", verdict.detail), ..verdict }
}

/// Connecting moves a put, a signal and a get over the route.
fn network(route: Route, remedy: &'static str) -> Verdict {
    let device = if warpwire::gpus().is_ok() { DeviceKind::Cuda } else { DeviceKind::Cpu };
    let mut builder = Communicator::builder().device(device).hosts(2).net(route);
    if matches!(route, Route::VerbsSoft | Route::GdakiSoft) {
        // These would be meant for the real NICs.
        builder = builder.set("WARPWIRE_NICS", "").set("WARPWIRE_GID_INDEX", "");
    }
    exchange(builder, remedy, matches!(route, Route::Verbs | Route::Gdaki))
}

/// Two ranks send each other a put with a signal, and check the bytes.
fn exchange(builder: warpwire::Builder, remedy: &'static str, optional: bool) -> Verdict {
    let routes = builder.timeout(DEADLINE).run_threads(2, |comm| {
        let stream = comm.stream()?;
        comm.load_kernels(&["warpwire_harness_kernels::bench::thread_ping_pong"])?;
        PingPong::new(comm, 8)?.play(&stream, 1)?;
        comm.barrier()?;
        anyhow::Ok(comm.route(1 - comm.rank()))
    });
    match routes {
        Ok(routes) => {
            let by = routes[0].map_or(String::new(), |route| format!(", by the {route} route"));
            let detail = format!("two ranks exchanged a put with a signal{by}");
            Verdict { status: Status::Works, detail, remedy: None }
        }
        Err(why) => {
            let kind = why.downcast_ref().map(warpwire::Error::kind);
            let status = if kind == Some(ErrorKind::Unavailable) && optional {
                Status::Absent
            } else {
                Status::Broken
            };
            Verdict { status, detail: console::describe(&why), remedy: Some(remedy) }
        }
    }
}

fn dotted((major, minor): (u32, u32)) -> String {
    format!("{major}.{minor}")
}

impl From<&GpuInfo> for Gpu {
    fn from(gpu: &GpuInfo) -> Self {
        let &GpuInfo { ordinal, capability, sms, memory_bytes, mps, .. } = gpu;
        let (name, capability) = (gpu.name.clone(), dotted(capability));
        Self { ordinal, name, capability, sms, memory_bytes, mps }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "warpwire  {}\ncpu       {} cores", self.version, self.cpu_cores)?;
        if let Some(driver) = &self.driver {
            writeln!(f, "driver    CUDA {driver}")?;
        }
        for Gpu { ordinal, name, capability, sms, memory_bytes, mps } in &self.gpus {
            let memory = console::bytes(*memory_bytes as f64);
            let mps = if *mps { "with MPS" } else { "without MPS: processes on it take turns" };
            writeln!(
                f,
                "gpu {ordinal:<5} {name}, capability {capability}, {sms} SMs, {memory}, {mps}"
            )?;
        }
        writeln!(f)?;
        for Check { name, verdict: Verdict { status, detail, remedy } } in &self.checks {
            let status = match status {
                Status::Works => "works",
                Status::Absent => "absent",
                Status::Broken => "BROKEN",
            };
            writeln!(f, "{name:<10} {status}: {}", detail.replace('\n', "\n           "))?;
            if let Some(remedy) = remedy {
                writeln!(f, "           remedy: {remedy}")?;
            }
        }
        Ok(())
    }
}
