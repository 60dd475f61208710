//! The host's side of NVIDIA's `nccl_device.h`. Kernels that were built with it read NCCL's own layouts, so all
//! that would lead to one is refused. Without those, each rank is a load/store team of its own.

use std::ffi::c_int;

use warpwire::{Error, Result};
use warpwire_bootstrap::error;

use crate::comm;
use crate::entry::{enter, report};
use crate::types::{Handle, Team};

const ALONE: Team = Team { ranks: 1, rank: 0, stride: 1 };

fn refusal() -> Error {
    error!(
        Unavailable,
        "this program was built with NVIDIA's headers for the device API, whose kernels warpwire cannot run; \
         compile it again with the flags of `warpwire config --nccl`"
    )
}

/// They ignore their arguments, which the calling convention allows.
macro_rules! refused {
    ($($name:ident),* $(,)?) => {$(
        calls!(
            fn $name() -> Result<()> {
                Err(refusal())
            }
        );
    )*};
}

refused!(
    ncclCftBarrierCreateRequirement,
    ncclDevCommCreate,
    ncclDevCommDestroy,
    ncclGetCftDeviceLeInfo,
    ncclGetLsaDevicePointer,
    ncclGetLsaMultimemDevicePointer,
    ncclGetMultimemDeviceLeInfo,
    ncclGetMultimemDevicePointer,
    ncclGetPeerDeviceLeInfo,
    ncclGetPeerDevicePointer,
    ncclGinBarrierCreateRequirement,
    ncclGinInboxA2ACreateRequirement,
    ncclGinOutboxCreateRequirement,
    ncclLLA2ACreateRequirement,
    ncclLsaBarrierCreateRequirement,
);

/// It has no ranks if the communicator is not valid.
fn world(comm: Handle) -> Team {
    let mut team = Team::default();
    enter("ncclTeamWorld", || -> Result<()> {
        let (_, rank) = comm::find(comm)?;
        team =
            Team { ranks: rank.comm.size() as c_int, rank: rank.comm.rank() as c_int, stride: 1 };
        Ok(())
    });
    team
}

fn distance(team: Team, rank: c_int) -> c_int {
    rank.wrapping_sub(team.rank).wrapping_mul(team.stride)
}

symbols!(
    fn ncclTeamWorld(comm: Handle) -> Team {
        world(comm)
    }

    fn ncclTeamRail(comm: Handle) -> Team {
        world(comm)
    }

    fn ncclTeamLsa(_comm: Handle) -> Team {
        ALONE
    }

    fn ncclTeamCft(_comm: Handle, _mode: c_int) -> Team {
        ALONE
    }

    fn ncclTeamCftMultimem(_comm: Handle) -> Team {
        ALONE
    }

    fn ncclTeamRankToWorld(comm: Handle, team: Team, rank: c_int) -> c_int {
        world(comm).rank.wrapping_add(distance(team, rank))
    }

    fn ncclTeamRankToLsa(_comm: Handle, team: Team, rank: c_int) -> c_int {
        distance(team, rank)
    }

    fn ncclLLA2ACalcSlots(_elements: c_int, _size: c_int) -> c_int {
        report("ncclLLA2ACalcSlots", &refusal());
        0
    }
);
