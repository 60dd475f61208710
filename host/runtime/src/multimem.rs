//! Gives windows multicast addresses, once a preflight has shown that those work.

use std::time::Duration;

use bytemuck::Pod;
use warpwire_bootstrap::{Result, ensure, error};
use warpwire_device::SignalCell;
use warpwire_kernels::preflight::{self, THREADS};

use crate::communicator::Communicator;
use crate::memory::multicast;
use crate::queue::Grid;
use crate::requirements::Requirements;
use crate::settings::{self, NvlinkReach};
use crate::suspend::settle::settle;
use crate::symmetric::or_warn;
use crate::window::Window;

/// The `f32`s in a vector.
const LANES: usize = 4;
const LONGEST_PREFLIGHT: Duration = Duration::from_secs(10);

impl<T: Pod> Window<T> {
    /// Collective: gives this whole window a multicast address among each rank's direct peers, as `lsaMultimem` does in
    /// NCCL. A kernel's `multimem_` calls on it then take one access for the whole direct team. It first waits for the work on the
    /// window, as [`suspend`](Self::suspend) does.
    ///
    /// It returns whether that has worked, which is the same on all ranks. If not, it warns once with the cause, and those
    /// calls go on reaching each peer by itself. It needs GPUs of their own on an NVSwitch of one clique, or the emulator.
    ///
    /// # Errors
    /// - `Invalid` if the window is the caller's memory, has a host segment or several segments, or is suspended, or during a
    ///   graph capture.
    /// - `Mismatch` if the ranks name different windows.
    /// - `Timeout` if that wait takes over half the communicator's timeout.
    /// - The other [errors of a collective call](Communicator#errors).
    pub fn multimem(&self) -> Result<bool> {
        let (comm, window) = (&self.comm, &self.registration);
        let check = || {
            comm.0.refuse_capture()?;
            let name = &window.name;
            ensure!(!window.residency.is_suspended(), "window {name:?} is suspended");
            ensure!(
                !window.borrowed && window.memory.is_one_device_part(),
                "window {name:?} cannot have multimem, which needs one segment of device memory that warpwire has allocated"
            );
            Ok(comm.settings().value(&settings::MULTIMEM)?.0.is_none())
        };
        let wanted =
            comm.0.control.begin("multimem").expect("window", window.describe()).gather(check())?;
        if window.is_bound() || wanted.contains(&false) {
            return Ok(window.is_bound());
        }
        // A kernel's threads must agree on whether there is an address.
        settle(comm, "multimem", &[&**window])?;
        let is_proven = match comm.0.multimem.get() {
            Some(is_proven) => *is_proven,
            None => {
                let is_proven = or_warn(&comm.0, prove(comm))?;
                *comm.0.multimem.get_or_init(|| is_proven)
            }
        };
        Ok(is_proven
            && or_warn(&comm.0, window.bind(&comm.0, &mut comm.0.control.begin("multimem")))?)
    }
}

fn obstacle(comm: &Communicator) -> Option<&'static str> {
    let topology = &comm.0.topology;
    match comm.0.device.gpu() {
        _ if comm.0.network.as_ref().is_some_and(|network| network.net_config.for_all()) => {
            Some("chaos mode is on")
        }
        _ if topology.senders > 0 => Some("some direct peers have no atomics"),
        _ if topology.span == NvlinkReach::Domain => {
            Some("the direct team spans several NVLink cliques")
        }
        Some(_) if !topology.has_gpu_each => Some("some ranks share a GPU"),
        Some(gpu) if !multicast::is_supported(gpu) => {
            Some("the GPU has no multicast, which takes an NVSwitch and sm_90")
        }
        _ => None,
    }
}

/// Collective: stores, signals and sums through a multicast address, and checks the results.
fn prove(comm: &Communicator) -> Result<()> {
    let refusal = obstacle(comm).map_or(Ok(()), |why| Err(error!(Unavailable, "{why}")));
    let team = &comm.0.topology.direct;
    let sizes = comm.0.control.begin("multimem").gather(refusal.map(|()| team.len()))?;
    let first_row = size_of::<SignalCell>() / size_of::<f32>();
    let window = comm.window::<f32>(
        "multimem preflight",
        first_row + LANES * sizes.into_iter().fold(1, usize::max),
    )?;
    window.registration.bind(&comm.0, &mut comm.0.control.begin("multimem"))?;
    let devcomm =
        comm.devcomm(Requirements::new().timeout((comm.timeout() / 3).min(LONGEST_PREFLIGHT)))?;
    let vector = |rank: usize| (0..LANES).map(move |lane| (1 + rank * LANES + lane) as f32);
    let run = || {
        let (cell, rows) = (
            window.slice(..first_row)?.cast()?,
            window.slice(first_row..first_row + LANES * team.len())?,
        );
        let (mine, sums) =
            (comm.buffer_from(&Vec::from_iter(vector(comm.rank())))?, comm.buffer(rows.len())?);
        Ok((comm.stream()?, cell, rows, mine, sums))
    };
    let (stream, cell, rows, mine, sums) = comm.0.control.begin("multimem").all_ok(run())?;
    let grid = Grid::new(1, THREADS).for_call("multimem");
    let outcome = devcomm
        .launch(&stream, grid, preflight::multimem(&mine, &rows, &cell, &sums))
        .and_then(|()| {
            let due =
                team.iter().flat_map(|&rank| vector(rank)).map(|value| value * team.len() as f32);
            match stream.read(&sums)?.into_iter().eq(due) {
                true => Ok(()),
                false => Err(error!(System, "its preflight gave wrong sums")),
            }
        });
    comm.0.control.begin("multimem").all_ok(outcome)
}
