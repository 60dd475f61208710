//! The calls that each thread makes by itself.

use crate::arguments::{elements, team};

function!(team_size, |call, which| Ok(team(call, which)?.size() as u64));

function!(team_index, |call, which| {
    let team = team(call, which)?;
    Ok(team.index_of(team.me()).map_or(u64::MAX, |index| index as u64))
});

function!(team_peer, |call, which, index| {
    let team = team(call, which)?;
    let size = team.size() as u64;
    if index >= size {
        return Err(call.fault("peer {} is out of range: the team has {}", [index, size]));
    }
    Ok(team.peer(index as usize)?.rank() as u64)
});

function!(is_direct, |call, peer| Ok(call.is_mapped(call.peer(peer)?).into()));

function!(pointer, |call, peer, table, start, local, len, common, offset, count, size| {
    let rank = call.peer(peer)?;
    let view =
        call.remote(rank, elements([table, start, local, len, common, offset], count, size))?;
    match view.on(rank) {
        Some(span) => Ok(span.as_ptr() as u64),
        None => {
            Err(call
                .fault("rank {} is not a direct peer, so its window has no address here", [peer]))
        }
    }
});

function!(fail, |call, message, a, b, c, d| Err(call.fault_with(message, [a, b, c, d])));
