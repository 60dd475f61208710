//! Describes a launch to the race checker.

use std::sync::Arc;

use warpwire_check::Kernel;
use warpwire_simt::launcher::Call;

use crate::caller::Caller;
use crate::memory::Memory;
use crate::queue::{Grid, Resources};
use crate::report;
use crate::window::Registration;

/// Returns `None` unless the devcomm is checked.
pub(super) fn kernel(resources: &Resources, grid: Grid, call: &Call) -> Option<Kernel> {
    let (devcomm, header) = (resources.checked.clone()?, &resources.header);
    let (mut views, mut memory) = (Vec::new(), Vec::new());
    let shadow = |memory: &Memory| Some((memory.address, Arc::clone(memory.shadow.get()?)));
    for held in &call.holds().memory {
        memory.extend(held.downcast_ref().and_then(shadow));
        if let Some(window) = held.downcast_ref::<Registration>() {
            views.extend(window.checked.clone().map(|checked| (window.tables()[0], checked)));
            memory
                .extend((0..window.sizes.len()).filter_map(|rank| shadow(window.memory.of(rank)?)));
        }
    }
    Some(Kernel {
        name: call.kernel().name,
        path: call.kernel().path,
        call: report::call_name(grid.call),
        caller: Caller::site(),
        rank: header.rank as usize,
        devcomm,
        resources: header.resources..header.resources + u64::from(header.layout.bytes),
        table: header.resources + u64::from(header.layout.peers),
        views,
        memory,
    })
}
