//! All-gather and all-to-all by the GPU's copy engines, among direct peers.
//!
//! Each rank pulls what it needs, between barriers of one warp that carry the call's label. A copy cannot be called off
//! if the barrier before it fails, so pushing could write to a peer that disagrees, or has gone on to other work.

use warpwire_kernels::collectives::Plan;
use warpwire_runtime::layer;

use super::Collectives;
use super::call::Operation;
use super::request::Request;
use crate::{Result, Stream, Window};

impl Collectives {
    pub(super) fn run_on_copy_engines(
        &self,
        stream: &Stream,
        plan: &Plan,
        request: &Request,
    ) -> Result<()> {
        let (me, ranks) = (self.devcomm.comm().rank(), self.geometry().ranks);
        let (Request { output, input, operation, .. }, bytes) = (request, plan.part_bytes);
        let barrier = || self.open(stream, plan, request);
        // Each rank starts with the next, so that not all read from one at once.
        let peers = || (1..ranks).map(|ahead| (me + ahead) % ranks);
        let own = input.bytes.slice(me * plan.input_stride..me * plan.input_stride + bytes)?;
        let keep_own = || match plan.in_place {
            true => Ok(()),
            false => stream.copy(&output.bytes.slice(me * bytes..(me + 1) * bytes)?, &own),
        };
        let pull = |peer: usize, start: usize, from: Window<u8>| {
            let start = peer * bytes + start;
            layer::copy_from_peer(
                stream,
                &output.bytes.slice(start..start + from.len())?,
                &from,
                peer,
            )
        };

        let window = match operation {
            Operation::AllGather => output.window.as_ref(),
            _ => input.window.as_ref().filter(|_| self.reads_inputs(request, plan)),
        };
        if let Some(window) = window {
            keep_own()?;
            barrier()?;
            for peer in peers() {
                let part = if *operation == Operation::AllGather { peer } else { me };
                pull(peer, 0, window.slice(part * bytes..(part + 1) * bytes)?)?;
            }
            return barrier();
        }

        // Rounds take two banks in turn. A rank fills one again only after the barrier that follows its peers' pulls.
        let slots = if plan.input_stride == 0 { 1 } else { ranks };
        let staging = &self
            .workspace_for(
                stream,
                (2 * slots * bytes).min(self.geometry().staging_bytes()),
                barrier,
            )?
            .staging;
        let slot_bytes = (staging.len() / (2 * slots)) & !15;
        for (round, start) in (0..bytes).step_by(slot_bytes).enumerate() {
            let len = slot_bytes.min(bytes - start);
            let slot = |rank: usize| {
                let start = (round % 2 * slots + rank % slots) * slot_bytes;
                staging.slice(start..start + len)
            };
            for peer in peers().take(slots) {
                let from = peer * plan.input_stride + start;
                stream.copy(&slot(peer)?.local(), &input.bytes.slice(from..from + len)?)?;
            }
            barrier()?;
            peers().try_for_each(|peer| pull(peer, start, slot(me)?))?;
        }
        keep_own()?;
        barrier()
    }

    /// Whether an all-to-all pulls straight from the peers' inputs. Ranks must then agree on those, as on the outputs,
    /// so it does only if the caller has asked for the copy engines.
    pub(super) fn reads_inputs(&self, request: &Request, plan: &Plan) -> bool {
        self.model.wanted == Some(super::Algorithm::CopyEngines)
            && !self.geometry().networked
            && request.operation == Operation::AllToAll
            && request.input.window.is_some()
            && request.output.window.is_some()
            && !plan.in_place
    }
}
