//! Turns descriptors into work. Kernels check their own arguments, but a stray store or a broken
//! promise can put anything in a ring, so nothing in it is trusted.

use std::sync::Arc;

use warpwire_abi::ring::STAGING_UNIT;
use warpwire_abi::{Addition, BadDescriptor, Descriptor, Local, OWN_DEVCOMM, Place, Transfer};

use super::ContextSpec;
use crate::transport::{Opcode, Work};
use crate::windows::Bounds;
use crate::{Region, Windows};

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("its form is unknown ({0:?})")]
    Form(BadDescriptor),
    #[error("there is no rank {0}")]
    Peer(u32),
    #[error("there is no window {0}")]
    Window(u32),
    #[error("{bytes} bytes at offset {} lie outside window {}", at.offset, at.window)]
    Range { at: Place, bytes: u64 },
    #[error("{0} bytes are too many for its kind")]
    Size(u64),
    #[error("a get cannot carry a signal")]
    SignalOnGet,
    #[error("there is no counter {0}")]
    Counter(u32),
}

/// A batch being put together.
#[derive(Default)]
pub(super) struct Draft {
    pub(super) work: Vec<Work>,
    /// The regions that it and earlier batches touch. Remembering them saves a lock and a hash.
    pub(super) regions: Vec<Known>,
    pub(super) ticks: Vec<u32>,
    pub(super) bytes: u64,
    /// The position after the last staging that this or an earlier batch frees.
    freed: u32,
    /// Whether this batch does.
    frees: bool,
    /// A get has staging that it has not released.
    getting: bool,
}

pub(super) struct Known {
    id: u32,
    bounds: Bounds,
    region: Arc<Region>,
}

impl Draft {
    pub(super) fn new(freed: u32) -> Self {
        Self { freed, ..Self::default() }
    }

    /// The position up to which the batch frees staging, if it frees any. `wrapped` says that its
    /// slots pass 2^32, whose carry skips a unit; those would add up if nothing were staged for long.
    pub(super) fn take_frees(&mut self, wrapped: bool) -> Option<u32> {
        let (frees, skips) = (std::mem::take(&mut self.frees), wrapped && !self.getting);
        self.freed = self.freed.wrapping_add(u32::from(skips && !frees));
        (frees || skips).then_some(self.freed)
    }

    /// The caller keeps them until the batches so far have completed.
    pub(super) fn forget_regions(&mut self) -> impl Iterator<Item = Arc<dyn Send + Sync>> {
        self.regions.drain(..).map(|known| known.region as _)
    }

    #[inline(always)]
    pub(super) fn add(
        &mut self,
        descriptor: Descriptor,
        spec: &ContextSpec,
        windows: &Windows,
    ) -> Result<(), Refusal> {
        let Descriptor { peer, transfer, remote, bytes, signal, counter, .. } = descriptor;
        if peer >= spec.ranks {
            return Err(Refusal::Peer(peer));
        }
        let named = |at: Place| Place {
            window: if at.window == OWN_DEVCOMM { spec.devcomm } else { at.window },
            ..at
        };
        let remote = named(remote);
        let staging = |unit: u32| match bytes as usize <= spec.geometry.piece_bytes() {
            true => Ok(spec.address + spec.geometry.staging(unit) as u64),
            false => Err(Refusal::Size(bytes)),
        };
        let opcode = match transfer {
            Transfer::None | Transfer::Release(_) => Opcode::None,
            Transfer::Value(_) if bytes > 8 => return Err(Refusal::Size(bytes)),
            Transfer::Value(value) => Opcode::Value(value),
            Transfer::Put(Local::Window(from)) if spec.staged => {
                return Err(Refusal::Window(from.window));
            }
            Transfer::Put(Local::Window(from)) => Opcode::Write(self.locate(windows, from, bytes)?),
            Transfer::Inline(_) if bytes > spec.geometry.inline_bytes() as u64 => {
                return Err(Refusal::Size(bytes));
            }
            Transfer::Put(Local::Staging(unit)) | Transfer::Inline(unit) => {
                Opcode::Write(staging(unit)?)
            }
            Transfer::Get(Local::Window(to)) => {
                Opcode::ReadToWindow(self.locate(windows, to, bytes)?)
            }
            Transfer::Get(Local::Staging(unit)) => Opcode::ReadToStaging(staging(unit)?),
            Transfer::Atomic(_) if bytes != 8 || !remote.offset.is_multiple_of(8) => {
                return Err(Refusal::Range { at: remote, bytes });
            }
            Transfer::Atomic(unit) => Opcode::Atomic(staging(unit)?),
        };
        if opcode != Opcode::None {
            self.check_on(peer, windows, remote, bytes)?;
        }
        let add = match signal {
            None => None,
            Some(_) if opcode.fetches() => return Err(Refusal::SignalOnGet),
            Some(add) => {
                let at = named(add.at);
                self.check_on(peer, windows, at, 8)?;
                if !at.offset.is_multiple_of(8) {
                    return Err(Refusal::Range { at, bytes: 8 });
                }
                Some(Addition { at, ..add })
            }
        };
        match counter {
            Some(counter) if spec.staged || counter >= spec.counters => {
                return Err(Refusal::Counter(counter));
            }
            Some(counter) => self.ticks.push(counter),
            None => {}
        }
        match transfer {
            Transfer::Put(Local::Staging(unit))
            | Transfer::Inline(unit)
            | Transfer::Release(unit) => {
                self.freed = unit.wrapping_add(bytes.div_ceil(STAGING_UNIT.into()) as u32);
                (self.frees, self.getting) = (true, false);
            }
            Transfer::Get(Local::Staging(_)) | Transfer::Atomic(_) => self.getting = true,
            _ => {}
        }
        let window = match transfer {
            Transfer::Put(Local::Window(at)) | Transfer::Get(Local::Window(at)) => at.window,
            _ => Work::STAGING,
        };
        self.push(Work {
            peer,
            window,
            opcode,
            remote,
            bytes: if opcode == Opcode::None { 0 } else { bytes },
            add,
        });
        Ok(())
    }

    /// A signal that carries no data joins the one before it, if that is the same word.
    #[inline(always)]
    fn push(&mut self, work: Work) {
        if work.opcode == Opcode::None {
            let Some(add) = work.add else { return };
            if let Some(Work { peer, add: Some(before), .. }) = self.work.last_mut()
                && (*peer, before.at) == (work.peer, add.at)
            {
                (before.value, before.weak) =
                    (before.value.wrapping_add(add.value), before.weak && add.weak);
                return;
            }
        }
        self.bytes += work.bytes;
        self.work.push(work);
    }

    #[inline(always)]
    fn locate(&mut self, windows: &Windows, at: Place, bytes: u64) -> Result<u64, Refusal> {
        self.region(windows, at.window)?
            .locate(at.offset, bytes)
            .ok_or(Refusal::Range { at, bytes })
    }

    #[inline(always)]
    fn check_on(&mut self, peer: u32, all: &Windows, at: Place, bytes: u64) -> Result<(), Refusal> {
        let open = self.region(all, at.window)?.is_open_everywhere(at.offset, bytes)
            || self.is_open_on(peer, at, bytes);
        if open { Ok(()) } else { Err(Refusal::Range { at, bytes }) }
    }

    /// For the part of a window that some ranks lack.
    #[cold]
    fn is_open_on(&self, peer: u32, at: Place, bytes: u64) -> bool {
        let known = self.regions.iter().find(|known| known.id == at.window);
        known.is_some_and(|known| known.region.is_open_on(peer, at.offset, bytes))
    }

    #[inline(always)]
    fn region(&mut self, windows: &Windows, id: u32) -> Result<Bounds, Refusal> {
        match self.regions.iter().find(|known| known.id == id) {
            Some(known) => Ok(known.bounds),
            None => self.learn(windows, id).ok_or(Refusal::Window(id)),
        }
    }

    #[cold]
    fn learn(&mut self, windows: &Windows, id: u32) -> Option<Bounds> {
        let region = windows.get(id)?;
        let bounds = region.bounds;
        self.regions.push(Known { id, bounds, region });
        Some(bounds)
    }
}
