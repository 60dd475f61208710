//! Collectives, and sends and receives.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use warpwire::{Collectives, DType, Operand, ReduceOp, Result, Stream, Transfer};
use warpwire_capi_common::collective::{Call, Data, Kind, factor};
use warpwire_capi_common::handles::Handles;
use warpwire_capi_common::memory::{buffer, bytes_of};
use warpwire_capi_common::pointers::{Out, below, slice};

use crate::comm::{COMMS, warpwire_comm_t};
use crate::status::{enter, warpwire_status_t};
use crate::stream::{self, warpwire_stream_t};

static ALL: Handles<warpwire_collectives_t> = Handles::new("collectives");

/// The type of elements, like ncclDataType_t.
pub type warpwire_dtype_t = u32;
pub const WARPWIRE_F64: warpwire_dtype_t = 0;
pub const WARPWIRE_F32: warpwire_dtype_t = 1;
pub const WARPWIRE_F16: warpwire_dtype_t = 2;
pub const WARPWIRE_BF16: warpwire_dtype_t = 3;
pub const WARPWIRE_E4M3: warpwire_dtype_t = 4;
pub const WARPWIRE_E5M2: warpwire_dtype_t = 5;
pub const WARPWIRE_I64: warpwire_dtype_t = 6;
pub const WARPWIRE_I32: warpwire_dtype_t = 7;
pub const WARPWIRE_I16: warpwire_dtype_t = 8;
pub const WARPWIRE_I8: warpwire_dtype_t = 9;
pub const WARPWIRE_U64: warpwire_dtype_t = 10;
pub const WARPWIRE_U32: warpwire_dtype_t = 11;
pub const WARPWIRE_U16: warpwire_dtype_t = 12;
pub const WARPWIRE_U8: warpwire_dtype_t = 13;

/// A reduction, like ncclRedOp_t.
pub type warpwire_op_t = u32;
pub const WARPWIRE_SUM: warpwire_op_t = 0;
pub const WARPWIRE_AVG: warpwire_op_t = 1;
pub const WARPWIRE_MIN: warpwire_op_t = 2;
pub const WARPWIRE_MAX: warpwire_op_t = 3;
pub const WARPWIRE_PRODUCT: warpwire_op_t = 4;
pub const WARPWIRE_BIT_AND: warpwire_op_t = 5;
pub const WARPWIRE_BIT_OR: warpwire_op_t = 6;
pub const WARPWIRE_BIT_XOR: warpwire_op_t = 7;

/// The staging and the state of collectives. They run in the order in which they were made, on whatever streams. A
/// call that is refused, or that fails, poisons it on all ranks.
pub struct warpwire_collectives_t {
    collectives: Collectives,
    comm: Arc<warpwire_comm_t>,
}

/// The operands of a collective. They can be the same memory, or the shorter this rank's part of the longer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct warpwire_operands_t {
    pub output: *mut c_void,
    pub input: *const c_void,
    /// The elements in one rank's part.
    pub count: usize,
    pub dtype: warpwire_dtype_t,
    /// If not null, an element on the host by which a sum first multiplies this rank's input, like NCCL's PreMulSum.
    pub factor: *const c_void,
}

/// One send or receive.
#[repr(C)]
pub struct warpwire_transfer_t {
    /// Not zero for a send.
    pub sends: c_int,
    pub peer: c_int,
    pub data: *mut c_void,
    pub count: usize,
    pub dtype: warpwire_dtype_t,
}

fn dtype_of(number: warpwire_dtype_t) -> Result<DType> {
    use DType::*;
    const ALL: [DType; 14] =
        [F64, F32, F16, Bf16, E4m3, E5m2, I64, I32, I16, I8, U64, U32, U16, U8];
    Ok(ALL[below("dtype", number, ALL.len())?])
}

fn op_of(number: warpwire_op_t) -> Result<ReduceOp> {
    use ReduceOp::*;
    const ALL: [ReduceOp; 8] = [Sum, Avg, Min, Max, Product, BitAnd, BitOr, BitXor];
    Ok(ALL[below("op", number, ALL.len())?])
}

/// The peers would wait for a call that is refused, so that aborts.
fn enqueue(
    all: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    call: impl FnOnce(&warpwire_collectives_t, &Stream) -> Result<()>,
) -> warpwire_status_t {
    enter(|| {
        let all = ALL.get(all)?;
        all.collectives.check()?;
        stream::on(stream, |stream| call(&all, stream))
            .inspect_err(|cause| all.collectives.abort(&cause.to_string()))
    })
}

unsafe fn collective(
    all: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    kind: Result<Kind>,
    operands: warpwire_operands_t,
) -> warpwire_status_t {
    enqueue(all, stream, |warpwire_collectives_t { collectives, comm }, stream| {
        let (warpwire_operands_t { output, input, count, .. }, dtype) =
            (operands, dtype_of(operands.dtype)?);
        let factor = (!operands.factor.is_null())
            .then(|| factor(&comm.comm, operands.factor, dtype, false))
            .transpose()?;
        let data =
            Data { output: ("output", output), input: ("input", input), count, dtype, factor };
        Call::new(&comm.comm, &comm.symmetric, kind?, data)?.run(collectives, stream)
    })
}

unsafe fn operand(
    all: &warpwire_collectives_t,
    name: &str,
    start: *const c_void,
    count: usize,
    dtype: warpwire_dtype_t,
) -> Result<Operand> {
    let dtype = dtype_of(dtype)?;
    Ok(Operand::from(&buffer(&all.comm.comm, name, start, bytes_of(count, dtype.size())?)?)
        .with_dtype(dtype))
}

/// Collective: creates it. `sms` is the most SMs that a call uses. For that and `staging_bytes`, 0 is the default.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_collectives_create(
    comm: *mut warpwire_comm_t,
    sms: usize,
    staging_bytes: usize,
    collectives: *mut *mut warpwire_collectives_t,
) -> warpwire_status_t {
    enter(|| {
        let (out, comm, builder) =
            (Out::new("collectives", collectives)?, COMMS.get(comm)?, Collectives::builder());
        let builder = if sms == 0 { builder } else { builder.sms(sms) };
        let builder =
            if staging_bytes == 0 { builder } else { builder.staging_bytes(staging_bytes) };
        out.set(
            ALL.insert(warpwire_collectives_t { collectives: builder.build(&comm.comm)?, comm }),
        );
        Ok(())
    })
}

/// Ends the handle. The calls in flight go on.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_collectives_destroy(
    collectives: *mut warpwire_collectives_t,
) -> warpwire_status_t {
    enter(|| ALL.remove(collectives).map(drop))
}

/// Reduces every rank's input into every rank's output, like ncclAllReduce. All get the same bits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_all_reduce(
    collectives: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    operands: warpwire_operands_t,
    op: warpwire_op_t,
) -> warpwire_status_t {
    collective(collectives, stream, op_of(op).map(Kind::AllReduce), operands)
}

/// Reduces every rank's input into the output of `root`, like ncclReduce.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_reduce(
    collectives: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    operands: warpwire_operands_t,
    op: warpwire_op_t,
    root: c_int,
) -> warpwire_status_t {
    collective(collectives, stream, op_of(op).map(|op| Kind::Reduce(op, root)), operands)
}

/// Reduces part r of every rank's input into the output of rank r, like ncclReduceScatter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_reduce_scatter(
    collectives: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    operands: warpwire_operands_t,
    op: warpwire_op_t,
) -> warpwire_status_t {
    collective(collectives, stream, op_of(op).map(Kind::ReduceScatter), operands)
}

/// Copies the input of rank r into part r of every rank's output, like ncclAllGather.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_all_gather(
    collectives: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    operands: warpwire_operands_t,
) -> warpwire_status_t {
    collective(collectives, stream, Ok(Kind::AllGather), operands)
}

/// Copies the input of rank r into part r of the output of `root`, like ncclGather.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_gather(
    collectives: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    operands: warpwire_operands_t,
    root: c_int,
) -> warpwire_status_t {
    collective(collectives, stream, Ok(Kind::Gather(root)), operands)
}

/// Copies part r of the input of `root` into the output of rank r, like ncclScatter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_scatter(
    collectives: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    operands: warpwire_operands_t,
    root: c_int,
) -> warpwire_status_t {
    collective(collectives, stream, Ok(Kind::Scatter(root)), operands)
}

/// Copies the input of `root` into every rank's output, like ncclBroadcast.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_broadcast(
    collectives: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    operands: warpwire_operands_t,
    root: c_int,
) -> warpwire_status_t {
    collective(collectives, stream, Ok(Kind::Broadcast(root)), operands)
}

/// Sends part r of the input to rank r, and receives part r of the output from it, like ncclAlltoAll.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_all_to_all(
    collectives: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    operands: warpwire_operands_t,
) -> warpwire_status_t {
    collective(collectives, stream, Ok(Kind::AllToAll), operands)
}

/// Sends `input_counts[r]` elements to each rank r, and receives `output_counts[r]` from it, like MPI_Alltoallv. The
/// parts lie one after another.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_all_to_all_uneven(
    collectives: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    output: *mut c_void,
    output_counts: *const usize,
    input: *const c_void,
    input_counts: *const usize,
    dtype: warpwire_dtype_t,
) -> warpwire_status_t {
    enqueue(collectives, stream, |all, stream| {
        let ranks = all.comm.comm.size();
        let (received, sent) = (
            slice("output_counts", output_counts, ranks)?,
            slice("input_counts", input_counts, ranks)?,
        );
        let total = |counts: &[usize]| {
            counts.iter().fold(0, |total: usize, &one| total.saturating_add(one))
        };
        let (to, from) = (
            operand(all, "output", output, total(received), dtype)?,
            operand(all, "input", input, total(sent), dtype)?,
        );
        all.collectives.all_to_all_uneven(stream, to, from, received, sent)
    })
}

/// Blocks the stream until every rank's has come this far, like nvshmemx_sync_all_on_stream.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_barrier(
    collectives: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
) -> warpwire_status_t {
    enqueue(collectives, stream, |all, stream| all.collectives.barrier(stream))
}

/// Runs sends and receives together, like ncclSend and ncclRecv in a group. Only the ranks that they name take part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_transfer(
    collectives: *mut warpwire_collectives_t,
    stream: *mut warpwire_stream_t,
    transfers: *const warpwire_transfer_t,
    count: usize,
) -> warpwire_status_t {
    enqueue(collectives, stream, |all, stream| {
        let bind = |&warpwire_transfer_t { sends, peer, data, count, dtype }| {
            let (data, peer) = (
                operand(all, "data", data, count, dtype)?,
                below("peer", peer, all.comm.comm.size())?,
            );
            Ok(if sends == 0 { Transfer::recv(data, peer) } else { Transfer::send(data, peer) })
        };
        all.collectives.batch(
            stream,
            &slice("transfers", transfers, count)?.iter().map(bind).collect::<Result<Vec<_>>>()?,
        )
    })
}
