//! Collectives on windows that have a multicast address.
//!
//! The switch adds in an order of its own, and no figure of its speed has been measured, so they run only if asked for.

use warpwire_kernels::collectives::{self as kernels, Arithmetic, MULTICAST_SHARED_BYTES, Plan};
use warpwire_runtime::layer;

use super::call::Operation;
use super::launch::Planned;
use super::request::Request;
use super::{Algorithm, Collectives, DType, Operand};
use crate::{Grid, Result, Stream, Window};

/// The ranks' shares of an all-reduce are multiples of this.
const GRAIN: usize = 128;
/// A block for each of these bytes that a rank handles, while there are SMs.
const BLOCK_BYTES: usize = 32 << 10;

/// The windows that a call sums over, and stores to.
pub(super) struct Multicast<'a> {
    pub(super) summed: Option<&'a Window<u8>>,
    stored: Option<&'a Window<u8>>,
}

fn bound(operand: &Operand) -> Option<&Window<u8>> {
    operand.window.as_ref().filter(|window| layer::has_multimem(window))
}

impl Collectives {
    /// Returns the windows of a call that is to use multimem. It reads only what the ranks go on to compare.
    pub(super) fn multicast<'a>(&self, request: &'a Request, plan: &Plan) -> Option<Multicast<'a>> {
        if self.model.wanted != Some(Algorithm::Multimem) || plan.networked {
            return None;
        }
        let (dtype, input) = (request.input.dtype, &request.input);
        let can_sum = matches!(dtype, DType::F32 | DType::F16 | DType::Bf16)
            && plan.arithmetic == Arithmetic::sum(dtype)
            && input.address().is_multiple_of(dtype.size());
        let (summed, stored) = (bound(input).filter(|_| can_sum), bound(&request.output));
        let (summed, stored) = match request.operation {
            Operation::AllReduce => (Some(summed?), Some(stored?)),
            Operation::Reduce | Operation::ReduceScatter => (Some(summed?), None),
            Operation::AllGather | Operation::Broadcast => (None, Some(stored?)),
            _ => return None,
        };
        Some(Multicast { summed, stored })
    }

    pub(super) fn run_multicast(
        &self,
        stream: &Stream,
        plan: Plan,
        request: &Request,
        Multicast { summed, stored }: Multicast,
    ) -> Result<()> {
        let (me, geometry, bytes) = (self.devcomm.comm().rank(), self.geometry(), plan.part_bytes);
        let (output, input) = (&request.output.bytes, &request.input.bytes);
        // This rank's range of the windows, and the longest that any rank has.
        let (mine, longest) = match request.operation {
            Operation::AllReduce => {
                let share = bytes.div_ceil(geometry.ranks).next_multiple_of(GRAIN);
                ((me * share).min(bytes)..((me + 1) * share).min(bytes), share)
            }
            Operation::Reduce | Operation::Broadcast => {
                (0..if me == request.root { bytes } else { 0 }, bytes)
            }
            _ => (me * bytes..(me + 1) * bytes, bytes),
        };
        let none = self.workspace.staging.slice(..0)?;
        let part = |window: Option<&Window<u8>>| match window {
            Some(window) => window.slice(mine.clone()),
            None => Ok(none.clone()),
        };
        let (terms, spread) = (part(summed)?, part(stored)?);
        let (sums, own) = match request.operation {
            Operation::AllReduce => (spread.local(), spread.local()),
            _ => (output.slice(..terms.len())?, input.slice(..spread.len())?),
        };
        let call = kernels::multicast(&self.workspace, Planned(plan), &sums, &terms, &spread, &own);
        let blocks = longest.div_ceil(BLOCK_BYTES).clamp(1, geometry.sms);
        let threads = geometry.threads.min(call.kernel().limits.max_threads);
        let grid = Grid::new(blocks, threads).shared_bytes(MULTICAST_SHARED_BYTES);
        self.devcomm.launch(stream, layer::for_call(request.operation.name(), grid), call)
    }
}
