// NCCL's GIN proxy ring: its own device code against a CPU consumer that sends nothing.
//
// The operation is an 8-byte put_value with no signal or counter. Memory is placed as NCCL places
// it without GDRCopy (src/gin/gin_host_proxy.cc): the context and the producer index on the GPU,
// the queue and the consumer index in separate pinned host allocations.

#include <cuda.h>
#include <nccl.h>

#if NCCL_VERSION_CODE < 22807 || NCCL_VERSION_CODE >= 22900
#error "this harness needs NCCL 2.28.7 to 2.28.x: the proxy's descriptors are private to a release"
#endif

#include <nccl_device/coop.h>
#include <nccl_device/gin/gin_device_common.h>
#include <nccl_device/gin/proxy/gin_proxy.h>

#include <chrono>
#include <cstring>
#include <future>

#include "common.h"

constexpr uint32_t kSlots = 4096;
// Descriptors consumed between two writes of the consumer index, at most. The GPU reads that cache
// line for every put, so writing it for every descriptor, as NCCL's host does, would slow both.
constexpr uint32_t kBatch = 64;
constexpr auto kPatience = std::chrono::seconds(3);
constexpr unsigned kAlarmSeconds = 20;

// NCCL fences unless the caller says that it has already released at system scope.
template <bool kFence>
__device__ __forceinline__ void put_value(ncclGinCtx ctx, uint64_t index) {
  ncclGinApi_PutValue<NCCL_NET_DEVICE_GIN_PROXY>::call(
      ctx, ncclCoopThread{}, /*peer=*/0, /*dstWin=*/nullptr, /*dstOff=*/0, random_word(index),
      /*hasSignal=*/false, 0, ncclGinSignalInc, 0, /*hasDescriptor=*/false, nullptr,
      /*required=*/cuda::thread_scope_thread,
      /*given=*/kFence ? cuda::thread_scope_device : cuda::thread_scope_system);
}

__device__ __forceinline__ void flush(ncclGinCtx ctx) {
  ncclGinApi_Flush<NCCL_NET_DEVICE_GIN_PROXY>::call(ctx, ncclCoopThread{},
                                                    cuda::memory_order_acquire);
}

// Both kernels put the words from `first` on, `each` of them per producer; every `stride`th thread
// is a producer.
using Kernel = void (*)(ncclGinCtx ctx, uint64_t first, uint32_t each, uint32_t stride);

__global__ void round_trips(ncclGinCtx ctx, uint64_t first, uint32_t each, uint32_t) {
  for (uint32_t i = 0; i < each; i++) {
    put_value<true>(ctx, first + i);
    flush(ctx);
  }
}

__device__ unsigned finished_blocks;

template <bool kFence>
__global__ __launch_bounds__(1024) void stream_puts(ncclGinCtx ctx, uint64_t first, uint32_t each,
                                                    uint32_t stride) {
  uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread % stride == 0) {
    uint64_t mine = first + uint64_t{thread / stride} * each;
    for (uint32_t i = 0; i < each; i++) put_value<kFence>(ctx, mine + i);
  }
  // The time must cover consumption, but only the last block flushes: an earlier one would poll the
  // host in competition with those still producing.
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    if (atomicInc(&finished_blocks, gridDim.x - 1) == gridDim.x - 1) {
      __threadfence();
      flush(ctx);
    }
  }
}

// Looked up through the runtime, so that building needs no libcuda.
template <typename Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  CUDA_OK(cudaGetDriverEntryPointByVersion(name, &function, 12020, cudaEnableDefault));
  if (!function) die("the CUDA driver lacks %s", name);
  return reinterpret_cast<Function*>(function);
}
#define DRIVER(name) driver_function<decltype(name)>(#name)

// Pinned memory on the GPU's NUMA node, which is what NCCL asks for; null if the driver refuses.
void* map_near_gpu(size_t bytes) {
  int node = 0;
  if (DRIVER(cuDeviceGetAttribute)(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, 0)) return nullptr;
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, std::max(node, 0)};
  const CUmemAccessDesc gpu = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const CUmemAccessDesc cpu = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

  size_t page;
  if (DRIVER(cuMemGetAllocationGranularity)(&page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM))
    return nullptr;
  bytes = (bytes + page - 1) / page * page;
  CUmemGenericAllocationHandle handle;
  CUdeviceptr address;
  bool refused = DRIVER(cuMemCreate)(&handle, bytes, &properties, 0) ||
                 DRIVER(cuMemAddressReserve)(&address, bytes, page, 0, 0) ||
                 DRIVER(cuMemMap)(address, bytes, 0, handle, 0) ||
                 DRIVER(cuMemSetAccess)(address, bytes, &gpu, 1) ||
                 DRIVER(cuMemSetAccess)(address, bytes, &cpu, 1);
  return refused ? nullptr : reinterpret_cast<void*>(address);
}

template <typename T>
T* pinned_zeros(size_t count) {
  void* memory = map_near_gpu(count * sizeof(T));
  if (!memory) {
    fputs("note: cuMemCreate gave no host memory, using cudaHostAlloc\n", stderr);
    CUDA_OK(cudaHostAlloc(&memory, count * sizeof(T), cudaHostAllocMapped));
  }
  memset(memory, 0, count * sizeof(T));
  return static_cast<T*>(memory);
}

template <typename T>
T* copy_to_gpu(const T& value) {
  T* copy;
  CUDA_OK(cudaMalloc(&copy, sizeof(T)));
  CUDA_OK(cudaMemcpy(copy, &value, sizeof(T), cudaMemcpyHostToDevice));
  return copy;
}

struct Tally {
  uint64_t checksum = 0;
  uint32_t malformed = 0;
  // Descriptors taken in full batches. Nearly all of them means that the consumer set the pace.
  uint32_t backlogged = 0;
};

struct Consumer {
  // NCCL's descriptor type is packed; plain words keep the loads aligned and atomic.
  struct alignas(64) Slot {
    uint64_t words[ncclGinProxyGfdQwords];
  };
  static_assert(sizeof(Slot) == sizeof(ncclGinProxyGfd_t));

  Slot* queue;
  uint32_t* consumed;

  // Adds a slot to the tally if all its words have arrived, which they do in any order.
  static bool read(const Slot& slot, Tally& tally) {
    ncclGinProxyQword_t all = {~uint64_t{0}};
    auto load = [&](ncclGinProxyGfdQwordIdx_t i) {
      ncclGinProxyQword_t word = {__atomic_load_n(&slot.words[i], __ATOMIC_RELAXED)};
      all.raw &= word.raw;
      return word;
    };
    // Spelled out, because GCC sends a loop of atomic loads through the stack.
    const auto header = load(ncclGinProxyGfdHeader).header;
    const auto low = load(ncclGinProxyGfdInlineLow).inlineLow;
    const auto high = load(ncclGinProxyGfdInlineHigh).inlineHigh;
    load(ncclGinProxyGfdDstOff);
    load(ncclGinProxyGfdDstHandle);
    load(ncclGinProxyGfdCompletion);
    load(ncclGinProxyGfdSignalVal);
    load(ncclGinProxyGfdReserved);
    if (!all.flag.v) return false;
    tally.malformed +=
        header.op != (ncclGinProxyOpPut | ncclGinProxyOpWithInline) || header.size != 8;
    tally.checksum +=
        low.inlineValLow | uint64_t{low.inlineValLow2} << 32 | uint64_t{high.inlineValHigh} << 48;
    return true;
  }

  // A bad descriptor is only counted: NCCL's spins cannot be aborted, so the kernel ends only if
  // everything is consumed.
  Tally consume(uint32_t count) const {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    Tally tally;
    uint32_t next = *consumed, empty_polls = 0;
    for (uint32_t left = count; left > 0;) {
      const uint32_t most = std::min(left, kBatch);
      uint32_t n = 0;
      while (n < most && read(queue[(next + n) % kSlots], tally)) n++;
      if (n == 0) {
        // Reading the clock on every poll would add to the round trip.
        if (++empty_polls % (1 << 20) == 0 && std::chrono::steady_clock::now() > deadline)
          die("only %u of %u descriptors arrived (kernel: %s)", count - left, count,
              cudaGetErrorString(cudaStreamQuery(nullptr)));
        continue;
      }
      for (uint32_t i = 0; i < n; i++) queue[next++ % kSlots] = Slot{};
      __atomic_store_n(consumed, next, __ATOMIC_RELEASE);
      left -= n;
      if (n == kBatch) tally.backlogged += n;
    }
    return tally;
  }
};

struct Pattern {
  uint32_t blocks, threads, stride, each;
  uint32_t producers() const { return blocks * threads / stride; }
  uint32_t puts() const { return producers() * each; }
};

class Ring {
 public:
  Ring() : consumer_{pinned_zeros<Consumer::Slot>(kSlots), pinned_zeros<uint32_t>(1)} {
    ncclGinProxyGpuCtx_t proxy = {};
    proxy.nranks = 1;
    proxy.queueSize = kSlots;
    proxy.queues = reinterpret_cast<ncclGinProxyGfd_t*>(consumer_.queue);
    proxy.pis = produced_ = copy_to_gpu(uint32_t{0});
    proxy.cis = consumer_.consumed;
    ctx_.backend = NCCL_NET_DEVICE_GIN_PROXY;
    ctx_.nRanks = 1;
    ctx_.handle = copy_to_gpu(proxy);
  }

  double seconds_per_put(const char* label, Kernel kernel, Pattern pattern) {
    // Loads the kernel now, so that the first launch does not use up the consumer's patience.
    cudaFuncAttributes attributes;
    CUDA_OK(cudaFuncGetAttributes(&attributes, kernel));
    double backlog = 0;
    double seconds = median_of([&] { return launch(kernel, pattern, backlog); }) / pattern.puts();
    fprintf(stderr, "%-10s %4u producers: %8.3f M/s, %7.3f us each, %3.0f%% in full batches\n",
            label, pattern.producers(), 1e-6 / seconds, seconds * 1e6, backlog * 100);
    return seconds;
  }

 private:
  double launch(Kernel kernel, Pattern pattern, double& backlog) {
    const uint32_t count = pattern.puts();
    std::promise<void> started;
    std::future<void> running = started.get_future();
    std::future<Tally> consuming = std::async(std::launch::async, [&] {
      started.set_value();
      return consumer_.consume(count);
    });
    running.wait();
    timer_.start(nullptr);
    kernel<<<pattern.blocks, pattern.threads>>>(ctx_, total_, pattern.each, pattern.stride);
    CUDA_OK(cudaGetLastError());
    timer_.stop(nullptr);
    const Tally tally = consuming.get();
    const double seconds = timer_.wait_for_seconds();

    uint64_t checksum = 0;
    for (uint32_t i = 0; i < count; i++) checksum += random_word(total_++);
    uint32_t produced;
    CUDA_OK(cudaMemcpy(&produced, produced_, sizeof produced, cudaMemcpyDeviceToHost));
    if (produced != *consumer_.consumed)
      die("%u descriptors were produced and %u consumed", produced, *consumer_.consumed);
    if (tally.malformed) die("%u descriptors were not 8-byte inline puts", tally.malformed);
    if (tally.checksum != checksum) die("the values consumed differ from those put");
    backlog = double(tally.backlogged) / count;
    return seconds;
  }

  Consumer consumer_;
  ncclGinCtx ctx_ = {};
  uint32_t* produced_;
  uint64_t total_ = 0;
  Timer timer_;
};

int main() {
  alarm(kAlarmSeconds);
  CUDA_OK(cudaSetDevice(0));
  Ring ring;
  Report report;

  double round_trip = ring.seconds_per_put("round trip", round_trips, {1, 1, 1, 2048});
  report.add_time("ring_round_trip", {}, round_trip);

  // Each laps the ring, and lasts long enough to hide the launch.
  const Pattern patterns[] = {
      {1, 1, 1, 8192}, {4, 1024, 32, 128}, {1, 1024, 1, 256}, {4, 1024, 1, 64}};
  for (int fence : {0, 1}) {
    for (const Pattern& pattern : patterns) {
      double seconds = fence ? ring.seconds_per_put("fence", stream_puts<true>, pattern)
                             : ring.seconds_per_put("no fence", stream_puts<false>, pattern);
      report.add_rate("ring_rate", {{"producers", pattern.producers()}, {"fence", fence}}, seconds, 1,
                      "M/s");
    }
  }
  report.print("NCCL", NCCL_VERSION_CODE);
}
