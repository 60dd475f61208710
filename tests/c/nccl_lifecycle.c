/* Making and ending NCCL's communicators, failures, and what is refused. */
#include <sys/stat.h>

#include "nccl_support.h"

static ncclConfig_t non_blocking(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return config;
}

/* Starts a receive that rank `peer` never serves, and returns how that ends. On a GPU, another call says so. */
static ncclResult_t receive_in_vain(ncclComm_t comm, int peer) {
    ncclResult_t result = ncclRecv(numbers(4, 0, 0), 4, ncclInt32, peer, comm, new_stream());
    return result == ncclSuccess ? failure(comm) : result;
}

static void sum_on_each(ncclComm_t *comms, int count) {
    int *data[3];
    cudaStream_t streams[3];
    EACH(i, count) data[i] = numbers(9, i + 1, 0), streams[i] = new_stream();
    OK(ncclGroupStart());
    EACH(i, count) EACH(twice, 2) OK(ncclAllReduce(data[i], data[i], 9, ncclInt32, ncclSum, comms[i], streams[i]));
    OK(ncclGroupEnd());
    EACH(i, count) CHECK(holds(data[i], 9, count * count * (count + 1) / 2, 0));
}

static void one_thread_drives_several_ranks(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    ncclComm_t all[3], grouped[2], halves[3];
    ncclWindow_t windows[2];
    ncclUniqueId id = id_from(0);
    OK(ncclCommInitAll(all, 3, (int[]){0, 0, 0}));
    sum_on_each(all, 3);
    OK(ncclGroupStart());
    EACH(i, 3) OK(ncclCommSplit(all[i], i ? 7 : NCCL_SPLIT_NOCOLOR, i, &halves[i], NULL));
    OK(ncclGroupEnd());
    CHECK(!halves[0]);
    EACH(i, 3) OK(ncclCommDestroy(all[i]));
    sum_on_each(halves + 1, 2);
    EACH(i, 3) OK(ncclCommDestroy(halves[i]));

    OK(ncclGroupStart());
    EACH(i, 2) OK(ncclCommInitRank(&grouped[i], 2, id, i));
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    EACH(i, 2) OK(ncclCommWindowRegister(grouped[i], allocate(4096), 4096, &windows[i], NCCL_WIN_DEFAULT));
    OK(ncclGroupEnd());
    CHECK(windows[0] && windows[1]);
    sum_on_each(grouped, 2);
}

static void the_maker_of_the_id_need_not_be_a_rank(void) {
    ncclUniqueId ids[2] = {id_from(2), id_from(1)};
    ncclComm_t comm;
    if (rank < 2) OK(ncclCommInitRankScalable(&comm, 2, rank, 2, ids, NULL));
    meet();
    if (rank == 2) return;
    check_comm(comm, 2, rank);
    OK(ncclCommDestroy(comm));
    REFUSED(ncclSystemError, "an id serves for one communicator", ncclCommInitRank(&comm, 2, ids[0], rank));
    CHECK(!comm);
}

static void nothing_blocks_if_asked(void) {
    ncclConfig_t config = non_blocking();
    ncclUniqueId id = id_from(0);
    ncclComm_t comm, child;
    ncclResult_t state;
    if (rank == 1) meet();
    GIVES(ncclInProgress, ncclCommInitRankConfig(&comm, 2, id, rank, &config));
    if (rank == 0) {
        OK(ncclCommGetAsyncError(comm, &state));
        CHECK(state == ncclInProgress);
        meet();
    }
    OK(settled(comm));
    check_comm(comm, 2, rank);
    GIVES(ncclInProgress, ncclCommSplit(comm, 0, -rank, &child, NULL));
    OK(settled(comm));
    check_comm(child, 2, 1 - rank);
    GIVES(ncclInProgress, ncclCommFinalize(child));
    OK(settled(child));
    REFUSED(ncclInvalidUsage, "finalized", ncclSend(&state, 1, ncclInt32, 0, child, NULL));
    OK(ncclCommDestroy(child));
    OK(ncclCommDestroy(comm));
}

static void an_abort_ends_connecting(void) {
    ncclConfig_t config = non_blocking();
    ncclComm_t comm;
    GIVES(ncclInProgress, ncclCommInitRankConfig(&comm, 3, id_from(0), rank, &config));
    meet();
    if (rank == 0) REFUSED(ncclRemoteError, "aborted while it connected", settled(comm));
    OK(ncclCommAbort(comm));
    meet();
}

static void ranks_that_disagree_on_the_size_are_told(void) {
    ncclComm_t comm;
    REFUSED(ncclInvalidUsage, "disagree on the world size", ncclCommInitRank(&comm, 2 + rank, id_from(0), rank));
    meet();
}

static void the_id_alone_admits_nobody(void) {
    char home[4096];
    snprintf(home, sizeof(home), "%s/stranger", getenv("HOME"));
    if (rank) CHECK(!mkdir(home, 0700) && !setenv("HOME", home, 1));
    ncclUniqueId id = id_from(0);
    ncclComm_t comm;
    if (rank) REFUSED(ncclInvalidUsage, "different job keys", ncclCommInitRank(&comm, 2, id, rank));
    meet();
}

static void shrink_and_grow_leave_the_parent_working(void) {
    ncclComm_t comm = connect_all(), smaller = NULL, grown;
    ncclUniqueId id;
    if (rank != 0) {
        OK(ncclCommShrink(comm, (int[]){0}, 1, &smaller, NULL, NCCL_SHRINK_DEFAULT));
        check_comm(smaller, 2, rank - 1);
    }
    if (rank == 2) OK(ncclCommGetUniqueId(smaller, &id));
    share(&id, 2);
    OK(ncclCommGrow(smaller, 3, rank == 1 ? NULL : &id, rank ? -1 : 2, &grown, NULL));
    check_comm(grown, 3, (rank + 2) % 3);
    check_comm(comm, 3, rank);
    OK(settled(comm));
}

static void a_dead_rank_is_named_and_shrunk_away(void) {
    ncclComm_t comm = connect_all(), survivors;
    meet();
    if (rank == 0) vanish();
    REFUSED(ncclRemoteError, "rank 0", rank == 1 ? receive_in_vain(comm, 0) : failure(comm));
    OK(ncclCommShrink(comm, (int[]){0}, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
    OK(ncclCommDestroy(comm));
    check_comm(survivors, 2, rank - 1);
}

static void *greet_and_receive(void *comm) {
    int *data = numbers(2, 0, 0);
    cudaStream_t stream = new_stream();
    OK(ncclGroupStart());
    OK(ncclSend(data, 1, ncclInt32, 1, comm, stream));
    OK(ncclRecv(data + 1, 1, ncclInt32, 1, comm, stream));
#ifdef ON_GPU
    OK(ncclGroupEnd());
    CUDA(cudaStreamSynchronize(stream));
#else
    GIVES(ncclInvalidUsage, ncclGroupEnd());
#endif
    return NULL;
}

/* A thread of rank 0 waits for a message that never comes. Rank 1 knows that it does from its greeting. */
static void interrupt_a_receive(ncclComm_t comm, ncclResult_t (*interrupt)(ncclComm_t)) {
    pthread_t thread;
    if (rank == 0) pthread_create(&thread, NULL, greet_and_receive, comm);
    if (rank == 1) {
        int *greeting = numbers(1, 1, 0);
        OK(ncclRecv(greeting, 1, ncclInt32, 0, comm, NULL));
        CHECK(holds(greeting, 1, 0, 0));
    }
    meet();
    if (rank == 1) return;
    OK(interrupt(comm));
    pthread_join(thread, NULL);
}

static void a_watchdog_aborts_a_wait(void) {
    ncclComm_t comm = connect_all();
    interrupt_a_receive(comm, ncclCommAbort);
    meet();
}

static ncclResult_t revoke_comm(ncclComm_t comm) { return ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT); }

static void a_revoked_communicator_can_be_split(void) {
    ncclComm_t comm = connect_all(), child;
    interrupt_a_receive(comm, revoke_comm);
    meet();
    if (rank == 1) OK(revoke_comm(comm));
    OK(settled(comm));
    REFUSED(ncclInvalidUsage, "revoked", ncclCommFinalize(comm));
    OK(ncclCommSplit(comm, 0, rank, &child, NULL));
    OK(ncclCommDestroy(comm));
    check_comm(child, 2, rank);
}

/* Whether it aborts when idle or just exits, a rank has left, and has not failed. */
static void leaving_is_no_failure(void) {
    ncclComm_t comm = connect_all();
    check_comm(comm, 3, rank);
    if (rank == 1) OK(ncclCommAbort(comm));
    if (rank > 0) return;
    REFUSED(ncclRemoteError, "left the job", receive_in_vain(comm, 2));
    OK(ncclCommAbort(comm));
}

static void a_deadline_is_kept_if_one_is_set(void) {
    setenv("WARPWIRE_TIMEOUT_MS", "200", 1);
    ncclComm_t comm;
    ncclUniqueId id = id_from(0);
    REFUSED(ncclTimeout, "waiting for rank 1", ncclCommInitRank(&comm, 2, id, 0));
}

static void ranks_that_disagree_on_a_call_are_told(void) {
    ncclComm_t comm = connect_all();
    int *data = numbers(4, 0, 0);
    ncclResult_t result = ncclAllReduce(data, data, 3 + rank, ncclInt32, ncclSum, comm, new_stream());
    if (result == ncclSuccess) result = failure(comm);
    CHECK(result == ncclInvalidUsage || result == ncclRemoteError);
    CHECK(strstr(ncclGetLastError(comm), "disagree on the size"));
    OK(ncclCommAbort(comm));
}

extern ncclResult_t ncclDevCommCreate(ncclComm_t, const void *, void *);

static void bad_arguments_are_refused(void) {
    ncclComm_t comm = connect_all(), other;
    ncclConfig_t unset = {0}, plugin = NCCL_CONFIG_INITIALIZER;
    ncclCollConfig_t ring = NCCL_COLLCONFIG_INITIALIZER;
    ncclEncryptionConfig_t secret = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
    ncclUniqueId garbage = {{1, 2, 3}};
    int number, *data = numbers(4, 0, 0);
    plugin.netName = "AWS Libfabric", ring.algSelection = "ring", secret.mode = NCCL_ENCRYPTION_MODE_PSK;

    OK(ncclGetVersion(&number));
    CHECK(number == NCCL_VERSION_CODE);
    REFUSED(ncclInvalidArgument, "communicator is null", ncclCommCount(NULL, &number));
    REFUSED(ncclInvalidArgument, "`count` is null", ncclCommCount(comm, NULL));
    REFUSED(ncclInvalidArgument, "`sendbuff` is null", ncclAllReduce(NULL, data, 1, ncclInt32, ncclSum, comm, NULL));
    REFUSED(ncclInvalidArgument, "`datatype` is 12", ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, NULL));
    REFUSED(ncclInvalidArgument, "`op` is 5", ncclAllReduce(data, data, 1, ncclInt32, ncclNumOps, comm, NULL));
    REFUSED(ncclInvalidArgument, "`root` is -1", ncclBcast(data, 1, ncclInt32, -1, comm, NULL));
    REFUSED(ncclInvalidArgument, "address space", ncclAllGather(data, data, -1, ncclInt32, comm, NULL));
    REFUSED(ncclInvalidArgument, "algSelection", ncclAllGatherConfig(data, data, 1, ncclInt32, comm, NULL, &ring));
    REFUSED(ncclInvalidArgument, "`rank` is 1", ncclCommInitRank(&other, 1, garbage, 1));
    REFUSED(ncclInvalidArgument, "not made by warpwire", ncclCommInitRank(&other, 1, garbage, 0));
    REFUSED(ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER", ncclCommSplit(comm, 0, 0, &other, &unset));
    REFUSED(ncclInvalidUsage, "AWS Libfabric", ncclCommSplit(comm, 0, 0, &other, &plugin));
    REFUSED(ncclInvalidUsage, "device API", ncclDevCommCreate(comm, NULL, NULL));
    REFUSED(ncclInvalidUsage, "encrypt", ncclSetEncryption(&secret));
    OK(ncclGroupStart());
    REFUSED(ncclInvalidUsage, "estimate", ncclGroupSimulateEnd(&estimate));
    check_comm(comm, 1, 0);
    OK(ncclCommDestroy(comm));
    REFUSED(ncclInvalidArgument, "has been destroyed", ncclCommDestroy(comm));
    REFUSED(ncclInvalidArgument, "has been destroyed", ncclSend(data, 1, ncclInt32, 0, comm, NULL));
}

static int has_value(const char *key, const char *wanted) {
    const char *value;
    int length;
    OK(ncclParamGetParameter(key, &value, &length));
    return !strcmp(value, wanted) && length == (int)strlen(wanted);
}

static void variables_become_parameters(void) {
    setenv("NCCL_IB_HCA", "^=mlx5_1:2,mlx5_3", 1), setenv("NCCL_IB_GID_INDEX", "3", 1);
    setenv("NCCL_IB_TC", "0xa0", 1), setenv("NCCL_IB_SL", "1", 1), setenv("WARPWIRE_SERVICE_LEVEL", "2", 1);
    CHECK(has_value("WARPWIRE_NICS", "^mlx5_1:2,^mlx5_3") && has_value("WARPWIRE_INTERFACES", "lo*"));
    CHECK(has_value("WARPWIRE_GID_INDEX", "3") && has_value("WARPWIRE_TRAFFIC_CLASS", "160"));
    CHECK(has_value("WARPWIRE_SERVICE_LEVEL", "2") && has_value("NCCL_IB_SL", "1"));

    ncclParamHandle_t handle;
    const char **keys, *text;
    int count, length;
    int64_t wide;
    int8_t narrow;
    OK(ncclParamGetAllParameterKeys(&keys, &count));
    CHECK(count > 16);
    EACH(i, count) OK(ncclParamBind(&handle, keys[i]));
    OK(ncclParamBind(&handle, "NCCL_IB_TC"));
    OK(ncclParamGetI64(handle, &wide));
    OK(ncclParamGetStr(handle, &text));
    CHECK(wide == 160 && !strcmp(text, "0xa0"));
    OK(ncclParamGet(handle, &wide, sizeof(wide), &length));
    CHECK(wide == 160 && length == 8);
    REFUSED(ncclInvalidArgument, "does not fit", ncclParamGetI8(handle, &narrow));
    REFUSED(ncclInvalidArgument, "has no effect", ncclParamBind(&handle, "NCCL_ALGO"));

    ncclUniqueId id;
    setenv("NCCL_SOCKET_IFNAME", "=none", 1);
    REFUSED(ncclSystemError, "no interface matches", ncclGetUniqueId(&id));
}

int main(int argc, char **argv) {
    static const struct scenario ALL[] = {
        {"one_thread_drives_several_ranks", 1, one_thread_drives_several_ranks},
        {"the_maker_of_the_id_need_not_be_a_rank", 3, the_maker_of_the_id_need_not_be_a_rank},
        {"nothing_blocks_if_asked", 2, nothing_blocks_if_asked},
        {"an_abort_ends_connecting", 2, an_abort_ends_connecting},
        {"ranks_that_disagree_on_the_size_are_told", 2, ranks_that_disagree_on_the_size_are_told},
        {"the_id_alone_admits_nobody", 2, the_id_alone_admits_nobody},
        {"shrink_and_grow_leave_the_parent_working", 3, shrink_and_grow_leave_the_parent_working},
        {"a_dead_rank_is_named_and_shrunk_away", 3, a_dead_rank_is_named_and_shrunk_away},
        {"a_watchdog_aborts_a_wait", 2, a_watchdog_aborts_a_wait},
        {"a_revoked_communicator_can_be_split", 2, a_revoked_communicator_can_be_split},
        {"leaving_is_no_failure", 3, leaving_is_no_failure},
        {"a_deadline_is_kept_if_one_is_set", 1, a_deadline_is_kept_if_one_is_set},
        {"ranks_that_disagree_on_a_call_are_told", 2, ranks_that_disagree_on_a_call_are_told},
        {"bad_arguments_are_refused", 1, bad_arguments_are_refused},
        {"variables_become_parameters", 1, variables_become_parameters},
    };
    return run(ALL, LEN(ALL), argc, argv);
}
