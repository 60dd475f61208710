//! A kernel that says what it knows of a team.

use warpwire_device::prelude::*;

/// Start from the world.
pub const WORLD: usize = 0;
/// Start from the direct team.
pub const DIRECT: usize = 1;
/// Start from the rail team.
pub const RAIL: usize = 2;

/// How far [`describe_team`] looks for neighbours, each way.
pub const REACH: i32 = 9;

/// Narrows the team `base` by each of `strides`, and lists: its size; this rank; its members; the
/// order of `peers`; the neighbours; and the position of each rank of the world, or -1.
#[kernel]
pub fn describe_team(
    block: Block,
    comm: DevComm,
    base: usize,
    strides: Span<[usize; 3]>,
    out: Span<i32>,
) -> Result<()> {
    if !block.is_leader() {
        return Ok(());
    }
    let mut team = match base {
        WORLD => comm.world(),
        DIRECT => comm.direct(),
        _ => comm.rail(),
    };
    for i in 0..strides.len() {
        let [first, stride, size] = strides.load(i);
        team = team.strided(first, stride, size)?;
    }
    let mut used = 0;
    let mut list = |value: i32| {
        out.store(used, value);
        used += 1;
    };
    list(team.size() as i32);
    list(team.me().rank() as i32);
    for index in 0..team.size() {
        list(team.peer(index)?.rank() as i32);
    }
    for peer in team.peers() {
        list(peer.rank() as i32);
    }
    for steps in -REACH..=REACH {
        list(team.neighbour(steps).rank() as i32);
    }
    for rank in 0..comm.world().size() {
        list(team.index_of(comm.world().peer(rank)?).map_or(-1, |index| index as i32));
    }
    Ok(())
}
