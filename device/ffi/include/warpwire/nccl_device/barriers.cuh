// NCCL's three barrier sessions. Part of nccl_device.h.
//
// With `timeoutCycles`, a barrier waits for as many nanoseconds. One that misses its deadline fails as any other wait
// does, so none returns ncclTimeout.
#ifndef WARPWIRE_NCCL_BARRIERS_CUH
#define WARPWIRE_NCCL_BARRIERS_CUH

#include "gin.cuh"

// What a barrier covers besides direct stores: the members' puts to this rank, and this rank's gets.
enum ncclGinFenceLevel : uint32_t { None = 0, Relaxed = 0, Put = 1, Get = 2 };

WARPWIRE_ANYWHERE constexpr ncclGinFenceLevel operator|(ncclGinFenceLevel a, ncclGinFenceLevel b) { return ncclGinFenceLevel(uint32_t(a) | uint32_t(b)); }
WARPWIRE_ANYWHERE constexpr ncclGinFenceLevel operator&(ncclGinFenceLevel a, ncclGinFenceLevel b) { return ncclGinFenceLevel(uint32_t(a) & uint32_t(b)); }

struct ncclGinAllContexts {
    const ncclDevComm &comm;

    WARPWIRE_ANYWHERE constexpr ncclGinAllContexts(const ncclDevComm &comm) : comm(comm) {}
};

// The contexts that a GIN barrier covers.
struct warpwireContexts {
    const ncclDevComm &comm;
    uint32_t first, count;

    WARPWIRE_INLINE warpwireContexts(ncclGin gin) : comm(gin.comm), first(gin.contextId), count(1) {}
    WARPWIRE_INLINE warpwireContexts(ncclGinAllContexts all) : comm(all.comm), first(0), count(all.comm.ginContextCount) {}
};

// A barrier among a team. Its index is checked when it is used, since a hybrid session has some that never are.
template <class Coop> struct warpwireSession {
    Coop coop;
    const ncclDevComm &comm;
    ncclTeam team;
    warpwireBarriers handle;
    uint32_t index;

    WARPWIRE_INLINE void take(unsigned steps, uint32_t firstContext, uint32_t contexts, uint64_t timeoutNs, warpwire::Site site) const {
        const long long own = warpwireBelow(comm, "barrier {} is out of range: {} were asked for", index, handle.count, site);
        const warpwire::Members members(warpwire::Team::world, ncclTeamRankToWorld(comm, team, 0), team.stride, team.nRanks);
        warpwireAs(coop, [&](auto group) {
            const auto ours = warpwire::DevComm{comm.warpwire}.with_timeout_ns(timeoutNs);
            const auto barrier = ours.barrier(group, members, handle.first + own).contexts(firstContext, contexts);
            steps == WARPWIRE_ARRIVE ? barrier.arrive(site) : steps == WARPWIRE_WAIT ? barrier.wait(site) : barrier.sync(site);
        });
    }
};

template <class Coop> class ncclLsaBarrierSession {
  public:
    // A barrier with multimem is the same barrier.
    WARPWIRE_INLINE ncclLsaBarrierSession(Coop coop, const ncclDevComm &comm, ncclTeam team, ncclLsaBarrierHandle handle, uint32_t index,
                                          bool = false, ncclMultimemHandle = {})
        : it{coop, comm, team, handle, index} {}
    WARPWIRE_INLINE ncclLsaBarrierSession(Coop coop, const ncclDevComm &comm, ncclTeamTagLsa, uint32_t index, bool = false)
        : it{coop, comm, ncclTeamLsa(comm), comm.lsaBarrier, index} {}

    WARPWIRE_INLINE void arrive(Coop, cuda::memory_order, WARPWIRE_HERE) { it.take(WARPWIRE_ARRIVE, 0, 0, it.comm.warpwire.timeout_ns, site); }
    WARPWIRE_INLINE void wait(Coop coop, cuda::memory_order order, WARPWIRE_HERE) { wait(coop, order, it.comm.warpwire.timeout_ns, site); }
    WARPWIRE_INLINE void sync(Coop coop, cuda::memory_order order, WARPWIRE_HERE) { sync(coop, order, it.comm.warpwire.timeout_ns, site); }
    WARPWIRE_INLINE ncclResult_t wait(Coop, cuda::memory_order, uint64_t timeoutCycles, WARPWIRE_HERE) {
        return it.take(WARPWIRE_WAIT, 0, 0, timeoutCycles, site), ncclSuccess;
    }
    WARPWIRE_INLINE ncclResult_t sync(Coop, cuda::memory_order, uint64_t timeoutCycles, WARPWIRE_HERE) {
        return it.take(WARPWIRE_ARRIVE | WARPWIRE_WAIT, 0, 0, timeoutCycles, site), ncclSuccess;
    }

  private:
    warpwireSession<Coop> it;
};

template <class Coop> class ncclGinBarrierSession {
  public:
    WARPWIRE_INLINE ncclGinBarrierSession(Coop coop, warpwireContexts contexts, ncclTeam team, ncclGinBarrierHandle handle, uint32_t index)
        : it{coop, contexts.comm, team, handle, index}, contexts(contexts) {}
    WARPWIRE_INLINE ncclGinBarrierSession(Coop coop, warpwireContexts contexts, ncclTeamTagRail, uint32_t index)
        : ncclGinBarrierSession(coop, contexts, ncclTeamRail(contexts.comm), contexts.comm.railGinBarrier, index) {}
    WARPWIRE_INLINE ncclGinBarrierSession(Coop coop, warpwireContexts contexts, ncclTeamTagWorld, uint32_t index)
        : ncclGinBarrierSession(coop, contexts, ncclTeamWorld(contexts.comm), contexts.comm.worldGinBarrier, index) {}

    WARPWIRE_INLINE void sync(Coop coop, cuda::memory_order order, ncclGinFenceLevel fence = Put | Get, WARPWIRE_HERE) {
        sync(coop, order, fence, it.comm.warpwire.timeout_ns, site);
    }
    WARPWIRE_INLINE ncclResult_t sync(Coop, cuda::memory_order, ncclGinFenceLevel fence, uint64_t timeoutCycles, WARPWIRE_HERE) {
        it.take(WARPWIRE_ARRIVE | WARPWIRE_WAIT, contexts.first, fence & Put ? contexts.count : 0, timeoutCycles, site);
        for (uint32_t each = 0; (fence & Get) && each < contexts.count; each++) ncclGin(it.comm, contexts.first + each).flush(it.coop, {}, {}, site);
        return ncclSuccess;
    }

  private:
    warpwireSession<Coop> it;
    warpwireContexts contexts;
};

// Synchronises the inner team and then the outer one. To cover puts, the world's is one barrier among all ranks.
template <class Coop> class ncclBarrierSession {
  public:
    WARPWIRE_INLINE ncclBarrierSession(Coop coop, ncclTeam innerTeam, ncclTeam outerTeam, ncclGin gin, ncclLsaBarrierHandle innerHandle,
                                       ncclGinBarrierHandle outerHandle, uint32_t index, bool = false, ncclMultimemHandle = {})
        : ncclBarrierSession(coop, gin, innerTeam, innerHandle, outerTeam, outerHandle, index, INNER | OUTER) {}
    WARPWIRE_INLINE ncclBarrierSession(Coop coop, ncclTeamTagWorld, ncclGin gin, uint32_t index, bool = false)
        : ncclBarrierSession(coop, gin, index, INNER | OUTER | WORLD) {}
    WARPWIRE_INLINE ncclBarrierSession(Coop coop, ncclTeamTagLsa, const ncclDevComm &comm, uint32_t index, bool = false)
        : ncclBarrierSession(coop, ncclGin(comm, 0), index, INNER) {}
    WARPWIRE_INLINE ncclBarrierSession(Coop coop, ncclTeamTagRail, ncclGin gin, uint32_t index) : ncclBarrierSession(coop, gin, index, OUTER) {}

    WARPWIRE_INLINE ncclLsaBarrierSession<Coop> &lsaBarrier() { return inner; }
    WARPWIRE_INLINE ncclGinBarrierSession<Coop> &ginBarrier() { return outer; }

    WARPWIRE_INLINE void sync(Coop coop, cuda::memory_order order, ncclGinFenceLevel fence = Put | Get, WARPWIRE_HERE) {
        sync(coop, order, fence, timeoutNs, site);
    }
    WARPWIRE_INLINE ncclResult_t sync(Coop coop, cuda::memory_order order, ncclGinFenceLevel fence, uint64_t timeoutCycles, WARPWIRE_HERE) {
        if ((steps & WORLD) && (fence & Put)) return world.sync(coop, order, fence, timeoutCycles, site);
        if (steps & INNER) inner.sync(coop, order, timeoutCycles, site);
        if (steps & OUTER) outer.sync(coop, order, fence, timeoutCycles, site);
        return ncclSuccess;
    }

  private:
    enum : unsigned { INNER = 1, OUTER = 2, WORLD = 4 };

    WARPWIRE_INLINE ncclBarrierSession(Coop coop, ncclGin gin, uint32_t index, unsigned steps)
        : ncclBarrierSession(coop, gin, ncclTeamLsa(gin.comm), gin.comm.hybridLsaBarrier, ncclTeamRail(gin.comm), gin.comm.hybridRailGinBarrier, index, steps) {}
    WARPWIRE_INLINE ncclBarrierSession(Coop coop, ncclGin gin, ncclTeam innerTeam, ncclLsaBarrierHandle innerHandle, ncclTeam outerTeam,
                                       ncclGinBarrierHandle outerHandle, uint32_t index, unsigned steps)
        : inner(coop, gin.comm, innerTeam, innerHandle, index), outer(coop, gin, outerTeam, outerHandle, index),
          world(coop, gin, ncclTeamWorld(gin.comm), gin.comm.hybridWorldGinBarrier, index), timeoutNs(gin.comm.warpwire.timeout_ns), steps(steps) {}

    ncclLsaBarrierSession<Coop> inner;
    ncclGinBarrierSession<Coop> outer, world;
    uint64_t timeoutNs;
    unsigned steps;
};

template <class Coop>
WARPWIRE_INLINE void ncclGinBarrier(Coop coop, warpwireContexts contexts, ncclTeam team, ncclGinBarrierHandle handle, uint32_t index,
                                    cuda::memory_order order = cuda::memory_order_acq_rel, ncclGinFenceLevel fence = Put | Get, WARPWIRE_HERE) {
    ncclGinBarrierSession<Coop>(coop, contexts, team, handle, index).sync(coop, order, fence, site);
}

template <class Coop, class Tag>
WARPWIRE_INLINE void ncclGinBarrier(Coop coop, warpwireContexts contexts, Tag team, uint32_t index,
                                    cuda::memory_order order = cuda::memory_order_acq_rel, ncclGinFenceLevel fence = Put | Get, WARPWIRE_HERE) {
    ncclGinBarrierSession<Coop>(coop, contexts, team, index).sync(coop, order, fence, site);
}

template <class Coop, class Tag>
WARPWIRE_INLINE void ncclBarrier(Coop coop, Tag team, ncclGin gin, uint32_t index, cuda::memory_order order = cuda::memory_order_acq_rel,
                                 ncclGinFenceLevel fence = Put | Get, bool = false, WARPWIRE_HERE) {
    ncclBarrierSession<Coop>(coop, team, gin, index).sync(coop, order, fence, site);
}

#endif
