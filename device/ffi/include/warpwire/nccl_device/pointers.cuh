// Pointers into windows. Part of nccl_device.h.
#ifndef WARPWIRE_NCCL_POINTERS_CUH
#define WARPWIRE_NCCL_POINTERS_CUH

#include "../../warpwire.cuh"
#include "types.h"

WARPWIRE_INLINE void *ncclGetLocalPointer(ncclWindow_t window, size_t offset) {
    return reinterpret_cast<char *>(__ldg(&window->view.local)) + offset;
}

// These give null for a rank outside the LSA team.
WARPWIRE_INLINE void *ncclGetLsaPointer(ncclWindow_t window, size_t offset, int peer) {
    if (warpwire_word(peer) >= __ldg(&window->lsaSize)) return nullptr;
    return reinterpret_cast<char *>(__ldg(reinterpret_cast<const warpwire_word *>(window + 1) + peer)) + offset;
}
WARPWIRE_INLINE void *ncclGetPeerPointer(ncclWindow_t window, size_t offset, ncclTeam team, int peer) {
    return ncclGetLsaPointer(window, offset, int(__ldg(&window->lsaRank)) + warpwireDistance(team, peer));
}
WARPWIRE_INLINE void *ncclGetPeerPointer(ncclWindow_t window, size_t offset, int peer) {
    return ncclGetPeerPointer(window, offset, ncclTeam{0, int(__ldg(&window->rank)), 1}, peer);
}

// A program that has asked for multimem has been refused already.
WARPWIRE_INLINE void *ncclGetLsaMultimemPointer(ncclWindow_t, size_t, const ncclDevComm &comm, warpwire::Site site = warpwire::Site()) {
    warpwire::DevComm{comm.warpwire}.fail("warpwire has no multimem", 0, 0, 0, 0, site);
    return nullptr;
}

template <class T> struct ncclSymPtr {
    using ElementType = T;
    ncclWindow_t window;
    size_t offset;

    WARPWIRE_ANYWHERE constexpr ncclSymPtr(ncclWindow_t window = nullptr, size_t offset = 0) : window(window), offset(offset) {}
    template <class U> WARPWIRE_ANYWHERE operator ncclSymPtr<U>() const { return {window, offset}; }

    WARPWIRE_ANYWHERE ncclSymPtr operator+(long long more) const { return {window, offset + more * sizeof(T)}; }
    WARPWIRE_ANYWHERE ncclSymPtr operator-(long long less) const { return *this + -less; }
    WARPWIRE_ANYWHERE ncclSymPtr &operator+=(long long more) { return *this = *this + more; }
    WARPWIRE_ANYWHERE ncclSymPtr &operator-=(long long less) { return *this = *this - less; }
    friend WARPWIRE_ANYWHERE long long operator-(ncclSymPtr a, ncclSymPtr b) { return (long long)(a.offset - b.offset) / (long long)sizeof(T); }
    friend WARPWIRE_ANYWHERE bool operator==(ncclSymPtr a, ncclSymPtr b) { return a.window == b.window && a.offset == b.offset; }
    friend WARPWIRE_ANYWHERE bool operator!=(ncclSymPtr a, ncclSymPtr b) { return !(a == b); }

    WARPWIRE_INLINE T *localPtr() const { return static_cast<T *>(ncclGetLocalPointer(window, offset)); }
    WARPWIRE_INLINE T *lsaPtr(int peer) const { return static_cast<T *>(ncclGetLsaPointer(window, offset, peer)); }
    WARPWIRE_INLINE T *peerPtr(int peer) const { return static_cast<T *>(ncclGetPeerPointer(window, offset, peer)); }
    WARPWIRE_INLINE T *peerPtr(ncclTeam team, int peer) const { return static_cast<T *>(ncclGetPeerPointer(window, offset, team, peer)); }
};

WARPWIRE_INLINE ncclSymPtr<char> ncclGetResourceBuffer(const ncclDevComm &comm, ncclDevResourceHandle handle) {
    return {comm.resourceWindow, ncclGetResourceBufferOffset(handle)};
}
WARPWIRE_INLINE void *ncclGetResourceBufferLocalPointer(const ncclDevComm &comm, ncclDevResourceHandle handle) {
    return ncclGetResourceBuffer(comm, handle).localPtr();
}
WARPWIRE_INLINE void *ncclGetResourceBufferLsaPointer(const ncclDevComm &comm, ncclDevResourceHandle handle, int peer) {
    return ncclGetResourceBuffer(comm, handle).lsaPtr(peer);
}
WARPWIRE_INLINE void *ncclGetResourceBufferPeerPointer(const ncclDevComm &comm, ncclDevResourceHandle handle, ncclTeam team, int peer) {
    return ncclGetResourceBuffer(comm, handle).peerPtr(team, peer);
}

#endif
