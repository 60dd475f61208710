// The groups of threads that make a call together. Part of warpwire.cuh.
#ifndef WARPWIRE_GROUPS_CUH
#define WARPWIRE_GROUPS_CUH

#include "functions.h"

#define WARPWIRE_INLINE __device__ __forceinline__

#define WARPWIRE_FORWARD(name, group) \
    template <class... Words> WARPWIRE_INLINE static warpwire_word name(Words... words) { \
        return WARPWIRE_FUNCTION(name##_##group)(words...); \
    }

// The group's own version of each function.
#define WARPWIRE_FUNCTIONS(group) \
    struct Functions { \
        WARPWIRE_FORWARD(put, group) WARPWIRE_FORWARD(put_value, group) WARPWIRE_FORWARD(get, group) \
        WARPWIRE_FORWARD(signal, group) WARPWIRE_FORWARD(flush, group) WARPWIRE_FORWARD(wait, group) \
        WARPWIRE_FORWARD(read, group) WARPWIRE_FORWARD(reset, group) WARPWIRE_FORWARD(try_wait, group) \
        WARPWIRE_FORWARD(expect, group) WARPWIRE_FORWARD(barrier, group) WARPWIRE_FORWARD(hybrid_barrier, group) \
        WARPWIRE_FORWARD(progress, group) WARPWIRE_FORWARD(multimem_store, group) WARPWIRE_FORWARD(multimem_sum, group) \
        WARPWIRE_FORWARD(set, group) WARPWIRE_FORWARD(atomic, group) WARPWIRE_FORWARD(wait_until, group) \
    };

namespace warpwire {

// All threads of the block, in any number of dimensions.
struct Block {
    WARPWIRE_INLINE unsigned thread_rank() const { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
    WARPWIRE_INLINE unsigned size() const { return blockDim.x * blockDim.y * blockDim.z; }
    WARPWIRE_INLINE bool is_whole() const { return true; }
    WARPWIRE_INLINE void sync() const { __syncthreads(); }
    WARPWIRE_INLINE bool all(bool vote) const { return __syncthreads_and(vote); }
    WARPWIRE_FUNCTIONS(block)
};

// The calling thread's warp, which must have all 32 lanes.
struct Warp {
    WARPWIRE_INLINE unsigned thread_rank() const { return Block().thread_rank() % 32; }
    WARPWIRE_INLINE unsigned size() const { return 32; }
    WARPWIRE_INLINE bool is_whole() const { return (Block().thread_rank() | 31) < Block().size(); }
    WARPWIRE_INLINE void sync() const { __syncwarp(); }
    WARPWIRE_INLINE bool all(bool vote) const { return sync(), __all_sync(~0u, vote); }
    WARPWIRE_FUNCTIONS(warp)
};

// The calling thread alone.
struct Thread {
    WARPWIRE_INLINE unsigned thread_rank() const { return 0; }
    WARPWIRE_INLINE unsigned size() const { return 1; }
    WARPWIRE_INLINE bool is_whole() const { return true; }
    WARPWIRE_INLINE void sync() const {}
    WARPWIRE_INLINE bool all(bool vote) const { return vote; }
    WARPWIRE_FUNCTIONS(thread)
};

}  // namespace warpwire

#undef WARPWIRE_FORWARD
#undef WARPWIRE_FUNCTIONS

#endif
