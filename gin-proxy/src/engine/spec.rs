//! What the host tells the engine of a context.

use std::sync::Arc;

use warpwire_abi::Layout;
use warpwire_abi::ring::{Geometry, Position};

use super::Gauge;

/// The devcomm of a context. The engine's thread calls it.
pub trait Owner: Send + Sync {
    /// Called often, so that a kernel's fault is noticed without the host's help.
    fn tend(&self);
    /// Whether [`tend`](Self::tend) would do anything. A dormant engine calls only this.
    fn needs_tending(&self) -> bool;
    /// A descriptor was wrong. Nothing after it will be sent.
    fn refused(&self, why: &str);
    /// A get from `peer` will never complete.
    fn get_failed(&self, peer: usize);
}

/// What the engine needs to know of a context.
pub struct ContextSpec {
    pub(super) address: u64,
    pub(super) geometry: Geometry,
    pub(super) start: Position,
    pub(super) ranks: u32,
    pub(super) devcomm: u32,
    pub(super) index: u32,
    pub(super) rank: u32,
    pub(super) staged: bool,
    pub(super) counters: u32,
    pub(super) resources: u64,
    pub(super) layout: Layout,
    pub(super) owner: Arc<dyn Owner>,
    /// Where to tell the depth of the queue, if anybody wants to know.
    pub gauge: Option<Arc<Gauge>>,
}

impl ContextSpec {
    /// Context `index` of the devcomm with this header, whose region has the id `devcomm`. Its ring
    /// is empty at `start`.
    ///
    /// # Safety
    /// The header's rings are valid for the CPU while `owner` lives. So is its resource block,
    /// unless it has a receive ring or its transport [`ticks`](crate::Transport::ticks).
    pub unsafe fn new(
        header: &warpwire_abi::CommHeader,
        devcomm: u32,
        index: u32,
        start: Position,
        owner: Arc<dyn Owner>,
    ) -> Self {
        let geometry = header.proxy.geometry;
        Self {
            address: header.proxy.rings + u64::from(index) * geometry.bytes() as u64,
            geometry,
            start,
            ranks: header.size,
            devcomm,
            index,
            rank: header.rank,
            staged: header.proxy.stages_sources != 0,
            counters: header.counters,
            resources: header.resources,
            layout: header.layout,
            owner,
            gauge: None,
        }
    }
}
