//! Checks a collective call, and turns it into a plan of one hop.

use warpwire_bootstrap::ensure;
use warpwire_kernels::collectives::{Arithmetic, BankLayout, Label, MAX_COUNT, Plan, Ranks};
use warpwire_runtime::identity::digest;
use warpwire_runtime::layer;

use super::call::{Elements, Operation};
use super::geometry::Geometry;
use super::{DType, Operand, ReduceOp};
use crate::Result;
use crate::Window;

/// A collective call, as the caller made it.
pub(super) struct Request {
    pub(super) operation: Operation,
    pub(super) output: Operand,
    pub(super) input: Operand,
    pub(super) op: ReduceOp,
    pub(super) root: usize,
}

/// What all ranks have in common of a call, but for its output.
#[derive(Clone, Copy)]
pub(super) struct Outline {
    pub(super) operation: Operation,
    pub(super) dtype: DType,
    pub(super) elements: Elements,
    pub(super) op: ReduceOp,
    pub(super) premultiplies: bool,
    pub(super) root: usize,
    /// The elements in a part.
    pub(super) count: usize,
}

impl Outline {
    /// Returns the plan of one hop, which has yet to be divided into pieces.
    pub(super) fn plan(&self, geometry: &Geometry) -> Plan {
        use Operation::*;
        let (Self { operation, dtype, elements, op, premultiplies, root, count }, ranks) =
            (*self, geometry.ranks);
        let all = Ranks { first: 0, count: ranks as u32 };
        let only_root = Ranks { first: root as u32, count: 1 };
        let others = Ranks { first: ((root + 1) % ranks) as u32, count: ranks as u32 - 1 };
        let (senders, owners) = match operation {
            Reduce | Gather => (all, only_root),
            Scatter => (only_root, all),
            Broadcast => (only_root, others),
            _ => (all, all),
        };
        let arithmetic = match operation.reduces() {
            true => Arithmetic::new(dtype, elements.reduction(op), premultiplies),
            // A copy is a reduction of one rank's data, which as floats could change a NaN's bits.
            false => Arithmetic::sum(DType::U8),
        };
        let (call, part_bytes) = (operation.code(elements, op, root), count * dtype.size());
        let stride = |divided| if divided { part_bytes } else { 0 };
        Plan {
            senders,
            owners,
            receivers: Ranks::default(),
            part_bytes,
            input_stride: stride(matches!(operation, ReduceScatter | Scatter | AllToAll)),
            output_stride: stride(matches!(operation, AllGather | Gather | AllToAll)),
            piece_bytes: 0,
            bank: BankLayout::default(),
            input_identity: 0,
            pieces: 0,
            bulk_bytes: 0,
            element_shift: dtype.size().ilog2(),
            label: Label { sends: count as u64, expects: count as u64, call, note: 0 },
            arithmetic,
            reduces: operation.reduces(),
            uneven: operation == AllToAllUneven,
            zero_copy: false,
            in_place: false,
            networked: geometry.networked,
            pullable: false,
            // The partial of a host of one rank is that rank's element.
            wide: arithmetic.widens() && (premultiplies || geometry.placement.widest > 1),
        }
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
    pub(super) fn summary(&self) -> (Operation, usize) {
        (self.operation, self.output.bytes.len().max(self.input.bytes.len()))
    }

    /// The element type, read from the operand that every rank must give.
    pub(super) fn elements(&self) -> Elements {
        if self.operation == Operation::Scatter {
            self.output.elements
        } else {
            self.input.elements
        }
    }

    /// Checks the operands, and returns the one-hop plan.
    pub(super) fn outline(&mut self, me: usize, geometry: &Geometry) -> Result<Plan> {
        use Operation::*;
        let (&mut Self { operation, op, root, .. }, ranks) = (&mut *self, geometry.ranks);
        ensure!(root < ranks, "root {root} is out of range: the job has {ranks} ranks");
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
        let in_place = layer::overlap(&self.input.bytes, &self.output.bytes);
        ensure!(
            !in_place
                || start(&self.input, input_parts, output_parts)
                    == start(&self.output, output_parts, input_parts),
            "the output overlaps the input, and neither is exactly the other or this rank's part of it"
        );
        let bitwise = matches!(op, ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor);
        ensure!(!bitwise || dtype.is_integer(), "{op:?} takes integers, and not {dtype:?}");
        self.check_factor(operation.reduces())?;
        let (elements, premultiplies) = (self.elements(), self.input.factor.is_some());
        let plan =
            Outline { operation, dtype, elements, op, premultiplies, root, count }.plan(geometry);
        Ok(Plan { in_place: in_place && operation != Broadcast, ..plan })
    }

    /// Returns a number that identifies the output's place in a window, for ranks to compare, and whether peers may
    /// write straight into the output. The number is zero if the output counts as a buffer.
    pub(super) fn window_note(&self, plan: &Plan) -> (u64, bool) {
        let Some(window) = self.output.window.as_ref().filter(|_| self.operation.is_for_all())
        else {
            return (0, false);
        };
        // In an all-to-all in place, a peer would overwrite what this rank has yet to send.
        let writable = !(self.operation == Operation::AllToAll && plan.in_place);
        (identity(window, writable), writable)
    }
}

/// Returns a number, below 2^63 and not zero, that all ranks get for the same place in the same window and `flag`.
pub(super) fn identity(window: &Window<u8>, flag: bool) -> u64 {
    // The window's number, the offset and the flag fit without hashing, until a job has made millions of collective
    // calls.
    match layer::common_place(window) {
        Some((number @ 1..0x20_0000, offset @ ..0x100_0000_0000)) => {
            number << 41 | (offset as u64) << 1 | u64::from(flag)
        }
        place => hashed((place, flag)),
    }
}

/// Returns a note that differs from every one that is not a hash.
pub(super) fn hashed(value: impl std::hash::Hash) -> u64 {
    digest(value) >> 2 | 1 << 62
}
