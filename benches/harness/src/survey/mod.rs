//! `warpwire doctor` for a whole job: where its ranks are, how fast each link is, and what is wrong.

mod links;
mod report;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use warpwire::{Builder, Communicator, Route};
use warpwire_proxy::transport::verbs::Layout;
use warpwire_runtime::layer::{self, Whereabouts};

use self::links::Link;
use crate::console;
use crate::ranks::{Failure, Flags, all_or_failure, connect_again, expects_fabric, gather};
use crate::setup::{RanksAs, Setup};

const CONNECT_REMEDY: &str = "where the message names a port, check its cable and switch with ibstat and ib_write_bw, or \
    leave it out with WARPWIRE_NICS; where it names an address, check the firewall and WARPWIRE_INTERFACES";
const RDMA_REMEDY: &str =
    "run `warpwire doctor` alone on that rank's host, which says what RDMA needs";
const DETOUR_REMEDY: &str =
    "the warning above says why; `nvidia-smi topo -p2p a` shows which GPUs have native atomics";

/// The arguments of `warpwire doctor`.
#[derive(clap::Args)]
#[group(id = "doctor")]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
}

impl Args {
    /// Whether a job is to be checked, and not just this machine.
    pub fn name_a_job(&self) -> Result<bool> {
        self.flags.name_a_job()
    }

    /// Whether to print JSON.
    pub fn json(&self) -> bool {
        self.flags.json
    }
}

#[derive(Default, Serialize)]
pub(crate) struct Survey {
    /// There is none if the job cannot connect.
    setup: Option<Setup>,
    ranks: Vec<Seat>,
    links: Vec<Link>,
    findings: Vec<Finding>,
}

/// Where a rank is.
#[derive(Serialize, Deserialize)]
struct Seat {
    /// Hosts are numbered in the order of their first ranks.
    host: usize,
    host_name: String,
    device: String,
    ports: Vec<String>,
}

#[derive(Serialize)]
struct Finding {
    status: Status,
    detail: String,
    remedy: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Works,
    Absent,
    Slow,
    Broken,
}

/// Runs the command.
pub fn main(Args { flags }: &Args) -> Result<()> {
    let outcome = flags
        .without_network()
        .ranks(2)?
        .run("doctor", &[], |job, setup| Survey::take(job, flags, setup.ranks_as))?;
    let Some(survey) = outcome else { return Ok(()) };
    console::report(&survey, flags.json)?;
    ensure!(survey.works(), "the job has a broken link");
    Ok(())
}

impl Survey {
    /// Collective: connects the ranks of `job` as `flags` say, and measures. `job` carries only the results, so they reach
    /// rank 0 whatever breaks.
    pub(crate) fn take(job: &Communicator, flags: &Flags, ranks_as: RanksAs) -> Result<Self> {
        let builder = flags.builder()?;
        let comm = match connect(job, &builder)? {
            Ok(comm) => comm,
            Err(Failure { cause, .. }) => {
                let finding =
                    Finding { status: Status::Broken, detail: cause, remedy: CONNECT_REMEDY };
                return Ok(Self { findings: vec![finding], ..Self::default() });
            }
        };
        let setup = Setup::survey(&comm, ranks_as, flags.hosts(comm.size())?)?;
        let ranks = seats(&comm)?;
        let mut findings = Vec::new();
        let is_automatic =
            builder.settings().get("WARPWIRE_NET")?.value.is_none_or(|net| net.trim() == "auto");
        let better = if expects_fabric(job, &builder)? { Route::Fabric } else { Route::Verbs };
        if is_automatic
            && setup.uses("tcp")
            && let Err(Failure { cause, is_absent }) = connect(job, &builder.net(better))?
        {
            let (status, remedy) = if better == Route::Fabric {
                (Status::Broken, RDMA_REMEDY)
            } else if is_absent {
                (Status::Absent, RDMA_REMEDY)
            } else {
                (Status::Broken, CONNECT_REMEDY)
            };
            findings.push(Finding {
                status,
                detail: format!("TCP is used, since {cause}"),
                remedy,
            });
        }
        let per_host = ranks.iter().filter(|seat| seat.host == 0).count();
        let links = links::measure(job, &comm, &setup, (per_host, flags.iters.unwrap_or(3)))?;
        let is_detour =
            |link: &&Link| ranks[link.from].host == ranks[link.to].host && link.route != "direct";
        findings.extend(links.iter().find(is_detour).map(|Link { from, to, route, .. }| Finding {
            status: Status::Slow,
            detail: format!("ranks {from} and {to} are on one host, but use the {route} route"),
            remedy: DETOUR_REMEDY,
        }));
        findings.extend(links::explain(&links, &ranks));
        Ok(Self { setup: Some(setup), ranks, links, findings })
    }

    pub(crate) fn works(&self) -> bool {
        self.findings.iter().all(|finding| finding.status != Status::Broken)
    }

    pub(crate) fn uses(&self, route: &str) -> bool {
        self.setup.as_ref().is_some_and(|setup| setup.uses(route))
    }

    pub(crate) fn hosts(&self) -> usize {
        self.ranks.iter().map(|seat| seat.host + 1).max().unwrap_or(1)
    }
}

fn connect(job: &Communicator, builder: &Builder) -> Result<Result<Communicator, Failure>> {
    all_or_failure(job, connect_again(job, builder).map_err(Into::into))
}

/// Collective.
fn seats(comm: &Communicator) -> Result<Vec<Seat>> {
    let Whereabouts { host, ports, layout, out_of_order, domains } = layer::whereabouts(comm);
    let purpose = match layout {
        Layout::Single | Layout::Standby => ", standing by",
        Layout::Striped => ", for large puts",
        Layout::Rails(_) => ", for its rail",
    };
    let order = if out_of_order { ", out of order" } else { "" };
    let ports = ports.iter().enumerate().map(|(index, port)| {
        let purpose = if index == 0 { "" } else { purpose };
        format!("{port} ({} Gb/s {}{order}{purpose})", f64::from(port.speed) / 1000.0, port.kind())
    });
    let seat = Seat {
        host: 0,
        host_name: sysinfo::System::host_name().unwrap_or_default(),
        device: comm
            .gpu()
            .map_or("emulator".to_owned(), |gpu| format!("gpu {} ({})", gpu.ordinal, gpu.name)),
        ports: ports.chain(domains).collect(),
    };
    let mut hosts = Vec::new();
    let number = |(host, seat): ((String, usize), Seat)| {
        let known = hosts.iter().position(|known| *known == host).unwrap_or(hosts.len());
        hosts.extend((known == hosts.len()).then_some(host));
        Seat { host: known, ..seat }
    };
    Ok(gather(comm, &(host, seat))?.into_iter().map(number).collect())
}
