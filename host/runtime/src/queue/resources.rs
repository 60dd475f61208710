//! What a launch needs of its devcomm.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use warpwire_abi::{Atomics, CommHeader, Dimensions, Layout, Members, Proxy};
use warpwire_bootstrap::{Result, ensure, error};
use warpwire_simt::Routes;

use crate::cuda::retire;
use crate::deadline::Deadline;
use crate::device::Device;
use crate::memory::Memory;
use crate::queue::Grid;
use crate::requirements::Requirements;
use crate::settings;
use crate::status::StatusPage;

pub(crate) struct Resources {
    pub(crate) header: CommHeader,
    pub(crate) status: Arc<StatusPage>,
    /// Which variant of a kernel runs.
    pub(crate) routes: Routes,
    pub(crate) emulation: Emulation,
    /// Whether a failed kernel is to block a stream that other libraries can use; see [`crate::hold`].
    pub(crate) holds: bool,
    pub(crate) version: u32,
    pub(crate) checked: Option<Arc<warpwire_check::DevComm>>,
    /// All that the header points to.
    pub(crate) _memory: Box<dyn Any + Send + Sync>,
}

/// What the emulator needs to know of a rank.
#[derive(Clone, Copy)]
pub(crate) struct Emulation {
    pub(crate) workers: usize,
    pub(crate) lanes: usize,
    pub(crate) seed: u64,
}

impl Resources {
    /// The header that a launch passes to its kernel.
    pub(crate) fn header_of(&self, grid: Grid) -> CommHeader {
        let timeout_ns = self.status.timeout_ns.load(Ordering::Relaxed);
        let dimensions = grid.dimensions.unwrap_or(Dimensions::FLAT);
        CommHeader { call: grid.call.into(), dimensions, timeout_ns, ..self.header }
    }

    /// For the progress kernel, which has no peers and needs only the receive ring.
    pub(crate) fn for_progress(
        device: Device,
        proxy: Proxy,
        receive_ring: Vec<Arc<Memory>>,
    ) -> Result<Self> {
        let (wanted, alone) = (Requirements::new(), Members { size: 1, me: 0 });
        let deadline = Deadline::new(Duration::from_secs(1), "the progress kernel's deadline");
        let bare = header_for(wanted, (0, 1), [alone; 2], deadline.span)?;
        let memory = Memory::private(device, bare.layout.bytes as usize)?;
        let status = StatusPage::new(device, 0, 0, 1, deadline)?;
        let header =
            CommHeader { resources: memory.address, status: status.address(), proxy, ..bare };
        memory.initialise(header.as_bytes())?;
        let emulation =
            Emulation { workers: 1, lanes: warpwire_kernels::progress::THREADS, seed: 0 };
        Ok(Self {
            header,
            status,
            routes: Routes::Proxy,
            emulation,
            holds: false,
            version: wanted.version,
            checked: None,
            _memory: Box::new((memory, receive_ring)),
        })
    }
}

impl Drop for Resources {
    /// The watchdog must look after the kernels in flight, which outlast their handles.
    fn drop(&mut self) {
        self.status.dropped.store(true, Ordering::Relaxed);
        if let Some(gpu) = self.status.device().gpu() {
            let status = self.status.clone();
            retire::later(gpu, move || {
                drop(status);
                Ok(())
            });
        }
    }
}

/// Validates `wanted`, and returns the devcomm's header with its addresses still zero.
pub(crate) fn header_for(
    wanted: Requirements,
    (rank, size): (usize, usize),
    [direct, rail]: [Members; 2],
    timeout: Duration,
) -> Result<CommHeader> {
    let (version, newest) = (wanted.version, Requirements::VERSION);
    ensure!(
        (1..=newest).contains(&version),
        "devcomm version {version} is unknown: this library makes 1 to {newest}"
    );
    let limited = |what: &str, count: usize, most: usize| -> Result<u32> {
        ensure!(count <= most, "a devcomm has at most {most} {what}, not {count}");
        Ok(count as u32)
    };
    let (signals, counters) = (
        limited("signals", wanted.signals, 1 << 24)?,
        limited("counters", wanted.counters, 1 << 20)?,
    );
    let (contexts, barriers) = (
        limited("contexts", wanted.contexts, 1024)?,
        limited("barriers", wanted.barriers, 1 << 14)?,
    );
    ensure!(contexts > 0, "a devcomm has at least one context");
    if let Some(depth) = wanted.queue_depth {
        ensure!(
            depth.is_power_of_two() && (4..=1 << 20).contains(&depth),
            "a queue's depth is a power of two from 4 to 2^20, not {depth}"
        );
    }
    let timeout = settings::checked_timeout("the devcomm's timeout", timeout)?;
    let layout = Layout::new(size as u32, contexts, signals, counters, barriers);
    Ok(CommHeader {
        resources: 0,
        status: 0,
        inspection: 0,
        timeout_ns: timeout.as_nanos() as u64,
        queues: 0,
        call: 0,
        dimensions: Dimensions::FLAT,
        atomics: if wanted.remote_atomics { Atomics::ByProcessors } else { Atomics::None },
        proxy: Proxy::default(),
        rank: rank as u32,
        size: size as u32,
        contexts,
        signals,
        counters,
        barriers,
        direct,
        rail,
        layout: layout.ok_or_else(|| error!(Invalid, "the devcomm would exceed 4 GiB"))?,
    })
}
