//! Puts, gets, signals, counters and flushes: rules 1 to 5 of the contract.

use std::sync::Arc;

use warpwire_simt::event::{Payload, Transfer};
use warpwire_simt::observer::Site;
use warpwire_simt::{Scope, Sharers};

use super::Block;
use crate::access::{Access, Action, Class, Ending, Witnesses, Word};
use crate::clock::{Clock, View};
use crate::finding::{Checked, Pair};
use crate::known::{Join, Known, Plane};
use crate::shadow::Shadow;
use crate::signal::{Add, Signal};
use crate::wait::Wait;

/// Reports two accesses to the signal at `offset`.
fn race_on_signal(
    (shadow, offset): (&Shadow, usize),
    accesses: [&Access; 2],
    view: &View<'_>,
) -> Checked {
    let pair = Pair {
        accesses: accesses.map(Access::clone),
        label: shadow.label.clone(),
        bytes: offset..offset + 1,
    };
    Err(pair.race(view))
}

impl Block<'_> {
    pub(super) fn arrival_plane(&self, context: u32, peer: u32) -> Plane {
        Plane::Arrived {
            devcomm: self.memory.launch.kernel.devcomm.id,
            context: context as u16,
            peer: peer as u16,
        }
    }

    fn flush_plane(&self, context: u32) -> Plane {
        Plane::Flushed { devcomm: self.memory.launch.kernel.devcomm.id, context: context as u16 }
    }

    pub(super) fn use_queue(
        &mut self,
        (thread, site): (u32, Site),
        context: u32,
        sharers: Sharers,
    ) -> Checked {
        let class = match sharers {
            Sharers { alone: true, .. } => Class::Write,
            Sharers { in_block, .. } => {
                Class::AtomicWrite(if in_block { Scope::Block } else { Scope::Gpu })
            }
        };
        let kernel = self.memory.launch.kernel;
        let (origin, view) = self.threads.act(thread, site, (Action::Queue { context }, class));
        let at = kernel.devcomm.queue(context);
        kernel.devcomm.parts[kernel.rank].access(at..at + 1, origin, &view)
    }

    pub(super) fn transfer(
        &mut self,
        by @ (leader, site): (u32, Site),
        transfer: Transfer,
    ) -> Checked {
        let Transfer { payload, context, peer, local, bytes, weak, counter, .. } = transfer;
        let sets = payload == Payload::Set;
        let (signal, value) =
            if sets { (transfer.remote, local) } else { (transfer.signal, transfer.addend) };
        self.use_queue(by, context, transfer.sharers)?;
        let (launch, adds) = (self.memory.launch, sets || (signal.table != 0 && value != 0));
        let [arrived, flushed] =
            [self.arrival_plane(context, peer), self.flush_plane(context)].map(Some);
        let witnessed = |is: bool| is.then(Arc::<Witnesses>::default);
        let (seen, ticked) =
            (witnessed((adds && weak) || payload == Payload::Word), witnessed(counter != 0));
        let arrival =
            Ending { planes: [arrived, None], witnesses: [seen.clone(), None], word: None };
        let completion =
            Ending { planes: [flushed, None], witnesses: [ticked.clone(), None], word: None };

        let (put, get) = (Action::Put { context }, Action::Get { context });
        let (here, there) = match payload {
            // Bytes that have arrived have been read.
            Payload::Put => {
                let either =
                    Ending { planes: [flushed, arrived], witnesses: [ticked, seen], word: None };
                (Some((put, Class::Read, either)), Some((put, Class::Write, arrival.clone())))
            }
            Payload::Value => (None, Some((put, Class::Write, arrival.clone()))),
            Payload::Word => {
                let word = Word {
                    value: local,
                    begun: launch.start.known.clone(),
                    released: self.threads.fenced(leader).known,
                };
                (None, Some((put, Class::Word, Ending { word: Some(word), ..arrival.clone() })))
            }
            Payload::Get => (
                Some((get, Class::Write, completion.clone())),
                Some((get, Class::Read, completion.clone())),
            ),
            Payload::Signal | Payload::Set | Payload::Atomic => (None, None),
        };
        let begun =
            |(action, class, ending)| self.threads.begun(leader, site, (action, class), ending);
        let (here, there) = (here.map(begun), there.map(begun));
        let notice = |action, ending| Access {
            origin: begun((action, Class::Word, ending)),
            lanes: self.threads.stamp(leader).lanes,
        };
        let (add, tick) = (
            adds.then(|| notice(if sets { Action::Set } else { Action::Add }, arrival)),
            (counter != 0).then(|| notice(Action::Add, completion)),
        );

        let needs_clock = adds || counter != 0 || (transfer.released && here.is_some());
        let clock = match transfer.released {
            _ if !needs_clock => Clock::default(),
            true => self.threads.publish_unfenced(leader),
            false => self.threads.publish(leader),
        };
        let view = self.threads.view(leader);
        let remote =
            there.as_ref().and_then(|_| launch.remote(transfer.remote, peer as usize, site));
        let offset = transfer.remote.offset as usize;
        // A put of some bytes onto themselves changes nothing.
        let is_idle = |shadow: &&Shadow| {
            let source =
                self.memory.locate(local, bytes, site).next().filter(|_| payload == Payload::Put);
            source.is_some_and(|(source, bytes)| {
                std::ptr::eq(source, *shadow) && bytes.start == offset
            })
        };
        if let Some(here) = &here {
            let unfenced = transfer.released && payload == Payload::Put;
            self.memory.access(
                local,
                bytes,
                here,
                &if unfenced { View { clock: &clock, near: None, ..view } } else { view },
            )?;
        }
        if let (Some(there), Some(shadow)) = (&there, remote.filter(|shadow| !is_idle(shadow))) {
            shadow.access(offset..offset + bytes as usize, there, &view)?;
        }
        if let (Some(access), Some(shadow)) = (add, launch.remote(signal, peer as usize, site)) {
            let covered =
                clock.known.projected(launch.stream.host, arrived.filter(|_| !weak).into_iter());
            add_to(
                (shadow, signal.offset as usize),
                access,
                value,
                clock.known.join(&covered),
                &view,
            )?;
        }
        if let Some(access) = tick
            && let Some(counter) = launch.signal(counter, site)
        {
            add_to(counter, access, 1, clock.known, &view)?;
        }
        Ok(())
    }

    pub(super) fn begin_flush(&mut self, leader: u32, context: u32) -> u64 {
        let (issued, plane) = (self.threads.publish(leader), self.flush_plane(context));
        self.tickets += 1;
        let flushed = issued.known.projected(self.memory.launch.stream.host, [plane].into_iter());
        self.flushes.insert(self.tickets, flushed.into());
        self.tickets
    }

    pub(super) fn end_flush(&mut self, leader: u32, ticket: u64) {
        self.flushes.remove(&ticket).inspect(|flushed| self.threads.learn(leader, flushed));
    }

    pub(super) fn reach(
        &mut self,
        (thread, site): (u32, Site),
        signal: u64,
        least: u64,
        exact: bool,
    ) -> Checked {
        let Some((shadow, offset)) = self.memory.launch.signal(signal, site) else { return Ok(()) };
        let wait =
            Wait::new(self.threads.access(thread, site, (Action::Wait, Class::Read)), least, exact);
        let news =
            shadow.with_signal(offset, |signal| signal.reach(wait, &self.threads.view(thread)))?;
        self.threads.learn(thread, &news);
        Ok(())
    }

    pub(super) fn reset(&mut self, (thread, site): (u32, Site), signal: u64) -> Checked {
        let Some(place @ (shadow, offset)) = self.memory.launch.signal(signal, site) else {
            return Ok(());
        };
        let reset = self.threads.access(thread, site, (Action::Reset, Class::Write));
        let view = self.threads.view(thread);
        shadow.with_signal(offset, |signal| {
            signal
                .in_flight(&view)
                .map_or(Ok(()), |add| race_on_signal(place, [add, &reset], &view))?;
            *signal = Signal::after_reset(reset);
            Ok(())
        })
    }
}

fn add_to(
    place @ (shadow, offset): (&Shadow, usize),
    access: Access,
    value: u64,
    carried: Known,
    view: &View<'_>,
) -> Checked {
    shadow.with_signal(offset, |signal| {
        let unordered = signal.reset.as_ref().filter(|reset| !reset.is_over(view));
        unordered.map_or(Ok(()), |reset| race_on_signal(place, [reset, &access], view))?;
        let sets = access.origin.action == Action::Set;
        let rival = if sets { signal.in_flight(&carried) } else { signal.set_in_flight(&carried) };
        rival.map_or(Ok(()), |rival| race_on_signal(place, [rival, &access], view))?;
        let add = Add { access, value, carried };
        if sets {
            signal.set(add);
            return Ok(());
        }
        signal.add(add)
    })
}
