// What NCCL's host and device calls share: teams, the devcomm and windows. Part of nccl_device.h.
#ifndef WARPWIRE_NCCL_TYPES_H
#define WARPWIRE_NCCL_TYPES_H

#include <stddef.h>
#include <stdint.h>

#include "../functions.h"

#ifdef __CUDACC__
#define WARPWIRE_ANYWHERE __host__ __device__ inline
#else
#define WARPWIRE_ANYWHERE inline
#endif

typedef uint32_t ncclGinSignal_t, ncclGinCounter_t, ncclDevResourceHandle, ncclDevResourceHandle_t;

// Member `i` is the rank `(i - rank) * stride` after the caller's.
typedef struct ncclTeam {
    int nRanks, rank, stride;
} ncclTeam_t;

struct ncclTeamTagWorld {};
struct ncclTeamTagLsa {};
struct ncclTeamTagRail {};

// A range of the devcomm's barriers.
struct warpwireBarriers {
    uint32_t first, count;
};
typedef struct ncclLsaBarrierHandle : warpwireBarriers {} ncclLsaBarrierHandle_t;
typedef struct ncclGinBarrierHandle : warpwireBarriers {} ncclGinBarrierHandle_t;
typedef struct ncclMultimemHandle {} ncclMultimemHandle_t;

// What an ncclWindow_t points to, in device memory. The address of each LSA peer's part follows it.
struct ncclWindow_vidmem {
    warpwire_device_view_t view;
    warpwire_word rank, lsaRank, lsaSize;
};

// The library fills this in.
struct warpwireDevComm {
    warpwire_device_comm_t warpwire;
    void *handle;
    ncclWindow_t resourceWindow;
    int rank, nRanks, lsaRank, lsaSize;
};

// Signal `s` of context `c` is warpwire's signal `c * ginSignalCount + s`, and counters are numbered alike.
typedef struct ncclDevComm : warpwireDevComm {
    uint32_t ginContextCount;
    int ginSignalCount, ginCounterCount;
    ncclLsaBarrierHandle lsaBarrier, hybridLsaBarrier;
    ncclGinBarrierHandle railGinBarrier, worldGinBarrier, hybridRailGinBarrier, hybridWorldGinBarrier;
    ncclMultimemHandle lsaMultimem;
} ncclDevComm_t;

// Consecutive groups of `innerSize` members; and the members with the caller's position in each.
WARPWIRE_ANYWHERE ncclTeam ncclTeamInnerFactor(ncclTeam parent, int innerSize) {
    return {innerSize, parent.rank % innerSize, parent.stride};
}
WARPWIRE_ANYWHERE ncclTeam ncclTeamOuterFactor(ncclTeam parent, int innerSize) {
    return {parent.nRanks / innerSize, parent.rank / innerSize, parent.stride * innerSize};
}

WARPWIRE_ANYWHERE int warpwireDistance(ncclTeam team, int member) { return (member - team.rank) * team.stride; }

// The position in `a` of member `bPeer` of `b`, and whether it has one.
WARPWIRE_ANYWHERE int ncclTeamRankToTeam(ncclTeam a, ncclTeam b, int bPeer) { return a.rank + warpwireDistance(b, bPeer) / a.stride; }
WARPWIRE_ANYWHERE bool ncclTeamRankIsMember(ncclTeam a, ncclTeam b, int bPeer) {
    return warpwireDistance(b, bPeer) % a.stride == 0 && unsigned(ncclTeamRankToTeam(a, b, bPeer)) < unsigned(a.nRanks);
}

// The position in `parent` of the `index`th member that `subset` lacks.
WARPWIRE_ANYWHERE int ncclTeamRankInDifference(ncclTeam parent, ncclTeam subset, int index) {
    const int first = ncclTeamRankToTeam(parent, subset, 0), gap = subset.stride / parent.stride - 1;
    const int passed = index < first ? 0 : gap == 0 ? subset.nRanks : (index - first) / gap + 1;
    return index + (passed < subset.nRanks ? passed : subset.nRanks);
}

WARPWIRE_ANYWHERE ncclTeam ncclTeamWorld(const ncclDevComm &comm) { return {comm.nRanks, comm.rank, 1}; }
WARPWIRE_ANYWHERE ncclTeam ncclTeamLsa(const ncclDevComm &comm) { return {comm.lsaSize, comm.lsaRank, 1}; }
WARPWIRE_ANYWHERE ncclTeam ncclTeamRail(const ncclDevComm &comm) { return ncclTeamOuterFactor(ncclTeamWorld(comm), comm.lsaSize); }
WARPWIRE_ANYWHERE int ncclTeamRankToWorld(const ncclDevComm &comm, ncclTeam team, int rank) { return comm.rank + warpwireDistance(team, rank); }
WARPWIRE_ANYWHERE int ncclTeamRankToLsa(const ncclDevComm &comm, ncclTeam team, int rank) { return comm.lsaRank + warpwireDistance(team, rank); }

// A handle counts units of this many bytes in the devcomm's resource window.
constexpr size_t warpwireResourceUnit = 128;
WARPWIRE_ANYWHERE size_t ncclGetResourceBufferOffset(ncclDevResourceHandle handle) { return handle * warpwireResourceUnit; }

#endif
