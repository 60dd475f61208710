// The direct route's few instructions, for short transfers and waits. Part of warpwire.cuh.
//
// Each function returns whether it has done its work. If not, the caller goes on to the C function, which does
// everything else, and reports every fault.
#ifndef WARPWIRE_DIRECT_CUH
#define WARPWIRE_DIRECT_CUH

#include "groups.cuh"

namespace warpwire {
namespace direct {

// The polls with which a wait begins, before the C function takes up its deadline.
constexpr int POLLS = 16, IN_A_ROW = 8;

// Whether every peer is direct, and nothing needs recording.
WARPWIRE_INLINE bool is_plain(const warpwire_device_comm_t &comm) {
    return (comm.shape0 & (1ull << WARPWIRE_NETWORK_BIT | 1ull << WARPWIRE_INSPECTED_BIT)) == 0;
}

// Entry `index` of a table that never changes.
WARPWIRE_INLINE warpwire_word entry(warpwire_word table, warpwire_word index) {
    warpwire_word value;
    asm volatile("ld.global.nc.u64 %0, [%1];" : "=l"(value) : "l"(table + 8 * index));
    return value;
}

WARPWIRE_INLINE bool is_sound(const warpwire_device_comm_t &comm) {
    unsigned poison;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(poison) : "l"(comm.resources + WARPWIRE_POISON_AT) : "memory");
    return poison == 0;
}

WARPWIRE_INLINE warpwire_word signal_in(warpwire_word resources, const warpwire_device_comm_t &comm, warpwire_word signal) {
    return resources + comm.signals_at + signal * WARPWIRE_SIGNAL_BYTES;
}

// Lets each thread do its `share` of a transfer, and then adds to the signal, if `flags` has one.
template <class Group, class Share>
WARPWIRE_INLINE bool send(const warpwire_device_comm_t &comm, Group group, warpwire_word context, warpwire_word peer,
                          warpwire_word flags, warpwire_word signal, warpwire_word value, Share share) {
    const bool signals = flags & WARPWIRE_SIGNAL;
    if (!is_plain(comm) || !group.is_whole() || context >= comm.contexts || peer >= comm.size ||
        (flags & WARPWIRE_COUNTER) || (signals && signal >= comm.signals))
        return false;
    group.sync();
    const bool was_sound = is_sound(comm);
    const warpwire_word word = signals ? signal_in(entry(comm.resources + comm.peers_at, peer), comm, signal) : 0;
    share();
    const bool sound = group.all(was_sound);
    // After a fault some of the data may be missing, so no signal may announce it. Released to `wait`.
    if (signals && group.thread_rank() == 0)
        asm volatile("red.release.sys.global.add.u64 [%0], %1;" ::"l"(word), "l"(sound ? value : 0) : "memory");
    return sound;
}

WARPWIRE_INLINE bool spin(warpwire_word word, warpwire_word least) {
#pragma unroll 1
    for (int turn = 0; turn < POLLS; turn++) {
#pragma unroll
        for (int poll = 0; poll < IN_A_ROW; poll++) {
            warpwire_word seen;
            asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(seen) : "l"(word) : "memory");
            if ((long long)(seen - least) >= 0) return true;
        }
    }
    return false;
}

// A whole warp polls: that is one access, and a lane that polled alone would leave its warp diverged.
template <class Group>
WARPWIRE_INLINE bool wait(const warpwire_device_comm_t &comm, Group group, warpwire_word signal, warpwire_word least) {
    if (!is_plain(comm) || !group.is_whole() || signal >= comm.signals) return false;
    group.sync();
    return group.all(is_sound(comm) && (group.thread_rank() >= 32 || spin(signal_in(comm.resources, comm, signal), least)));
}

// Stores a value of up to 8 bytes in one access.
template <int Bytes> WARPWIRE_INLINE void store(warpwire_word address, warpwire_word bits) {
    if (Bytes == 8) asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(address), "l"(bits) : "memory");
    if (Bytes == 4) asm volatile("st.relaxed.sys.u32 [%0], %1;" ::"l"(address), "r"(unsigned(bits)) : "memory");
    if (Bytes == 2) asm volatile("st.u16 [%0], %1;" ::"l"(address), "r"(unsigned(bits)) : "memory");
    if (Bytes == 1) asm volatile("st.u8 [%0], %1;" ::"l"(address), "r"(unsigned(bits)) : "memory");
}

}  // namespace direct
}  // namespace warpwire

#endif
