//! The calls that a block, a warp or a thread makes as a group.

use warpwire_device::foreign::{self, Call};
use warpwire_device::{
    AtomicCell, Bf16, Coop, F16, LocalMemory, Notify, Peer, Pod, Result, Span, Summable, View,
};

use crate::arguments::{addition, comparison, elements, notification, part, team};
use crate::flags::{
    ARRIVE, BFLOAT, COMPARE_SWAP, COUNTER, FETCH_ADD, FLOAT, FROM_PEER, HALF, SWAP, WAIT,
};

#[inline(always)]
fn put_one<T: Pod>(
    (call, coop, context): (Call, impl Coop, u64),
    (peer, to): (Peer, View<u8>),
    value: T,
    then: impl Notify,
) -> Result<()> {
    let misaligned =
        || call.fault("the target of a value is not aligned to its {} bytes", [to.len() as u64]);
    call.comm.gin(context as usize)?.put_value(
        coop,
        peer,
        to.cast().ok_or_else(misaligned)?,
        value,
        then,
    )
}

#[inline(always)]
fn sum<T: Summable>(call: Call, coop: impl Coop, to: Span<u8>, from: View<u8>) -> Result<()> {
    let misaligned = || {
        call.fault(
            "the elements of a sum are not aligned to their {} bytes",
            [size_of::<T>() as u64],
        )
    };
    let (to, from) = to.cast::<T>().zip(from.cast()).ok_or_else(misaligned)?;
    call.comm.multimem_sum(coop, to, from)
}

macro_rules! groups {
    ($($group:ident)*) => {$(
        pub mod $group {
            use super::*;

            function!(put $group, |
                call, context, peer,
                to_table, to_start, to_local, to_len, to_common, to_offset,
                table, start, local, len, common, offset,
                count, size, flags, signal, value, counter
            | {
                let (gin, peer) = (call.comm.gin(context as usize)?, call.peer(peer)?);
                let to = [to_table, to_start, to_local, to_len, to_common, to_offset];
                let to = call.remote(peer, elements(to, count, size))?;
                let from = call.local(elements([table, start, local, len, common, offset], count, size))?;
                let then = notification(call, [flags, signal, value, counter])?;
                gin.put(call.$group()?, peer, to, from, then).map(|()| 0)
            });

            function!(put_value $group, |
                call, context, peer, table, start, local, len, common, offset, bits, size, flags, signal, value, counter
            | {
                let (by, peer) = ((call, call.$group()?, context), call.peer(peer)?);
                let to = (peer, call.remote(peer, elements([table, start, local, len, common, offset], 1, size))?);
                let then = notification(call, [flags, signal, value, counter])?;
                match size {
                    1 => put_one(by, to, bits as u8, then),
                    2 => put_one(by, to, bits as u16, then),
                    4 => put_one(by, to, bits as u32, then),
                    8 => put_one(by, to, bits, then),
                    _ => Err(call.fault("a value has 1, 2, 4 or 8 bytes, not {}", [size])),
                }
                .map(|()| 0)
            });

            function!(get $group, |
                call, context, peer,
                to_table, to_start, to_local, to_len, to_common, to_offset,
                table, start, local, len, common, offset,
                count, size
            | {
                let (gin, peer) = (call.comm.gin(context as usize)?, call.peer(peer)?);
                let from = call.remote(peer, elements([table, start, local, len, common, offset], count, size))?;
                let to = [to_table, to_start, to_local, to_len, to_common, to_offset];
                gin.get(call.$group()?, peer, call.local(elements(to, count, size))?, from).map(|()| 0)
            });

            function!(multimem_store $group, |
                call, to_table, to_start, to_local, to_len, to_common, to_offset,
                table, start, local, len, common, offset, count, size
            | {
                let to = call.everywhere(elements([to_table, to_start, to_local, to_len, to_common, to_offset], count, size))?;
                let from = call.local(elements([table, start, local, len, common, offset], count, size))?;
                call.comm.multimem_store(call.$group()?, to, from).map(|()| 0)
            });

            function!(multimem_sum $group, |
                call, to_table, to_start, to_local, to_len, to_common, to_offset,
                table, start, local, len, common, offset, count, element
            | {
                let (coop, size) = (call.$group()?, if element == FLOAT { 4 } else { 2 });
                let from = call.everywhere(elements([table, start, local, len, common, offset], count, size))?;
                let to = call.local(elements([to_table, to_start, to_local, to_len, to_common, to_offset], count, size))?;
                match element {
                    FLOAT => sum::<f32>(call, coop, to.span(), from),
                    HALF => sum::<F16>(call, coop, to.span(), from),
                    BFLOAT => sum::<Bf16>(call, coop, to.span(), from),
                    _ => Err(call.fault("there is no element type {}", [element])),
                }
                .map(|()| 0)
            });

            function!(signal $group, |call, context, peer, flags, signal, value| {
                let (gin, add) = (call.comm.gin(context as usize)?, addition(call, flags, signal, value)?);
                gin.signal(call.$group()?, call.peer(peer)?, add).map(|()| 0)
            });

            function!(set $group, |call, context, peer, signal, value| {
                let (gin, set) = (call.comm.gin(context as usize)?, call.comm.signal(signal as usize)?.set(value));
                gin.signal(call.$group()?, call.peer(peer)?, set).map(|()| 0)
            });

            function!(atomic $group, |call, context, peer, table, start, local, len, common, offset, update, expected, value| {
                let (gin, coop, peer) = (call.comm.gin(context as usize)?, call.$group()?, call.peer(peer)?);
                let cell = call.remote(peer, elements([table, start, local, len, common, offset], 1, 8))?;
                let misaligned = || call.fault("the cell of a remote atomic is not aligned to its 8 bytes", []);
                let cell = cell.cast::<AtomicCell>().ok_or_else(misaligned)?;
                match update {
                    FETCH_ADD => gin.fetch_add(coop, peer, cell, value),
                    SWAP => gin.swap(coop, peer, cell, value),
                    COMPARE_SWAP => gin.compare_swap(coop, peer, cell, expected, value),
                    _ => Err(call.fault("there is no remote atomic {}", [update])),
                }
            });

            function!(flush $group, |call, context| {
                call.comm.gin(context as usize)?.flush(call.$group()?).map(|()| 0)
            });

            function!(wait $group, |call, context, flags, index, least, peer| {
                let (comm, coop, index) = (call.comm, call.$group()?, index as usize);
                let gin = comm.gin(context as usize)?;
                match flags & (COUNTER | FROM_PEER) {
                    0 => gin.wait(coop, comm.signal(index)?, least),
                    FROM_PEER => gin.wait_for(coop, call.peer(peer)?, comm.signal(index)?, least),
                    _ => gin.wait(coop, comm.counter(index)?, least),
                }
                .map(|()| 0)
            });

            function!(wait_until $group, |call, context, signal, compare, value| {
                let (gin, signal) = (call.comm.gin(context as usize)?, call.comm.signal(signal as usize)?);
                gin.wait_until(call.$group()?, signal, comparison(call, compare)?, value)
            });

            function!(try_wait $group, |call, context, signal, least, peer| {
                let (gin, signal) = (call.comm.gin(context as usize)?, call.comm.signal(signal as usize)?);
                gin.try_wait_for(call.$group()?, call.peer(peer)?, signal, least).map(u64::from)
            });

            function!(read $group, |call, flags, index| {
                let (comm, gin, coop) = (call.comm, call.comm.gin(0)?, call.$group()?);
                let value = match flags & COUNTER {
                    0 => comm.signal(index as usize).map(|one| coop.is_leader().then(|| gin.read(one))),
                    _ => comm.counter(index as usize).map(|one| coop.is_leader().then(|| gin.read(one))),
                }?;
                // A kernel that polls with this must not outlast a fault.
                call.check(coop).map(|()| coop.broadcast(value.unwrap_or(0)))
            });

            function!(reset $group, |call, flags, index| {
                let (comm, gin, coop) = (call.comm, call.comm.gin(0)?, call.$group()?);
                call.check(coop)?;
                match flags & COUNTER {
                    0 => comm.signal(index as usize).map(|one| coop.is_leader().then(|| gin.reset(one))),
                    _ => comm.counter(index as usize).map(|one| coop.is_leader().then(|| gin.reset(one))),
                }?;
                coop.sync();
                Ok(0)
            });

            function!(expect $group, |call, signal, more| {
                let (gin, signal, coop) = (call.comm.gin(0)?, call.comm.signal(signal as usize)?, call.$group()?);
                // No thread is still reading the value of the last call.
                coop.sync();
                if coop.is_leader() {
                    gin.expect(signal, more);
                }
                coop.sync();
                Ok(gin.shadow(signal))
            });

            function!(barrier $group, |call, which, first, stride, size, index, first_context, contexts, steps| {
                let team = part(call, team(call, which)?, [first, stride, size])?;
                if contexts != 0 {
                    call.comm.gin(first_context as usize)?;
                    call.comm.gin(first_context.saturating_add(contexts - 1) as usize)?;
                }
                let start = if contexts == 0 { 0 } else { first_context as usize };
                let session = call.comm.barrier(call.$group()?, team, index as usize)?;
                let session = session.contexts(start..start + contexts as usize);
                let arrival = if steps & ARRIVE == 0 { foreign::arrival(session) } else { session.arrive() };
                if steps & WAIT == 0 { Ok(0) } else { arrival.wait().map(|()| 0) }
            });

            function!(hybrid_barrier $group, |call, index| {
                call.comm.hybrid_barrier(call.$group()?, index as usize)?.sync().map(|()| 0)
            });

            function!(progress $group, |call| {
                let coop = call.$group()?;
                call.check(coop).map(|()| call.comm.progress(coop).into())
            });
        }
    )*};
}

groups!(block warp thread);
