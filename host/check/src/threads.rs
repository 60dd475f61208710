//! The clocks of a block's threads.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use warpwire_simt::event::{AtomicKind, Deferred, Group, Order};
use warpwire_simt::observer::Site;
use warpwire_simt::{Scope, WARP_SIZE};

use crate::access::{Access, Action, Class, Ending, Origin};
use crate::clock::{Clock, View};
use crate::finding::{Checked, Label};
use crate::known::{Join, Known, Plane};
use crate::launch::Launch;
use crate::progress::{Progress, Stamp};
use crate::release::{Fences, Scoped, Sequence, within};
use crate::shadow::Shadow;

/// How many origins a warp keeps for its other lanes.
const KEPT_ORIGINS: usize = 32;

struct Thread {
    /// The tick of its accesses, until it next tells others what it has done.
    tick: u32,
    clock: Rc<Clock>,
    near: Rc<Progress>,
    fences: Option<Rc<Fences>>,
}

pub(crate) struct Threads<'a> {
    pub(crate) launch: &'a Launch<'a>,
    block: u32,
    now: u32,
    all: Vec<Thread>,
    /// For each warp, the origins of its latest accesses.
    origins: Vec<Vec<Arc<Origin>>>,
}

/// Returns the join of `values`, most of which are the same.
fn pooled<'a, T: 'a>(
    values: impl Iterator<Item = &'a Rc<T>>,
    join: impl Fn(&T, &T) -> T,
) -> Option<Rc<T>> {
    let mut distinct = Vec::<&Rc<T>>::new();
    for value in values {
        if !distinct.iter().rev().take(4).any(|other| Rc::ptr_eq(other, value)) {
            distinct.push(value);
        }
    }
    distinct.into_iter().cloned().reduce(|all, value| join(&all, &value).into())
}

impl<'a> Threads<'a> {
    pub(crate) fn new(launch: &'a Launch<'a>, block: u32) -> Self {
        let (clock, near) =
            (Rc::new(launch.start.clone()), Rc::new(Progress::before(launch.number)));
        let thread = |_| Thread { tick: 1, clock: clock.clone(), near: near.clone(), fences: None };
        let origins = vec![Vec::new(); launch.threads.div_ceil(WARP_SIZE) as usize];
        Self { launch, block, now: 1, all: (0..launch.threads).map(thread).collect(), origins }
    }

    pub(crate) fn stamp(&self, thread: u32) -> Stamp {
        let (stream, launch, tick) =
            (self.launch.stream, self.launch.number, self.all[thread as usize].tick);
        Stamp {
            stream,
            launch,
            block: self.block,
            warp: thread / WARP_SIZE,
            lanes: 1 << (thread % WARP_SIZE),
            tick,
        }
    }

    pub(crate) fn view(&self, thread: u32) -> View<'_> {
        let Thread { clock, near, .. } = &self.all[thread as usize];
        View { me: self.stamp(thread), clock, near: Some(near), driver: None }
    }

    /// The origin of an access that ends later.
    pub(crate) fn begun(
        &self,
        thread: u32,
        site: Site,
        (action, class): (Action, Class),
        ending: Ending,
    ) -> Arc<Origin> {
        let (task, stamp) = (self.launch.task.clone(), self.stamp(thread));
        Arc::new(Origin { task, stamp, site, action, class, ending: Some(ending.into()) })
    }

    /// The index, among its warp's origins, of that of an access that is over at once.
    fn find_origin(&mut self, thread: u32, site: Site, (action, class): (Action, Class)) -> usize {
        let stamp = self.stamp(thread);
        let kept = &mut self.origins[stamp.warp as usize];
        let is_it = |one: &Arc<Origin>| {
            (one.site, one.stamp.tick, one.class, one.action) == (site, stamp.tick, class, action)
        };
        kept.iter().rposition(is_it).unwrap_or_else(|| {
            if kept.len() == KEPT_ORIGINS {
                kept.remove(0);
            }
            kept.push(Arc::new(Origin {
                task: self.launch.task.clone(),
                stamp,
                site,
                action,
                class,
                ending: None,
            }));
            kept.len() - 1
        })
    }

    /// Returns the origin of an access that is over at once, and the thread's view.
    pub(crate) fn act(
        &mut self,
        thread: u32,
        site: Site,
        kind: (Action, Class),
    ) -> (&Arc<Origin>, View<'_>) {
        let index = self.find_origin(thread, site, kind);
        (&self.origins[(thread / WARP_SIZE) as usize][index], self.view(thread))
    }

    pub(crate) fn access(&mut self, thread: u32, site: Site, kind: (Action, Class)) -> Access {
        let (origin, view) = self.act(thread, site, kind);
        Access { origin: origin.clone(), lanes: view.me.lanes }
    }

    pub(crate) fn meet(&mut self, group: Group) {
        let is_block = group.size as usize == self.all.len();
        let threads = &mut self.all[group.leader as usize..][..group.size as usize];
        let mut near = Progress::of(self.launch.number, self.block, group, self.now);
        if !is_block
            && let Some(before) = pooled(threads.iter().map(|one| &one.near), Progress::merged)
        {
            near = near.merged(&before);
        }
        let Some(clock) = pooled(threads.iter().map(|one| &one.clock), Clock::join) else { return };
        let fences = pooled(threads.iter().filter_map(|one| one.fences.as_ref()), Fences::join);
        let near = Rc::new(near);
        self.now += 1;
        threads.fill_with(|| Thread {
            tick: self.now,
            clock: clock.clone(),
            near: near.clone(),
            fences: fences.clone(),
        });
    }

    pub(crate) fn learn(&mut self, thread: u32, news: &Clock) {
        let own = &mut self.all[thread as usize].clock;
        let both = own.join(news);
        if !both.is(own) {
            *own = both.into();
        }
    }

    /// What the thread knows of its block so far, its own accesses included. Its later ones have a new tick.
    fn close_tick(&mut self, thread: u32, plane: Plane) -> Clock {
        let (own, alone) = (&mut self.all[thread as usize], Group { leader: thread, size: 1 });
        let progress =
            own.near.merged(&Progress::of(self.launch.number, self.block, alone, self.now));
        self.now += 1;
        own.tick = self.now;
        Known::of(self.launch.stream, plane, progress).into()
    }

    /// Returns all that the thread knows and has done, for others to learn.
    pub(crate) fn publish(&mut self, thread: u32) -> Clock {
        let own = self.close_tick(thread, Plane::Issued);
        self.all[thread as usize].clock.join(&own)
    }

    /// Does the same without a fence, so that the block's stores since its last one do not become visible.
    pub(crate) fn publish_unfenced(&mut self, thread: u32) -> Clock {
        let own = self.close_tick(thread, Plane::Unfenced);
        self.all[thread as usize].clock.join(&own).join(&self.fenced(thread))
    }

    /// What the thread has released at system scope, by a fence or by being launched.
    pub(crate) fn fenced(&self, thread: u32) -> Clock {
        let fences = self.all[thread as usize].fences.as_ref();
        fences
            .map_or_else(Clock::default, |fences| fences.released[Scope::System as usize].clone())
            .join(&self.launch.start)
    }

    fn fences(&mut self, thread: u32) -> &mut Fences {
        Rc::make_mut(self.all[thread as usize].fences.get_or_insert_default())
    }

    pub(crate) fn fence(&mut self, thread: u32, order: Order) {
        if order.acquires
            && let Some(fences) = self.all[thread as usize].fences.clone()
        {
            within(order.scope).for_each(|scope| self.learn(thread, &fences.pending[scope]));
        }
        if order.releases {
            let clock = self.publish(thread);
            within(order.scope)
                .for_each(|scope| self.fences(thread).released[scope] = clock.clone());
        }
    }

    /// The thread has read a write that releases `clock` within `scope`.
    fn offer(&mut self, thread: u32, order: Order, scope: Scope, clock: &Clock) {
        if order.acquires && scope as u8 <= order.scope as u8 {
            self.learn(thread, clock);
        } else {
            let pending = &mut self.fences(thread).pending[scope as usize];
            *pending = pending.join(clock);
        }
    }

    /// Makes an atomic access. It acquires before it is checked, since a plain store
    /// to the word can come before the release that it reads.
    pub(crate) fn atomic(
        &mut self,
        (thread, site): (u32, Site),
        (shadow, bytes): (&Shadow, Range<usize>),
        (kind, order): (AtomicKind, Order),
        access: &Deferred<'_>,
    ) -> Checked {
        let (mut chunk, offset) = (shadow.chunk(bytes.start), bytes.start);
        let (effect, me) = (access.make(), self.stamp(thread));
        if matches!(kind, AtomicKind::Load | AtomicKind::Update) {
            if let Some(sequence) = chunk.sequences.get(&offset) {
                if !sequence.begun.is(&self.launch.start.known) {
                    self.learn(thread, &sequence.begun.clone().into());
                }
                sequence
                    .offers(me)
                    .for_each(|(scope, clock)| self.offer(thread, order, scope, clock));
            }
            if kind == AtomicKind::Load
                && let Some(put) = chunk.put_of(offset, effect.seen)
                && let (Some(word), Some(witnesses)) = (put.word(), put.witnesses())
            {
                witnesses.add(me, &self.view(thread));
                self.learn(thread, &word.begun.clone().into());
                if !word.released.is(&word.begun) {
                    self.offer(thread, order, Scope::System, &word.released.clone().into());
                }
            }
        }
        let class = if kind == AtomicKind::Load {
            Class::AtomicRead(order.scope)
        } else {
            Class::AtomicWrite(order.scope)
        };
        let (origin, view) = self.act(thread, site, (Action::Atomic, class));
        shadow.access_within(&mut chunk, bytes, origin, &view)?;
        if effect.wrote {
            let fences = self.all[thread as usize].fences.as_ref();
            let mut released: Scoped =
                fences.map(|fences| fences.released.clone()).unwrap_or_default();
            if order.releases {
                let clock = self.publish(thread);
                within(order.scope).for_each(|scope| released[scope] = clock.clone());
            }
            let sequence = chunk.sequences.entry(offset).or_default();
            if kind == AtomicKind::Store {
                *sequence = Sequence::default();
            }
            if !matches!(shadow.label, Label::Shared) {
                sequence.begun = self.launch.start.known.join(&sequence.begun);
            }
            sequence.release(me, &released);
        }
        Ok(())
    }
}

impl Drop for Threads<'_> {
    fn drop(&mut self) {
        if let Some(clock) = pooled(self.all.iter().map(|one| &one.clock), Clock::join) {
            let mut learnt = self.launch.learnt.lock();
            *learnt = learnt.join(&clock);
        }
    }
}
