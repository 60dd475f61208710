// The host's side of NCCL's device API. Part of nccl_device.h.
//
// These are C++ functions, and so not the library's symbols of the same names. Those refuse programs that were built
// with NVIDIA's header, whose kernels would read NCCL's own layouts.
#ifndef WARPWIRE_NCCL_HOST_H
#define WARPWIRE_NCCL_HOST_H

#include "types.h"

typedef enum { NCCL_GIN_CONNECTION_NONE, NCCL_GIN_CONNECTION_FULL, NCCL_GIN_CONNECTION_RAIL } ncclGinConnectionType_t;
typedef enum { NCCL_GIN_TYPE_NONE = 0, NCCL_GIN_TYPE_PROXY = 2, NCCL_GIN_TYPE_GDAKI = 3 } ncclGinType_t;

typedef struct ncclDevResourceRequirements {
    ncclDevResourceRequirements *next;
    size_t bufferSize, bufferAlign;
    ncclDevResourceHandle *outBufferHandle;
    int ginSignalCount, ginCounterCount;
    ncclGinSignal_t *outGinSignalStart;
    ncclGinCounter_t *outGinCounterStart;
    // Set by the functions that make a requirement for barriers.
    warpwireBarriers *barriers;
} ncclDevResourceRequirements_t;

typedef struct ncclTeamRequirements {
    ncclTeamRequirements *next;
    ncclTeam team;
    bool multimem;
    ncclMultimemHandle *outMultimemHandle;
} ncclTeamRequirements_t;

// Every context reaches every rank, is the devcomm's own, and has strong signals. So the fields that ask for those
// change nothing.
typedef struct ncclDevCommRequirements {
    int ginTrafficClass;
    ncclDevResourceRequirements *resourceRequirementsList;
    ncclTeamRequirements *teamRequirementsList;
    int barrierCount, lsaBarrierCount, railGinBarrierCount, worldGinBarrierCount;
    // Zero means four, if the devcomm uses GIN.
    int ginContextCount;
    int ginSignalCount, ginCounterCount, ginQueueDepth;
    ncclGinConnectionType_t ginConnectionType;
    bool lsaMultimem, ginForceEnable, ginExclusiveContexts, ginStrongSignalsRequired, ginVaSignalsRequired;
} ncclDevCommRequirements_t;

typedef struct ncclCommProperties {
    int rank, nRanks, cudaDev, nvmlDev, nLsaTeams;
    bool deviceApiSupport, multimemSupport, hostRmaSupport;
    ncclGinType_t ginType, railedGinType;
} ncclCommProperties_t;

#define NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER {NCCL_CONFIG_UNDEF_INT}
#define NCCL_COMM_PROPERTIES_INITIALIZER {}

// What the library needs of those requirements, and says of a communicator.
struct warpwireDevCommRequest {
    long long contexts, signals, counters, barriers, bytes, queueDepth, trafficClass, multimem;
};
struct warpwireCommFacts {
    int rank, nRanks, cudaDev, lsaSize, isGdaki;
};

extern "C" {
ncclResult_t warpwireNcclQuery(ncclComm_t comm, unsigned version, warpwireCommFacts *facts);
ncclResult_t warpwireNcclDevCommCreate(ncclComm_t comm, unsigned version, const warpwireDevCommRequest *request, warpwireDevComm *out);
ncclResult_t warpwireNcclDevCommDestroy(ncclComm_t comm, void *handle);
ncclResult_t warpwireNcclPointer(ncclWindow_t window, size_t offset, int peer, bool isLsa, void **out);
}

inline ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties *properties) {
    warpwireCommFacts it;
    const ncclResult_t result = warpwireNcclQuery(comm, WARPWIRE_DEVICE_VERSION, properties ? &it : nullptr);
    if (result != ncclSuccess) return result;
    const ncclGinType_t gin = it.isGdaki ? NCCL_GIN_TYPE_GDAKI : NCCL_GIN_TYPE_PROXY;
    *properties = {it.rank, it.nRanks, it.cudaDev, -1, it.nRanks / it.lsaSize, true, false, true, gin, gin};
    return ncclSuccess;
}

// They have no ranks if the communicator is not valid.
inline ncclTeam ncclTeamWorld(ncclComm_t comm) {
    warpwireCommFacts it;
    return warpwireNcclQuery(comm, WARPWIRE_DEVICE_VERSION, &it) ? ncclTeam{} : ncclTeam{it.nRanks, it.rank, 1};
}
inline ncclTeam ncclTeamLsa(ncclComm_t comm) {
    warpwireCommFacts it;
    return warpwireNcclQuery(comm, WARPWIRE_DEVICE_VERSION, &it) ? ncclTeam{} : ncclTeam{it.lsaSize, it.rank % it.lsaSize, 1};
}
inline ncclTeam ncclTeamRail(ncclComm_t comm) {
    const int inner = ncclTeamLsa(comm).nRanks;
    return inner ? ncclTeamOuterFactor(ncclTeamWorld(comm), inner) : ncclTeam{};
}
inline int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam team, int rank) { return ncclTeamWorld(comm).rank + warpwireDistance(team, rank); }
inline int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam team, int rank) { return ncclTeamLsa(comm).rank + warpwireDistance(team, rank); }

inline ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam, int count, warpwireBarriers *handle, ncclDevResourceRequirements *requirement) {
    if (!handle || !requirement || count < 0) return ncclInvalidArgument;
    *requirement = {};
    handle->count = count, requirement->barriers = handle;
    return ncclSuccess;
}
inline ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t, ncclTeam team, int count, warpwireBarriers *handle, ncclDevResourceRequirements *requirement) {
    return ncclLsaBarrierCreateRequirement(team, count, handle, requirement);
}

// Adds `count` to `total`, and returns where that range starts. A negative count makes a total that the library refuses.
inline long long warpwireReserve(long long &total, long long count) {
    const long long first = total;
    total = count < 0 || total < 0 ? -1 : total + count;
    return first;
}

inline void warpwireReserve(warpwireDevCommRequest &request, const ncclDevResourceRequirements &one) {
    const long long align = one.bufferAlign > warpwireResourceUnit ? one.bufferAlign : warpwireResourceUnit;
    warpwireReserve(request.bytes, (align - request.bytes % align) % align);
    const long long buffer = warpwireReserve(request.bytes, one.bufferSize), signal = warpwireReserve(request.signals, one.ginSignalCount),
                    counter = warpwireReserve(request.counters, one.ginCounterCount);
    if (one.outBufferHandle) *one.outBufferHandle = buffer / warpwireResourceUnit;
    if (one.outGinSignalStart) *one.outGinSignalStart = signal;
    if (one.outGinCounterStart) *one.outGinCounterStart = counter;
    if (one.barriers) one.barriers->first = warpwireReserve(request.barriers, one.barriers->count);
}

inline ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements *wanted, ncclDevComm *out) {
    if (!wanted || !out) return warpwireNcclDevCommCreate(comm, WARPWIRE_DEVICE_VERSION, nullptr, nullptr);
    warpwireDevCommRequest request = {0, wanted->ginSignalCount, wanted->ginCounterCount, 0, 0, wanted->ginQueueDepth, wanted->ginTrafficClass, wanted->lsaMultimem};
    const auto barriers = [&](warpwireBarriers &handle, int count) { handle = {uint32_t(warpwireReserve(request.barriers, count)), uint32_t(count)}; };
    barriers(out->lsaBarrier, wanted->lsaBarrierCount);
    barriers(out->railGinBarrier, wanted->railGinBarrierCount);
    barriers(out->worldGinBarrier, wanted->worldGinBarrierCount);
    // A barrier counts arrivals for each pair of ranks, so the steps of a hybrid one can share it.
    barriers(out->hybridLsaBarrier, wanted->barrierCount);
    static_cast<warpwireBarriers &>(out->hybridRailGinBarrier) = static_cast<warpwireBarriers &>(out->hybridWorldGinBarrier) = out->hybridLsaBarrier;
    for (const ncclDevResourceRequirements *one = wanted->resourceRequirementsList; one; one = one->next) warpwireReserve(request, *one);
    for (const ncclTeamRequirements *one = wanted->teamRequirementsList; one; one = one->next) request.multimem |= one->multimem;

    const bool usesGin = wanted->ginConnectionType != NCCL_GIN_CONNECTION_NONE || wanted->ginForceEnable || request.signals || request.counters;
    request.contexts = wanted->ginContextCount ? wanted->ginContextCount : usesGin ? 4 : 1;
    out->ginContextCount = request.contexts, out->ginSignalCount = request.signals, out->ginCounterCount = request.counters;
    return warpwireNcclDevCommCreate(comm, WARPWIRE_DEVICE_VERSION, &request, out);
}

// No kernel may still be using it.
inline ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm *devComm) {
    return warpwireNcclDevCommDestroy(comm, devComm ? devComm->handle : nullptr);
}

// They give null for a rank outside the LSA team.
inline ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsaRank, void **out) {
    return warpwireNcclPointer(window, offset, lsaRank, true, out);
}
inline ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **out) {
    return warpwireNcclPointer(window, offset, peer, false, out);
}

#endif
