//! A kernel that is running, and the memory that it has been given.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use warpwire_simt::event::Place;
use warpwire_simt::observer::Site;

use crate::clock::Clock;
use crate::progress::StreamId;
use crate::shadow::Shadow;
use crate::symmetric::{DevComm, Window};
use crate::task::{KernelTask, Task};

/// A kernel with its arguments, which can run any number of times.
pub struct Kernel {
    /// The function's name.
    pub name: &'static str,
    /// What tells it from other kernels.
    pub path: &'static str,
    /// The library's call that it serves.
    pub call: Option<&'static str>,
    /// Where the program launched it.
    pub caller: Site,
    /// Its rank in the devcomm.
    pub rank: usize,
    /// Its devcomm.
    pub devcomm: Arc<DevComm>,
    /// The addresses of this rank's resource block.
    pub resources: Range<u64>,
    /// The address of the devcomm's table of ranks.
    pub table: u64,
    /// The windows among its parameters, in order, each with the address of its table.
    pub views: Vec<(u64, Arc<Window>)>,
    /// All the memory that it can address, each piece with its address. No other is checked.
    pub memory: Vec<(u64, Arc<Shadow>)>,
}

/// Addresses that no other region has.
struct Region<'a> {
    addresses: Range<u64>,
    /// Where the shadow starts.
    base: u64,
    shadow: &'a Shadow,
    /// The peer and the view, if it is another rank's.
    far: Option<(usize, usize)>,
}

/// A run of a [`Kernel`].
pub struct Launch<'a> {
    pub(crate) kernel: &'a Kernel,
    pub(crate) task: Arc<Task>,
    pub(crate) stream: StreamId,
    pub(crate) number: u32,
    pub(crate) threads: u32,
    /// What comes before it.
    pub(crate) start: Clock,
    /// What its blocks have learnt by their ends.
    pub(crate) learnt: Mutex<Clock>,
    /// What they have released at each barrier of the grid, in its even and in its odd rounds.
    pub(crate) grid_arrivals: Mutex<HashMap<(u32, bool), Clock>>,
    pub(crate) finding: OnceLock<Box<str>>,
    regions: Vec<Region<'a>>,
}

impl<'a> Launch<'a> {
    pub(crate) fn new(
        kernel: &'a Kernel,
        (stream, number): (StreamId, u32),
        threads: u32,
        start: Clock,
    ) -> Self {
        let Kernel { name, path, call, caller, rank, ref devcomm, ref views, .. } = *kernel;
        let turn = *devcomm
            .launches
            .lock()
            .entry((rank, path))
            .and_modify(|count| *count += 1)
            .or_default();
        let in_windows = kernel.memory.iter().filter_map(|(_, shadow)| shadow.window);
        let task = KernelTask {
            name,
            call,
            turn: (devcomm.id, path, turn),
            views: views.iter().map(|(_, window)| window.name.clone()).collect(),
            windows: in_windows.collect(),
            reached: Mutex::default(),
            poisoned: devcomm.poisoned.clone(),
        };
        let task = Arc::new(Task { rank, caller, kernel: Some(task) });
        let (learnt, regions) = (Mutex::new(start.clone()), regions(kernel));
        Self {
            kernel,
            task,
            stream,
            number,
            threads,
            start,
            learnt,
            grid_arrivals: Mutex::default(),
            finding: OnceLock::new(),
            regions,
        }
    }

    /// Returns the report of the first race that it has found.
    pub fn finding(&self) -> Option<&str> {
        self.finding.get().map(|text| &**text)
    }

    /// The pieces of `addresses` that are checked, each as offsets in its shadow.
    pub(crate) fn locate(
        &self,
        addresses: Range<u64>,
        site: Site,
    ) -> impl Iterator<Item = (&'a Shadow, Range<usize>)> {
        let Range { start, end } = addresses;
        let first = self.regions.partition_point(|region| region.addresses.end <= start);
        self.regions[first..].iter().take_while(move |region| region.addresses.start < end).map(
            move |region| {
                region.far.inspect(|&(peer, view)| self.note_reach(peer, view, site));
                let offset = |address: u64| {
                    (address.clamp(region.addresses.start, region.addresses.end) - region.base)
                        as usize
                };
                (region.shadow, offset(start)..offset(end))
            },
        )
    }

    /// The shadow of `place` on `peer`.
    pub(crate) fn remote(&self, place: Place, peer: usize, site: Site) -> Option<&'a Shadow> {
        let kernel = self.kernel;
        if place.table == kernel.table {
            return Some(&kernel.devcomm.parts[peer]);
        }
        let view = kernel.views.iter().position(|(table, _)| *table == place.table)?;
        self.note_reach(peer, view, site);
        Some(&kernel.views[view].1.parts[peer])
    }

    /// The shadow and offset of one of this rank's signals or counters.
    pub(crate) fn signal(&self, address: u64, site: Site) -> Option<(&'a Shadow, usize)> {
        let Kernel { resources, devcomm, rank, .. } = self.kernel;
        match resources.contains(&address) {
            true => Some((&devcomm.parts[*rank], (address - resources.start) as usize)),
            false => self
                .locate(address..address + 1, site)
                .next()
                .map(|(shadow, bytes)| (shadow, bytes.start)),
        }
    }

    /// The library's kernels compare their windows themselves.
    fn note_reach(&self, peer: usize, view: usize, site: Site) {
        if let Some(task) =
            self.task.kernel.as_ref().filter(|task| task.call.is_none() && peer != self.task.rank)
        {
            let mut reached = task.reached.lock();
            if !reached.iter().any(|other| (other.0, other.1) == (peer, view)) {
                reached.push((peer, view, site));
            }
        }
    }
}

/// Where buffers that wrap the caller's memory overlap, the one that starts first stands for the others.
fn regions(kernel: &Kernel) -> Vec<Region<'_>> {
    let far = |shadow: &Arc<Shadow>| {
        let view =
            kernel.views.iter().position(|(_, window)| Some(window.name.id) == shadow.window)?;
        let peer = kernel.views[view].1.parts.iter().position(|part| Arc::ptr_eq(part, shadow))?;
        (peer != kernel.rank).then_some((peer, view))
    };
    let mut all = Vec::from_iter(kernel.memory.iter().map(|&(base, ref shadow)| Region {
        addresses: base..base + shadow.bytes as u64,
        base,
        shadow,
        far: far(shadow),
    }));
    all.sort_by_key(|region| {
        (region.base, region.shadow.window.is_none(), u64::MAX - region.addresses.end)
    });
    let mut covered = 0;
    all.retain_mut(|Region { addresses, .. }| {
        (addresses.start, covered) = (addresses.start.max(covered), addresses.end.max(covered));
        addresses.start < addresses.end
    });
    all
}
