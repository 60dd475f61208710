//! All-reduce, residual and RMSNorm as one call.

use std::fmt;

use warpwire_abi::FaultRecord;
use warpwire_bootstrap::{ensure, reword};
use warpwire_device::{LowLatencySlot, Vec16};
use warpwire_kernels::norm::{
    self as kernels, BANKS, RowsArg, SHARED_BYTES, label_slots, slot_vectors,
};
use warpwire_runtime::layer::{self, Caller};
use warpwire_runtime::stream::Sequence;

use crate::{
    Buffer, Collectives, Communicator, DType, DevComm, DeviceKind, E4m3, Element, Grid, ReduceOp,
    Requirements, Result, Route, Stream, Window,
};

const NAME: &str = "all_reduce_rms_norm";
const EMULATED_THREADS: usize = 64;
const MOST_BLOCKS: usize = 128;
/// One hop sends each row to every rank. It serves while each row has an SM, and a rank receives at most this many
/// bytes.
const ONE_HOP_BYTES: usize = 4 << 20;

/// Sums rows of activations over all ranks, adds a residual, and normalises the result, as a transformer's layer does
/// with tensor parallelism. It corresponds to FlashInfer's `allreduce_fusion`.
///
/// Calls run in the order in which they were made, on whatever streams, and can be captured in graphs.
pub struct FusedNorm {
    devcomm: DevComm,
    /// Across a network, the all-reduce is as fast.
    one_hop: Option<OneHop>,
    no_scale: Buffer<f32>,
    sequence: Sequence,
    hidden: usize,
}

/// What the kernel that does it all needs.
struct OneHop {
    staging: Window<Vec16>,
    labels: Window<LowLatencySlot>,
    most_rows: usize,
}

/// The arrays of [`FusedNorm::run`], each of whole rows. `T` is [`Bf16`](crate::Bf16) or [`F16`](crate::F16).
#[derive(Clone, Copy, Debug)]
pub struct NormArrays<'a, T> {
    /// Gets `new_residual / sqrt(mean(new_residual²) + epsilon) * weight`, rounded once.
    pub output: NormOutput<'a, T>,
    /// Gets the sum of all ranks' `input`, with the bits of an all-reduce, plus `residual`.
    pub new_residual: &'a Buffer<T>,
    /// This rank's part of the sum.
    pub input: &'a Buffer<T>,
    /// What is added to the sum.
    pub residual: &'a Buffer<T>,
    /// One row.
    pub weight: &'a Buffer<T>,
}

/// Where [`FusedNorm::run`] puts the normalised rows.
#[derive(Clone, Copy, Debug)]
pub enum NormOutput<'a, T> {
    /// In the type of the input.
    Plain(&'a Buffer<T>),
    /// Divided by the one element of `scale`, which is read when the call runs, and saturated to FP8.
    Fp8 {
        /// The rows.
        rows: &'a Buffer<E4m3>,
        /// Their scale.
        scale: &'a Buffer<f32>,
    },
}

impl FusedNorm {
    /// Collective: prepares for rows of `hidden` elements.
    ///
    /// # Errors
    /// `Invalid` unless `hidden` is from 1 to 2^24, `Mismatch` if the ranks differ in it, and the errors of
    /// [`Communicator::window`].
    pub fn new(comm: &Communicator, hidden: usize) -> Result<Self> {
        let offer = || {
            ensure!(
                (1..=1 << 24).contains(&hidden),
                "hidden is {hidden}; it can be from 1 to 2^24"
            );
            Ok(comm.sms())
        };
        let mut call = layer::begin(comm, "FusedNorm::new");
        call.expect("hidden", hidden);
        let sms = call.gather(offer())?.into_iter().fold(MOST_BLOCKS, usize::min);
        drop(call);

        let ranks = comm.size();
        let blocks = sms.min(ONE_HOP_BYTES / (2 * hidden * (ranks - 1).max(1)));
        let devcomm = comm.devcomm(Requirements::new().signals(blocks))?;
        layer::explain_mismatches(&devcomm, explain_disagreement);
        let mut one_hop = None;
        if blocks > 0 && (0..ranks).all(|peer| comm.route(peer) == Some(Route::Direct)) {
            let staging = comm.window("norm", blocks * BANKS * ranks * slot_vectors(2 * hidden))?;
            let labels = comm.window("norm labels", blocks * label_slots(ranks))?;
            one_hop = Some(OneHop { staging, labels, most_rows: blocks });
        }
        comm.load_kernels(&["warpwire_kernels::norm"])?;
        let (no_scale, sequence) = (comm.buffer(1)?.slice(..0)?, Sequence::new(comm));
        Ok(Self { devcomm, one_hop, no_scale, sequence, hidden })
    }

    /// Collective: enqueues the call. A few rows among direct peers take one kernel. Otherwise `collectives`, of the
    /// same communicator, sums them first. The bits of the result are the same either way, and on all ranks that
    /// have the same residual and weight.
    ///
    /// # Errors
    /// `Invalid` if `T` is another type, if the arrays' lengths do not match, or if an output overlaps another array.
    /// That poisons the object and `collectives`, which ends the peers' waits. In flight, the call fails as those of
    /// [`Collectives`] do.
    #[track_caller]
    pub fn run<T: Element>(
        &self,
        stream: &Stream,
        collectives: &Collectives,
        arrays: NormArrays<'_, T>,
        epsilon: f32,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.check()?;
        self.sequence.run(stream, || self.launch(stream, collectives, arrays, epsilon)).map_err(
            |cause| {
                let error = reword(cause, |cause| format!("{NAME} was refused: {cause}"));
                self.abort(&error.to_string());
                collectives.abort(&error.to_string());
                error
            },
        )
    }

    fn launch<T: Element>(
        &self,
        stream: &Stream,
        collectives: &Collectives,
        arrays: NormArrays<'_, T>,
        epsilon: f32,
    ) -> Result<()> {
        let count = self.count_rows(&arrays)?;
        let one_hop = self.one_hop.as_ref().filter(|one_hop| count <= one_hop.most_rows);
        let (output, scale) = match arrays.output {
            NormOutput::Plain(rows) => (rows.cast::<u8>()?, &self.no_scale),
            NormOutput::Fp8 { rows, scale } => (rows.cast()?, scale),
        };
        let [new_residual, input, residual, weight] =
            [arrays.new_residual, arrays.input, arrays.residual, arrays.weight]
                .map(Buffer::cast::<u8>);
        let (new_residual, input, residual, weight) = (new_residual?, input?, residual?, weight?);
        let others = [&new_residual, &input, &residual, &weight, &scale.cast()?];
        ensure!(
            others.iter().all(|other| !layer::overlap(&output, other))
                && others[1..].iter().all(|other| !layer::overlap(&new_residual, other)),
            "an output overlaps another array"
        );
        let rows = RowsArg {
            input: if one_hop.is_some() { &input } else { &new_residual },
            residual: &residual,
            weight: &weight,
            output: &output,
            new_residual: &new_residual,
            scale,
            count,
            epsilon,
            is_f16: u32::from(T::DTYPE == DType::F16),
        };

        let comm = self.devcomm.comm();
        let most =
            if comm.device() == DeviceKind::Cpu { EMULATED_THREADS } else { kernels::THREADS };
        let threads = self.hidden.div_ceil(8).next_multiple_of(32).min(most);
        let grid =
            |blocks| layer::for_call(NAME, Grid::new(blocks, threads).shared_bytes(SHARED_BYTES));
        if let Some(OneHop { staging, labels, .. }) = one_hop {
            let call = kernels::all_reduce_norm(rows, staging, labels);
            return self.devcomm.launch(stream, grid(count.max(1)), call);
        }
        collectives.all_reduce(stream, arrays.new_residual, arrays.input, ReduceOp::Sum)?;
        self.devcomm.launch(stream, grid(count.clamp(1, 4 * comm.sms())), kernels::add_norm(rows))
    }

    fn count_rows<T: Element>(&self, arrays: &NormArrays<'_, T>) -> Result<usize> {
        let (dtype, hidden, len) = (T::DTYPE, self.hidden, arrays.input.len());
        ensure!(
            matches!(dtype, DType::Bf16 | DType::F16),
            "the elements are {dtype:?}; they can be Bf16 or F16"
        );
        ensure!(
            len.is_multiple_of(hidden),
            "input has {len} elements, which are not whole rows of {hidden}"
        );
        let (output, scales) = match arrays.output {
            NormOutput::Plain(rows) => (rows.len(), 1),
            NormOutput::Fp8 { rows, scale } => (rows.len(), scale.len()),
        };
        for (name, found, wanted) in [
            ("output", output, len),
            ("new_residual", arrays.new_residual.len(), len),
            ("residual", arrays.residual.len(), len),
            ("weight", arrays.weight.len(), hidden),
            ("scale", scales, 1),
        ] {
            ensure!(found == wanted, "{name} has {found} elements, and should have {wanted}");
        }
        Ok(len / hidden)
    }

    /// Returns the fault or abort that has poisoned it, if any, as [`DevComm::check`] does.
    ///
    /// # Errors
    /// That fault.
    pub fn check(&self) -> Result<()> {
        self.devcomm.check()
    }

    /// Poisons it, and ends its waits on all ranks with `reason`, as [`DevComm::abort`] does.
    pub fn abort(&self, reason: &str) {
        self.devcomm.abort(reason);
    }
}

fn explain_disagreement(record: &FaultRecord) -> Option<String> {
    let [peer, theirs, ours, _] = record.details.values;
    let call =
        |label: u64| format!("{} rows of {}", label >> 1, ["Bf16", "F16"][label as usize & 1]);
    let is_ours = record.message.bytes().starts_with(kernels::DISAGREEMENT.as_bytes());
    is_ours.then(|| format!("rank {peer} gave {}, and this rank {}", call(theirs), call(ours)))
}

impl fmt::Debug for FusedNorm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fused norm of {} on {:?}", self.hidden, self.devcomm)
    }
}
