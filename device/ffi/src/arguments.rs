//! Turns a call's words into the device API's arguments.

use warpwire_abi::foreign::ForeignView;
use warpwire_device::foreign::{Call, Elements};
use warpwire_device::{Compare, CounterTick, Result, SignalAdd, Team};

use crate::flags::{COUNTER, DIRECT, EQUAL, GREATER, LESS, RAIL, SIGNAL, WEAK, WORLD};

#[inline(always)]
pub(crate) fn elements(
    [table, start, local, len, common, offset]: [u64; 6],
    count: u64,
    size: u64,
) -> Elements {
    Elements { view: ForeignView { table, start, local, len, common }, offset, count, size }
}

#[inline(always)]
pub(crate) fn addition(call: Call, flags: u64, signal: u64, value: u64) -> Result<SignalAdd> {
    let add = call.comm.signal(signal as usize)?.add(value);
    Ok(if flags & WEAK == 0 { add } else { add.weak() })
}

#[inline(always)]
pub(crate) fn notification(
    call: Call,
    [flags, signal, value, counter]: [u64; 4],
) -> Result<(Option<SignalAdd>, Option<CounterTick>)> {
    let add = if flags & SIGNAL == 0 { None } else { Some(addition(call, flags, signal, value)?) };
    let tick =
        if flags & COUNTER == 0 { None } else { Some(call.comm.counter(counter as usize)?.tick()) };
    Ok((add, tick))
}

#[inline(always)]
pub(crate) fn comparison(call: Call, which: u64) -> Result<Compare> {
    match which {
        LESS => Ok(Compare::Lt),
        EQUAL => Ok(Compare::Eq),
        GREATER => Ok(Compare::Gt),
        _ if which == LESS | EQUAL => Ok(Compare::Le),
        _ if which == LESS | GREATER => Ok(Compare::Ne),
        _ if which == EQUAL | GREATER => Ok(Compare::Ge),
        _ => Err(call.fault("there is no comparison {}", [which])),
    }
}

#[inline(always)]
pub(crate) fn team(call: Call, which: u64) -> Result<Team> {
    match which {
        WORLD => Ok(call.comm.world()),
        DIRECT => Ok(call.comm.direct()),
        RAIL => Ok(call.comm.rail()),
        _ => Err(call.fault("there is no team {}", [which])),
    }
}

/// The `size` members of `whole` at `first`, `first + stride` and so on; or all, if `size` is zero.
#[inline(always)]
pub(crate) fn part(call: Call, whole: Team, [first, stride, size]: [u64; 3]) -> Result<Team> {
    let members = whole.size() as u64;
    if size == 0 {
        return Ok(whole);
    }
    if stride == 0 || (first | stride | size) >> 31 != 0 || first + (size - 1) * stride >= members {
        let message = "{} members from {} with stride {} do not fit a team of {}";
        return Err(call.fault(message, [size, first, stride, members]));
    }
    whole.strided(first as usize, stride as usize, size as usize)
}
