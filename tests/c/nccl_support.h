/* What the programs for NCCL's API share. With ON_GPU they use CUDA, and otherwise host pointers. */
#pragma once
#include <nccl.h>
#include <pthread.h>

#include "ranks.h"

#define GIVES(result, call)                                                                        \
    do {                                                                                           \
        ncclResult_t given = (call);                                                               \
        if (given != (result)) fprintf(stderr, "result %d: %s\n", given, ncclGetLastError(NULL));  \
        CHECK(given == (result));                                                                  \
    } while (0)
#define OK(call) GIVES(ncclSuccess, call)
#define REFUSED(result, words, call)                                                               \
    do {                                                                                           \
        GIVES(result, call);                                                                       \
        if (!strstr(ncclGetLastError(NULL), words)) fputs(ncclGetLastError(NULL), stderr);         \
        CHECK(strstr(ncclGetLastError(NULL), words));                                              \
    } while (0)

#ifdef ON_GPU
#define CUDA(call) CHECK((call) == cudaSuccess)
static inline cudaStream_t new_stream(void) {
    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}
static inline void copy(void *to, const void *from, size_t bytes) {
    CUDA(cudaDeviceSynchronize());
    CUDA(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
    CUDA(cudaDeviceSynchronize());
}
#else
static inline cudaStream_t new_stream(void) {
    static size_t made;
    return (cudaStream_t)(++made << 8);
}
static inline void copy(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }
#endif

static inline void *allocate(size_t bytes) {
    void *memory;
    OK(ncclMemAlloc(&memory, bytes));
    return memory;
}

/* Sets element i to first + step * i. */
static inline int *fill(int *memory, int count, int first, int step) {
    int *values = (int *)malloc(4 * count);
    EACH(i, count) values[i] = first + step * i;
    copy(memory, values, 4 * count);
    free(values);
    return memory;
}

static inline int *numbers(int count, int first, int step) { return fill((int *)allocate(4 * count), count, first, step); }

/* Whether element i is first + step * i. */
static inline int holds(const int *memory, int count, int first, int step) {
    int *values = (int *)malloc(4 * count), right = 1;
    copy(values, memory, 4 * count);
    EACH(i, count) right &= values[i] == first + step * i;
    free(values);
    return right;
}

static inline ncclUniqueId id_from(int maker) {
    ncclUniqueId id;
    if (rank == maker) OK(ncclGetUniqueId(&id));
    share(&id, maker);
    return id;
}

static inline ncclComm_t connect_all(void) {
    ncclComm_t comm;
    OK(ncclCommInitRank(&comm, ranks, id_from(ranks - 1), rank));
    return comm;
}

/* Polls until the communicator has nothing in progress. */
static inline ncclResult_t settled(ncclComm_t comm) {
    ncclResult_t state;
    for (;; nap()) {
        OK(ncclCommGetAsyncError(comm, &state));
        if (state != ncclInProgress) return state;
    }
}

/* Polls until the communicator reports a failure. */
static inline ncclResult_t failure(ncclComm_t comm) {
    while (settled(comm) == ncclSuccess) nap();
    return settled(comm);
}

/* Checks the communicator's size and this rank's number in it, and that it adds up. */
static inline void check_comm(ncclComm_t comm, int size, int me) {
    int found, *data = numbers(4, me + 1, 0);
    OK(ncclCommCount(comm, &found));
    CHECK(found == size);
    OK(ncclCommUserRank(comm, &found));
    CHECK(found == me);
    ncclResult_t result = ncclAllReduce(data, data, 4, ncclInt32, ncclSum, comm, new_stream());
    OK(result == ncclInProgress ? settled(comm) : result);
    CHECK(holds(data, 4, size * (size + 1) / 2, 0));
    OK(ncclMemFree(data));
}
