//! The rings and staging of a devcomm's contexts.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use warpwire_abi::ring::{Geometry, Position, STAGING_UNIT};
use warpwire_abi::{CommHeader, Layout, Proxy, SenderWords, Slot};
use warpwire_bootstrap::Result;
use warpwire_proxy::{ContextSpec, Owner};

use super::{Network, Registered};
use crate::collective::CollectiveCall;
use crate::control::Control;
use crate::cuda::retire::Quiet;
use crate::inspector::Inspector;
use crate::memory::Memory;
use crate::report;
use crate::requirements::Requirements;
use crate::status::StatusPage;

/// By default a devcomm's rings have this many slots together, within these bounds for each.
const SLOTS: usize = 65_536;
const SLOTS_EACH: (usize, usize) = (256, 4096);
const LEAST_UNITS: usize = 64;

/// The proxy engines' handle to a devcomm. It keeps the memory alive, and reports failures.
struct Contexts {
    status: Quiet<Arc<StatusPage>>,
    control: Weak<Control>,
    told: AtomicBool,
    _memory: Quiet<Vec<Arc<Memory>>>,
}

/// A devcomm's queues.
pub(crate) struct Attached {
    /// The bytes of its resources that peers may touch.
    open: Range<usize>,
    /// Unless the route is GDAKI.
    rings: Option<Arc<Memory>>,
    /// All that its header points to.
    _memory: Box<dyn Any + Send + Sync>,
}

impl Attached {
    /// Collective: lets peers reach the devcomm's `resources`, as of the next all-gather.
    pub(crate) fn expose(
        &self,
        call: &mut CollectiveCall<'_>,
        registered: &Registered,
        resources: &Arc<Memory>,
    ) -> Result<()> {
        match &self.rings {
            Some(rings) => registered.expose_devcomm(call, [resources, rings], self.open.clone()),
            None => registered.expose(call, resources, self.open.clone(), &[]),
        }
    }
}

impl Network {
    /// Collective: gives a new devcomm its queues, and notes them in `header`.
    pub(crate) fn attach(
        &self,
        call: &mut CollectiveCall<'_>,
        registered: &Registered,
        wanted: Requirements,
        header: &mut CommHeader,
        (resources, status): (&Arc<Memory>, &Arc<StatusPage>),
        inspector: Option<&Inspector>,
    ) -> Result<Attached> {
        // Peers may add to signals and barriers, and touch nothing before those.
        let open = header.layout.signals as usize..SenderWords::of(header).words_end() as usize;
        if let Some(gdaki) = &self.gdaki {
            let owner = (status, self.owner(status, &[resources]));
            let (queues, memory) = gdaki.open(call, (wanted, &self.net_config), header, owner)?;
            self.registry.keep(registered.id, queues);
            let attached = Attached { open, rings: None, _memory: Box::new(memory) };
            return attached.expose(call, registered, resources).map(|()| attached);
        }
        let rings;
        (header.proxy, rings) = call.all_ok(self.allocate_rings(wanted))?;
        let attached =
            Attached { open, rings: Some(rings[0].clone()), _memory: Box::new(rings.clone()) };
        attached.expose(call, registered, resources)?;
        self.connect_queues(call, registered, wanted, header, &rings[0])?;
        let (memory, first) = ([resources, &rings[0]], wanted.first_epoch as u32);
        call.all_ok(self.open_contexts(registered, header, memory, (status, inspector), first))?;
        Ok(attached)
    }

    /// Allocates the rings, and returns the header's part and the memory that it points to.
    fn allocate_rings(&self, wanted: Requirements) -> Result<(Proxy, Vec<Arc<Memory>>)> {
        let floor = |count: usize| 1 << count.ilog2();
        let slots = wanted
            .queue_depth
            .unwrap_or(floor((SLOTS / wanted.contexts).clamp(SLOTS_EACH.0, SLOTS_EACH.1)));
        let units = floor(
            (self.net_config.staging_bytes / wanted.contexts / STAGING_UNIT as usize)
                .max(LEAST_UNITS),
        );
        let geometry = Geometry { slots: slots as u32, units: units as u32 };
        let rings = Arc::new(Memory::pinned(self.device, wanted.contexts * geometry.bytes())?);
        let proxy = Proxy { rings: rings.address, geometry, ..self.proxy };
        Ok((proxy, [rings].into_iter().chain(self.receive_ring_memory.iter().cloned()).collect()))
    }

    fn owner(&self, status: &Arc<StatusPage>, memory: &[&Arc<Memory>]) -> Arc<dyn Owner> {
        Arc::new(Contexts {
            status: Quiet::new(status.clone()),
            control: self.control.clone(),
            told: AtomicBool::new(false),
            _memory: Quiet::new(memory.iter().copied().cloned().collect()),
        })
    }

    /// Hands each context to an engine. The rings are empty at position `first`.
    fn open_contexts(
        &self,
        registered: &Registered,
        header: &CommHeader,
        [resources, rings]: [&Arc<Memory>; 2],
        (status, inspector): (&Arc<StatusPage>, Option<&Inspector>),
        first: u32,
    ) -> Result<()> {
        let owner = self.owner(status, &[resources, rings]);
        let start = Position { slot: first, unit: first };
        for index in 0..header.contexts {
            if first != 0 {
                advance(header, [resources, rings], index, start)?;
            }
            // SAFETY: the owner holds the rings and the resource block.
            let mut context =
                unsafe { ContextSpec::new(header, registered.id, index, start, owner.clone()) };
            context.gauge = inspector.map(|inspector| inspector.gauge(index));
            self.engines[index as usize % self.engines.len()].handle().open(context);
        }
        Ok(())
    }
}

/// Makes a zeroed context look as if it had been used up to `start`.
fn advance(
    header: &CommHeader,
    [resources, rings]: [&Arc<Memory>; 2],
    context: u32,
    start: Position,
) -> Result<()> {
    let (geometry, near) = (header.proxy.geometry, header.layout.context(context) as usize);
    for word in [near, near + Layout::LINE as usize] {
        resources.initialise_at(word, &start.pack().to_ne_bytes())?;
    }
    let mut far = vec![0; geometry.staging(0) / 8];
    (far[Geometry::CREDIT / 8], far[Geometry::COMPLETED / 8]) = (start.pack(), start.slot.into());
    for old in (1..=geometry.slots).map(|back| start.slot.wrapping_sub(back)) {
        let words = Slot::default().tagged(old, geometry.slots);
        for (half, words) in Slot::halves(old, geometry.slots).into_iter().zip(words.chunks(2)) {
            far[(Geometry::SLOTS + half) / 8..][..2].copy_from_slice(words);
        }
    }
    rings.initialise_at(context as usize * geometry.bytes(), bytemuck::cast_slice(&far))
}

impl Contexts {
    fn fail(&self, reason: &str) {
        if let Some(control) = self.control.upgrade() {
            control.link.fail(Some(self.status.devcomm), reason);
        }
    }
}

impl Owner for Contexts {
    /// Reports a kernel's fault to all peers. The kernel can tell only its direct peers, and the program may not look
    /// for a long time.
    fn tend(&self) {
        if !self.told.load(Ordering::Relaxed)
            && let Some(record) = self.status.fault()
        {
            self.told.store(true, Ordering::Relaxed);
            self.control
                .upgrade()
                .iter()
                .for_each(|control| report::tell_peers(control, &self.status, &record));
        }
    }

    fn needs_tending(&self) -> bool {
        !self.told.load(Ordering::Relaxed) && self.status.fault().is_some()
    }

    fn refused(&self, why: &str) {
        self.fail(why);
    }

    fn get_failed(&self, peer: usize) {
        self.status.fail_get(peer);
    }
}
