// ncclGin: put, get, signals and counters. Part of nccl_device.h.
#ifndef WARPWIRE_NCCL_GIN_CUH
#define WARPWIRE_NCCL_GIN_CUH

#include <cuda/atomic>

#include "coops.cuh"
#include "pointers.cuh"

struct ncclGin_None {};
struct ncclGin_StrongSignalInc { ncclGinSignal_t signal; };
struct ncclGin_WeakSignalInc { ncclGinSignal_t signal; };
struct ncclGin_StrongSignalAdd { ncclGinSignal_t signal; uint64_t value; };
struct ncclGin_WeakSignalAdd { ncclGinSignal_t signal; uint64_t value; };
struct ncclGin_WeakCounterInc { ncclGinCounter_t counter; };
typedef ncclGin_StrongSignalInc ncclGin_SignalInc;
typedef ncclGin_StrongSignalAdd ncclGin_SignalAdd;
typedef ncclGin_WeakCounterInc ncclGin_CounterInc;

// Hints and promises, which are accepted and change nothing: every operation releases at system scope, every wait
// acquires, and each window knows its segments.
enum ncclGinResourceSharingMode { NCCL_GIN_RESOURCE_SHARING_GPU, NCCL_GIN_RESOURCE_SHARING_CTA, NCCL_GIN_RESOURCE_SHARING_THREAD };
enum ncclGinOptFlags { ncclGinOptFlagsDefault, ncclGinOptFlagsMaySkipCreditCheck, ncclGinOptFlagsAggregateRequests };
struct ncclGinDescriptorSmem { char unused; };
struct ncclGin_DescriptorSmem { ncclGinDescriptorSmem *descriptor; };
struct ncclGin_SegmentDevice {};
struct ncclGin_SegmentMixed {};
struct ncclGin_SegmentHostNuma {};
typedef struct {} ncclGinRequest_t;

// Takes any of them.
struct warpwireHint {
    warpwireHint() = default;
    template <class T> WARPWIRE_INLINE warpwireHint(T) {}
};

// The last parameter of a call.
#define WARPWIRE_HERE warpwire::Site site = warpwire::Site()

// Returns `index`, or fails with `message` if it is not below `count`.
WARPWIRE_INLINE long long warpwireBelow(const ncclDevComm &comm, const char *message, long long index, long long count, warpwire::Site site) {
    if (warpwire_word(index) >= warpwire_word(count)) warpwire::DevComm{comm.warpwire}.fail(message, index, count, 0, 0, site);
    return index;
}

struct ncclGin {
    const ncclDevComm &comm;
    uint32_t contextId;

    WARPWIRE_INLINE ncclGin(const ncclDevComm &comm, int context, warpwireHint = {}, WARPWIRE_HERE)
        : comm(comm), contextId(warpwireBelow(comm, "context {} is out of range: the devcomm has {}", context, comm.ginContextCount, site)) {}

    template <class Remote = ncclGin_None, class Local = ncclGin_None, class Coop = ncclCoopThread>
    WARPWIRE_INLINE void put(ncclTeam team, int peer, ncclWindow_t to, size_t toOffset, ncclWindow_t from, size_t fromOffset, size_t bytes,
                             Remote remote = {}, Local local = {}, Coop coop = {}, warpwireHint = {}, warpwireHint = {},
                             warpwireHint = {}, warpwireHint = {}, warpwireHint = {}, WARPWIRE_HERE) const {
        const warpwire::Notify then = notify(remote, site) | notify(local, site);
        const long long rank = rankOf(team, peer, site);
        const warpwire::Place<char> target = at<char>(to, toOffset, site), source = at<char>(from, fromOffset, site);
        warpwireAs(coop, [&](auto group) { gin().put(group, rank, target, source, bytes, then, site); });
    }

    template <class T, class Remote = ncclGin_None, class Local = ncclGin_None, class Coop = ncclCoopThread>
    WARPWIRE_INLINE void put(ncclTeam team, int peer, ncclSymPtr<T> to, ncclSymPtr<T> from, size_t count, Remote remote = {},
                             Local local = {}, Coop coop = {}, warpwireHint = {}, warpwireHint = {}, warpwireHint = {},
                             warpwireHint = {}, warpwireHint = {}, WARPWIRE_HERE) const {
        const size_t bytes = count >> 48 ? ~size_t(0) : count * sizeof(T);
        put(team, peer, to.window, to.offset, from.window, from.offset, bytes, remote, local, coop, {}, {}, {}, {}, {}, site);
    }

    template <class T, class Remote = ncclGin_None, class Coop = ncclCoopThread>
    WARPWIRE_INLINE void putValue(ncclTeam team, int peer, ncclWindow_t to, size_t offset, T value, Remote remote = {}, Coop coop = {},
                                  warpwireHint = {}, warpwireHint = {}, warpwireHint = {}, warpwireHint = {}, WARPWIRE_HERE) const {
        const warpwire::Notify then = notify(remote, site);
        const long long rank = rankOf(team, peer, site);
        const warpwire::Place<T> target = at<T>(to, offset, site);
        warpwireAs(coop, [&](auto group) { gin().put_value(group, rank, target, value, then, site); });
    }

    template <class T, class Remote = ncclGin_None, class Coop = ncclCoopThread>
    WARPWIRE_INLINE void putValue(ncclTeam team, int peer, ncclSymPtr<T> to, T value, Remote remote = {}, Coop coop = {},
                                  warpwireHint = {}, warpwireHint = {}, warpwireHint = {}, warpwireHint = {}, WARPWIRE_HERE) const {
        putValue(team, peer, to.window, to.offset, value, remote, coop, {}, {}, {}, {}, site);
    }

    template <class Coop = ncclCoopThread>
    WARPWIRE_INLINE void get(ncclTeam team, int peer, ncclWindow_t from, size_t fromOffset, ncclWindow_t to, size_t toOffset, size_t bytes,
                             Coop coop = {}, warpwireHint = {}, warpwireHint = {}, warpwireHint = {}, WARPWIRE_HERE) const {
        const long long rank = rankOf(team, peer, site);
        const warpwire::Place<char> target = at<char>(to, toOffset, site), source = at<char>(from, fromOffset, site);
        warpwireAs(coop, [&](auto group) { gin().get(group, rank, target, source, bytes, site); });
    }

    template <class Remote, class Coop = ncclCoopThread>
    WARPWIRE_INLINE void signal(ncclTeam team, int peer, Remote remote, Coop coop = {}, warpwireHint = {}, warpwireHint = {},
                                warpwireHint = {}, warpwireHint = {}, WARPWIRE_HERE) const {
        const warpwire::Notify add = notify(remote, site);
        const long long rank = rankOf(team, peer, site);
        if (add.flags) warpwireAs(coop, [&](auto group) { gin().signal(group, rank, add, site); });
    }

    template <class Coop> WARPWIRE_INLINE void flush(Coop coop, warpwireHint = {}, warpwireHint = {}, WARPWIRE_HERE) const {
        warpwireAs(coop, [&](auto group) { gin().flush(group, site); });
    }

    // Operations make progress by themselves, so it is `wait` that flushes, for all peers.
    template <class Coop = ncclCoopThread>
    WARPWIRE_INLINE void flushAsync(ncclTeam, uint32_t, ncclGinRequest_t *, Coop coop = {}, warpwireHint = {}, warpwireHint = {}) const {
        coop.sync();
    }
    template <class Coop = ncclCoopThread>
    WARPWIRE_INLINE void wait(ncclGinRequest_t &, Coop coop = {}, warpwireHint = {}, warpwireHint = {}, WARPWIRE_HERE) const {
        flush(coop, {}, {}, site);
    }

    WARPWIRE_INLINE uint64_t readSignal(ncclGinSignal_t signal, int bits = 64, warpwireHint = {}, WARPWIRE_HERE) const {
        return low(gin().read(warpwire::Thread(), signalOf(signal, site), site), bits);
    }
    WARPWIRE_INLINE uint64_t readCounter(ncclGinCounter_t counter, int bits = 56, warpwireHint = {}, WARPWIRE_HERE) const {
        return low(gin().read(warpwire::Thread(), counterOf(counter, site), site), bits);
    }

    template <class Coop>
    WARPWIRE_INLINE void waitSignal(Coop coop, ncclGinSignal_t signal, uint64_t least, int bits = 64, warpwireHint = {}, WARPWIRE_HERE) const {
        await(coop, signalOf(signal, site), least, bits, site);
    }
    template <class Coop>
    WARPWIRE_INLINE void waitCounter(Coop coop, ncclGinCounter_t counter, uint64_t least, int bits = 56, warpwireHint = {}, WARPWIRE_HERE) const {
        await(coop, counterOf(counter, site), least, bits, site);
    }

    WARPWIRE_INLINE void resetSignal(ncclGinSignal_t signal, WARPWIRE_HERE) const { gin().reset(warpwire::Thread(), signalOf(signal, site), site); }
    WARPWIRE_INLINE void resetCounter(ncclGinCounter_t counter, WARPWIRE_HERE) const { gin().reset(warpwire::Thread(), counterOf(counter, site), site); }

    WARPWIRE_INLINE uint64_t *getSignalShadowPtr(ncclGinSignal_t signal, WARPWIRE_HERE) const {
        const warpwire_word word = warpwire::direct::signal_in(comm.warpwire.resources, comm.warpwire, signalOf(signal, site).index);
        return reinterpret_cast<uint64_t *>(word + WARPWIRE_SHADOW_AT);
    }
    WARPWIRE_INLINE void increaseSignalShadow(ncclGinSignal_t signal, uint64_t more, WARPWIRE_HERE) const {
        atomicAdd(reinterpret_cast<warpwire_word *>(getSignalShadowPtr(signal, site)), warpwire_word(more));
    }
    template <class Coop>
    WARPWIRE_INLINE void waitSignalMeetShadow(Coop coop, ncclGinSignal_t signal, int bits = 64, warpwireHint = {}, WARPWIRE_HERE) const {
        coop.sync();
        waitSignal(coop, signal, *static_cast<volatile uint64_t *>(getSignalShadowPtr(signal, site)), bits, {}, site);
    }
    template <class Coop, class Uint>
    WARPWIRE_INLINE void waitSignalFollowShadow(Coop coop, ncclGinSignal_t signal, Uint leastDelta, Uint *before, Uint *delta,
                                                int bits = 64, warpwireHint = {}, WARPWIRE_HERE) const {
        volatile uint64_t &shadow = *getSignalShadowPtr(signal, site);
        coop.sync();
        const uint64_t old = shadow;
        waitSignal(coop, signal, old + leastDelta, bits, {}, site);
        if (coop.thread_rank() == 0) shadow = readSignal(signal, 64, {}, site);
        coop.sync();
        *before = Uint(old), *delta = Uint(low(shadow - old, bits));
        coop.sync();
    }

  private:
    WARPWIRE_INLINE warpwire::Gin gin() const { return warpwire::Gin(comm.warpwire, contextId); }

    WARPWIRE_INLINE static uint64_t low(uint64_t value, int bits) { return value << (64 - bits) >> (64 - bits); }

    WARPWIRE_INLINE long long rankOf(ncclTeam team, int peer, warpwire::Site site) const {
        return ncclTeamRankToWorld(comm, team, warpwireBelow(comm, "peer {} is out of range: the team has {}", peer, team.nRanks, site));
    }
    WARPWIRE_INLINE warpwire::Signal signalOf(ncclGinSignal_t signal, warpwire::Site site) const {
        const long long count = comm.ginSignalCount;
        return {warpwire_word(contextId * count + warpwireBelow(comm, "signal {} is out of range: a context has {}", signal, count, site))};
    }
    WARPWIRE_INLINE warpwire::Counter counterOf(ncclGinCounter_t counter, warpwire::Site site) const {
        const long long count = comm.ginCounterCount;
        return {warpwire_word(contextId * count + warpwireBelow(comm, "counter {} is out of range: a context has {}", counter, count, site))};
    }

    template <class T> WARPWIRE_INLINE warpwire::Place<T> at(ncclWindow_t window, size_t offset, warpwire::Site site) const {
        const warpwire::DevComm ours{comm.warpwire};
        if (!window) ours.fail("the window is null", 0, 0, 0, 0, site);
        if (offset % sizeof(T)) ours.fail("offset {} is not aligned to the value's {} bytes", offset, sizeof(T), 0, 0, site);
        const warpwire_device_view_t &view = window->view;
        return warpwire::View<T>{{__ldg(&view.table), 0, __ldg(&view.local), __ldg(&view.len), __ldg(&view.common)}} + offset / sizeof(T);
    }

    WARPWIRE_INLINE warpwire::Notify notify(ncclGin_None, warpwire::Site) const { return {}; }
    WARPWIRE_INLINE warpwire::Notify notify(ncclGin_StrongSignalInc it, warpwire::Site site) const { return signalOf(it.signal, site).add(1); }
    WARPWIRE_INLINE warpwire::Notify notify(ncclGin_WeakSignalInc it, warpwire::Site site) const { return signalOf(it.signal, site).add(1).weak(); }
    WARPWIRE_INLINE warpwire::Notify notify(ncclGin_StrongSignalAdd it, warpwire::Site site) const { return signalOf(it.signal, site).add(it.value); }
    WARPWIRE_INLINE warpwire::Notify notify(ncclGin_WeakSignalAdd it, warpwire::Site site) const { return signalOf(it.signal, site).add(it.value).weak(); }
    WARPWIRE_INLINE warpwire::Notify notify(ncclGin_WeakCounterInc it, warpwire::Site site) const { return counterOf(it.counter, site).tick(); }

    // Only the low `bits` of `least` count, so the goal is the value with those that is nearest to the present one.
    template <class Coop, class Count> WARPWIRE_INLINE void await(Coop coop, Count what, uint64_t least, int bits, warpwire::Site site) const {
        warpwireAs(coop, [&](auto group) {
            const uint64_t now = bits < 64 ? gin().read(group, what, site) : 0;
            gin().wait(group, what, now + (int64_t((least - now) << (64 - bits)) >> (64 - bits)), site);
        });
    }
};

#endif
