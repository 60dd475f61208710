/* NCCL's collectives, sends and receives, groups and one-sided calls. */
#include "nccl_support.h"

static const int SIZES[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

/* Stores a number from 0 to 8, which every type holds exactly. */
static void encode(void *to, ncclDataType_t type, int number) {
    float single = number;
    double wide = number;
    uint32_t bits;
    memcpy(&bits, &single, 4);
    uint64_t word = number;
    if (type == ncclFloat32) word = bits;
    if (type == ncclFloat64) memcpy(&word, &wide, 8);
    if (type == ncclBfloat16) word = bits >> 16;
    if (number && type == ncclFloat16) word = (bits - (112u << 23)) >> 13;
    if (number && type == ncclFloat8e5m2) word = (bits - (112u << 23)) >> 21;
    if (number && type == ncclFloat8e4m3) word = (bits - (120u << 23)) >> 20;
    memcpy(to, &word, SIZES[type]);
}

static void check_reduction(ncclComm_t comm, ncclDataType_t type, ncclRedOp_t op, int mine, int result) {
    enum { COUNT = 37 };
    static char *data;
    char host[8 * COUNT], wanted[8 * COUNT];
    if (!data) data = allocate(sizeof(host));
    EACH(i, COUNT) encode(host + i * SIZES[type], type, mine), encode(wanted + i * SIZES[type], type, result);
    copy(data, host, sizeof(host));
    OK(ncclAllReduce(data, data, COUNT, type, op, comm, NULL));
    copy(host, data, sizeof(host));
    CHECK(!memcmp(host, wanted, COUNT * SIZES[type]));
}

static void every_type_and_reduction(void) {
    static const int RESULTS[ncclNumOps] = {[ncclSum] = 6, [ncclProd] = 8, [ncclMax] = 4, [ncclMin] = 2, [ncclAvg] = 3};
    ncclComm_t comm = connect_all();
    char factor[8], *on_device = allocate(8);
    EACH(type, ncclNumTypes) {
        EACH(op, ncclNumOps) check_reduction(comm, type, op, 2 + 2 * rank, RESULTS[op]);
        ncclRedOp_t by_value, by_pointer;
        encode(factor, type, 1 + rank);
        OK(ncclRedOpCreatePreMulSum(&by_value, factor, type, ncclScalarHostImmediate, comm));
        OK(ncclRedOpCreatePreMulSum(&by_pointer, on_device, type, ncclScalarDevice, comm));
        encode(factor, type, 2 - rank);
        copy(on_device, factor, 8);
        check_reduction(comm, type, by_value, 1 + 2 * rank, 1 * 1 + 2 * 3);
        check_reduction(comm, type, by_pointer, 1 + 2 * rank, 2 * 1 + 1 * 3);
        REFUSED(ncclInvalidArgument, "was made for", ncclAllReduce(on_device, on_device, 1, type ^ 1, by_value, comm, NULL));
        OK(ncclRedOpDestroy(by_value, comm));
        OK(ncclRedOpDestroy(by_pointer, comm));
        REFUSED(ncclInvalidArgument, "destroyed", ncclRedOpDestroy(by_value, comm));
    }
    OK(ncclCommDestroy(comm));
}

static void every_collective(void) {
    enum { N = 1001 };
    ncclComm_t comm = connect_all();
    cudaStream_t stream = new_stream();
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    int *in = numbers(3 * N, 10000 * rank, 1), *out = numbers(3 * N, 0, 0), root = 1;
    int *on_root = rank == root ? out : NULL;

    OK(ncclReduce(in, on_root, N, ncclInt32, ncclSum, root, comm, stream));
    CHECK(rank != root || holds(out, N, 30000, 3));
    OK(ncclReduceScatterConfig(in, out, N, ncclInt32, ncclMax, comm, stream, &config));
    CHECK(holds(out, N, 20000 + rank * N, 1));
    /* The ranks give different types for the same bytes. */
    OK(ncclAllGather(in, out, rank ? N : 4 * N, rank ? ncclFloat32 : ncclInt8, comm, stream));
    EACH(peer, 3) CHECK(holds(out + peer * N, N, 10000 * peer, 1));
    OK(ncclAlltoAll(in, out, N, ncclInt32, comm, stream));
    EACH(peer, 3) CHECK(holds(out + peer * N, N, 10000 * peer + rank * N, 1));
    OK(ncclGather(in + 1, on_root, N, ncclInt32, root, comm, stream));
    EACH(peer, 3) CHECK(rank != root || holds(out + peer * N, N, 10000 * peer + 1, 1));
    OK(ncclScatter(rank == root ? in : NULL, out, N, ncclInt32, root, comm, stream));
    CHECK(holds(out, N, 10000 * root + rank * N, 1));
    OK(ncclBroadcast(rank == root ? in + 2 : NULL, out, N, ncclInt32, root, comm, stream));
    CHECK(holds(out, N, 10000 * root + 2, 1) && holds(in, 3 * N, 10000 * rank, 1));
    OK(ncclAllReduce(NULL, NULL, 0, ncclInt32, ncclSum, comm, stream));
    OK(ncclAllGather(in + rank * N, in, N, ncclInt32, comm, stream));
    EACH(peer, 3) CHECK(holds(in + peer * N, N, (10000 + N) * peer, 1));
    OK(pncclBcast(fill(out, N, rank, 2), N, ncclInt32, 2, comm, stream));
    CHECK(holds(out, N, 2, 2));
    OK(ncclCommDestroy(comm));
}

/* Every element of every size must be the sum in rank order, which rounds differently from the other orders. */
static void a_sum_has_the_same_bits_at_every_size(void) {
#ifdef ON_GPU
    const size_t most = 256 << 20;
#else
    const size_t most = 4 << 20;
#endif
    ncclComm_t comm = connect_all();
    float *host = malloc(most), *in = allocate(most), *out = allocate(most), sums[251] = {0};
    EACH(i, 251) EACH(peer, ranks) sums[i] += 1.0f / (3 + i + 7 * peer);
    EACH(i, most / 4) host[i] = 1.0f / (3 + i % 251 + 7 * rank);
    copy(in, host, most);
    for (size_t bytes = 4; bytes <= most; bytes *= 4) {
        OK(ncclAllReduce(in, out, bytes / 4, ncclFloat32, ncclSum, comm, NULL));
        copy(host, out, bytes);
        EACH(i, bytes / 4) CHECK(host[i] == sums[i % 251]);
    }
    OK(ncclCommDestroy(comm));
}

static void groups(void) {
    enum { N = 300000 };
    ncclComm_t comm = connect_all(), other = connect_all();
    cudaStream_t streams[2] = {new_stream(), new_stream()};
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    int *ring = numbers(N, rank, 1), *sum = numbers(4, 1, 0), *most = numbers(4, rank, 0), *own = numbers(8, 5, 1);

    /* Nested, on two communicators and streams, and listed in different orders. */
    OK(ncclGroupStart());
    if (rank == 0) OK(ncclAllReduce(sum, sum, 4, ncclInt32, ncclSum, comm, streams[0]));
    OK(ncclGroupStart());
    OK(ncclRecv(ring, N, ncclInt32, previous, comm, streams[1]));
    OK(ncclSend(ring, 4 * N, ncclInt8, next, comm, streams[0]));
    OK(ncclSend(own, 4, ncclInt32, rank, comm, streams[0]));
    OK(ncclRecv(own + 4, 4, ncclInt32, rank, comm, streams[0]));
    if (rank == 1) OK(ncclSend(NULL, 0, ncclInt32, next, comm, streams[0]));
    OK(ncclGroupEnd());
    CHECK(holds(ring, N, rank, 1));
    if (rank != 0) OK(ncclAllReduce(sum, sum, 4, ncclInt32, ncclSum, comm, streams[0]));
    OK(ncclAllReduce(most, most, 4, ncclInt32, ncclMax, other, streams[1]));
    OK(ncclGroupEnd());
    CHECK(holds(ring, N, previous, 1) && holds(own + 4, 4, 5, 1));
    CHECK(holds(sum, 4, ranks, 0) && holds(most, 4, ranks - 1, 0));

    /* A refused call spoils its group, and nothing else. */
    OK(ncclGroupStart());
    OK(ncclAllReduce(sum, sum, 4, ncclInt32, ncclSum, comm, streams[0]));
    REFUSED(ncclInvalidArgument, "`peer` is 3", ncclSend(sum, 4, ncclInt32, 3, comm, streams[0]));
    REFUSED(ncclInvalidArgument, "`peer` is 3", ncclGroupEnd());
    CHECK(holds(sum, 4, ranks, 0));
    REFUSED(ncclInvalidUsage, "ncclGroupStart", ncclGroupEnd());
    check_comm(comm, ranks, rank);
    OK(ncclCommDestroy(comm));
    OK(ncclCommDestroy(other));
}

static void windows_and_signals(void) {
    enum { N = 5000 };
    ncclComm_t comm = connect_all();
    cudaStream_t stream = new_stream();
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    int *inbox = numbers(2 * N, 0, 0), *message = numbers(N, 100 * rank, 1);
    ncclWindow_t window;
    void *found, *registration;
    OK(ncclCommRegister(comm, message, 4 * N, &registration));
    OK(ncclCommWindowRegister(comm, inbox, 8 * N, &window, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclWinGetUserPtr(comm, window, &found));
    CHECK(found == inbox);

    ncclWaitSignalDesc_t waits[] = {{1, previous, 0, 0}, {2, next, 1, 0}};
    OK(ncclGroupStart());
    OK(ncclWaitSignal(2, waits, comm, stream));
    OK(ncclPutSignal(message, N, ncclInt32, next, window, 4 * N, 0, 0, 0, comm, stream));
    EACH(twice, 2) OK(ncclSignal(previous, 1, 0, 0, comm, stream));
    OK(ncclGroupEnd());
    CHECK(holds(inbox, N, 0, 0) && holds(inbox + N, N, 100 * previous, 1));
    REFUSED(ncclInvalidArgument, "out of bounds", ncclPutSignal(message, N, ncclInt32, next, window, 4 * N + 1, 0, 0, 0, comm, stream));
    REFUSED(ncclInvalidArgument, "`ctx` is 1", ncclSignal(next, 0, 1, 0, comm, stream));

    /* Peers write straight into a symmetric window, in place too. */
    OK(ncclAllGather(message, inbox, 100, ncclInt32, comm, stream));
    EACH(peer, ranks) CHECK(holds(inbox + 100 * peer, 100, 100 * peer, 1));
    OK(ncclAlltoAll(inbox, inbox, 100, ncclInt32, comm, stream));
    EACH(peer, ranks) CHECK(holds(inbox + 100 * peer, 100, 100 * rank, 1));

    OK(ncclCommWindowDeregister(comm, window));
    OK(ncclCommDeregister(comm, registration));
    REFUSED(ncclInvalidArgument, "is no window", ncclCommWindowDeregister(comm, window));
    OK(ncclMemFree(inbox));
    REFUSED(ncclInvalidArgument, "has been freed", ncclMemFree(inbox));
    OK(ncclCommDestroy(comm));
}

static uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which) {
    uint64_t value;
    OK(ncclCommMemStats(comm, which, &value));
    return value;
}

static void staging_grows_with_use(void) {
    ncclComm_t comm = connect_all();
    int count = 1 << 20, *data = numbers(count, rank, 1);
    check_comm(comm, ranks, rank);
    uint64_t small = statistic(comm, ncclStatGpuMemTotal);
    CHECK(small <= 16 << 20);
    OK(rank ? ncclRecv(data, count, ncclInt32, 0, comm, NULL) : ncclSend(data, count, ncclInt32, 1, comm, NULL));
    CHECK(holds(data, count, 0, 1) && (statistic(comm, ncclStatGpuMemTotal) > small) == (rank == 1));
    OK(ncclAllReduce(data, data, count, ncclInt32, ncclSum, comm, NULL));
    CHECK(holds(data, count, 0, 2) && statistic(comm, ncclStatGpuMemTotal) > small);
    OK(ncclCommDestroy(comm));
}

static void suspend_and_resume(void) {
    ncclComm_t comm = connect_all();
    int *data = numbers(4, 0, 0);
    uint64_t suspendable = statistic(comm, ncclStatGpuMemSuspend), lasting = statistic(comm, ncclStatGpuMemPersist);
    CHECK(suspendable > 0 && lasting > 0 && statistic(comm, ncclStatGpuMemTotal) == suspendable + lasting);
    check_comm(comm, ranks, rank);
    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    CHECK(statistic(comm, ncclStatGpuMemSuspended) == 1);
    REFUSED(ncclInvalidUsage, "suspended", ncclAllReduce(data, data, 4, ncclInt32, ncclSum, comm, NULL));
    OK(ncclCommResume(comm));
    CHECK(statistic(comm, ncclStatGpuMemSuspended) == 0);
    check_comm(comm, ranks, rank);
    OK(ncclCommDestroy(comm));
}

#ifdef ON_GPU
/* A replay and an eager call are in flight together, and a stream is destroyed with its call in flight. */
static void graphs_and_eager_calls(void) {
    enum { N = 1 << 22 };
    ncclComm_t comm = connect_all();
    cudaStream_t captured = new_stream();
    int *a = numbers(N, 0, 0), *b = numbers(N, 0, 0);
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CUDA(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal));
    OK(ncclAllReduce(b, b, N, ncclInt32, ncclSum, comm, captured));
    OK(ncclGroupStart());
    OK(ncclSend(b, N, ncclInt32, 1 - rank, comm, captured));
    OK(ncclRecv(b, N, ncclInt32, 1 - rank, comm, captured));
    OK(ncclGroupEnd());
    CUDA(cudaStreamEndCapture(captured, &graph));
    CUDA(cudaGraphInstantiate(&replay, graph, 0));
    EACH(round, 10) {
        cudaStream_t eager = round % 2 ? cudaStreamPerThread : new_stream();
        fill(a, N, round, 1), fill(b, N, 100, 0);
        OK(ncclAllReduce(a, a, N, ncclInt32, ncclSum, comm, eager));
        if (round % 2 == 0) CUDA(cudaStreamDestroy(eager));
        CUDA(cudaGraphLaunch(replay, captured));
        CHECK(holds(a, N, 2 * round, 2) && holds(b, N, 200, 0));
    }
    CUDA(cudaGraphExecDestroy(replay));
    CUDA(cudaGraphDestroy(graph));
    OK(ncclCommDestroy(comm));
}
#endif

int main(int argc, char **argv) {
    static const struct scenario ALL[] = {
        {"every_type_and_reduction", 2, every_type_and_reduction},
        {"every_collective", 3, every_collective},
        {"a_sum_has_the_same_bits_at_every_size", 3, a_sum_has_the_same_bits_at_every_size},
        {"groups", 3, groups},
        {"windows_and_signals", 3, windows_and_signals},
        {"staging_grows_with_use", 2, staging_grows_with_use},
        {"suspend_and_resume", 2, suspend_and_resume},
#ifdef ON_GPU
        {"graphs_and_eager_calls", 2, graphs_and_eager_calls},
#endif
    };
    return run(ALL, LEN(ALL), argc, argv);
}
