// The kernels of foreign_contract.py in CUDA C++. triton_contract.py has the same ones.
#include <warpwire.cuh>

using namespace warpwire;
typedef long long i64;
typedef unsigned char u8;

// Each kernel is called by the whole block, by its first warp, and by its first thread.
#define KERNEL(name, parameters, arguments) \
    template <class Group> __device__ void name(Group group, DevComm comm, SPREAD parameters); \
    GROUP(name##_block, name, Block, parameters, arguments) \
    GROUP(name##_warp, name, Warp, parameters, arguments) \
    GROUP(name##_thread, name, Thread, parameters, arguments) \
    template <class Group> __device__ void name(Group group, DevComm comm, SPREAD parameters)
#define GROUP(symbol, name, Group, parameters, arguments) \
    extern "C" __global__ void __launch_bounds__(1024) symbol(DevComm comm, SPREAD parameters) { \
        if (Block().thread_rank() < Group().size()) name(Group(), comm, SPREAD arguments); \
    }
#define SPREAD(...) __VA_ARGS__
#define EACH(index, count) for (i64 index = group.thread_rank(); index < (count); index += group.size())

__device__ int next(DevComm comm) { return (comm.rank() + 1) % comm.size(); }
__device__ int previous(DevComm comm) { return (comm.rank() + comm.size() - 1) % comm.size(); }

KERNEL(transfer, (View<u8> to, View<u8> source, u8 *plain, i64 at, i64 from, i64 count, i64 how), (to, source, plain, at, from, count, how)) {
    const Gin gin = comm.gin();
    comm.barrier(group, Team::world, 0).sync();
    if (how == 0) gin.put(group, next(comm), to + at, source + from, count);
    if (how == 1) gin.put(group, next(comm), to + at, plain + from, count);
    if (how == 2) gin.get(group, previous(comm), to + at, source + from, count);
    if (how == 3) gin.get(group, previous(comm), to.local() + at, source + from, count);
    gin.flush(group);
    comm.barrier(group, Team::world, 0).sync();
}

KERNEL(ordering, (View<int> inbox, View<int> source, int *wrong, i64 rounds, i64 count), (inbox, source, wrong, rounds, count)) {
    const Gin gin = comm.gin(blockIdx.x);
    const Signal arrived = comm.signal(blockIdx.x);
    const i64 first = blockIdx.x * count;
    for (int round = 1; round <= rounds; round++) {
        EACH(i, count) source.local()[first + i] = 1000 * round + comm.rank();
        gin.put(group, next(comm), inbox + first, source + first, count - 1);
        gin.put(group, next(comm), inbox + (first + count - 1), source + first, 1, arrived.add(1));
        gin.wait(group, arrived, gin.expect(group, arrived, 1));
        EACH(i, count) if (inbox.local()[first + i] != 1000 * round + previous(comm)) atomicAdd(wrong, 1);
        gin.flush(group);
        comm.barrier(group, Team::world, blockIdx.x).sync();
    }
}

KERNEL(values, (View<signed char> bytes, View<short> shorts, View<float> floats, View<i64> longs), (bytes, shorts, floats, longs)) {
    const int me = comm.rank();
    for (int peer = 0; peer < comm.size(); peer++) {
        comm.gin().put_value(group, peer, bytes + me, -1 - me);
        comm.gin().put_value(group, peer, shorts + me, -300 - me);
        comm.gin().put_value(group, peer, floats + me, me + 0.5);
        comm.gin().put_value(group, peer, longs + me, (1ll << 40) + me, comm.signal(0).add(2));
    }
    comm.gin().wait(group, comm.signal(0), 2 * comm.size());
}

KERNEL(counting, (View<int> inbox, View<int> source, i64 *seen, i64 count), (inbox, source, seen, count)) {
    const Gin gin = comm.gin();
    EACH(i, count) source.local()[i] = comm.rank() + 1;
    gin.put(group, next(comm), inbox, source, count, comm.signal(1).add(5).weak() | comm.counter(1).tick());
    gin.wait(group, comm.counter(1), 1);
    EACH(i, count) source.local()[i] = 0;
    gin.signal(group, next(comm), comm.signal(1).add(2));
    gin.wait_for(group, previous(comm), comm.signal(1), 7);
    seen[0] = gin.read(group, comm.signal(1)), seen[1] = gin.read(group, comm.counter(1));
    gin.reset(group, comm.signal(1)), gin.reset(group, comm.counter(1));
    seen[2] = gin.read(group, comm.signal(1)), seen[3] = gin.read(group, comm.counter(1));
    seen[4] = comm.with_timeout_ns(1000000).gin().try_wait_for(group, previous(comm), comm.signal(1), 1);
    seen[5] = gin.try_wait_for(group, previous(comm), comm.signal(1), 0);
    comm.barrier(group, Team::world, 0).sync();
}

KERNEL(teams, (View<int> marks, i64 *seen), (marks, seen)) {
    seen[0] = comm.size(Team::direct), seen[1] = comm.index(Team::direct);
    seen[2] = comm.size(Team::rail), seen[3] = comm.peer(Team::rail, comm.size(Team::rail) - 1);
    for (int peer = 0; peer < comm.size(); peer++)
        if (comm.is_direct(peer)) *comm.on(peer, marks + comm.rank(), 1) = 7;
    const auto barrier = comm.barrier(group, Team::direct, 0);
    barrier.arrive();
    barrier.wait();
    int sum = 0;
    for (int peer = 0; peer < comm.size(); peer++) sum += marks.local()[peer];
    seen[4] = sum;
    comm.barrier(group, Team::rail, 0).sync();
    comm.hybrid_barrier(group, 0);
}

KERNEL(send, (View<int> inbox, View<int> source, i64 count), (inbox, source, count)) {
    comm.gin().put(group, next(comm), inbox, source, count, comm.signal(0).add(1));
    comm.gin().flush(group);
}

KERNEL(misuse, (View<int> window, i64 *went_on, i64 which, i64 number), (window, went_on, which, number)) {
    const Gin gin = comm.gin();
    if (which == 0) gin.put(group, 1, window + number, window, 4, comm.signal(0).add(1));  // <0>
    if (which == 1) gin.get(group, 1, window, window + number, 4);  // <1>
    if (which == 2) gin.put_value(group, number, window, 1);  // <2>
    if (which == 3) gin.signal(group, 1, comm.signal(number).add(1));  // <3>
    if (which == 4) comm.gin(number).flush(group);  // <4>
    if (which == 5) comm.barrier(group, Team::world, number).sync();  // <5>
    if (which == 6) *comm.on(0, window + number, 4) = 1;  // <6>
    if (which == 7) comm.fail("expert {} is unknown", number);  // <7>
    if (which == 8) comm.with_timeout_ns(100000000).gin().wait(group, comm.signal(0), number);  // <8>
    if (which == 9) gin.wait_for(group, 1, comm.signal(0), number);  // <9>
    *went_on = 1;
}

KERNEL(sum_and_spread, (View<float> values, View<float> sums, i64 count), (values, sums, count)) {
    const i64 mine = comm.index(Team::direct) * count;
    comm.barrier(group, Team::direct, 0).sync();
    comm.gin().multimem_sum(group, sums + mine, values + mine, count);
    comm.gin().multimem_store(group, sums + mine, sums + mine, count);
    comm.barrier(group, Team::direct, 0).sync();
}

KERNEL(take_turns, (View<i64> cells, i64 *seen), (cells, seen)) {
    const Gin gin = comm.gin();
    const i64 next = (comm.rank() + 1) % comm.size();
    gin.fetch_add(group, 0, cells + 0, comm.rank() + 1);
    const i64 first = gin.swap(group, next, cells + 1, 5), missed = gin.compare_swap(group, next, cells + 1, 4, 6);
    const i64 hit = gin.compare_swap(group, next, cells + 1, 5, 7);
    gin.set(group, next, comm.signal(0), 9);
    const i64 value = gin.wait_until(group, comm.signal(0), Compare::ne, 0);
    seen[0] = first, seen[1] = missed, seen[2] = hit, seen[3] = value;
    comm.barrier(group, Team::world, 0).sync();
}
