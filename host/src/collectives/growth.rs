//! Staging that is allocated by the first call that needs it, for programs with many groups that move little.
//!
//! Collectives start with a little staging for one block. The cost model's plan for a call alone decides whether it
//! passes through that or the whole, so all ranks choose alike, whenever they captured or made the call.
//!
//! Sends and receives start with narrow slots. They cannot wait for all ranks, so each rank allocates its wide slots
//! alone, and the kernels tell each other which ones a message takes.

use std::sync::OnceLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use warpwire_bootstrap::OrCannot;
use warpwire_kernels::collectives::{Passage, SLOTS};
use warpwire_runtime::layer;

use super::builder::{Channels, Workspace};
use super::geometry::LINE;
use super::{Collectives, CollectivesBuilder};
use crate::{Result, Stream, Window};

/// Returns whether the program wants a wait on the host to end.
pub(super) type Interrupt = fn() -> bool;

/// Staging starts at least this many times smaller than it can become.
pub(super) const GROWTH: usize = 16;

const POLL: Duration = Duration::from_millis(50);

pub(super) struct Growth {
    interrupt: Interrupt,
    whole: OnceLock<Workspace>,
}

/// Leaves most of the staging to the first calls that need it. The first large collective waits on the host for all
/// ranks, as NCCL's first use of an algorithm does. If `interrupt` then returns true, the communicator is aborted.
pub fn growing(mut builder: CollectivesBuilder, interrupt: fn() -> bool) -> CollectivesBuilder {
    builder.grows = Some(interrupt);
    builder
}

/// Returns the size of a narrow slot, given that of a wide one.
pub(super) fn narrow_bytes(wide_bytes: usize) -> usize {
    (wide_bytes / GROWTH).max(4 << 10).next_multiple_of(LINE)
}

impl Channels {
    /// Prepares this end of a message of `bytes`. It is long if the narrow slots cannot hold it all.
    pub(super) fn passage(&self, sends: bool, peer: usize, bytes: usize) -> Result<Passage> {
        match &self.deferred {
            Some(wide) if bytes > self.fifos * SLOTS * self.piece_bytes => match sends {
                true => Ok(if wide.reaches(peer)? { Passage::Wide } else { Passage::Long }),
                false => wide.open_to(peer).map(|()| Passage::Long),
            },
            _ => Ok(Passage::Plain),
        }
    }
}

impl Growth {
    pub(super) fn new(interrupt: Interrupt) -> Self {
        Self { interrupt, whole: OnceLock::new() }
    }

    /// Returns the workspace for all blocks. The caller holds the collectives' sequence.
    ///
    /// A rank that disagrees on the call may never come here. So `compare` first launches the call without its
    /// data, which such a rank's kernel finds fault with.
    pub(super) fn workspace(
        &self,
        all: &Collectives,
        stream: &Stream,
        compare: impl FnOnce() -> Result<()>,
    ) -> Result<&Workspace> {
        if let Some(whole) = self.whole.get() {
            return Ok(whole);
        }
        let captured = layer::is_captured(stream)?;
        if !captured {
            compare()?;
        }
        let staging = std::thread::scope(|scope| {
            let (sender, outcome) = mpsc::channel();
            let allocate = move || drop(sender.send(allocate(all, captured)));
            std::thread::Builder::new().spawn_scoped(scope, allocate).cannot("start a thread")?;
            loop {
                match outcome.recv_timeout(POLL) {
                    Err(RecvTimeoutError::Timeout) => self.check(all)?,
                    answer => return answer.expect("the thread answers"),
                }
            }
        })?;
        let mut whole = all.workspace.clone();
        whole.staging = staging;
        Ok(self.whole.get_or_init(|| whole))
    }

    /// Fails if the wait for the other ranks is to end. Only an abort of the communicator can end it.
    fn check(&self, all: &Collectives) -> Result<()> {
        let comm = all.devcomm.comm();
        if (self.interrupt)() {
            comm.abort("it was interrupted");
        }
        all.check().inspect_err(|cause| comm.abort(&cause.to_string()))
    }
}

fn allocate(all: &Collectives, captured: bool) -> Result<Window<u8>> {
    let mut call = layer::begin_within(&all.devcomm, "the first large collective");
    call.expect("use of a graph", captured).all_ok(Ok(()))?;
    drop(call);
    let bytes = all.geometry().staging_bytes();
    layer::beside_captures(|| all.devcomm.comm().window("collectives", bytes))
}
