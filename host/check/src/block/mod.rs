//! Follows the events of one block.

mod arguments;
mod atomics;
mod barriers;
mod bulk;
mod transfers;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use warpwire_simt::event::{Call, Event, Group, Payload};
use warpwire_simt::observer::{Observer, Site};

use self::arguments::Gatherings;
use self::bulk::Engine;
use crate::access::{Action, Class, Origin};
use crate::clock::{Clock, View};
use crate::finding::{Checked, Label};
use crate::launch::Launch;
use crate::shadow::Shadow;
use crate::threads::Threads;

/// The memory that a block can address.
struct Memory<'a> {
    launch: &'a Launch<'a>,
    shared: Shadow,
    shared_at: u64,
}

pub struct Block<'a> {
    memory: Memory<'a>,
    threads: Threads<'a>,
    gatherings: Gatherings,
    /// What each flush in progress will show, by its ticket.
    flushes: HashMap<u64, Clock>,
    tickets: u64,
    /// For each barrier of the grid, whether the block has passed it an odd number of times.
    grid_phases: HashMap<u32, bool>,
    /// By thread.
    engines: HashMap<u32, Engine>,
}

impl Memory<'_> {
    fn locate(
        &self,
        at: u64,
        bytes: u64,
        site: Site,
    ) -> impl Iterator<Item = (&Shadow, Range<usize>)> {
        let offset = at.wrapping_sub(self.shared_at) as usize;
        let shared =
            (offset < self.shared.bytes).then(|| (&self.shared, offset..offset + bytes as usize));
        let global = shared.is_none().then(|| self.launch.locate(at..at + bytes, site));
        shared.into_iter().chain(global.into_iter().flatten())
    }

    fn access(&self, at: u64, bytes: u64, origin: &Arc<Origin>, view: &View<'_>) -> Checked {
        self.locate(at, bytes, origin.site)
            .try_for_each(|(shadow, bytes)| shadow.access(bytes, origin, view))
    }
}

impl Observer for Launch<'_> {
    type Block<'a>
        = Block<'a>
    where
        Self: 'a;

    fn open(&self, index: u32, [shared_at, bytes]: [u64; 2]) -> Block<'_> {
        Block {
            memory: Memory {
                launch: self,
                shared: Shadow::new(Label::Shared, bytes as usize),
                shared_at,
            },
            threads: Threads::new(self, index),
            gatherings: Gatherings::default(),
            flushes: HashMap::new(),
            tickets: 0,
            grid_phases: HashMap::new(),
            engines: HashMap::new(),
        }
    }

    fn observe(block: &mut Block<'_>, thread: u32, site: Site, event: &Event<'_>) -> Option<u64> {
        block
            .follow(thread, site, event)
            .map_err(|finding| block.memory.launch.finding.set(finding.0))
            .ok()
    }
}

impl Block<'_> {
    fn follow(&mut self, thread: u32, site: Site, event: &Event<'_>) -> Checked<u64> {
        match *event {
            Event::Access { at, bytes, writes } => self.access(
                (thread, site),
                (Action::Plain, if writes { Class::Write } else { Class::Read }),
                at,
                bytes,
            )?,
            Event::Copy { to, from, bytes } => {
                self.access((thread, site), (Action::Copy, Class::Read), from, bytes)?;
                self.access((thread, site), (Action::Copy, Class::Write), to, bytes)?;
            }
            Event::Atomic { at, bytes, kind, order, ref access } => {
                if let Some(place) = self.memory.locate(at, bytes, site).next() {
                    self.threads.atomic((thread, site), place, (kind, order), access)?;
                }
            }
            Event::Fence(order) => self.threads.fence(thread, order),
            Event::Meet(group) => self.threads.meet(group),
            Event::Begin(group, call) => self.begin((thread, site), group, call)?,
            Event::BeginFlush { context } => return Ok(self.begin_flush(thread, context)),
            Event::Flushed { ticket } => self.end_flush(thread, ticket),
            Event::Reached { signal, least, exact } => {
                self.reach((thread, site), signal, least, exact)?
            }
            Event::Fetched { peer, word } => self.acquire_cell((thread, site), peer, word),
            Event::Reset { signal } => self.reset((thread, site), signal)?,
            Event::Arrived { barrier, peer } => self.hear((thread, site), barrier, peer)?,
            Event::Grid { index, passed } => self.sync_grid((thread, site), index, passed)?,
            Event::BulkFence => self.fence_engine(thread),
            Event::BulkLoad { to, from, bytes, barrier } => {
                self.bulk_load((thread, site), [to, from, bytes], barrier)?
            }
            Event::BulkLanded { barrier } => self.bulk_landed(thread, barrier),
            Event::BulkStore { to, from, bytes } => {
                self.bulk_store((thread, site), [to, from, bytes])?
            }
            Event::BulkRead { spared } => self.bulk_read(thread, spared),
            Event::BulkWritten => self.bulk_written(thread),
        }
        Ok(0)
    }

    fn access(
        &mut self,
        (thread, site): (u32, Site),
        kind: (Action, Class),
        at: u64,
        bytes: u64,
    ) -> Checked {
        let (origin, view) = self.threads.act(thread, site, kind);
        self.memory.access(at, bytes, origin, &view)
    }

    /// A call takes effect when its last thread has begun it. The others are then waiting for that one.
    fn begin(&mut self, (thread, site): (u32, Site), group: Group, call: Call) -> Checked {
        let Some(call) = self.gatherings.join(&self.threads, (thread, site), group, call)? else {
            return Ok(());
        };
        if group.size > 1 && matches!(call, Call::Transfer(_) | Call::Arrive(..)) {
            self.threads.meet(group);
        }
        match call {
            Call::Transfer(atomic) if atomic.payload == Payload::Atomic => {
                self.remote_atomic((group.leader, site), atomic)
            }
            Call::Transfer(transfer) => self.transfer((group.leader, site), transfer),
            Call::Arrive(barrier, members) => self.arrive((group.leader, site), barrier, members),
            _ => Ok(()),
        }
    }
}
