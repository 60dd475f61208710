//! Suspend and resume: freeing windows' physical memory, and mapping new memory at the same addresses.

pub(crate) mod settle;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use warpwire_bootstrap::{OrCannot, Result, ensure};

use self::settle::{patience, settle};
use crate::collective::CollectiveCall;
use crate::communicator::Communicator;
use crate::devcomm::Block;
use crate::memory::{Location, host};
use crate::window::Window;
use crate::window::{Offloaded, Registration, Suspendable};

/// Windows to suspend or resume together, where `ncclCommSuspend` takes a whole communicator. They can have any
/// element types, and belong to several ranks of this process, so that one thread can act for all of those.
///
/// A slice stands for its whole window. The set keeps its windows alive.
#[derive(Clone, Default)]
#[must_use]
pub struct WindowSet {
    members: Vec<Member>,
}

/// One rank's part of a set.
#[derive(Clone)]
struct Member {
    comm: Communicator,
    named: Chosen<Registration>,
    /// Whether its other windows are in the set too, and its devcomms.
    rest: bool,
    devcomms: bool,
}

/// Keyed by the windows' numbers, which gives the same order on every rank.
type Chosen<T = dyn Suspendable> = BTreeMap<u64, (Arc<T>, Contents)>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Contents {
    Kept,
    Discarded,
}

impl<T: bytemuck::Pod> Window<T> {
    /// Collective: frees this whole window's device memory, and keeps its contents on the host, like
    /// `ncclCommSuspend` for one window.
    ///
    /// # Errors
    /// Fails as [`WindowSet::suspend`] does.
    pub fn suspend(&self) -> Result<()> {
        WindowSet::new().keep(self).suspend()
    }

    /// Collective: restores this whole window's memory at the same addresses, like `ncclCommResume` for one window.
    ///
    /// # Errors
    /// Fails as [`WindowSet::resume`] does.
    pub fn resume(&self) -> Result<()> {
        WindowSet::new().keep(self).resume()
    }

    /// Collective: drops the window on all ranks together, like `nvshmem_free`. NCCL's `ncclCommWindowDeregister` is
    /// not collective. If no clone, launch or graph holds it any longer, its memory is free when this returns, or
    /// across a network soon after.
    ///
    /// For a window of the caller's own memory, it first waits as [`WindowSet::suspend`] does, so that nothing
    /// enqueued so far can write that memory later.
    ///
    /// # Errors
    /// `Mismatch` if the ranks close different windows, `Timeout` if that wait takes over half the communicator's
    /// timeout, and the other [errors of a collective call](Communicator#errors).
    pub fn close(self) -> Result<()> {
        let (comm, registration) = (self.comm.clone(), &self.registration);
        let which = registration.describe();
        let meet = || comm.0.control.begin("close").expect("window", &which).all_ok(Ok(()));
        if registration.borrowed {
            meet()?;
            settle(&comm, "close", &[&**registration])?;
        }
        drop(self);
        meet()
    }
}

impl WindowSet {
    /// Returns an empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a window whose contents are kept in host memory while it is suspended.
    pub fn keep<T>(self, window: &Window<T>) -> Self {
        self.with(window, Contents::Kept)
    }

    /// Adds a window whose contents are discarded. Suspending frees its host segments too, and it comes back zeroed.
    pub fn discard<T>(self, window: &Window<T>) -> Self {
        self.with(window, Contents::Discarded)
    }

    /// Adds all other windows of `comm`, such as those inside a `Moe`, and keeps their contents. It skips windows of
    /// the caller's memory, those that some rank has dropped, and those that are already suspended, or for a resume
    /// already resumed.
    pub fn keep_all(mut self, comm: &Communicator) -> Self {
        self.member(comm).rest = true;
        self
    }

    /// Adds all devcomms of `comm`, such as those inside a `Collectives`, and keeps their signals, counters and barriers.
    /// It skips devcomms as [`keep_all`](Self::keep_all) skips windows.
    ///
    /// A launch on a suspended devcomm is refused. But nothing can check a replay of your own CUDA graph, or a kernel
    /// that you launch yourself with an exported handle. Those then end in an illegal address.
    pub fn keep_devcomms(mut self, comm: &Communicator) -> Self {
        self.member(comm).devcomms = true;
        self
    }

    fn with<T>(mut self, window: &Window<T>, contents: Contents) -> Self {
        let registration = window.registration.clone();
        self.member(&window.comm).named.insert(registration.number, (registration, contents));
        self
    }

    fn member(&mut self, comm: &Communicator) -> &mut Member {
        let found = self.members.iter().position(|member| Arc::ptr_eq(&member.comm.0, &comm.0));
        let index = found.unwrap_or_else(|| {
            self.members.push(Member {
                comm: comm.clone(),
                named: Chosen::new(),
                rest: false,
                devcomms: false,
            });
            self.members.len() - 1
        });
        &mut self.members[index]
    }

    /// Collective: frees the windows' device memory, like `ncclCommSuspend`. Their addresses stay reserved, and any
    /// use of them is an error until they are resumed.
    ///
    /// It first waits until the work enqueued on them is over and its puts have landed. On a GPU that means all of
    /// this process's work. If that fails, or there is no room for the contents, no rank suspends anything.
    ///
    /// # Errors
    /// - `Invalid` if a window is already suspended or is the caller's memory, or during a graph capture.
    /// - `Mismatch` if the ranks name different windows, or differ in which they discard.
    /// - `Timeout` if the wait takes over half the communicator's timeout.
    /// - `System` if the host has no room for the contents.
    /// - The other [errors of a collective call](Communicator#errors).
    pub fn suspend(&self) -> Result<()> {
        self.on_each(Member::suspend)
    }

    /// Collective: maps memory at the windows' old addresses and restores the contents that were kept, like
    /// `ncclCommResume`. Launches and graphs then work as before.
    ///
    /// # Errors
    /// - `Invalid` if a window is not suspended, or during a graph capture.
    /// - `Mismatch` if the ranks name different windows.
    /// - `System` if this rank lacks the memory. If any rank does, all the windows stay suspended, and the call can
    ///   be tried again.
    /// - The other [errors of a collective call](Communicator#errors).
    pub fn resume(&self) -> Result<()> {
        self.on_each(Member::resume)
    }

    /// The ranks wait for each other, so each needs a thread.
    fn on_each(&self, action: fn(&Member) -> Result<()>) -> Result<()> {
        let Some((first, others)) = self.members.split_first() else { return Ok(()) };
        let outcomes = std::thread::scope(|scope| {
            let spawn = |member| {
                let thread = std::thread::Builder::new().name("warpwire-windows".into());
                thread.spawn_scoped(scope, move || action(member)).cannot("start a rank's thread")
            };
            let threads: Vec<_> = others.iter().map(spawn).collect();
            let mut outcomes = vec![action(first)];
            outcomes.extend(threads.into_iter().map(|thread| {
                thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            }));
            outcomes
        });
        let errors = outcomes.into_iter().filter_map(Result::err);
        errors
            .min_by_key(|error| error.kind() == warpwire_bootstrap::ErrorKind::PeerFailed)
            .map_or(Ok(()), Err)
    }
}

impl Member {
    /// Collective: agrees on the windows to act on. All are suspended now if `suspended` is set, and otherwise none
    /// is.
    fn agree(&self, what: &'static str, suspended: bool) -> Result<Chosen> {
        let rank = &self.comm.0;
        let windows =
            Registration::all_of(rank).into_iter().filter(|one| self.rest && !one.borrowed);
        let devcomms = Block::all_of(rank).into_iter().filter(|_| self.devcomms);
        let mut rest: Vec<Arc<dyn Suspendable>> =
            windows.map(|one| one as _).chain(devcomms.map(|one| one as _)).collect();
        rest.retain(|one| one.residency().is_suspended() == suspended);
        rest.sort_by_key(|one| one.number());
        let check = || {
            rank.refuse_capture()?;
            for (window, _) in self.named.values() {
                let (name, not) = (&window.name, if suspended { "not" } else { "already" });
                ensure!(!window.borrowed, "window {name:?} is the caller's memory, which stays");
                ensure!(
                    window.residency.is_suspended() == suspended,
                    "window {name:?} is {not} suspended"
                );
            }
            Ok(rest.iter().map(|window| window.number()).collect::<Vec<_>>())
        };
        let named = self.named.values().map(|(window, contents)| match contents {
            Contents::Discarded if !suspended => format!("{} to discard", window.describe()),
            _ => window.describe(),
        });
        let named: Vec<_> = named
            .chain(self.rest.then(|| "all others".to_owned()))
            .chain(self.devcomms.then(|| "the devcomms".to_owned()))
            .collect();
        let lists = rank.control.begin(what).expect("windows", named.join(", ")).gather(check())?;

        let mut chosen: Chosen = self
            .named
            .iter()
            .map(|(&number, (window, contents))| (number, (window.clone() as _, *contents)))
            .collect();
        for window in rest {
            if lists.iter().all(|list| list.binary_search(&window.number()).is_ok()) {
                chosen.entry(window.number()).or_insert((window, Contents::Kept));
            }
        }
        Ok(chosen)
    }

    /// Returns whether all ranks know that a step failed. After a timeout the others may have gone on instead, so the
    /// windows have to stay mapped, and keep refusing new work.
    fn is_unanimous(&self) -> bool {
        self.comm.0.control.link.check().is_ok()
    }

    fn suspend(&self) -> Result<()> {
        let (comm, chosen) = (&self.comm, self.agree("suspend", false)?);
        let windows: Vec<_> = chosen.values().map(|(window, _)| &**window).collect();
        windows.iter().for_each(|window| window.residency().bar());
        let offloads = settle(comm, "suspend", &windows).and_then(|()| {
            let each = chosen.values().map(|(window, contents)| window.offload(*contents));
            let offloads: Result<Vec<_>> = each.collect();
            comm.0.control.begin("suspend").all_ok(offloads)
        });
        let offloads = offloads.inspect_err(|_| {
            for window in windows.iter().filter(|_| self.is_unanimous()) {
                let _ = window.residency().set_flag(false);
                window.residency().admit();
            }
        })?;
        for (window, offloaded) in windows.iter().zip(offloads) {
            *window.offloaded().lock() = Some(offloaded);
        }
        let vacated = windows.iter().try_for_each(|window| window.vacate(comm));
        comm.0.control.begin("suspend").all_ok(vacated)
    }

    fn resume(&self) -> Result<()> {
        let (comm, chosen) = (&self.comm, self.agree("resume", true)?);
        let windows = || chosen.values().map(|(window, _)| window);
        let mut call = comm.0.control.begin("resume");
        let restored = windows().try_for_each(|window| window.restore(comm, &mut call));
        let restored = restored.and_then(|()| {
            call.all_ok(windows().try_for_each(|window| window.residency().set_flag(false)))
        });
        if restored.is_err() {
            // Errors are ignored here, since the next attempt repeats these steps.
            for window in windows().filter(|_| self.is_unanimous()) {
                let _ = window.residency().set_flag(true).and_then(|()| window.vacate(comm));
            }
            // Every rank's memory is free again when this returns.
            let _ = call.all_ok(Ok(()));
            return restored;
        }
        for window in windows() {
            *window.offloaded().lock() = None;
            window.residency().admit();
        }
        Ok(())
    }
}

impl dyn Suspendable {
    /// Copies the contents to the host, if they are kept. The window refuses new work, and `settle` has returned.
    fn offload(&self, contents: Contents) -> Result<Offloaded> {
        self.residency().set_flag(true)?;
        if contents == Contents::Discarded {
            return Ok(Offloaded {
                locations: &[Location::Device, Location::Host],
                copies: Vec::new(),
            });
        }
        let (own, mapping) = (&self.memory().own, self.memory().mapping());
        let parts = (mapping.parts().enumerate()).filter(|&(index, (_, part))| {
            part.location == Location::Device && mapping.is_mapped(index)
        });
        let copies = parts.map(|(_, (address, part))| {
            let copy = host::committed(part.bytes)?;
            // SAFETY: the part is mapped, and the copy is as long.
            unsafe { own.copy_now(copy.address, address, part.bytes) }?;
            Ok((copy, address, part.bytes))
        });
        Ok(Offloaded { locations: &[Location::Device], copies: copies.collect::<Result<_>>()? })
    }

    fn vacate(&self, comm: &Communicator) -> Result<()> {
        let Some(Offloaded { locations, .. }) = *self.offloaded().lock() else { return Ok(()) };
        self.withdraw();
        // SAFETY: `offloaded` is set only after all ranks have stopped using the window, and is cleared before any
        // uses it again.
        unsafe { self.memory().vacate(locations, patience(comm)) }
    }

    /// Collective: maps new memory, copies the kept contents back, and registers the window with the network again.
    fn restore(&self, comm: &Communicator, call: &mut CollectiveCall<'_>) -> Result<()> {
        call.all_ok(self.vacate(comm))?;
        self.memory().refill(&comm.0, call)?;
        let (own, offloaded) = (&self.memory().own, self.offloaded().lock());
        let mut copies = offloaded.iter().flat_map(|offloaded| &offloaded.copies);
        // SAFETY: each copy's part is mapped again.
        call.all_ok(copies.try_for_each(|(copy, address, bytes)| unsafe {
            own.copy_now(*address, copy.address, *bytes)
        }))?;
        self.expose(&comm.0, call)
    }
}

impl fmt::Debug for WindowSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.members.iter().map(|member| {
            let named = member.named.values().map(|(window, contents)| (&window.name, contents));
            (&member.comm, named.collect::<Vec<_>>(), member.rest)
        });
        f.debug_list().entries(entries).finish()
    }
}
