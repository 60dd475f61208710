//! Turns descriptors into work. Kernels check their own arguments, but a stray store or a broken
//! promise can put anything in a ring, so nothing in it is trusted.

use std::sync::Arc;

use warpwire_abi::ring::STAGING_UNIT;
use warpwire_abi::{Addition, BadDescriptor, Descriptor, Local, OWN_DEVCOMM, Place, Transfer};

use super::ContextSpec;
use crate::transport::{Motion, Work};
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
    /// The regions that it touches. They are few, and this saves a lock for each descriptor.
    pub(super) regions: Vec<(u32, Arc<Region>)>,
    pub(super) ticks: Vec<u32>,
    /// The position after the last staging that it frees.
    pub(super) frees: Option<u32>,
    pub(super) bytes: u64,
}

impl Draft {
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
        let staging = |unit: u32| match bytes as usize <= spec.geometry.piece_bytes() {
            true => Ok(spec.address + spec.geometry.staging(unit) as u64),
            false => Err(Refusal::Size(bytes)),
        };
        let motion = match transfer {
            Transfer::None | Transfer::Release(_) => Motion::None,
            Transfer::Value(_) if bytes > 8 => return Err(Refusal::Size(bytes)),
            Transfer::Value(value) => Motion::Value(value),
            // Where there is an inbox, the CPU cannot read a window.
            Transfer::Put(Local::Window(from)) if spec.staged => {
                return Err(Refusal::Window(from.window));
            }
            Transfer::Put(Local::Window(from)) => Motion::Write(self.locate(windows, from, bytes)?),
            Transfer::Put(Local::Staging(unit)) => Motion::Write(staging(unit)?),
            Transfer::Get(Local::Window(to)) => {
                Motion::ReadToWindow(self.locate(windows, to, bytes)?)
            }
            Transfer::Get(Local::Staging(unit)) => Motion::ReadToStaging(staging(unit)?),
        };
        if motion != Motion::None {
            // Windows are symmetric, so what fits ours fits the peer's.
            self.locate(windows, remote, bytes)?;
        }
        let add = match signal {
            None => None,
            Some(_) if matches!(transfer, Transfer::Get(_)) => return Err(Refusal::SignalOnGet),
            Some(add) => {
                let window =
                    if add.at.window == OWN_DEVCOMM { spec.devcomm } else { add.at.window };
                let at = Place { window, ..add.at };
                self.region(windows, window)?
                    .locate_word(at.offset)
                    .ok_or(Refusal::Range { at, bytes: 8 })?;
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
        if let Transfer::Put(Local::Staging(unit)) | Transfer::Release(unit) = transfer {
            self.frees = Some(unit.wrapping_add(bytes.div_ceil(STAGING_UNIT.into()) as u32));
        }
        self.push(Work {
            peer,
            motion,
            remote,
            bytes: if motion == Motion::None { 0 } else { bytes },
            add,
        });
        Ok(())
    }

    /// A signal that carries no data joins the one before it, if that is the same word.
    #[inline(always)]
    fn push(&mut self, work: Work) {
        if work.motion == Motion::None {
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
    fn region(&mut self, windows: &Windows, id: u32) -> Result<&Region, Refusal> {
        let index = match self.regions.iter().position(|(known, _)| *known == id) {
            Some(index) => index,
            None => {
                self.regions.push((id, windows.get(id).ok_or(Refusal::Window(id))?));
                self.regions.len() - 1
            }
        };
        Ok(&self.regions[index].1)
    }
}
