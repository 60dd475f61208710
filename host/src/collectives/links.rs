//! How fast a machine's links are: the figures that the cost model chooses by, and the file that keeps measured ones.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use warpwire_bootstrap::{OrCannot, Result, ensure, error};
use warpwire_runtime::layer;

use crate::{Communicator, Route};

/// The version of the file's format.
const FORMAT: u32 = 1;

/// The figures of the direct route. Rates are for one rank, while all are busy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DirectLink {
    /// What a kernel that does nothing adds to a graph.
    pub launch_us: f64,
    /// A barrier among the ranks of a host.
    pub barrier_us: f64,
    /// What all its SMs can put to its peers.
    pub gb_s: f64,
    /// What one SM can.
    pub sm_gb_s: f64,
    /// What a small copy by the copy engines adds to a graph.
    pub copy_us: f64,
    /// What they can copy from its peers.
    pub copy_gb_s: f64,
}

/// The figures of a network route. Rates are for one rank, while all are busy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NetworkLink {
    /// A short put with a signal, one way.
    pub latency_us: f64,
    /// What each further one adds.
    pub message_us: f64,
    /// What all its SMs can put to other hosts.
    pub gb_s: f64,
    /// What one SM can pass to the route, or take from it.
    pub sm_gb_s: f64,
}

/// All the figures that a job's collectives are planned by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Links {
    /// Within a host.
    pub direct: DirectLink,
    /// Between hosts.
    pub network: NetworkLink,
}

/// What figures were measured on. They apply only to a job that has the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Setting {
    device: String,
    ranks_on_device: usize,
    route: String,
    /// All ranks were on one machine.
    one_machine: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry<T> {
    #[serde(flatten)]
    setting: Setting,
    figures: T,
}

/// The file that `warpwire tune` writes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkFile {
    format: u32,
    direct: Vec<Entry<DirectLink>>,
    network: Vec<Entry<NetworkLink>>,
}

impl Links {
    /// Returns the figures of a machine that has not been measured, where `ranks_on_gpu` share each GPU, or the
    /// emulator runs them. Those of NVLink and of RDMA are cautious readings of what is published for H100s and
    /// 400 Gb/s ports.
    pub fn assumed(ranks_on_gpu: Option<usize>, network: Route) -> Self {
        let gpu = DirectLink {
            launch_us: 2.5,
            barrier_us: 2.5,
            gb_s: 350.0,
            sm_gb_s: 25.0,
            copy_us: 3.0,
            copy_gb_s: 350.0,
        };
        let direct = match ranks_on_gpu {
            Some(1) => gpu,
            Some(ranks) => {
                let gb_s = 1300.0 / ranks as f64;
                DirectLink { barrier_us: 1.9, gb_s, sm_gb_s: 45.0, copy_gb_s: gb_s, ..gpu }
            }
            None => DirectLink {
                launch_us: 30.0,
                barrier_us: 10.0,
                gb_s: 4.0,
                sm_gb_s: 2.0,
                copy_us: 10.0,
                copy_gb_s: 1.0,
            },
        };
        let network = match network {
            Route::Gdaki => {
                NetworkLink { latency_us: 8.0, message_us: 0.1, gb_s: 45.0, sm_gb_s: 1000.0 }
            }
            Route::Verbs => {
                NetworkLink { latency_us: 10.0, message_us: 0.5, gb_s: 45.0, sm_gb_s: 1000.0 }
            }
            Route::Fabric => {
                NetworkLink { latency_us: 20.0, message_us: 1.0, gb_s: 45.0, sm_gb_s: 1000.0 }
            }
            _ if ranks_on_gpu.is_none() => {
                NetworkLink { latency_us: 60.0, message_us: 20.0, gb_s: 0.5, sm_gb_s: 1000.0 }
            }
            _ => NetworkLink { latency_us: 15.0, message_us: 6.0, gb_s: 3.5, sm_gb_s: 12.0 },
        };
        Self { direct, network }
    }

    /// Returns the [assumed](Self::assumed) figures for `comm`'s machine.
    pub fn assumed_for(comm: &Communicator) -> Self {
        Self::assumed(comm.gpu().map(|_| comm.ranks_on_device()), network_of(comm))
    }

    /// Returns the figures for `comm`'s machine: those in this rank's file, and else the assumed ones.
    ///
    /// # Errors
    /// Those of [`LinkFile::read`], and `Invalid` if `WARPWIRE_LINKS` names no file.
    pub fn of(comm: &Communicator) -> Result<Self> {
        let (network, mut file) = (network_of(comm), LinkFile::default());
        if let Some(path) = LinkFile::path(comm)? {
            let is_named = layer::links_file(comm)?.is_some();
            ensure!(
                !is_named || path.exists(),
                "WARPWIRE_LINKS is {}, which does not exist",
                path.display()
            );
            // A home directory that cannot be entered has no file.
            if path.exists() {
                file = LinkFile::read(&path)?;
            }
        }
        let assumed = Self::assumed_for(comm);
        Ok(Self {
            direct: find(&file.direct, &Setting::of(comm, Route::Direct)).unwrap_or(assumed.direct),
            network: find(&file.network, &Setting::of(comm, network)).unwrap_or(assumed.network),
        })
    }
}

/// The route to the network peers, or the direct one if there are none.
fn network_of(comm: &Communicator) -> Route {
    (0..comm.size()).filter_map(|peer| comm.route(peer)).fold(Route::Direct, Route::max)
}

fn find<T: Copy>(entries: &[Entry<T>], wanted: &Setting) -> Option<T> {
    entries.iter().find(|entry| entry.setting == *wanted).map(|entry| entry.figures)
}

fn replace<T>(entries: &mut Vec<Entry<T>>, setting: Setting, figures: T) {
    entries.retain(|entry| entry.setting != setting);
    entries.push(Entry { setting, figures });
}

impl Setting {
    fn of(comm: &Communicator, route: Route) -> Self {
        Self {
            device: comm.gpu().map_or("emulator", |gpu| &gpu.name).to_owned(),
            ranks_on_device: comm.ranks_on_device(),
            route: route.to_string(),
            one_machine: route == Route::Direct || layer::ranks_on_machine(comm) == comm.size(),
        }
    }
}

impl Default for LinkFile {
    fn default() -> Self {
        Self { format: FORMAT, direct: Vec::new(), network: Vec::new() }
    }
}

impl LinkFile {
    /// Returns where it is for `comm`: at `WARPWIRE_LINKS`, or else in the home directory if there is one.
    ///
    /// # Errors
    /// `Invalid` if that setting is.
    pub fn path(comm: &Communicator) -> Result<Option<PathBuf>> {
        Ok(layer::links_file(comm)?
            .or_else(|| Some(std::env::home_dir()?.join(".warpwire/links.json"))))
    }

    /// Reads it. A file that does not exist has no figures.
    ///
    /// # Errors
    /// `System` if it cannot be read, and `Invalid` if it is of another format or a figure is not above zero.
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }

        let shown = path.display();
        let text = match std::fs::read_to_string(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            text => text.cannot(format_args!("read the link figures in {shown}"))?,
        };
        let text = text.trim_start_matches('\u{feff}');
        let wrong = |cause| {
            error!(Invalid, "{shown} is not a file of link figures ({cause}); mend or remove it")
        };
        let Version { format } = serde_json::from_str(text).map_err(wrong)?;
        ensure!(
            format == FORMAT,
            "{shown} has format {format}, and this warpwire reads format {FORMAT}"
        );
        let file: Self = serde_json::from_str(text).map_err(wrong)?;
        let direct = file.direct.iter().map(|entry| serde_json::json!(entry.figures));
        for figures in
            direct.chain(file.network.iter().map(|entry| serde_json::json!(entry.figures)))
        {
            for (name, value) in figures.as_object().into_iter().flatten() {
                ensure!(
                    value.as_f64() > Some(0.0),
                    "{name} is {value} in {shown}, and must be above zero"
                );
            }
        }
        Ok(file)
    }

    /// Notes what was measured on `comm`, in place of any earlier figures for the same.
    pub fn record(
        &mut self,
        comm: &Communicator,
        direct: Option<DirectLink>,
        network: Option<NetworkLink>,
    ) {
        direct
            .into_iter()
            .for_each(|it| replace(&mut self.direct, Setting::of(comm, Route::Direct), it));
        network
            .into_iter()
            .for_each(|it| replace(&mut self.network, Setting::of(comm, network_of(comm)), it));
    }

    /// Replaces the file at `path`, all at once.
    ///
    /// # Errors
    /// `System` if it cannot be written.
    pub fn write(&self, path: &Path) -> Result<()> {
        let save = || {
            let path = std::path::absolute(path)?;
            let folder = path.parent().unwrap_or(&path);
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            writeln!(file, "{}", serde_json::to_string_pretty(self)?)?;
            file.persist(&path).map(drop).map_err(std::io::Error::from)
        };
        save().cannot(format_args!("write the link figures to {}", path.display()))
    }
}
