//! A window that takes no memory on a rank until that rank asks for it.

use warpwire_bootstrap::Result;

use super::{Registration, Window};
use crate::communicator::Communicator;
use crate::symmetric::Source;

/// A window whose memory each rank allocates alone, with any contents. Resuming it allocates that on all ranks.
pub struct DeferredWindow(Window<u8>);

impl DeferredWindow {
    /// Collective: reserves `bytes` on every rank. It returns `None` with RDMA, where all ranks must learn the keys
    /// of new memory together, and where direct peers are on several hosts, which a mailbox does not reach.
    pub fn new(comm: &Communicator, name: &str, bytes: usize) -> Result<Option<Self>> {
        if comm.0.network.as_ref().is_some_and(|network| network.has_keys())
            || comm.0.topology.any_across_hosts()
        {
            return Ok(None);
        }
        let (mut call, sizes) = (comm.0.control.begin("window"), vec![bytes; comm.size()]);
        let made =
            Registration::new(&comm.0, &mut call, (name, 1), sizes, Ok(Source::Deferred(bytes)))?;
        Ok(Some(Self(Window::whole(comm, made))))
    }

    /// Returns the window.
    ///
    /// # Safety
    /// A kernel touches a peer's memory only if [`reaches`](Self::reaches) has returned true for it, and any rank's
    /// only once that has called [`open_to`](Self::open_to).
    pub unsafe fn window(&self) -> &Window<u8> {
        &self.0
    }

    /// Allocates this rank's memory unless that is done, and lets `peer` write to it.
    pub fn open_to(&self, peer: usize) -> Result<()> {
        let _pin = self.0.registration.residency.pin()?;
        self.0.registration.memory.open_to(peer)
    }

    /// Returns whether this rank has all that it needs to write to `peer`'s memory, once that is there.
    pub fn reaches(&self, peer: usize) -> Result<bool> {
        let _pin = self.0.registration.residency.pin()?;
        self.0.registration.memory.reaches(peer)
    }
}
