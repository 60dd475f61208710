//! The collectives, their reductions, and sends and receives.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, Ordering};

use parking_lot::Mutex;
use warpwire::{DType, Factor, ReduceOp, Result, Stream};
use warpwire_bootstrap::{ensure, error};
use warpwire_capi_common::collective::{Call, Data, Kind, factor};
use warpwire_capi_common::memory::{buffer, bytes_of};
use warpwire_capi_common::pointers::{Out, below, text};
use warpwire_runtime::stream::lent;

use crate::entry::Status;
use crate::launch::{Message, Stage, Work};
use crate::rank::{Owner, Rank};
use crate::types::{self, CallConfig, Handle, OPS, RawStream, Versioned};
use crate::{comm, group};

/// The premultiplied sums, by their `ncclRedOp_t`.
static FACTORS: Mutex<BTreeMap<c_int, (Owner, DType, Factor)>> = Mutex::new(BTreeMap::new());

/// The arguments that all collectives start with: `sendbuff`, `recvbuff`, `count` and `datatype`.
type Arguments = (*const c_void, *mut c_void, usize, c_int);

fn reduction(rank: &Rank, op: c_int, dtype: DType) -> Result<(ReduceOp, Option<Factor>)> {
    if let Some(op) = usize::try_from(op).ok().and_then(|index| OPS.get(index)) {
        return Ok((*op, None));
    }
    match FACTORS.lock().get(&op) {
        Some((owner, made_for, factor)) if *owner == rank.owner() => {
            ensure!(
                *made_for == dtype,
                "the reduction was made for {made_for:?}, and the datatype is {dtype:?}"
            );
            Ok((ReduceOp::Sum, Some(factor.clone())))
        }
        _ => Err(error!(Invalid, "`op` is {op}, which is no reduction of this communicator")),
    }
}

/// Checks a collective's arguments now, so that a refusal leaves the communicator usable. As in NCCL, an empty one
/// is dropped.
unsafe fn prepare(
    rank: &Rank,
    (op, kind): (Option<c_int>, impl FnOnce(ReduceOp) -> Kind),
    (sendbuff, recvbuff, count, datatype): Arguments,
) -> Result<Option<Call>> {
    let dtype = types::dtype(datatype)?;
    let (count, dtype, (op, factor)) = match op {
        Some(op) => (count, dtype, reduction(rank, op, dtype)?),
        // Ranks may move the same bytes as different types.
        None => (bytes_of(count, dtype.size())?, DType::U8, (ReduceOp::Sum, None)),
    };
    let data = Data {
        output: ("recvbuff", recvbuff),
        input: ("sendbuff", sendbuff),
        count,
        dtype,
        factor,
    };
    let call = Call::new(&rank.comm, &rank.symmetric, kind(op), data)?;
    Ok((count > 0).then_some(call))
}

/// Returns the step that records the config's event, if it has one. As with NCCL on CUDA before 12.3, that comes
/// before the launch.
unsafe fn configure(rank: &Rank, config: *const CallConfig) -> Result<Option<Work>> {
    let Some(config) = CallConfig::read(config)? else { return Ok(None) };
    if !config.algorithms.is_null() && config.forces_algorithms != 0 {
        let wanted = text("algSelection", config.algorithms)?;
        ensure!(
            wanted.is_empty(),
            "algSelection is `{wanted}`, and warpwire has none of NCCL's algorithms"
        );
    }
    let event = config.launch_event.addr();
    let step = move |_: &Rank, stream: &Stream| lent::record(stream, event as *mut _);
    Ok((event != 0 && rank.comm.gpu().is_some()).then(|| Work::step(Stage::Collectives, step)))
}

unsafe fn collective(
    kind: (Option<c_int>, impl FnOnce(ReduceOp) -> Kind),
    data: Arguments,
    comm: Handle,
    stream: RawStream,
    config: *const CallConfig,
) -> Result<Status> {
    // The usual call is alone, and so has nothing to be put in order with.
    if config.is_null()
        && !group::is_open()
        && let (_, rank) = comm::find(comm)?
        && rank.comm.gpu().is_some()
    {
        rank.check_active()?;
        let launch = |call: Call| {
            lent::lend(&rank.comm, stream, |stream| call.run(&rank.collectives, stream))
        };
        return prepare(&rank, kind, data)?.map_or(Ok(()), launch).map(Status::from);
    }
    group::operations(comm, stream, |rank| {
        let step = |call: Call| {
            Work::step(Stage::Collectives, |rank, stream| call.run(&rank.collectives, stream))
        };
        Ok([configure(rank, config)?, prepare(rank, kind, data)?.map(step)].into_iter().flatten())
    })
}

/// As in NCCL, an empty message is not sent, and needs no receive.
unsafe fn message(
    sends: bool,
    (start, count, datatype): (*const c_void, usize, c_int),
    peer: c_int,
    comm: Handle,
    stream: RawStream,
) -> Result<Status> {
    group::operations(comm, stream, |rank| {
        let (bytes, peer) = (
            bytes_of(count, types::dtype(datatype)?.size())?,
            below("peer", peer, rank.comm.size())?,
        );
        let data = buffer(&rank.comm, if sends { "sendbuff" } else { "recvbuff" }, start, bytes)?;
        Ok((bytes > 0).then_some(Work::Message(Message { data, peer, sends })))
    })
}

/// Exports each collective with and without a config. In brackets are the arguments between `datatype` and `comm`.
macro_rules! collectives {
    ($($plain:ident, $configured:ident: [$($more:ident),*] $kind:expr;)*) => {$(
        calls!(
            fn $plain(
                from: *const c_void, to: *mut c_void, count: usize, datatype: c_int, $($more: c_int,)*
                comm: Handle, stream: RawStream,
            ) -> Result<Status> {
                collective($kind, (from, to, count, datatype), comm, stream, std::ptr::null())
            }

            fn $configured(
                from: *const c_void, to: *mut c_void, count: usize, datatype: c_int, $($more: c_int,)*
                comm: Handle, stream: RawStream, config: *const CallConfig,
            ) -> Result<Status> {
                collective($kind, (from, to, count, datatype), comm, stream, config)
            }
        );
    )*};
}

collectives! {
    ncclAllReduce, ncclAllReduceConfig: [op] (Some(op), Kind::AllReduce);
    ncclReduce, ncclReduceConfig: [op, root] (Some(op), |op| Kind::Reduce(op, root));
    ncclReduceScatter, ncclReduceScatterConfig: [op] (Some(op), Kind::ReduceScatter);
    ncclAllGather, ncclAllGatherConfig: [] (None, |_| Kind::AllGather);
    ncclAlltoAll, ncclAlltoAllConfig: [] (None, |_| Kind::AllToAll);
    ncclGather, ncclGatherConfig: [root] (None, |_| Kind::Gather(root));
    ncclScatter, ncclScatterConfig: [root] (None, |_| Kind::Scatter(root));
    ncclBroadcast, ncclBroadcastConfig: [root] (None, |_| Kind::Broadcast(root));
}

calls!(
    fn ncclBcast(
        data: *mut c_void,
        count: usize,
        datatype: c_int,
        root: c_int,
        comm: Handle,
        stream: RawStream,
    ) -> Result<Status> {
        collective(
            (None, |_| Kind::Broadcast(root)),
            (data, data, count, datatype),
            comm,
            stream,
            std::ptr::null(),
        )
    }

    fn ncclSend(
        from: *const c_void,
        count: usize,
        datatype: c_int,
        peer: c_int,
        comm: Handle,
        stream: RawStream,
    ) -> Result<Status> {
        message(true, (from, count, datatype), peer, comm, stream)
    }

    fn ncclRecv(
        to: *mut c_void,
        count: usize,
        datatype: c_int,
        peer: c_int,
        comm: Handle,
        stream: RawStream,
    ) -> Result<Status> {
        message(false, (to, count, datatype), peer, comm, stream)
    }

    fn ncclRedOpCreatePreMulSum(
        op: *mut c_int,
        scalar: *mut c_void,
        datatype: c_int,
        residence: c_int,
        comm: Handle,
    ) -> Result<()> {
        static NEXT: AtomicI32 = AtomicI32::new(0);
        let (op, dtype, (_, rank)) =
            (Out::new("op", op)?, types::dtype(datatype)?, comm::find(comm)?);
        let factor = factor(&rank.comm, scalar, dtype, below("residence", residence, 2)? == 0)?;
        // PyTorch makes one for each call, so the numbers come round again.
        let mut factors = FACTORS.lock();
        let numbers = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed) & c_int::MAX);
        let mut free =
            numbers.filter(|number| *number >= OPS.len() as c_int && !factors.contains_key(number));
        let number = free.next().expect("the numbers never end");
        factors.insert(number, (rank.owner(), dtype, factor));
        op.set(number);
        Ok(())
    }

    fn ncclRedOpDestroy(op: c_int, comm: Handle) -> Result<()> {
        let (owner, mut factors) = (comm::find(comm)?.1.owner(), FACTORS.lock());
        let is_its = factors.get(&op).is_some_and(|(maker, ..)| *maker == owner);
        ensure!(
            is_its,
            "`op` is {op}, which was not made on this communicator, or has been destroyed"
        );
        factors.remove(&op);
        Ok(())
    }
);
