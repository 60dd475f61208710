// The arguments of the device API's calls. Part of warpwire.cuh.
#ifndef WARPWIRE_VALUES_CUH
#define WARPWIRE_VALUES_CUH

#include "groups.cuh"

namespace warpwire {

// Where a call is made. Every call takes one last, and fills it in by itself. A helper can pass its caller's on.
struct Site : warpwire_site_t {
    WARPWIRE_INLINE explicit Site(const char *function = __builtin_FUNCTION(), const char *file = __builtin_FILE(),
                                  unsigned line = __builtin_LINE())
        : warpwire_site_t{function, file, line} {}
};

// An element of a window, or of other memory on this rank. Its bounds are checked when a call uses it.
template <class T> struct Place {
    // Its lengths count elements.
    warpwire_device_view_t view;
    warpwire_word offset;

    WARPWIRE_INLINE Place operator+(long long more) const { return {view, offset + more}; }

    // Whether all ranks have `count` elements from here on.
    WARPWIRE_INLINE bool all_have(warpwire_word count) const { return count <= view.common && offset <= view.common - count; }
};

// A window, or part of one, as elements of T. Like ncclSymPtr with a length. A kernel takes it by value.
template <class T> struct View {
    warpwire_device_view_t raw;

    // The elements on each rank; or if they differ, the most that any has.
    WARPWIRE_INLINE warpwire_word size() const { return raw.len / sizeof(T); }

    // This rank's elements, like ncclGetLocalPointer.
    WARPWIRE_INLINE T *local() const { return reinterpret_cast<T *>(raw.local); }

    WARPWIRE_INLINE Place<T> operator+(long long offset) const {
        return {{raw.table, raw.start, raw.local, size(), raw.common / sizeof(T)}, warpwire_word(offset)};
    }
};

template <class T> WARPWIRE_INLINE Place<T> place(Place<T> place) { return place; }
template <class T> WARPWIRE_INLINE Place<T> place(View<T> view) { return view + 0; }
template <class T> WARPWIRE_INLINE Place<T> place(const T *memory) {
    return {{0, 0, reinterpret_cast<warpwire_word>(memory), 1ull << 62, 1ull << 62}, 0};
}

// What follows a put: nothing, `signal.add(n)`, `counter.tick()`, or both of those joined by `|`.
struct Notify {
    warpwire_word flags = 0, signal = 0, value = 0, counter = 0;

    // A weak signal covers only its own put.
    WARPWIRE_INLINE Notify weak() const { return {flags | WARPWIRE_WEAK, signal, value, counter}; }

    WARPWIRE_INLINE Notify operator|(Notify other) const {
        const Notify add = other.flags & WARPWIRE_SIGNAL ? other : *this, tick = other.flags & WARPWIRE_COUNTER ? other : *this;
        return {flags | other.flags, add.signal, add.value, tick.counter};
    }
};

// One of the devcomm's signals: a 64-bit count on each rank that peers add to.
struct Signal {
    static constexpr warpwire_word flags = 0;
    warpwire_word index;

    WARPWIRE_INLINE Notify add(warpwire_word value) const { return {WARPWIRE_SIGNAL, index, value, 0}; }
};

// One of the devcomm's counters: a count of this rank's puts whose sources can be reused.
struct Counter {
    static constexpr warpwire_word flags = WARPWIRE_COUNTER;
    warpwire_word index;

    WARPWIRE_INLINE Notify tick() const { return {WARPWIRE_COUNTER, 0, 0, index}; }
};

// All ranks; those whose windows are mapped here; and those with this rank's position among theirs.
enum class Team { world = WARPWIRE_WORLD, direct = WARPWIRE_DIRECT, rail = WARPWIRE_RAIL };

// How a signal is compared with a value, as unsigned numbers. Like NVSHMEM_CMP_EQ and the others.
enum class Compare {
    eq = WARPWIRE_EQUAL,
    ne = WARPWIRE_LESS | WARPWIRE_GREATER,
    gt = WARPWIRE_GREATER,
    ge = WARPWIRE_GREATER | WARPWIRE_EQUAL,
    lt = WARPWIRE_LESS,
    le = WARPWIRE_LESS | WARPWIRE_EQUAL,
};

// The `size` members of a team at positions `first`, `first + stride` and so on.
struct Members {
    Team team;
    warpwire_word first, stride, size;

    WARPWIRE_INLINE Members(Team whole) : team(whole), first(0), stride(0), size(0) {}
    WARPWIRE_INLINE Members(Team team, long long first, long long stride, long long size)
        : team(team), first(first), stride(stride), size(size > 0 ? size : -1) {}
};

}  // namespace warpwire

#endif
