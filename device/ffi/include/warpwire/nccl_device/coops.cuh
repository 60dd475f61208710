// NCCL's groups of threads, and how each makes one of warpwire's calls. Part of nccl_device.h.
#ifndef WARPWIRE_NCCL_COOPS_CUH
#define WARPWIRE_NCCL_COOPS_CUH

#include "../../warpwire.cuh"

template <int N> struct ncclCoopTile {
    static_assert(N >= 1 && N <= 32 && (N & (N - 1)) == 0, "a tile is a power of two, up to 32");
    WARPWIRE_INLINE int thread_rank() const { return warpwire::Warp().thread_rank() % N; }
    WARPWIRE_INLINE constexpr int size() const { return N; }
    WARPWIRE_INLINE constexpr int num_threads() const { return N; }
    WARPWIRE_INLINE uint32_t laneMask() const { return ~0u >> (32 - N) << (warpwire::Warp().thread_rank() / N * N); }
    WARPWIRE_INLINE void sync() const {
        if (N > 1) __syncwarp(laneMask());
    }
};
typedef ncclCoopTile<1> ncclCoopThread;
typedef ncclCoopTile<32> ncclCoopWarp;

struct ncclCoopLanes {
    uint32_t lmask;

    WARPWIRE_INLINE constexpr ncclCoopLanes(uint32_t lanes = ~0u) : lmask(lanes) {}
    WARPWIRE_INLINE int thread_rank() const { return __popc(lmask & ~(~0u << warpwire::Warp().thread_rank())); }
    WARPWIRE_INLINE int size() const { return __popc(lmask); }
    WARPWIRE_INLINE int num_threads() const { return size(); }
    WARPWIRE_INLINE uint32_t laneMask() const { return lmask; }
    WARPWIRE_INLINE void sync() const { __syncwarp(lmask); }
};

// Consecutive warps, which synchronise at the hardware's barrier `id + 1`.
struct ncclCoopWarpSpan {
    int warp0, nWarps, id;

    WARPWIRE_INLINE constexpr ncclCoopWarpSpan(int first, int warps, int id) : warp0(first), nWarps(warps), id(id) {}
    WARPWIRE_INLINE int thread_rank() const { return threadIdx.x - 32 * warp0; }
    WARPWIRE_INLINE int size() const { return 32 * nWarps; }
    WARPWIRE_INLINE int num_threads() const { return size(); }
    WARPWIRE_INLINE void sync() const { asm volatile("barrier.sync %0, %1;" ::"r"(id + 1), "r"(size()) : "memory"); }
};

struct ncclCoopCta {
    WARPWIRE_INLINE int thread_rank() const { return threadIdx.x; }
    WARPWIRE_INLINE int size() const { return blockDim.x; }
    WARPWIRE_INLINE int num_threads() const { return size(); }
    WARPWIRE_INLINE void sync() const { __syncthreads(); }
};

// Any of those, chosen at run time.
class ncclCoopAny {
  public:
    template <int N> WARPWIRE_INLINE ncclCoopAny(ncclCoopTile<N> tile) : lanes(tile.laneMask()) {}
    WARPWIRE_INLINE ncclCoopAny(ncclCoopLanes lanes) : lanes(lanes) {}
    WARPWIRE_INLINE ncclCoopAny(ncclCoopWarpSpan span) : span(span) {}
    WARPWIRE_INLINE ncclCoopAny(ncclCoopCta) {}

    WARPWIRE_INLINE int thread_rank() const { return lanes.lmask ? lanes.thread_rank() : span.thread_rank(); }
    WARPWIRE_INLINE int size() const { return lanes.lmask ? lanes.size() : span.nWarps ? span.size() : blockDim.x; }
    WARPWIRE_INLINE int num_threads() const { return size(); }
    WARPWIRE_INLINE void sync() const { lanes.lmask ? lanes.sync() : span.nWarps ? span.sync() : __syncthreads(); }

  private:
    ncclCoopLanes lanes{0};
    ncclCoopWarpSpan span{0, 0, 0};
};

WARPWIRE_INLINE ncclCoopLanes ncclCoopCoalesced() { return __activemask(); }
WARPWIRE_INLINE ncclCoopLanes ncclCoopCoalesced(ncclCoopLanes lanes) { return lanes; }
template <int N> WARPWIRE_INLINE ncclCoopTile<N> ncclCoopCoalesced(ncclCoopTile<N> tile) { return tile; }
WARPWIRE_INLINE ncclCoopWarp ncclCoopCoalesced(ncclCoopWarpSpan) { return {}; }
WARPWIRE_INLINE ncclCoopWarp ncclCoopCoalesced(ncclCoopCta) { return {}; }

// Returns the `value` of the group's thread `root`.
template <class T> WARPWIRE_INLINE T ncclCoopBcast(ncclCoopLanes coop, T value, int root, bool = true) {
    uint32_t words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &value, sizeof(T));
    for (uint32_t &word : words) word = __shfl_sync(coop.lmask, word, __fns(coop.lmask, 0, root + 1));
    memcpy(&value, words, sizeof(T));
    return value;
}
template <int N, class T> WARPWIRE_INLINE T ncclCoopBcast(ncclCoopTile<N> coop, T value, int root, bool = true) {
    return ncclCoopBcast(ncclCoopLanes(coop.laneMask()), value, root);
}
template <class Coop, class T> WARPWIRE_INLINE T warpwireBcast(Coop coop, int slot, T value, int root) {
    __shared__ __align__(16) char slots[16][sizeof(T)];
    coop.sync();
    if (coop.thread_rank() == root) memcpy(slots[slot], &value, sizeof(T));
    coop.sync();
    memcpy(&value, slots[slot], sizeof(T));
    return value;
}
template <class T> WARPWIRE_INLINE T ncclCoopBcast(ncclCoopWarpSpan coop, T value, int root, bool = true) {
    return warpwireBcast(coop, coop.id, value, root);
}
template <class T> WARPWIRE_INLINE T ncclCoopBcast(ncclCoopCta coop, T value, int root, bool = true) {
    return warpwireBcast(coop, 0, value, root);
}

// Has `coop` make `call` as one of warpwire's groups. Any but those makes it through its first thread. That
// includes the groups of CUDA's cooperative_groups.
template <class Call> WARPWIRE_INLINE void warpwireAs(ncclCoopCta, Call call) { call(warpwire::Block()); }
template <class Call> WARPWIRE_INLINE void warpwireAs(ncclCoopWarp, Call call) { call(warpwire::Warp()); }
template <class Call> WARPWIRE_INLINE void warpwireAs(ncclCoopThread, Call call) { call(warpwire::Thread()); }
template <class Coop, class Call> WARPWIRE_INLINE void warpwireAs(Coop coop, Call call) {
    coop.sync();
    if (coop.thread_rank() == 0) call(warpwire::Thread());
    coop.sync();
}

#endif
