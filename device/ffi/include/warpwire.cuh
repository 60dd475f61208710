// warpwire's device API for CUDA C++, with nvcc or NVRTC. `warpwire config` prints the flags.
//
// A kernel takes a DevComm and Views by value. A call that takes a group is collective: each thread of the Block, Warp
// or Thread makes it, with the same arguments. Offsets and counts are in elements, and peers are ranks in the world.
// A call that fails, for a bad index, a missed deadline or a lost peer, ends the calling threads. The host then gets
// an error that names the function and the line.
#ifndef WARPWIRE_CUH
#define WARPWIRE_CUH

#include "warpwire/direct.cuh"
#include "warpwire/values.cuh"

// A function's first arguments. `site` is in local memory only from here on.
#define WARPWIRE_HEAD(comm, site) (comm).resources, (comm).shape0, (comm).shape1, (comm).timeout_ns, address_of(Site(site))
#define WARPWIRE_WORDS(at) at.view.table, at.view.start, at.view.local, at.view.len, at.view.common, at.offset

struct __half;
struct __nv_bfloat16;

namespace warpwire {

WARPWIRE_INLINE warpwire_word address_of(const warpwire_site_t &site) { return reinterpret_cast<warpwire_word>(&site); }

// A context, like ncclGin. Ordering holds within one, from one sender to one peer: a visible signal implies its own
// put, and every earlier put and signal.
class Gin {
  public:
    WARPWIRE_INLINE Gin(const warpwire_device_comm_t &comm, long long context) : comm(comm), context(context) {}

    // Starts to copy `count` elements into the window `to` on `peer`. `from` is in a window or a plain pointer, and must
    // stay unchanged until a flush, or this put's tick.
    template <class Group, class To, class From>
    WARPWIRE_INLINE void put(Group group, long long peer, To to, From from, long long count, Notify then = {}, Site site = Site()) const {
        put_places(group, peer, place(to), place(from), count, then, site);
    }

    // Stores the leader's `value`, of 1, 2, 4 or 8 bytes, in one element on `peer`.
    template <class Group, class To, class Value>
    WARPWIRE_INLINE void put_value(Group group, long long peer, To to, Value value, Notify then = {}, Site site = Site()) const {
        put_one(group, peer, place(to), value, then, site);
    }

    // Starts to copy `count` elements from the window `from` on `peer`. They can be read after a flush.
    template <class Group, class To, class From>
    WARPWIRE_INLINE void get(Group group, long long peer, To to, From from, long long count, Site site = Site()) const {
        get_places(group, peer, place(to), place(from), count, site);
    }

    // Copies `count` elements into the window `to` on every direct peer and this rank: with one store each, if the host has
    // given it multimem. A peer sees them after a later signal to it, or a barrier.
    template <class Group, class To, class From>
    WARPWIRE_INLINE void multimem_store(Group group, To to, From from, long long count, Site site = Site()) const {
        store_places(group, place(to), place(from), count, site);
    }

    // Sums `count` floats, halves or bfloat16s of the window `from` over the same ranks. With multimem the switch does, in an
    // order of its own.
    template <class Group, class To, class From>
    WARPWIRE_INLINE void multimem_sum(Group group, To to, From from, long long count, Site site = Site()) const {
        sum_places(group, place(to), place(from), count, site);
    }

    // Adds to a signal on `peer`, once for the group.
    template <class Group> WARPWIRE_INLINE void signal(Group group, long long peer, Notify add, Site site = Site()) const {
        if (direct::send(comm, group, context, peer, WARPWIRE_SIGNAL, add.signal, add.value, [] {})) return;
        Group::Functions::signal(WARPWIRE_HEAD(comm, site), context, peer, add.flags, add.signal, add.value);
    }

    // Gives a signal on `peer` this value, after the earlier puts to it. No other add or set of it may be in flight.
    template <class Group> WARPWIRE_INLINE void set(Group, long long peer, Signal signal, warpwire_word value, Site site = Site()) const {
        Group::Functions::set(WARPWIRE_HEAD(comm, site), context, peer, signal.index, value);
    }

    // Remote atomics on one 64-bit integer of a window on `peer`, once for the group. Each returns the old value. They are
    // atomic only with each other, and the devcomm must have been made with `remote_atomics`.
    template <class Group, class Cell>
    WARPWIRE_INLINE warpwire_word fetch_add(Group group, long long peer, Cell cell, warpwire_word value, Site site = Site()) const {
        return atomic(group, peer, place(cell), WARPWIRE_FETCH_ADD, 0, value, site);
    }

    template <class Group, class Cell>
    WARPWIRE_INLINE warpwire_word swap(Group group, long long peer, Cell cell, warpwire_word value, Site site = Site()) const {
        return atomic(group, peer, place(cell), WARPWIRE_SWAP, 0, value, site);
    }

    template <class Group, class Cell>
    WARPWIRE_INLINE warpwire_word compare_swap(Group group, long long peer, Cell cell, warpwire_word expected, warpwire_word value,
                                               Site site = Site()) const {
        return atomic(group, peer, place(cell), WARPWIRE_COMPARE_SWAP, expected, value, site);
    }

    // Waits until the sources of the group's earlier puts can be reused, and the results of its gets can be read.
    template <class Group> WARPWIRE_INLINE void flush(Group group, Site site = Site()) const {
        if (direct::send(comm, group, context, comm.rank, 0, 0, 0, [] {})) return;
        Group::Functions::flush(WARPWIRE_HEAD(comm, site), context);
    }

    // Waits until a Signal or a Counter has reached `least`, compared with wrap-around.
    template <class Group, class Count> WARPWIRE_INLINE void wait(Group group, Count what, warpwire_word least, Site site = Site()) const {
        if (Count::flags == Signal::flags && context < comm.contexts && direct::wait(comm, group, what.index, least)) return;
        Group::Functions::wait(WARPWIRE_HEAD(comm, site), context, warpwire_word(Count::flags), what.index, least, 0ull);
    }

    // Waits until a signal compares with `value` like this, and returns what it then was.
    template <class Group>
    WARPWIRE_INLINE warpwire_word wait_until(Group, Signal signal, Compare compare, warpwire_word value, Site site = Site()) const {
        return Group::Functions::wait_until(WARPWIRE_HEAD(comm, site), context, signal.index, warpwire_word(compare), value);
    }

    // Waits for a signal that only `peer` adds to. A report names it, and the failure of another rank does not count.
    template <class Group>
    WARPWIRE_INLINE void wait_for(Group group, long long peer, Signal signal, warpwire_word least, Site site = Site()) const {
        if (context < comm.contexts && warpwire_word(peer) < comm.size && direct::wait(comm, group, signal.index, least)) return;
        Group::Functions::wait(WARPWIRE_HEAD(comm, site), context, warpwire_word(WARPWIRE_FROM_PEER), signal.index, least, peer);
    }

    // Waits as `wait_for` does, but returns false if `peer` fails or the deadline passes, and poisons nothing.
    template <class Group>
    WARPWIRE_INLINE bool try_wait_for(Group, long long peer, Signal signal, warpwire_word least, Site site = Site()) const {
        return Group::Functions::try_wait(WARPWIRE_HEAD(comm, site), context, signal.index, least, peer);
    }

    // Adds `more` to the signal's shadow, once for the group, and returns that for a wait. The shadow lasts from launch
    // to launch, so a kernel needs no round number, which a graph would repeat.
    template <class Group> WARPWIRE_INLINE warpwire_word expect(Group, Signal signal, warpwire_word more, Site site = Site()) const {
        return Group::Functions::expect(WARPWIRE_HEAD(comm, site), signal.index, more);
    }

    // Returns the value of a Signal or a Counter. The group then sees the puts that it covers.
    template <class Group, class Count> WARPWIRE_INLINE warpwire_word read(Group, Count what, Site site = Site()) const {
        return Group::Functions::read(WARPWIRE_HEAD(comm, site), warpwire_word(Count::flags), what.index);
    }

    // Sets it, and a signal's shadow, to zero. Put a barrier between this and the next add.
    template <class Group, class Count> WARPWIRE_INLINE void reset(Group, Count what, Site site = Site()) const {
        Group::Functions::reset(WARPWIRE_HEAD(comm, site), warpwire_word(Count::flags), what.index);
    }

  private:
    template <class Group, class T>
    WARPWIRE_INLINE void put_places(Group group, warpwire_word peer, Place<T> to, Place<T> from, warpwire_word count, Notify then, Site site) const {
        const auto share = [&] {
            const warpwire_word me = group.thread_rank(), base = direct::entry(to.view.table, peer) + to.view.start;
            if (me < count) reinterpret_cast<T *>(base)[to.offset + me] = reinterpret_cast<const T *>(from.view.local)[from.offset + me];
        };
        const bool is_short = sizeof(T) <= 16 && count <= group.size() && to.view.table && to.all_have(count) && from.all_have(count);
        if (is_short && direct::send(comm, group, context, peer, then.flags, then.signal, then.value, share)) return;
        Group::Functions::put(WARPWIRE_HEAD(comm, site), context, peer, WARPWIRE_WORDS(to), WARPWIRE_WORDS(from), count,
                              sizeof(T), then.flags, then.signal, then.value, then.counter);
    }

    template <class Group, class T, class Value>
    WARPWIRE_INLINE void put_one(Group group, warpwire_word peer, Place<T> to, Value given, Notify then, Site site) const {
        static_assert(sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8, "put_value takes 1, 2, 4 or 8 bytes; use put");
        const T value = given;
        warpwire_word bits = 0;
        memcpy(&bits, &value, sizeof(T));
        const auto share = [&] {
            const warpwire_word address = direct::entry(to.view.table, peer) + to.view.start + to.offset * sizeof(T);
            if (group.thread_rank() == 0) direct::store<sizeof(T)>(address, bits);
        };
        const bool fits = to.view.table && to.all_have(1) && to.view.start % sizeof(T) == 0;
        if (fits && direct::send(comm, group, context, peer, then.flags, then.signal, then.value, share)) return;
        Group::Functions::put_value(WARPWIRE_HEAD(comm, site), context, peer, WARPWIRE_WORDS(to), bits, sizeof(T), then.flags,
                                    then.signal, then.value, then.counter);
    }

    template <class Group, class T>
    WARPWIRE_INLINE void get_places(Group, warpwire_word peer, Place<T> to, Place<T> from, warpwire_word count, Site site) const {
        Group::Functions::get(WARPWIRE_HEAD(comm, site), context, peer, WARPWIRE_WORDS(to), WARPWIRE_WORDS(from), count, sizeof(T));
    }

    template <class Group, class T>
    WARPWIRE_INLINE void store_places(Group, Place<T> to, Place<T> from, warpwire_word count, Site site) const {
        Group::Functions::multimem_store(WARPWIRE_HEAD(comm, site), WARPWIRE_WORDS(to), WARPWIRE_WORDS(from), count, sizeof(T));
    }

    template <class Group, class T>
    WARPWIRE_INLINE void sum_places(Group, Place<T> to, Place<T> from, warpwire_word count, Site site) const {
        Group::Functions::multimem_sum(WARPWIRE_HEAD(comm, site), WARPWIRE_WORDS(to), WARPWIRE_WORDS(from), count,
                                       element(static_cast<const T *>(nullptr)));
    }

    template <class Group, class T>
    WARPWIRE_INLINE warpwire_word atomic(Group, warpwire_word peer, Place<T> cell, warpwire_word update, warpwire_word expected,
                                         warpwire_word value, Site site) const {
        static_assert(sizeof(T) == 8 && T(1) / T(2) == T(0), "a remote atomic takes a 64-bit integer");
        return Group::Functions::atomic(WARPWIRE_HEAD(comm, site), context, peer, WARPWIRE_WORDS(cell), update, expected, value);
    }

    WARPWIRE_INLINE static warpwire_word element(const float *) { return WARPWIRE_FLOAT; }
    WARPWIRE_INLINE static warpwire_word element(const __half *) { return WARPWIRE_HALF; }
    WARPWIRE_INLINE static warpwire_word element(const __nv_bfloat16 *) { return WARPWIRE_BFLOAT; }

    warpwire_device_comm_t comm;
    warpwire_word context;
};

// One group's handle on a barrier among ranks. Its state lives in the devcomm, so handles can be made and dropped freely.
template <class Group> class Barrier {
  public:
    WARPWIRE_INLINE Barrier(const warpwire_device_comm_t &comm, Members members, warpwire_word index)
        : comm(comm), members(members), index(index), first(0), count(comm.contexts) {}

    // Returns one that covers the puts of only `count` contexts from `first` on. With none, it costs one message.
    WARPWIRE_INLINE Barrier contexts(long long first, long long count) const {
        Barrier other = *this;
        other.first = first, other.count = count;
        return other;
    }

    // Waits for every member. Their earlier direct stores, and their puts to this rank, are then visible.
    WARPWIRE_INLINE void sync(Site site = Site()) const { take(WARPWIRE_ARRIVE | WARPWIRE_WAIT, site); }

    // The two halves of `sync`, between which the group can do other work.
    WARPWIRE_INLINE void arrive(Site site = Site()) const { take(WARPWIRE_ARRIVE, site); }
    WARPWIRE_INLINE void wait(Site site = Site()) const { take(WARPWIRE_WAIT, site); }

  private:
    WARPWIRE_INLINE void take(warpwire_word steps, Site site) const {
        Group::Functions::barrier(WARPWIRE_HEAD(comm, site), warpwire_word(members.team), members.first, members.stride,
                                  members.size, index, first, count, steps);
    }

    warpwire_device_comm_t comm;
    Members members;
    warpwire_word index, first, count;
};

// A devcomm, like ncclDevComm.
struct DevComm {
    warpwire_device_comm_t raw;

    WARPWIRE_INLINE int rank() const { return raw.rank; }
    WARPWIRE_INLINE int size() const { return raw.size; }

    // The ranks in a team, this rank's position in it, and the rank at a position.
    WARPWIRE_INLINE int size(Team team, Site site = Site()) const {
        return WARPWIRE_FUNCTION(team_size)(WARPWIRE_HEAD(raw, site), warpwire_word(team));
    }
    WARPWIRE_INLINE int index(Team team, Site site = Site()) const {
        return WARPWIRE_FUNCTION(team_index)(WARPWIRE_HEAD(raw, site), warpwire_word(team));
    }
    WARPWIRE_INLINE int peer(Team team, long long index, Site site = Site()) const {
        return WARPWIRE_FUNCTION(team_peer)(WARPWIRE_HEAD(raw, site), warpwire_word(team), index);
    }

    WARPWIRE_INLINE Gin gin(long long context = 0) const { return Gin(raw, context); }
    WARPWIRE_INLINE Signal signal(long long index) const { return {warpwire_word(index)}; }
    WARPWIRE_INLINE Counter counter(long long index) const { return {warpwire_word(index)}; }

    // Every member uses the same index, and groups that run at the same time use different ones.
    template <class Group> WARPWIRE_INLINE Barrier<Group> barrier(Group, Members members, long long index) const {
        return Barrier<Group>(raw, members, index);
    }

    // Synchronises all ranks, and uses the network along one rail only. It covers no puts.
    template <class Group> WARPWIRE_INLINE void hybrid_barrier(Group, long long index, Site site = Site()) const {
        Group::Functions::hybrid_barrier(WARPWIRE_HEAD(raw, site), index);
    }

    // Whether this rank can load from and store to the windows of `peer`.
    WARPWIRE_INLINE bool is_direct(long long peer, Site site = Site()) const {
        if (warpwire_word(peer) < raw.size) return direct::entry(raw.resources + raw.peers_at, peer) != 0;
        return WARPWIRE_FUNCTION(is_direct)(WARPWIRE_HEAD(raw, site), peer);
    }

    // Returns a pointer to `count` elements of a window on such a peer, like ncclGetPeerPointer. Stores through it are
    // visible there after a later signal to it, or a barrier.
    template <class At> WARPWIRE_INLINE auto on(long long peer, At at, long long count = 0, Site site = Site()) const {
        return pointer(peer, place(at), count, site);
    }

    // Returns this devcomm with another deadline for each wait.
    WARPWIRE_INLINE DevComm with_timeout_ns(warpwire_word timeout_ns) const {
        DevComm other = *this;
        other.raw.timeout_ns = timeout_ns;
        return other;
    }

    // Delivers some of what has arrived over TCP, and returns whether there was any. Every wait does this. Call it only
    // in a kernel that fills the GPU and computes for long.
    template <class Group> WARPWIRE_INLINE bool progress(Group, Site site = Site()) const {
        return Group::Functions::progress(WARPWIRE_HEAD(raw, site));
    }

    // Ends the thread with a fault, in place of an assert. `message` is a literal, in which each {} shows the next number.
    WARPWIRE_INLINE void fail(const char *message, long long a = 0, long long b = 0, long long c = 0, long long d = 0, Site site = Site()) const {
        WARPWIRE_FUNCTION(fail)(WARPWIRE_HEAD(raw, site), reinterpret_cast<warpwire_word>(message), a, b, c, d);
    }

  private:
    template <class T> WARPWIRE_INLINE T *pointer(warpwire_word peer, Place<T> at, warpwire_word count, Site site) const {
        const warpwire_word base = at.view.table && peer < raw.size && at.all_have(count) ? direct::entry(at.view.table, peer) : 0;
        if (base != 0) return reinterpret_cast<T *>(base + at.view.start) + at.offset;
        return reinterpret_cast<T *>(WARPWIRE_FUNCTION(pointer)(WARPWIRE_HEAD(raw, site), peer, WARPWIRE_WORDS(at), count, sizeof(T)));
    }
};

}  // namespace warpwire

#undef WARPWIRE_HEAD
#undef WARPWIRE_WORDS

// The wheel has no C API: there, Python is the host.
#if !defined(__CUDACC_RTC__) && __has_include("warpwire.h")
#include "warpwire/host.cuh"
#endif

#endif
