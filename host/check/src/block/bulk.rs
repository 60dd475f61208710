//! Copies by the SM's engine. Each is over for the thread that has waited for it, and for those that follow that one.

use std::sync::Arc;

use warpwire_simt::observer::Site;

use super::Block;
use crate::access::{Action, Class, Ending, Origin, Witnesses};
use crate::clock::{Clock, View};
use crate::finding::Checked;

/// One thread's copies.
#[derive(Default)]
pub(super) struct Engine {
    /// What the thread knew at its last proxy fence. The engine's accesses to global memory follow only that.
    fenced: Clock,
    /// Each with its barrier.
    loads: Vec<(u64, Arc<Witnesses>)>,
    /// The stores that may still be reading, and those that may still be writing.
    reading: Vec<Arc<Witnesses>>,
    writing: Vec<Arc<Witnesses>>,
}

impl Block<'_> {
    fn engine(&mut self, thread: u32) -> &mut Engine {
        self.engines.entry(thread).or_default()
    }

    pub(super) fn fence_engine(&mut self, thread: u32) {
        self.engine(thread).fenced = self.threads.publish(thread);
    }

    /// Checks both sides of a copy, each of which is an address, a class, and who will see it end.
    fn bulk_copy(
        &mut self,
        (thread, site): (u32, Site),
        bytes: u64,
        sides: [(u64, Class, &Arc<Witnesses>); 2],
    ) -> Checked {
        let [shared, global]: [(u64, Arc<Origin>); 2] = sides.map(|(at, class, witnesses)| {
            let ending = Ending { witnesses: [Some(witnesses.clone()), None], ..Ending::default() };
            (at, self.threads.begun(thread, site, (Action::Bulk, class), ending))
        });
        let (fenced, view) = (self.engine(thread).fenced.clone(), self.threads.view(thread));
        self.memory.access(shared.0, bytes, &shared.1, &view)?;
        self.memory.access(
            global.0,
            bytes,
            &global.1,
            &View { clock: &fenced, near: None, driver: Some(&view), ..view },
        )
    }

    pub(super) fn bulk_load(
        &mut self,
        by: (u32, Site),
        [to, from, bytes]: [u64; 3],
        barrier: u64,
    ) -> Checked {
        let landed = Arc::<Witnesses>::default();
        self.engine(by.0).loads.push((barrier, landed.clone()));
        self.bulk_copy(by, bytes, [(to, Class::Write, &landed), (from, Class::Read, &landed)])
    }

    pub(super) fn bulk_store(&mut self, by: (u32, Site), [to, from, bytes]: [u64; 3]) -> Checked {
        let [read, written] = [(); 2].map(|()| Arc::<Witnesses>::default());
        self.engine(by.0).reading.push(read.clone());
        self.engine(by.0).writing.push(written.clone());
        self.bulk_copy(by, bytes, [(from, Class::Read, &read), (to, Class::Write, &written)])
    }

    fn witness(&mut self, thread: u32, ended: impl FnOnce(&mut Engine) -> Vec<Arc<Witnesses>>) {
        let (ended, view) = (ended(self.engine(thread)), self.threads.view(thread));
        ended.iter().for_each(|witnesses| witnesses.add(view.me, &view));
    }

    pub(super) fn bulk_landed(&mut self, thread: u32, barrier: u64) {
        self.witness(thread, |engine| {
            engine.loads.extract_if(.., |load| load.0 == barrier).map(|load| load.1).collect()
        });
    }

    pub(super) fn bulk_read(&mut self, thread: u32, spared: usize) {
        self.witness(thread, |Engine { reading, .. }| {
            reading.drain(..reading.len().saturating_sub(spared)).collect()
        });
    }

    pub(super) fn bulk_written(&mut self, thread: u32) {
        self.witness(thread, |Engine { reading, writing, .. }| {
            reading.drain(..).chain(writing.drain(..)).collect()
        });
    }
}
