// warpwire's device API as C functions, which warpwire_device.ptx and warpwire_device.ll define. warpwire.cuh and
// warpwire.triton are built on them, and so can a layer for another language be.
//
// Every argument and result is a 64-bit word. Offsets, counts and lengths are in elements of `size` bytes, and peers
// are ranks in the world. A function that fails records a fault for the host, and ends the calling threads. None
// uses shared memory.
#ifndef WARPWIRE_FUNCTIONS_H
#define WARPWIRE_FUNCTIONS_H

// Each symbol has the version in it, so that code which was compiled for another does not link.
#define WARPWIRE_DEVICE_VERSION 3
#define WARPWIRE_FUNCTION(name) warpwire3_##name

// Flags of transfers and waits.
#define WARPWIRE_SIGNAL 1
#define WARPWIRE_WEAK 2
#define WARPWIRE_COUNTER 4
#define WARPWIRE_FROM_PEER 8

// Teams.
#define WARPWIRE_WORLD 0
#define WARPWIRE_DIRECT 1
#define WARPWIRE_RAIL 2

// The steps of a barrier.
#define WARPWIRE_ARRIVE 1
#define WARPWIRE_WAIT 2

// The elements of a sum.
#define WARPWIRE_FLOAT 0
#define WARPWIRE_HALF 1
#define WARPWIRE_BFLOAT 2

// Remote atomics.
#define WARPWIRE_FETCH_ADD 0
#define WARPWIRE_SWAP 1
#define WARPWIRE_COMPARE_SWAP 2

// A comparison is one or two of these: how the signal may stand to the value.
#define WARPWIRE_LESS 1
#define WARPWIRE_EQUAL 2
#define WARPWIRE_GREATER 4

// For the direct route's inline code: bits of a shape's first word, and byte offsets in a devcomm and in a signal.
#define WARPWIRE_NETWORK_BIT 61
#define WARPWIRE_INSPECTED_BIT 59
#define WARPWIRE_POISON_AT 192
#define WARPWIRE_SIGNAL_BYTES 64
#define WARPWIRE_SHADOW_AT 16

typedef unsigned long long warpwire_word;

// A devcomm. The host fills it in, and a kernel takes it by value.
typedef struct {
    warpwire_word resources, shape0, shape1, timeout_ns;
    unsigned rank, size, contexts, signals, peers_at, signals_at;
} warpwire_device_comm_t;

// A range of a window. The host fills it in, with lengths in bytes. Memory outside windows has only `local` and lengths.
typedef struct {
    warpwire_word table, start, local, len, common;
} warpwire_device_view_t;

// Where a call is made, for its fault's report.
typedef struct {
    const char *kernel, *file;
    warpwire_word line;
} warpwire_site_t;

#ifdef __CUDACC__

// The first four words of a warpwire_device_comm_t, and the address of a warpwire_site_t.
#define WARPWIRE_CALL \
    warpwire_word resources, warpwire_word shape0, warpwire_word shape1, warpwire_word timeout_ns, warpwire_word site

// The words of a warpwire_device_view_t, and an offset into it.
#define WARPWIRE_PLACE(name) \
    warpwire_word name##_table, warpwire_word name##_start, warpwire_word name##_local, warpwire_word name##_len, \
    warpwire_word name##_common, warpwire_word name##_offset

// With WARPWIRE_SIGNAL in `flags`, adds `value` to `signal` on the peer. With WARPWIRE_COUNTER, ticks `counter`.
#define WARPWIRE_THEN warpwire_word flags, warpwire_word signal, warpwire_word value, warpwire_word counter

#define WARPWIRE_DECLARE(name) extern "C" __device__ warpwire_word WARPWIRE_FUNCTION(name)

// The ranks in a team, this rank's position in it, and the rank at a position.
WARPWIRE_DECLARE(team_size)(WARPWIRE_CALL, warpwire_word team);
WARPWIRE_DECLARE(team_index)(WARPWIRE_CALL, warpwire_word team);
WARPWIRE_DECLARE(team_peer)(WARPWIRE_CALL, warpwire_word team, warpwire_word index);

// Whether the peer's windows are mapped here.
WARPWIRE_DECLARE(is_direct)(WARPWIRE_CALL, warpwire_word peer);

// The address of `count` elements on such a peer.
WARPWIRE_DECLARE(pointer)(WARPWIRE_CALL, warpwire_word peer, WARPWIRE_PLACE(at), warpwire_word count, warpwire_word size);

// Fails with the string at `message`, in which each {} shows the next number.
WARPWIRE_DECLARE(fail)(WARPWIRE_CALL, warpwire_word message, warpwire_word a, warpwire_word b, warpwire_word c, warpwire_word d);

// All threads of the group make each of these calls, with the same arguments. They are the calls of Rust's `Gin`.
#define WARPWIRE_GROUP(group) \
    WARPWIRE_DECLARE(put_##group)(WARPWIRE_CALL, warpwire_word context, warpwire_word peer, WARPWIRE_PLACE(to), \
                                  WARPWIRE_PLACE(from), warpwire_word count, warpwire_word size, WARPWIRE_THEN); \
    WARPWIRE_DECLARE(put_value_##group)(WARPWIRE_CALL, warpwire_word context, warpwire_word peer, WARPWIRE_PLACE(to), \
                                        warpwire_word bits, warpwire_word size, WARPWIRE_THEN); \
    WARPWIRE_DECLARE(get_##group)(WARPWIRE_CALL, warpwire_word context, warpwire_word peer, WARPWIRE_PLACE(to), \
                                  WARPWIRE_PLACE(from), warpwire_word count, warpwire_word size); \
    WARPWIRE_DECLARE(multimem_store_##group)(WARPWIRE_CALL, WARPWIRE_PLACE(to), WARPWIRE_PLACE(from), \
                                             warpwire_word count, warpwire_word size); \
    WARPWIRE_DECLARE(multimem_sum_##group)(WARPWIRE_CALL, WARPWIRE_PLACE(to), WARPWIRE_PLACE(from), \
                                           warpwire_word count, warpwire_word element); \
    WARPWIRE_DECLARE(signal_##group)(WARPWIRE_CALL, warpwire_word context, warpwire_word peer, warpwire_word flags, \
                                     warpwire_word signal, warpwire_word value); \
    WARPWIRE_DECLARE(set_##group)(WARPWIRE_CALL, warpwire_word context, warpwire_word peer, warpwire_word signal, \
                                  warpwire_word value); \
    /* Returns the cell's old value. `expected` counts with WARPWIRE_COMPARE_SWAP. */ \
    WARPWIRE_DECLARE(atomic_##group)(WARPWIRE_CALL, warpwire_word context, warpwire_word peer, WARPWIRE_PLACE(cell), \
                                     warpwire_word update, warpwire_word expected, warpwire_word value); \
    WARPWIRE_DECLARE(flush_##group)(WARPWIRE_CALL, warpwire_word context); \
    /* `index` is a signal's, or with WARPWIRE_COUNTER a counter's. `peer` counts with WARPWIRE_FROM_PEER. */ \
    WARPWIRE_DECLARE(wait_##group)(WARPWIRE_CALL, warpwire_word context, warpwire_word flags, warpwire_word index, \
                                   warpwire_word least, warpwire_word peer); \
    /* Returns the value that the comparison held for. */ \
    WARPWIRE_DECLARE(wait_until_##group)(WARPWIRE_CALL, warpwire_word context, warpwire_word signal, \
                                         warpwire_word compare, warpwire_word value); \
    WARPWIRE_DECLARE(read_##group)(WARPWIRE_CALL, warpwire_word flags, warpwire_word index); \
    WARPWIRE_DECLARE(reset_##group)(WARPWIRE_CALL, warpwire_word flags, warpwire_word index); \
    /* Returns zero if the peer fails or the deadline passes, and poisons nothing. */ \
    WARPWIRE_DECLARE(try_wait_##group)(WARPWIRE_CALL, warpwire_word context, warpwire_word signal, \
                                       warpwire_word least, warpwire_word peer); \
    /* Adds to the signal's shadow once, and returns that. */ \
    WARPWIRE_DECLARE(expect_##group)(WARPWIRE_CALL, warpwire_word signal, warpwire_word more); \
    /* Among the `size` members of `team` at `first`, `first + stride` and so on, or all if `size` is zero. */ \
    WARPWIRE_DECLARE(barrier_##group)(WARPWIRE_CALL, warpwire_word team, warpwire_word first, warpwire_word stride, \
                                      warpwire_word size, warpwire_word index, warpwire_word first_context, \
                                      warpwire_word contexts, warpwire_word steps); \
    WARPWIRE_DECLARE(hybrid_barrier_##group)(WARPWIRE_CALL, warpwire_word index); \
    WARPWIRE_DECLARE(progress_##group)(WARPWIRE_CALL);

WARPWIRE_GROUP(block)
WARPWIRE_GROUP(warp)
WARPWIRE_GROUP(thread)

#undef WARPWIRE_CALL
#undef WARPWIRE_PLACE
#undef WARPWIRE_THEN
#undef WARPWIRE_DECLARE
#undef WARPWIRE_GROUP

#endif
#endif
