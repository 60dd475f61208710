//! How every kernel starts, and how a panic ends it.

use core::panic::Location;

use warpwire_abi::{CommHeader, Details, FaultKind, Layout, NO_PEER};
use warpwire_simt::{Routes, thread};

use crate::caller::Caller;
use crate::fault::{self, Origin};
use crate::route::gdaki;
use crate::{Block, DevComm, Ordering, Result, Scope};

/// Runs one thread of a kernel.
///
/// # Safety
/// `header` describes a devcomm that outlives the launch, and `routes` are its own.
#[inline(always)]
pub unsafe fn enter(
    header: CommHeader,
    routes: Routes,
    body: impl FnOnce(Block, DevComm) -> Result<()>,
) {
    let comm = DevComm::new(header, routes);
    let poisoned = comm.word::<u32>(Layout::POISON, Scope::Gpu).load(Ordering::Relaxed) != 0;
    thread::enter(header.resources, header.call as u32, header.dimensions.0);
    if poisoned {
        // Launches queued behind a fault must not run: their signals would pass for the lost ones.
        skip();
    } else {
        // A fault is recorded when it is made.
        let _ = body(Block::new(), comm);
        gdaki::release(comm);
    }
    thread::leave();
}

#[cold]
#[inline(never)]
fn skip() {
    thread::set_block_faulted();
    fault::hold(Caller::OURS);
}

#[inline(always)]
fn on_panic(at: Option<&Location<'_>>, message: Option<&str>) -> ! {
    let (file, line) = at.map_or(("", 0), |at| (at.file(), at.line()));
    let origin = Origin::here(Caller::OURS, file, line);
    fault::record_here(
        Caller::OURS,
        FaultKind::Panic,
        NO_PEER,
        origin,
        message.unwrap_or(""),
        Details::default(),
    );
    thread::exit()
}

warpwire_simt::runtime!(version: warpwire_abi::VERSION, on_panic: on_panic);
