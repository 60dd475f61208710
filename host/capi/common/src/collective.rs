//! A collective on pointers and a count.

use std::ffi::c_void;

use warpwire::{
    Buffer, Collectives, Communicator, DType, Factor, Operand, ReduceOp, Result, Stream,
};

use self::Kind::*;
use crate::memory::{buffer, bytes_of};
use crate::pointers::below;
use crate::windows::Symmetric;

/// Which collective, with its reduction and its root.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "they are named after their calls")]
pub enum Kind {
    AllReduce(ReduceOp),
    Reduce(ReduceOp, i32),
    ReduceScatter(ReduceOp),
    AllGather,
    AllToAll,
    Gather(i32),
    Scatter(i32),
    Broadcast(i32),
}

/// A collective's memory. Each pointer comes with its name in the header.
pub struct Data {
    /// It is ignored where only the root has an output.
    pub output: (&'static str, *mut c_void),
    /// It is ignored where only the root has an input.
    pub input: (&'static str, *const c_void),
    /// The elements in one rank's part.
    pub count: usize,
    /// Their type.
    pub dtype: DType,
    /// What a sum multiplies the input by.
    pub factor: Option<Factor>,
}

/// A collective whose arguments have been checked.
pub struct Call {
    kind: Kind,
    root: usize,
    operands: [Operand; 2],
    /// The root of a broadcast first copies its input into its output.
    copy: Option<[Buffer<u8>; 2]>,
}

impl Call {
    /// Checks the arguments of a collective on `comm`.
    ///
    /// # Safety
    /// The pointers are null, or as for [`Buffer::from_raw_parts`], with as many parts as the collective has.
    pub unsafe fn new(
        comm: &Communicator,
        windows: &Symmetric,
        kind: Kind,
        data: Data,
    ) -> Result<Self> {
        let (Data { output, input, count, dtype, factor }, ranks) = (data, comm.size());
        let root = match kind {
            Reduce(_, root) | Gather(root) | Scatter(root) | Broadcast(root) => {
                below("root", root, ranks)?
            }
            _ => 0,
        };
        let on_root = |parts| if comm.rank() == root { parts } else { 0 };
        let (output_parts, input_parts) = match kind {
            AllReduce(_) => (1, 1),
            Reduce(..) => (on_root(1), 1),
            ReduceScatter(_) => (1, ranks),
            AllGather => (ranks, 1),
            AllToAll => (ranks, ranks),
            Gather(_) => (on_root(ranks), 1),
            Scatter(_) => (1, on_root(ranks)),
            Broadcast(_) => (1, on_root(1)),
        };
        let part = bytes_of(count, dtype.size())?;
        // SAFETY: the caller guarantees that each has that many parts.
        let (output, input) = unsafe {
            (
                buffer(comm, output.0, output.1, output_parts * part)?,
                buffer(comm, input.0, input.1, input_parts * part)?,
            )
        };
        // A broadcast runs in place, so on every rank its output alone decides whether it is a window.
        let is_broadcast = matches!(kind, Broadcast(_));
        let operands = windows.operands([&output, if is_broadcast { &output } else { &input }])?;
        let [to, from] = operands.map(|operand| operand.with_dtype(dtype));
        let copies = is_broadcast && !input.is_empty() && input.as_ptr() != output.as_ptr();
        let operands = [to, factor.into_iter().fold(from, Operand::times)];
        Ok(Self { kind, root, operands, copy: copies.then_some([output, input]) })
    }

    /// Enqueues it.
    pub fn run(self, all: &Collectives, stream: &Stream) -> Result<()> {
        let Self { kind, root, operands: [to, from], copy } = self;
        if let Some([output, input]) = copy {
            stream.copy(&output, &input).inspect_err(|cause| all.abort(&cause.to_string()))?;
        }
        match kind {
            AllReduce(op) => all.all_reduce(stream, to, from, op),
            Reduce(op, _) => all.reduce(stream, to, from, op, root),
            ReduceScatter(op) => all.reduce_scatter(stream, to, from, op),
            AllGather => all.all_gather(stream, to, from),
            AllToAll => all.all_to_all(stream, to, from),
            Gather(_) => all.gather(stream, to, from, root),
            Scatter(_) => all.scatter(stream, to, from, root),
            Broadcast(_) => all.broadcast(stream, to, root),
        }
    }
}

/// Reads a factor of `dtype`: from the host now, or from the device when the sum runs.
///
/// # Safety
/// `start` is null or points at one element, which on the device lasts as for [`Buffer::from_raw_parts`].
pub unsafe fn factor(
    comm: &Communicator,
    start: *const c_void,
    dtype: DType,
    on_device: bool,
) -> Result<Factor> {
    // SAFETY: the caller guarantees that the element is there.
    let factor = unsafe {
        match on_device {
            true => Factor::from(&buffer(comm, "scalar", start, dtype.size())?),
            false => {
                let bytes = crate::pointers::slice("scalar", start.cast::<u8>(), dtype.size())?;
                Factor::from(bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
            }
        }
    };
    Ok(factor.with_dtype(dtype))
}
