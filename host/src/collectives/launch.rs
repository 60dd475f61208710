//! Launches the kernels of a collective call.

use warpwire_bootstrap::ensure;
use warpwire_kernels::collectives::{
    self as kernels, BankLayout, Label, MAX_COUNT, MAX_PIECES, Plan, SPLITS_AT_ONCE, VECTOR_BYTES,
};
use warpwire_runtime::layer;

use super::builder::Workspace;
use super::call::{Elements, Operation, TYPE_NOTE};
use super::model::Choice;
use super::request::{Request, hashed, identity};
use super::{Algorithm, Collectives};
use crate::{Arg, Buffer, Grid, Holds, Result, Stream};

/// The most choices that are remembered. A program with ever new sizes then starts again.
const KNOWN_CHOICES: usize = 1024;

/// In a large call, each warp gets the first of these that there is room for, for the SM's copy engine.
const BULK_BYTES: [u32; 2] = [8 << 10, 4 << 10];

/// All that a choice depends on: the label's call, the bytes in a part, and whether the plan is zero-copy and premultiplies.
pub(super) type ChoiceKey = (u32, u64, bool, bool);

pub(super) struct Planned(pub(super) Plan);

// SAFETY: `Plan` is `repr(C)`, and holds no address.
unsafe impl Arg<Plan> for Planned {
    unsafe fn bind(self, _: &mut Holds) -> Plan {
        self.0
    }
}

impl Collectives {
    pub(super) fn run(&self, stream: &Stream, mut request: Request) -> Result<()> {
        self.in_order(stream, request.summary(), || {
            let mut plan = request.outline(self.devcomm.comm().rank(), self.geometry())?;
            self.compare_unlisted_type(stream, &request, &plan)?;
            self.exchange_factors(stream, &request)?;
            (plan.label.note, plan.zero_copy) = request.window_note(&plan);
            let multicast = self.multicast(&request, &plan);
            let pulled =
                request.input.window.as_ref().filter(|_| self.reads_inputs(&request, &plan));
            if let Some(input) = multicast.as_ref().and_then(|it| it.summed).or(pulled) {
                plan.label.note = hashed((plan.label.note, identity(input, true)));
            }
            if let Some(windows) = multicast {
                return self.run_multicast(stream, plan, &request, windows);
            }
            // A reduction stores byte by byte where its target is not aligned.
            plan.zero_copy &=
                !plan.reduces || request.output.address().is_multiple_of(VECTOR_BYTES);
            self.launch(stream, plan, &request)
        })
    }

    /// Chooses how to run a one-hop plan with equal parts, and does so.
    pub(super) fn launch(&self, stream: &Stream, plan: Plan, request: &Request) -> Result<()> {
        let Plan { label, in_place, .. } = plan;
        let Choice { algorithm, plan, blocks, .. } = {
            let (mut known, premultiplies) = (self.choices.lock(), plan.arithmetic.premultiplies());
            if known.len() >= KNOWN_CHOICES {
                known.clear();
            }
            let key = (label.call, plan.part_bytes as u64, plan.zero_copy, premultiplies);
            *known.entry(key).or_insert_with(|| self.model.choose(request.operation, &plan))
        };
        let mut plan = Plan { label, in_place, ..plan };
        match algorithm {
            Algorithm::LowLatency => return self.launch_low_latency(stream, plan, blocks, request),
            Algorithm::CopyEngines => return self.run_on_copy_engines(stream, &plan, request),
            _ => {}
        }
        if let Some(input) = request.input.window.as_ref().filter(|_| plan.pullable) {
            plan.input_identity = identity(input, true);
        }
        self.launch_staged(stream, plan, (algorithm, blocks), request)
    }

    /// Runs `all_to_all_uneven`. The splits count the elements of the output and of the input for each rank.
    pub(super) fn run_uneven(
        &self,
        stream: &Stream,
        mut request: Request,
        [output_splits, input_splits]: [&[usize]; 2],
    ) -> Result<()> {
        self.in_order(stream, request.summary(), || {
            let (me, geometry) = (self.devcomm.comm().rank(), self.geometry());
            let (ranks, dtype) = (geometry.ranks, request.input.dtype);
            let mut offsets = Vec::with_capacity(2 * (ranks + 1));
            let sides = [
                ("input", &request.input, input_splits),
                ("output", &request.output, output_splits),
            ];
            for (name, operand, splits) in sides {
                let parts = splits.len();
                ensure!(parts == ranks, "the {name} has {parts} splits for {ranks} ranks");
                let total = splits.iter().fold(0, |total: usize, &one| total.saturating_add(one));
                operand.expect(name, dtype, total)?;
                ensure!(
                    total as u64 <= MAX_COUNT,
                    "the {name} has {total} elements; the limit is 2^40"
                );
                offsets.extend([0].iter().chain(splits).scan(0, |offset, count| {
                    *offset += (count * dtype.size()) as u64;
                    Some(*offset)
                }));
            }
            let (kept, room) = (input_splits[me], output_splits[me]);
            ensure!(kept == room, "this rank sends itself {kept} elements, and expects {room}");
            let mut plan = request.outline(me, geometry)?;
            ensure!(
                !plan.in_place || input_splits == output_splits,
                "the output overlaps the input, and their splits differ"
            );
            let longest = input_splits.iter().chain(output_splits).max().copied().unwrap_or(0);
            plan.part_bytes = longest * dtype.size();
            self.compare_unlisted_type(stream, &request, &plan)?;

            self.store_words(stream, request.operation, &self.workspace.splits, &offsets)?;
            // No rank knows the others' sizes, so the division cannot depend on them.
            let (blocks, piece_bytes) = (geometry.rows, geometry.piece_bytes);
            let pieces =
                plan.part_bytes.div_ceil(blocks * piece_bytes).try_into().unwrap_or(u32::MAX);
            let bank = BankLayout { bytes: geometry.flat_bank_bytes(piece_bytes), ..plan.bank };
            let label = Label { note: pieces.into(), ..plan.label };
            let plan = Plan { piece_bytes, pieces, bank, label, ..plan };
            self.launch_staged(stream, plan, (Algorithm::OneHop, blocks), &request)
        })
    }

    /// Enqueues the filling of `to`, which is at least as long as `words`.
    pub(super) fn store_words(
        &self,
        stream: &Stream,
        operation: Operation,
        to: &Buffer<u64>,
        words: &[u64],
    ) -> Result<()> {
        let grid = layer::for_call(operation.name(), Grid::new(1, SPLITS_AT_ONCE));
        for (index, some) in words.chunks(SPLITS_AT_ONCE).enumerate() {
            let values = std::array::from_fn(|at| some.get(at).copied().unwrap_or(0));
            let first = index * SPLITS_AT_ONCE;
            let call = kernels::store_splits(&to.slice(first..first + some.len())?, values);
            self.devcomm.launch(stream, grid, call)?;
        }
        Ok(())
    }

    /// If the element type is not in `TYPES`, launches an empty call ahead of the real one, so that ranks compare
    /// the hash of the type's name.
    fn compare_unlisted_type(&self, stream: &Stream, request: &Request, real: &Plan) -> Result<()> {
        let Elements::Unlisted(name) = request.elements() else { return Ok(()) };
        let label = Label { call: real.label.call, note: name | TYPE_NOTE, ..Label::default() };
        self.open(stream, &Plan { label, uneven: false, ..*real }, request)
    }

    /// Launches a barrier in which the ranks compare what the plan's label has for all peers alike.
    pub(super) fn open(&self, stream: &Stream, plan: &Plan, request: &Request) -> Result<()> {
        let label = if plan.uneven {
            Label { call: plan.label.call, ..Label::default() }
        } else {
            plan.label
        };
        let empty =
            Plan { part_bytes: 0, piece_bytes: 0, reduces: false, uneven: false, label, ..*plan };
        self.launch_low_latency(stream, empty, 1, request)
    }

    fn launch_low_latency(
        &self,
        stream: &Stream,
        plan: Plan,
        blocks: usize,
        request: &Request,
    ) -> Result<()> {
        let (geometry, output, input) =
            (self.geometry(), &request.output.bytes, &request.input.bytes);
        let call = match &self.mail {
            Some(mail) => kernels::short(&self.workspace, mail, Planned(plan), output, input),
            None => kernels::flagged(&self.workspace, Planned(plan), output, input),
        };
        let needed = if plan.part_bytes > 0 || plan.networked {
            usize::MAX
        } else {
            geometry.ranks.next_multiple_of(32)
        };
        let threads = geometry.threads.min(call.kernel().limits.max_threads).min(needed);
        let rows = if plan.reduces && !plan.networked { geometry.ranks } else { 0 };
        let grid = Grid::new(blocks, threads).shared_bytes(rows * plan.piece_bytes);
        self.devcomm.launch(stream, layer::for_call(request.operation.name(), grid), call)
    }

    /// Returns a workspace with `bytes` of staging. If that has yet to be allocated, it may call `compare` first.
    pub(super) fn workspace_for(
        &self,
        stream: &Stream,
        bytes: usize,
        compare: impl FnOnce() -> Result<()>,
    ) -> Result<&Workspace> {
        match self.growth.as_ref().filter(|_| bytes > self.workspace.staging.len()) {
            Some(growth) => growth.workspace(self, stream, compare),
            None => Ok(&self.workspace),
        }
    }

    fn launch_staged(
        &self,
        stream: &Stream,
        mut plan: Plan,
        (algorithm, blocks): (Algorithm, usize),
        request: &Request,
    ) -> Result<()> {
        let (geometry, Request { operation, output, input, .. }) = (self.geometry(), request);
        let (bytes, most) = (plan.part_bytes, MAX_PIECES as usize * blocks * plan.piece_bytes);
        ensure!(bytes <= most, "a part has {bytes} bytes; with this staging the limit is {most}");
        if plan.networked {
            self.open(stream, &plan, request)?;
        } else if blocks == 1
            && geometry.flat_bank_bytes(2 * plan.piece_bytes) <= self.workspace.staging.len()
        {
            // Staging that has yet to grow has one row, which may be a short one.
            plan.bank.bytes = plan.bank.bytes.min(self.workspace.staging.len() / 2);
        }
        let compare = || if plan.networked { Ok(()) } else { self.open(stream, &plan, request) };
        let workspace = self.workspace_for(stream, 2 * blocks * plan.bank.bytes, compare)?;

        let none = workspace.staging.slice(..0)?;
        let [output_window, input_window] =
            [output, input].map(|one| one.window.as_ref().unwrap_or(&none));
        let (output, input) = (&output.bytes, &input.bytes);
        let is_large = geometry.is_large(&plan);
        let is_small = !is_large && !plan.networked && !plan.arithmetic.is_rare();
        let call = |plan| match algorithm {
            Algorithm::Hierarchical => {
                kernels::hierarchical(workspace, Planned(plan), output, input, output_window)
            }
            _ if is_small => {
                kernels::staged_small(workspace, Planned(plan), output, input, output_window)
            }
            _ => kernels::staged(
                workspace,
                Planned(plan),
                output,
                input,
                output_window,
                input_window,
            ),
        };
        let shared_bytes =
            |bulk_bytes| kernels::staged_shared_bytes(geometry.ranks, bulk_bytes as usize);
        let has_engine = self.devcomm.comm().gpu().is_none_or(|gpu| gpu.capability >= (9, 0));
        if has_engine && is_large {
            let room = self.devcomm.max_shared_bytes(&call(plan))?;
            plan.bulk_bytes =
                BULK_BYTES.into_iter().find(|&each| shared_bytes(each) <= room).unwrap_or(0);
        }
        let grid = layer::for_call(operation.name(), Grid::new(blocks, geometry.threads));
        self.devcomm.launch(stream, grid.shared_bytes(shared_bytes(plan.bulk_bytes)), call(plan))
    }
}
