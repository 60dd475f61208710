//! Turns a collective call into a plan, and launches the kernel for it.

use warpwire_bootstrap::ensure;
use warpwire_kernels::collectives::{
    self as kernels, Arithmetic, Label, MAX_COUNT, MAX_PIECES, Plan, Ranks, SPLITS_AT_ONCE,
};
use warpwire_runtime::identity::digest;
use warpwire_runtime::layer;

use super::builder::{LINE, Workspace};
use super::call::{Elements, Operation, TYPE_NOTE};
use super::choice::Division;
use super::{Algorithm, Collectives, DType, Operand, ReduceOp};
use crate::{Arg, Buffer, Grid, Holds, Result, Stream};

/// A collective call, as the caller made it.
pub(super) struct Request {
    pub(super) operation: Operation,
    pub(super) output: Operand,
    pub(super) input: Operand,
    pub(super) op: ReduceOp,
    pub(super) root: usize,
}

struct Planned(Plan);

// SAFETY: `Plan` is `repr(C)`, and holds no address.
unsafe impl Arg<Plan> for Planned {
    unsafe fn bind(self, _: &mut Holds) -> Plan {
        self.0
    }
}

impl Request {
    pub(super) fn new(
        operation: Operation,
        output: impl Into<Operand>,
        input: impl Into<Operand>,
    ) -> Self {
        Self { operation, output: output.into(), input: input.into(), op: ReduceOp::Sum, root: 0 }
    }

    /// The operation, and the size of its longer operand.
    fn summary(&self) -> (Operation, usize) {
        (self.operation, self.output.bytes.len().max(self.input.bytes.len()))
    }

    /// The element type, read from the operand that every rank must give.
    fn elements(&self) -> Elements {
        if self.operation == Operation::Scatter {
            self.output.elements
        } else {
            self.input.elements
        }
    }

    /// Checks the operands, and returns the one-hop plan. The caller still has to divide it into pieces.
    pub(super) fn outline(&mut self, me: usize, ranks: usize) -> Result<Plan> {
        use Operation::*;
        let Self { operation, op, root, .. } = *self;
        ensure!(root < ranks, "root {root} is out of range: the job has {ranks} ranks");
        let all = Ranks { first: 0, count: ranks as u32 };
        let only_root = Ranks { first: root as u32, count: 1 };
        let others = Ranks { first: ((root + 1) % ranks) as u32, count: ranks as u32 - 1 };
        let (senders, owners) = match operation {
            Reduce | Gather => (all, only_root),
            Scatter => (only_root, all),
            Broadcast => (only_root, others),
            _ => (all, all),
        };
        // How many parts the input and the output have. An operand that only the root needs has 0 elsewhere.
        let on_root = |parts| if me == root { parts } else { 0 };
        let (input_parts, output_parts) = match operation {
            Reduce => (1, on_root(1)),
            ReduceScatter => (ranks, 1),
            AllGather => (1, ranks),
            Gather => (1, on_root(ranks)),
            Scatter => (on_root(ranks), 1),
            AllToAll => (ranks, ranks),
            _ => (1, 1),
        };
        let (dtype, count) = match operation {
            ReduceScatter | Scatter => (self.output.dtype, self.output.count("output")?),
            AllToAll => {
                let count = self.input.count("input")?;
                ensure!(count % ranks == 0, "{count} elements do not divide among {ranks} ranks");
                (self.input.dtype, count / ranks)
            }
            _ => (self.input.dtype, self.input.count("input")?),
        };
        ensure!(count as u64 <= MAX_COUNT, "a part has {count} elements; the limit is 2^40");
        let sides =
            [("input", &mut self.input, input_parts), ("output", &mut self.output, output_parts)];
        for (name, operand, parts) in sides {
            match parts {
                0 => (operand.bytes, operand.window) = (operand.bytes.slice(..0)?, None),
                _ if operation == AllToAllUneven => {}
                _ => operand.expect(name, dtype, count * parts)?,
            }
        }

        let part_bytes = count * dtype.size();
        let start = |operand: &Operand, parts, other_parts| {
            operand.address() + if parts > other_parts { me * part_bytes } else { 0 }
        };
        let in_place = self.input.overlaps(&self.output);
        ensure!(
            !in_place
                || start(&self.input, input_parts, output_parts)
                    == start(&self.output, output_parts, input_parts),
            "the output overlaps the input, and neither is exactly the other or this rank's part of it"
        );
        let (elements, reduces) =
            (self.elements(), matches!(operation, AllReduce | Reduce | ReduceScatter));
        let bitwise = matches!(op, ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor);
        ensure!(!bitwise || dtype.is_integer(), "{op:?} takes integers, and not {dtype:?}");
        self.check_factor(reduces)?;
        let arithmetic = match reduces {
            true => Arithmetic::new(dtype, elements.reduction(op), self.input.factor.is_some()),
            // A broadcast in two hops is a reduction of one rank's data, which as floats could change a NaN's bits.
            false => Arithmetic::new(DType::U8, op, false),
        };
        let (call, count) = (operation.code(elements, op, root), count as u64);
        let stride = |divided| if divided { part_bytes } else { 0 };
        Ok(Plan {
            senders,
            owners,
            receivers: Ranks::default(),
            part_bytes,
            input_stride: stride(matches!(operation, ReduceScatter | Scatter | AllToAll)),
            output_stride: stride(matches!(operation, AllGather | Gather | AllToAll)),
            piece_bytes: 0,
            pieces: 0,
            element_shift: dtype.size().ilog2(),
            label: Label { sends: count, expects: count, call, note: 0 },
            arithmetic,
            reduces,
            uneven: operation == AllToAllUneven,
            zero_copy: false,
            in_place: in_place && operation != Broadcast,
            networked: false,
        })
    }

    /// Returns a number that identifies the output's place in a window, for ranks to compare, and whether peers may
    /// write straight into the output. The number is zero if the output counts as a buffer.
    fn window_note(&self, plan: &Plan) -> (u64, bool) {
        use Operation::*;
        let for_all = matches!(self.operation, AllReduce | AllGather | AllToAll | Broadcast);
        let Some(window) = self.output.window.as_ref().filter(|_| for_all) else {
            return (0, false);
        };
        // In an all-to-all in place, a peer would overwrite what this rank has yet to send.
        let writable = !(self.operation == AllToAll && plan.in_place);
        // The window's number, the offset and the flag fit in a note without hashing, until a job has made millions
        // of collective calls.
        let note = match layer::common_place(window) {
            Some((number @ ..0x20_0000, offset @ ..0x100_0000_0000)) => {
                number << 41 | (offset as u64) << 1 | u64::from(writable)
            }
            identity => digest((identity, writable)) >> 2 | 1 << 62,
        };
        (note, writable)
    }
}

impl Collectives {
    pub(super) fn run(&self, stream: &Stream, mut request: Request) -> Result<()> {
        self.in_order(stream, request.summary(), || {
            let mut plan = request.outline(self.devcomm.comm().rank(), self.geometry.ranks)?;
            self.compare_unlisted_type(stream, &request, &plan)?;
            self.exchange_factors(stream, &request)?;
            (plan.label.note, plan.zero_copy) = request.window_note(&plan);
            self.launch(stream, plan, &request)
        })
    }

    /// Chooses the algorithm for a one-hop plan with equal parts, and launches its kernel.
    pub(super) fn launch(&self, stream: &Stream, mut plan: Plan, request: &Request) -> Result<()> {
        let (geometry, operation) = (&self.geometry, request.operation);
        let algorithm = self.algorithm(plan.part_bytes);
        if algorithm == Algorithm::LowLatency && !plan.arithmetic.is_rare() {
            return self.launch_flagged(stream, plan, request);
        }
        // With one other rank, a root has nobody to share its work with.
        let least_ranks = match operation {
            Operation::AllReduce => 2,
            Operation::Reduce | Operation::Broadcast => 3,
            _ => usize::MAX,
        };
        if algorithm == Algorithm::TwoHops && geometry.ranks >= least_ranks {
            plan.receivers = plan.owners;
            // The root of a broadcast has no part, so that it sends each byte once.
            if operation == Operation::Reduce {
                plan.owners = plan.senders;
            }
            let part = plan.part_bytes.div_ceil(plan.owners.count as usize).next_multiple_of(LINE);
            (plan.part_bytes, plan.input_stride, plan.output_stride) = (part, part, part);
            plan.reduces = true;
            // A reduction stores byte by byte where its target is not aligned.
            plan.zero_copy &=
                request.output.bytes.as_ptr().addr().is_multiple_of(kernels::VECTOR_BYTES);
        } else {
            plan.zero_copy &= !plan.reduces;
        }
        self.launch_staged(stream, plan, geometry.divide_staged(plan.part_bytes), request)
    }

    /// Runs `all_to_all_uneven`. The splits count the elements of the output and of the input for each rank.
    pub(super) fn run_uneven(
        &self,
        stream: &Stream,
        mut request: Request,
        [output_splits, input_splits]: [&[usize]; 2],
    ) -> Result<()> {
        self.in_order(stream, request.summary(), || {
            let (me, geometry) = (self.devcomm.comm().rank(), &self.geometry);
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
            let mut plan = request.outline(me, ranks)?;
            ensure!(
                !plan.in_place || input_splits == output_splits,
                "the output overlaps the input, and their splits differ"
            );
            let longest = input_splits.iter().chain(output_splits).max().copied().unwrap_or(0);
            plan.part_bytes = longest * dtype.size();
            self.compare_unlisted_type(stream, &request, &plan)?;

            self.store_words(stream, request.operation, &self.workspace.splits, &offsets)?;
            // No rank knows the others' sizes, so the division cannot depend on them.
            let division = Division { blocks: geometry.blocks, piece_bytes: geometry.piece_bytes };
            self.launch_staged(stream, plan, division, &request)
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
        let nothing = self.workspace.splits.slice(..0)?;
        let mut empty = Request::new(Operation::Barrier, &nothing, &nothing);
        let mut plan = empty.outline(self.devcomm.comm().rank(), self.geometry.ranks)?;
        empty.operation = request.operation;
        (plan.label.call, plan.label.note) = (real.label.call, name | TYPE_NOTE);
        self.launch_staged(stream, plan, self.geometry.divide_staged(0), &empty)
    }

    fn launch_flagged(&self, stream: &Stream, plan: Plan, request: &Request) -> Result<()> {
        let Division { blocks, piece_bytes } = self.geometry.divide_flagged(plan.part_bytes);
        let shared_bytes = if plan.reduces { self.geometry.ranks * piece_bytes } else { 0 };
        let plan = Planned(Plan { piece_bytes, pieces: 1, ..plan });
        let call =
            kernels::flagged(&self.workspace, plan, &request.output.bytes, &request.input.bytes);
        let grid = Grid::new(blocks, self.geometry.threads).shared_bytes(shared_bytes);
        self.devcomm.launch(stream, layer::for_call(request.operation.name(), grid), call)
    }

    fn launch_staged(
        &self,
        stream: &Stream,
        mut plan: Plan,
        Division { blocks, piece_bytes }: Division,
        request: &Request,
    ) -> Result<()> {
        let (bytes, most) = (plan.part_bytes, MAX_PIECES as usize * blocks * piece_bytes);
        ensure!(bytes <= most, "a part has {bytes} bytes; with this staging the limit is {most}");
        let pieces = bytes.div_ceil(blocks * piece_bytes) as u32;
        if plan.uneven {
            plan.label.note = pieces.into();
        }
        let plan = Plan { piece_bytes, pieces, networked: self.geometry.networked, ..plan };
        let is_large =
            blocks > 1 || 2 * self.geometry.ranks * piece_bytes > self.workspace.bank_bytes;
        let Some(growth) = self.growth.as_ref().filter(|_| is_large) else {
            return self.launch_in(&self.workspace, stream, plan, blocks, request);
        };
        let compare = || {
            let label = Label { note: if plan.uneven { 0 } else { plan.label.note }, ..plan.label };
            self.launch_in(&self.workspace, stream, Plan { pieces: 0, label, ..plan }, 1, request)
        };
        self.launch_in(growth.workspace(self, stream, compare)?, stream, plan, blocks, request)
    }

    fn launch_in(
        &self,
        workspace: &Workspace,
        stream: &Stream,
        plan: Plan,
        blocks: usize,
        Request { operation, output, input, .. }: &Request,
    ) -> Result<()> {
        let none = workspace.staging.slice(..0)?;
        let kernel = if plan.arithmetic.is_rare() { kernels::staged_rare } else { kernels::staged };
        let call = kernel(
            workspace,
            Planned(plan),
            &output.bytes,
            &input.bytes,
            output.window.as_ref().unwrap_or(&none),
            input.window.as_ref().unwrap_or(&none),
        );
        let threads = self.geometry.threads.min(call.kernel().limits.max_threads);
        let grid = layer::for_call(operation.name(), Grid::new(blocks, threads));
        self.devcomm.launch(stream, grid.shared_bytes(kernels::STAGED_SHARED_BYTES), call)
    }
}
