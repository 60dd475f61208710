//! Sizing and setting up the memory of the collectives.

use std::time::Duration;

use warpwire_bootstrap::ensure;
use warpwire_device::{LowLatencySlot, Vec16};
use warpwire_kernels::collectives::{
    self as kernels, BlockState, MailShape, SLOTS, THREADS, VECTOR_BYTES,
};
use warpwire_runtime::layer;
use warpwire_runtime::stream::Sequence;
use warpwire_runtime::window::deferred::DeferredWindow;

use super::geometry::{Defaults, Geometry, LINE, Room, whole_lines};
use super::growth::{GROWTH, Growth, Interrupt, narrow_bytes};
use super::hosts::Hosts;
use super::links::Links;
use super::model::Model;
use super::{Algorithm, Collectives};
use crate::bind::bind_fields;
use crate::placement::Placement;
use crate::{Arg, Buffer, Communicator, DeviceKind, Holds, Requirements, Result, Window};

/// The block size on the emulator, where more threads would only cost time.
const EMULATED_THREADS: usize = 64;

/// Sets the options of a [`Collectives`], much as `ncclConfig_t` and NCCL's variables do.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct CollectivesBuilder {
    sms: Option<usize>,
    staging_bytes: Option<usize>,
    algorithm: Option<Algorithm>,
    requirements: Requirements,
    pub(super) grows: Option<Interrupt>,
    pub(super) links: Option<Links>,
}

#[derive(Clone)]
pub(super) struct Workspace {
    slots: Window<LowLatencySlot>,
    block_slots: usize,
    pub(super) staging: Window<u8>,
    hosts: Hosts,
    pub(super) states: Buffer<u64>,
    pub(super) splits: Buffer<u64>,
}

pub(super) struct Mail {
    boxes: Window<u8>,
    shape: MailShape,
}

pub(super) struct Channels {
    slots: Window<u8>,
    wide_slots: Window<u8>,
    /// What allocates `wide_slots`, if there are any.
    pub(super) deferred: Option<DeferredWindow>,
    labels: Window<u64>,
    pub(super) fifos: usize,
    pub(super) piece_bytes: usize,
    wide_bytes: usize,
    states: Buffer<u64>,
}

impl CollectivesBuilder {
    /// Sets the most SMs that a collective uses, like `maxCTAs` in `ncclConfig_t`. The default is 32, or 16 with a
    /// network. A collective never uses more than the smallest share of a GPU that any rank has, nor more than
    /// would make it faster.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// Sets the size of the staging, the device memory through which data passes. Half of it is for sends and
    /// receives. The default is 64 MiB, or 128 with a network. At least 1 KiB for each rank is taken.
    pub fn staging_bytes(self, staging_bytes: usize) -> Self {
        Self { staging_bytes: Some(staging_bytes), ..self }
    }

    /// Uses `algorithm` for every call that it can serve, rather than the fastest, much like `NCCL_ALGO` and
    /// `NCCL_PROTO`. The results are the same. The default is `WARPWIRE_ALGORITHM`.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// Sets how long each wait in a kernel may take. The default is the communicator's timeout.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { requirements: self.requirements.timeout(timeout), ..self }
    }

    /// Allocates the staging and returns the [`Collectives`]. Every rank must call it. NCCL does this as part of
    /// `ncclCommInitRankConfig`.
    ///
    /// # Errors
    /// - `Invalid` if `sms` is 0, `staging_bytes` is over 4 GiB, or rank 0's file of link figures is wrong.
    /// - `Mismatch` if the ranks set different options.
    /// - Those of [`Communicator::devcomm`] and [`Communicator::window`], such as `System` if memory runs out,
    ///   `Timeout` if a rank does not call, and `PeerFailed` if the call fails on another rank.
    pub fn build(self, comm: &Communicator) -> Result<Collectives> {
        let model = self.agree(comm)?;
        let (geometry, ranks) = (&model.geometry, comm.size());
        let Geometry { sms: blocks, rows, for_each_rank, .. } = *geometry;
        let fifos = 1 << rows.min(8).ilog2();
        let (wide_bytes, all_slots) =
            (whole_lines(for_each_rank / (SLOTS * fifos)), ranks * fifos * SLOTS);
        let deferred = match self.grows.is_some() && narrow_bytes(wide_bytes) < wide_bytes {
            true => DeferredWindow::new(comm, "long messages", all_slots * wide_bytes)?,
            false => None,
        };
        let fifo_piece_bytes =
            if deferred.is_some() { narrow_bytes(wide_bytes) } else { wide_bytes };
        let shape = MailShape { first_signal: (ranks * (2 * fifos + 1)) as u32, ..geometry.mail };
        let signals = shape.first_signal as usize + geometry.rails * shape.messages as usize;
        let devcomm = comm.devcomm(self.requirements.barriers(blocks).signals(signals))?;
        layer::explain_mismatches(&devcomm, super::call::explain_disagreement);

        let places = ranks * (1 + (geometry.flagged_bytes / VECTOR_BYTES).max(1));
        let block_slots = LowLatencySlot::needed::<Vec16>(places).next_multiple_of(LINE / 8);
        let staging_bytes = match self.grows {
            Some(_) => {
                2 * geometry.flat_bank_bytes(whole_lines(for_each_rank / (4 * rows.max(GROWTH))))
            }
            None => geometry.staging_bytes(),
        };
        let sizes = [
            staging_bytes,
            all_slots * fifo_piece_bytes,
            blocks * block_slots * size_of::<LowLatencySlot>(),
            (ranks * SLOTS * size_of::<[u64; 2]>()).next_multiple_of(LINE),
            geometry.rails * shape.row_bytes(),
        ];
        let window = comm.window::<u8>("collectives", sizes.iter().sum())?;
        let part = |index: usize| {
            let start: usize = sizes[..index].iter().sum();
            window.slice(start..start + sizes[index])
        };
        let states = comm.buffer::<BlockState>(blocks.max(kernels::BATCH * fifos));
        let own = states.and_then(|states| {
            let begin_times =
                layer::is_inspected(comm).then(|| comm.buffer(1 + 2 * ranks)).transpose()?;
            Ok((
                states.cast()?,
                comm.buffer(2 * (ranks + 1))?,
                geometry.placement.tables(comm)?,
                begin_times,
            ))
        });
        let (states, splits, hosts, begin_times) =
            layer::begin(comm, "Collectives::new").all_ok(own)?;
        // SAFETY: `Channels::passage` makes the two calls, and a sender's kernel waits for the receiver's.
        let wide_slots = deferred.as_ref().map(|one| unsafe { one.window() }.clone());
        let channels = Channels {
            slots: part(1)?,
            wide_slots: wide_slots.map_or_else(|| window.slice(..0), Ok)?,
            deferred,
            wide_bytes,
            labels: part(3)?.cast()?,
            fifos,
            piece_bytes: fifo_piece_bytes,
            states: states.clone(),
        };
        let (staging, slots) = (part(0)?, part(2)?.cast()?);
        let workspace = Workspace { slots, block_slots, staging, hosts, states, splits };
        let mail = geometry.networked.then_some(Mail { boxes: part(4)?, shape });
        comm.load_kernels(&["warpwire_kernels::collectives"])?;
        let new = || Sequence::new(comm);
        let (sequence, directions) = (new(), (0..ranks).map(|_| [new(), new()]).collect());
        Ok(Collectives {
            devcomm,
            model,
            choices: Default::default(),
            workspace,
            mail,
            growth: self.grows.map(Growth::new),
            channels,
            sequence,
            directions,
            begin_times,
        })
    }

    /// Collective: compares the options, and returns the model that all ranks plan by.
    fn agree(&self, comm: &Communicator) -> Result<Model> {
        let networked = layer::has_network(comm);
        let defaults = Defaults::of(networked);
        let staging_bytes = self.staging_bytes.unwrap_or(defaults.staging_bytes);
        let wanted = layer::algorithm(comm).map(|setting| self.algorithm.or(setting));
        let mut call = layer::begin(comm, "Collectives::new");
        call.expect("staging_bytes", staging_bytes).expect("growth", self.grows.is_some());
        call.expect("sms", self.sms.map_or("none".into(), |sms| sms.to_string()));
        let algorithm = *wanted.as_ref().unwrap_or(&None);
        call.expect("algorithm", algorithm.map_or("none".into(), |one| format!("{one:?}")));
        let offer = wanted.and_then(|_| {
            let links = (comm.rank() == 0).then(|| self.links.map_or_else(|| Links::of(comm), Ok));
            Ok((self.offer(comm, &defaults)?, layer::first_direct_rank(comm), links.transpose()?))
        });
        let offers = call.gather(offer)?;
        let room = Room {
            networked,
            threads: if comm.device() == DeviceKind::Cpu { EMULATED_THREADS } else { THREADS },
            // Block b talks to block b, so all ranks use as many as the smallest share allows.
            sms: offers.iter().map(|offer| offer.0).fold(usize::MAX, usize::min),
            sms_are_set: self.sms.is_some(),
            staging_bytes,
            grows: self.grows.is_some(),
        };
        let geometry = Geometry::new(Placement::new(offers.iter().map(|offer| offer.1)), &room);
        Ok(Model {
            geometry,
            links: offers[0].2.expect("rank 0 gives its figures"),
            wanted: algorithm,
        })
    }

    /// Checks the options, and says how many blocks this rank can run.
    fn offer(&self, comm: &Communicator, defaults: &Defaults) -> Result<usize> {
        ensure!(self.sms != Some(0), "collectives need at least one SM");
        if let Some(bytes) = self.staging_bytes {
            ensure!(bytes <= 1 << 32, "staging_bytes is {bytes}; it can be up to 4 GiB");
        }
        Ok(comm.sms().min(self.sms.unwrap_or(defaults.sms)))
    }
}

bind_fields!(Workspace { slots, staging, hosts, states, splits, block_slots });

// SAFETY: `Mail` is `repr(C)`, its window is bound with `holds`, and its shape has no address.
unsafe impl Arg<kernels::Mail> for &Mail {
    unsafe fn bind(self, holds: &mut Holds) -> kernels::Mail {
        // SAFETY: the caller uses the result only as a parameter of the call that `holds` belongs to.
        kernels::Mail { boxes: unsafe { self.boxes.bind(holds) }, shape: self.shape }
    }
}

bind_fields!(Channels { slots, wide_slots, labels, states, fifos, piece_bytes, wide_bytes });
