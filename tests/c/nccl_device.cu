// Our own nccl_device.h. With no GPU, the scenarios only make and destroy devcomms.
#include <cooperative_groups.h>
#include <nccl_device.h>

#include "nccl_support.h"

enum { N = 1000, CONTEXTS = 3 };

static ncclComm_t comm;
static ncclDevComm devComm;

static ncclDevCommRequirements usual() {
    ncclDevCommRequirements wanted = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    wanted.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    wanted.ginContextCount = CONTEXTS, wanted.ginSignalCount = 2, wanted.ginCounterCount = 1;
    wanted.barrierCount = wanted.lsaBarrierCount = wanted.railGinBarrierCount = wanted.worldGinBarrierCount = 1;
    return wanted;
}

static void create(ncclDevCommRequirements wanted = usual()) {
    comm = connect_all();
    OK(ncclDevCommCreate(comm, &wanted, &devComm));
}

static void leave() {
    meet();
    OK(ncclDevCommDestroy(comm, &devComm));
    OK(ncclCommDestroy(comm));
}

static void teams_and_requirements() {
    ncclDevResourceHandle first, second;
    ncclGinSignal_t signal;
    ncclGinBarrierHandle handle;
    ncclDevResourceRequirements barriers, aligned = {&barriers, 8, 1024, &second}, buffer = {&aligned, 200, 8, &first, 3, 0, &signal};
    OK(ncclGinBarrierCreateRequirement(nullptr, {}, 5, &handle, &barriers));
    ncclDevCommRequirements wanted = usual();
    wanted.resourceRequirementsList = &buffer;
    create(wanted);
    CHECK(ncclGetResourceBufferOffset(first) == 0 && ncclGetResourceBufferOffset(second) == 1024);
    CHECK(signal == 2 && devComm.ginSignalCount == 5 && handle.first == 4 && devComm.warpwire.signals == 5 * CONTEXTS);

    const int hosts = atoi(getenv("WARPWIRE_HOSTS")), inner = ranks / hosts;
    ncclCommProperties properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    OK(ncclCommQueryProperties(comm, &properties));
    CHECK(properties.deviceApiSupport && !properties.multimemSupport && properties.ginType && properties.nLsaTeams == hosts);
    CHECK(devComm.rank == rank && devComm.nRanks == ranks && devComm.lsaSize == inner && devComm.lsaRank == rank % inner);
    const ncclTeam world = ncclTeamWorld(comm), lsa = ncclTeamLsa(comm), rail = ncclTeamRail(devComm);
    CHECK(rail.nRanks == hosts && ncclTeamRankToWorld(comm, rail, hosts - 1) == ranks - inner + lsa.rank);
    int outside[2] = {};
    EACH(peer, ranks) {
        void *pointer;
        OK(ncclGetPeerDevicePointer(devComm.resourceWindow, 0, peer, &pointer));
        CHECK((pointer != nullptr) == (peer / inner == rank / inner) && (pointer != nullptr) == ncclTeamRankIsMember(lsa, world, peer));
        if (!pointer) CHECK(ncclTeamRankInDifference(world, lsa, outside[0]++) == peer);
        if (!ncclTeamRankIsMember(rail, world, peer)) CHECK(ncclTeamRankInDifference(world, rail, outside[1]++) == peer);
    }
    leave();
}

static void refusals() {
    create();
    ncclDevComm other;
    warpwireCommFacts facts;
    ncclDevCommRequirements wanted = usual();
    wanted.lsaMultimem = true;
    REFUSED(ncclInvalidArgument, "no multimem", ncclDevCommCreate(comm, &wanted, &other));
    wanted = usual(), wanted.lsaBarrierCount = -1;
    REFUSED(ncclInvalidArgument, "negative number of barriers", ncclDevCommCreate(comm, &wanted, &other));
    REFUSED(ncclInvalidArgument, "is null", ncclDevCommCreate(comm, nullptr, &other));
    REFUSED(ncclInvalidArgument, "compile it again", warpwireNcclQuery(comm, WARPWIRE_DEVICE_VERSION + 1, &facts));
    REFUSED(ncclInvalidArgument, "compile it again", warpwireNcclDevCommCreate(comm, 0, nullptr, &other));
    REFUSED(ncclInvalidArgument, "the devcomm is null", ncclDevCommDestroy(comm, nullptr));
    leave();
}

#define REQUIRE(condition) if (!(condition)) warpwire::DevComm{comm.warpwire}.fail("it does not hold")

// Sends `count` numbers to the next rank, and gets them back from there.
template <class Coop> __device__ void exchange(Coop coop, const ncclDevComm &comm, int context, ncclSymPtr<int> data, int step) {
    const ncclGin gin{comm, context};
    const ncclTeam world = ncclTeamWorld(comm);
    const int next = (comm.rank + 1) % comm.nRanks, previous = (comm.rank + comm.nRanks - 1) % comm.nRanks;
    const auto source = data, inbox = data + N, back = data + 2 * N;
    const uint64_t ticks = gin.readCounter(0);
    for (int i = coop.thread_rank(); i < N; i += coop.size()) source.localPtr()[i] = step * N + i + comm.rank;
    ncclGinBarrier(coop, gin, ncclTeamTagWorld(), 0);
    gin.put(world, next, inbox, source, N - 1, ncclGin_None{}, ncclGin_WeakCounterInc{0}, coop);
    gin.putValue(world, next, inbox + (N - 1), step * N + N - 1 + comm.rank, ncclGin_SignalAdd{1, 200}, coop);
    if (coop.thread_rank() == 0) gin.increaseSignalShadow(1, 200);
    gin.waitSignalMeetShadow(coop, 1, 9);
    gin.waitCounter(coop, 0, ticks + 1);
    for (int i = coop.thread_rank(); i < N; i += coop.size()) REQUIRE(inbox.localPtr()[i] == step * N + i + previous);

    gin.signal(world, previous, ncclGin_SignalInc{0}, coop);
    uint32_t before, delta;
    gin.waitSignalFollowShadow(coop, 0, 1u, &before, &delta);
    REQUIRE(delta == 1 && before == step / CONTEXTS);
    gin.get(world, next, inbox.window, inbox.offset, back.window, back.offset, 4 * N, coop);
    ncclBarrier(coop, ncclTeamTagWorld(), gin, 0);
    for (int i = coop.thread_rank(); i < N; i += coop.size()) REQUIRE(back.localPtr()[i] == source.localPtr()[i]);
    // Each context has its own signals.
    REQUIRE(gin.readSignal(1) == 200 * (step / CONTEXTS + 1));
}

__global__ void every_coop(ncclDevComm comm, ncclWindow_t window) {
    int step = 0;
    const auto run = [&](bool takes_part, auto coop) {
        if (takes_part) exchange(coop, comm, step % CONTEXTS, window, step);
        step++;
        __syncthreads();
    };
    const unsigned me = threadIdx.x;
    run(true, ncclCoopCta());
    run(me / 32 == 1, ncclCoopWarp());
    run(me == 70, ncclCoopThread());
    run(me / 8 == 1, ncclCoopTile<8>());
    run(me < 32 && me % 2, ncclCoopLanes(0xaaaaaaaa));
    run(me >= 64, ncclCoopWarpSpan(2, 2, 3));
    run(me >= 64, ncclCoopAny(ncclCoopWarpSpan(2, 2, 3)));
    run(true, cooperative_groups::this_thread_block());
    REQUIRE(ncclCoopBcast(ncclCoopCta(), me, 77) == 77 && ncclCoopBcast(ncclCoopTile<8>(), double(me), 3) == me / 8 * 8 + 3);
}

__global__ void __launch_bounds__(1024) barriers(ncclDevComm comm, ncclWindow_t window, ncclDevResourceHandle buffer) {
    const ncclCoopCta coop;
    const ncclTeam lsa = ncclTeamLsa(comm), rail = ncclTeamRail(comm), world = ncclTeamWorld(comm);
    const auto order = cuda::memory_order_acq_rel;
    const ncclGin gin{comm, 1};
    const ncclSymPtr<int> marks = window;
    ncclLsaBarrierSession<ncclCoopCta> inner{coop, comm, ncclTeamTagLsa(), 0};
    ncclBarrierSession<ncclCoopCta> hybrid{coop, ncclTeamTagWorld(), gin, 0};
    for (int round = 1; round <= 20; round++) {
        for (int peer = threadIdx.x; peer < lsa.nRanks; peer += blockDim.x)
            static_cast<int *>(ncclGetResourceBufferLsaPointer(comm, buffer, peer))[lsa.rank] = round;
        inner.arrive(coop, order);
        inner.wait(coop, order);
        for (int peer = 0; peer < lsa.nRanks; peer++) REQUIRE(static_cast<int *>(ncclGetResourceBufferLocalPointer(comm, buffer))[peer] == round);

        for (int peer = threadIdx.x; peer < rail.nRanks; peer += blockDim.x) ncclGin(comm, peer % CONTEXTS).putValue(rail, peer, marks + rail.rank, -round);
        ncclGinBarrier(coop, ncclGinAllContexts(comm), ncclTeamTagRail(), 0);
        for (int peer = 0; peer < rail.nRanks; peer++) REQUIRE(marks.localPtr()[peer] == -round);
        hybrid.sync(coop, order, ncclGinFenceLevel::None);

        for (int peer = threadIdx.x; peer < world.nRanks; peer += blockDim.x) gin.putValue(world, peer, marks + world.rank, round);
        hybrid.sync(coop, order);
        for (int peer = 0; peer < world.nRanks; peer++) REQUIRE(marks.localPtr()[peer] == round);
        for (int peer = 0; peer < world.nRanks; peer++) REQUIRE(!marks.peerPtr(peer) == !ncclTeamRankIsMember(lsa, world, peer));
        REQUIRE(hybrid.sync(coop, order, ncclGinFenceLevel::None, 20000000000) == ncclSuccess);
    }
}

__global__ void too_far(ncclDevComm comm, ncclWindow_t window) {
    ncclGin(comm, 0).put(ncclTeamWorld(comm), 1, window, 4 * N - 4, window, 0, 8);
}

__global__ void in_vain(ncclDevComm comm) { ncclGin(comm, 0).waitSignal(ncclCoopCta(), 0, 1); }

#ifdef ON_GPU
static ncclWindow_t window_of(int *memory, int count) {
    ncclWindow_t window;
    OK(ncclCommWindowRegister(comm, memory, 4 * count, &window, NCCL_WIN_COLL_SYMMETRIC));
    return window;
}

static void kernels() {
    ncclDevResourceHandle buffer;
    ncclDevResourceRequirements resource = {nullptr, 64, 4, &buffer};
    ncclDevCommRequirements wanted = usual();
    wanted.resourceRequirementsList = &resource;
    create(wanted);
    const ncclWindow_t window = window_of(numbers(3 * N, 0, 0), 3 * N), marks = window_of(numbers(N, 0, 0), N);
    every_coop<<<1, 128>>>(devComm, window);
    // The software NIC stalls while CUDA loads a kernel.
    CUDA(cudaDeviceSynchronize());
    barriers<<<1, 1024>>>(devComm, marks, buffer);
    CUDA(cudaGetLastError());
    CUDA(cudaDeviceSynchronize());
    leave();
}

// Each rank's part of the window has its own size, and the second is the shorter.
static void a_bad_offset() {
    create();
    const int count = rank == 1 ? N : 2 * N;
    int *memory = numbers(count, 0, 1);
    const ncclWindow_t window = window_of(memory, count);
    if (rank == 0) {
        too_far<<<1, 1>>>(devComm, window);
        CHECK(failure(comm) != ncclSuccess && strstr(ncclGetLastError(comm), "in `too_far` at "));
        CHECK(strstr(ncclGetLastError(comm), "elements 3996..4004 are out of bounds: the length is 4000 on rank 1"));
        OK(ncclCommAbort(comm));
    }
    meet();
    CHECK(holds(memory, count, 0, 1));
}

static void a_dead_peer() {
    create();
    meet();
    if (rank == 1) vanish();
    in_vain<<<2, 64>>>(devComm);
    while (!strstr(ncclGetLastError(comm), "in `in_vain` at ")) CHECK(failure(comm) == ncclRemoteError);
    OK(ncclCommAbort(comm));
    CUDA(cudaDeviceSynchronize());
}

static void an_abort_ends_the_wait() {
    create();
    in_vain<<<2, 64>>>(devComm);
    OK(ncclCommAbort(comm));
    CUDA(cudaDeviceSynchronize());
    meet();
}
#endif

int main(int argc, char **argv) {
    const scenario scenarios[] = {
        {"teams_and_requirements", 4, teams_and_requirements},
        {"refusals", 2, refusals},
#ifdef ON_GPU
        {"kernels", 4, kernels},
        {"a_bad_offset", 2, a_bad_offset},
        {"a_dead_peer", 2, a_dead_peer},
        {"an_abort_ends_the_wait", 2, an_abort_ends_the_wait},
#endif
    };
    return run(scenarios, LEN(scenarios), argc, argv);
}
