//! When kernels are loaded. CUDA cannot load one while another waits, so it happens during set-up.
//!
//! - Connecting loads the program's own kernels, and the few that the runtime launches by itself.
//! - Setting up an `Rma`, collectives or MoE loads the kernels of that object.
//! - A program's own kernels, and ranks that are threads, can keep a kernel waiting right through such a set-up.
//!   Where there are any, connecting loads the rest of the library too, if that is only a matter of its cubin.

use std::time::Duration;

use warpwire_bootstrap::{Result, ensure, variables};
use warpwire_simt::Routes;
use warpwire_simt::launcher::{Kernel, LINKED};

use crate::collective::CollectiveCall;
use crate::communicator::Communicator;
use crate::cuda::Gpu;
use crate::deadline::Deadline;
use crate::topology::Topology;

const LIBRARY: &str = "warpwire_kernels";
/// Guards a suspended window in a caller's graph.
const GUARD: &str = "warpwire_kernels::rma::meet";
const PREFLIGHT: &str = "warpwire_kernels::preflight::preflight";
const NETWORK: [&str; 2] = [PREFLIGHT, "warpwire_kernels::progress"];

/// How long set-up waits for the GPU to go idle. After that, it leaves the kernels to their first launch.
const PATIENCE: Duration = Duration::from_secs(1);
/// Only a rank that has been stopped takes this long to compile. One that dies is noticed at once.
const COMPILING: Duration = Duration::from_secs(3600);

/// The program's kernels that have this path, or lie under it.
fn under(path: &str) -> impl Iterator<Item = &'static Kernel> {
    let is_end = |rest: &str| rest.is_empty() || rest.starts_with("::");
    LINKED.iter().filter(move |kernel| kernel.path.strip_prefix(path).is_some_and(is_end))
}

fn own_kernels() -> impl Iterator<Item = &'static Kernel> {
    LINKED.iter().filter(|kernel| kernel.code.is_ok_and(|code| !code.is_on_demand()))
}

/// The library's kernels that cost no compiling.
pub(crate) fn ready_made(gpu: &Gpu, routes: Routes) -> impl Iterator<Item = &'static Kernel> {
    under(LIBRARY).filter(move |kernel| !gpu.must_compile(kernel, routes))
}

/// What every communicator loads.
fn essential(routes: Routes) -> Vec<&'static Kernel> {
    let network = NETWORK.into_iter().filter(|_| routes != Routes::Direct);
    network.chain([GUARD]).flat_map(under).chain(own_kernels()).collect()
}

/// Collective.
pub(crate) fn at_connect(
    call: &mut CollectiveCall<'_>,
    gpu: &Gpu,
    routes: Routes,
    topology: &Topology,
) -> Result<()> {
    let (mut kernels, threads) = (essential(routes), topology.threads_on_device(call.rank()));
    if topology.has_links() && routes == Routes::Direct {
        kernels.extend(under(PREFLIGHT));
    }
    leave_to_launch(gpu.try_cubins(&kernels, routes));
    if variables::foreign("CUDA_MODULE_LOADING").is_some_and(|mode| mode == "EAGER") {
        kernels.extend(under(LIBRARY));
    } else if threads > 1 || own_kernels().next().is_some() {
        kernels.extend(ready_made(gpu, routes));
    }
    // The progress kernel has to be there, so they cannot be left for later.
    collectively(call, gpu, routes, kernels, true)
}

/// Loads `kernels` if the GPU goes idle, or `anyway`.
fn collectively(
    call: &mut CollectiveCall<'_>,
    gpu: &Gpu,
    routes: Routes,
    kernels: Vec<&'static Kernel>,
    anyway: bool,
) -> Result<()> {
    let missing = gpu.missing(&kernels, routes);
    let compiles = missing.iter().any(|kernel| gpu.must_compile(kernel, routes));
    let anyone_compiles = call.gather(Ok(compiles))?.contains(&true);
    leave_to_launch(match gpu.load_when_idle(&missing, routes, PATIENCE) {
        Ok(false) if anyway => gpu.load(&missing, routes),
        outcome => outcome.map(drop),
    });
    // Otherwise no rank waits for another, whose GPU may be busy until this one has launched something.
    if anyone_compiles {
        call.allow(Some(Deadline::new(
            COMPILING,
            "nothing: the driver is still compiling kernels there",
        )));
        call.all_ok(Ok(()))?;
    }
    Ok(())
}

/// The peers do not wait to hear of a failed load. The kernel's first launch tries again, and fails if it must.
fn leave_to_launch(outcome: Result<()>) {
    if let Err(cause) = outcome {
        tracing::warn!(%cause, "kernels are left to their first launch");
    }
}

impl Communicator {
    /// Collective: loads kernels of a crate that was built with `load_on_demand`, so that their first
    /// launch waits for nothing. Each of `paths` is a kernel, a module or a crate, as in
    /// `"my_kernels::attention"`. If the driver has to compile them, no deadline runs meanwhile.
    ///
    /// Call it while no kernel is waiting, since CUDA can load nothing then. If the GPU stays busy for a second,
    /// the kernels are left to their first launch. NCCL and NVSHMEM have no such call; CUDA's is `cuFuncLoad`.
    ///
    /// # Errors
    /// [`Invalid`](warpwire_bootstrap::ErrorKind::Invalid) if a path names no kernel of this program, and the
    /// errors of any collective call. A kernel that the GPU cannot run is an error when it is launched.
    pub fn load_kernels(&self, paths: &[&str]) -> Result<()> {
        let mut call = self.0.control.begin("load_kernels");
        call.all_ok(paths.iter().try_for_each(|path| {
            ensure!(under(path).next().is_some(), "this program has no kernel in `{path}`");
            Ok(())
        }))?;
        let kernels = paths.iter().flat_map(|path| under(path)).collect();
        let gpu = self.0.device.gpu();
        gpu.map_or(Ok(()), |gpu| collectively(&mut call, gpu, self.0.routes(), kernels, false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connecting_loads_only_what_the_runtime_launches() {
        let names = |routes| Vec::from_iter(essential(routes).iter().map(|kernel| kernel.name));
        assert_eq!(names(Routes::Direct), ["meet"]);
        assert_eq!(names(Routes::Proxy), ["preflight", "progress", "meet"]);
    }

    #[test]
    fn a_path_ends_at_a_whole_name() {
        assert_eq!(under("warpwire_kernels::rma").count(), 3);
        assert_eq!(under("warpwire_kernels::rm").count(), 0);
    }
}
