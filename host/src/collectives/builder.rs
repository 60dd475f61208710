//! Sizing and setting up the memory of the collectives.

use std::time::Duration;

use warpwire_bootstrap::ensure;
use warpwire_device::{LowLatencySlot, Vec16};
use warpwire_kernels::collectives::{self as kernels, BlockState, SLOTS, THREADS, VECTOR_BYTES};
use warpwire_runtime::layer;
use warpwire_runtime::stream::Sequence;
use warpwire_runtime::window::deferred::DeferredWindow;

use super::growth::{GROWTH, Growth, Interrupt, narrow_bytes};
use super::{Algorithm, Collectives};
use crate::bind::bind_fields;
use crate::{Buffer, Communicator, DeviceKind, Requirements, Result, Route, Window};

/// The block size on the emulator, where more threads would only cost time.
const EMULATED_THREADS: usize = 64;
/// Staging is laid out in multiples of this.
pub(super) const LINE: usize = 128;
/// How many vectors a block of the `LowLatency` kernel, `flagged`, can receive: 32 KiB of shared memory.
const FLAGGED_VECTORS: usize = 2048;

/// What differs between direct peers and a network, whose transfers are fast only when large.
struct Defaults {
    blocks: usize,
    staging_bytes: usize,
    /// Unless the caller sets `sms`, fewer blocks are used so that pieces are at least this large.
    piece_bytes: usize,
}

const DIRECT: Defaults = Defaults { blocks: 32, staging_bytes: 64 << 20, piece_bytes: 4 << 10 };
const NETWORK: Defaults = Defaults { blocks: 16, staging_bytes: 128 << 20, piece_bytes: 256 << 10 };

/// Sets the options of a [`Collectives`], much as `ncclConfig_t` and NCCL's variables do.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct CollectivesBuilder {
    sms: Option<usize>,
    staging_bytes: Option<usize>,
    algorithm: Option<Algorithm>,
    requirements: Requirements,
    pub(super) grows: Option<Interrupt>,
}

/// The sizes that all ranks share.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub(super) ranks: usize,
    pub(super) networked: bool,
    pub(super) threads: usize,
    pub(super) blocks: usize,
    /// The largest piece. Each of a block's two staging banks holds two pieces for each rank.
    pub(super) piece_bytes: usize,
    /// A call uses fewer blocks rather than give each less than this to move.
    pub(super) least_piece_bytes: usize,
    /// The largest piece of the `LowLatency` kernel: a power of two, or zero if that kernel cannot be used.
    pub(super) flagged_bytes: usize,
}

#[derive(Clone)]
pub(super) struct Workspace {
    slots: Window<LowLatencySlot>,
    block_slots: usize,
    pub(super) staging: Window<u8>,
    pub(super) bank_bytes: usize,
    pub(super) states: Buffer<u64>,
    pub(super) splits: Buffer<u64>,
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
    /// network. A collective never uses more than the smallest share of a GPU that any rank has.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// Sets the size of the staging, the device memory through which data passes. Half of it is for sends and
    /// receives. The default is 64 MiB, or 128 with a network. At least 1 KiB for each rank is taken.
    pub fn staging_bytes(self, staging_bytes: usize) -> Self {
        Self { staging_bytes: Some(staging_bytes), ..self }
    }

    /// Uses `algorithm` for every call that it can serve, rather than the fastest, much like `NCCL_ALGO` and
    /// `NCCL_PROTO`. The results are the same.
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
    /// - `Invalid` if `sms` is 0, or `staging_bytes` is over 4 GiB.
    /// - `Mismatch` if the ranks set different options.
    /// - Those of [`Communicator::devcomm`] and [`Communicator::window`], such as `System` if memory runs out,
    ///   `Timeout` if a rank does not call, and `PeerFailed` if the call fails on another rank.
    pub fn build(self, comm: &Communicator) -> Result<Collectives> {
        let ranks = comm.size();
        let networked = (0..ranks).any(|peer| comm.route(peer) != Some(Route::Direct));
        let defaults = if networked { NETWORK } else { DIRECT };
        let staging_bytes = self.staging_bytes.unwrap_or(defaults.staging_bytes);
        let mut call = layer::begin(comm, "Collectives::new");
        call.expect("staging_bytes", staging_bytes).expect("growth", self.grows.is_some());
        call.expect("sms", self.sms.map_or("none".into(), |sms| sms.to_string()));
        call.expect("algorithm", self.algorithm.map_or("none".into(), |one| format!("{one:?}")));
        // Block b talks to block b, so all ranks use as many as the smallest share allows.
        let offers = call.gather(self.offer(comm, &defaults))?;
        drop(call);

        let for_each_rank = staging_bytes / 2 / ranks;
        let whole_lines = |bytes: usize| (bytes / LINE).max(1) * LINE;
        let least_piece_bytes = if self.sms.is_some() { LINE } else { defaults.piece_bytes };
        let worthwhile = (for_each_rank / (4 * least_piece_bytes)).max(1);
        let blocks = offers.into_iter().fold(worthwhile, usize::min);
        let geometry = Geometry {
            ranks,
            networked,
            threads: if comm.device() == DeviceKind::Cpu { EMULATED_THREADS } else { THREADS },
            blocks,
            piece_bytes: whole_lines(for_each_rank / (4 * blocks)),
            least_piece_bytes: defaults.piece_bytes,
            flagged_bytes: match (FLAGGED_VECTORS / ranks).checked_ilog2() {
                Some(log) if !networked => VECTOR_BYTES << log,
                _ => 0,
            },
        };
        let fifos = 1 << blocks.min(8).ilog2();
        let (wide_bytes, all_slots) =
            (whole_lines(for_each_rank / (SLOTS * fifos)), ranks * fifos * SLOTS);
        let deferred = match self.grows.is_some() && narrow_bytes(wide_bytes) < wide_bytes {
            true => DeferredWindow::new(comm, "long messages", all_slots * wide_bytes)?,
            false => None,
        };
        let fifo_piece_bytes =
            if deferred.is_some() { narrow_bytes(wide_bytes) } else { wide_bytes };
        let devcomm =
            comm.devcomm(self.requirements.barriers(blocks).signals(ranks * (2 * fifos + 1)))?;
        layer::explain_mismatches(&devcomm, super::call::explain_disagreement);

        let places = ranks * (1 + geometry.flagged_bytes / VECTOR_BYTES);
        let block_slots = LowLatencySlot::needed::<Vec16>(places).next_multiple_of(LINE / 8);
        let (rows, piece_bytes) = match self.grows {
            Some(_) => (1, whole_lines(for_each_rank / (4 * blocks.max(GROWTH)))),
            None => (blocks, geometry.piece_bytes),
        };
        let bank_bytes = 2 * ranks * piece_bytes;
        let sizes = [
            2 * rows * bank_bytes,
            all_slots * fifo_piece_bytes,
            blocks * block_slots * size_of::<LowLatencySlot>(),
            ranks * SLOTS * size_of::<[u64; 2]>(),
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
            Ok((states.cast()?, comm.buffer(2 * (ranks + 1))?, begin_times))
        });
        let (states, splits, begin_times) = layer::begin(comm, "Collectives::new").all_ok(own)?;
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
        let workspace = Workspace { slots, block_slots, staging, bank_bytes, states, splits };
        comm.load_kernels(&["warpwire_kernels::collectives"])?;
        let new = || Sequence::new(comm);
        let (sequence, directions) = (new(), (0..ranks).map(|_| [new(), new()]).collect());
        let algorithm = self.algorithm;
        Ok(Collectives {
            devcomm,
            geometry,
            algorithm,
            workspace,
            growth: self.grows.map(Growth::new),
            channels,
            sequence,
            directions,
            begin_times,
        })
    }

    /// Checks the options, and says how many blocks this rank can run.
    fn offer(&self, comm: &Communicator, defaults: &Defaults) -> Result<usize> {
        ensure!(self.sms != Some(0), "collectives need at least one SM");
        if let Some(bytes) = self.staging_bytes {
            ensure!(bytes <= 1 << 32, "staging_bytes is {bytes}; it can be up to 4 GiB");
        }
        Ok(comm.sms().min(self.sms.unwrap_or(defaults.blocks)))
    }
}

bind_fields!(Workspace { slots, staging, states, splits, block_slots, bank_bytes });
bind_fields!(Channels { slots, wide_slots, labels, states, fifos, piece_bytes, wide_bytes });
