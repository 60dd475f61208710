// What NVSHMEM's benchmarks share on one rank, which it calls a PE.
#pragma once

#include <nvshmem.h>
#include <nvshmemx.h>

#include "floats.h"
#include "ranks.h"
#include "words.h"

#define NVSHMEM_OK(call)                                         \
  do {                                                           \
    if (int status = (call)) die("%s: error %d", #call, status); \
  } while (0)

// As in warpwire's benchmarks: the samples behind a median, and the rounds in each.
constexpr int kSamples = 21;
constexpr uint64_t kRounds = 1000;

__device__ uint64_t elapsed_ns;

__device__ inline uint64_t now_ns() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Zeroed symmetric memory. Making and dropping it are collective.
template <typename T>
struct Symmetric {
  T* const at;
  explicit Symmetric(size_t count) : at(static_cast<T*>(nvshmem_calloc(count, sizeof(T)))) {
    if (!at) die("nvshmem_calloc failed");
  }
  ~Symmetric() { nvshmem_free(at); }
};

struct Pe {
  const int rank, ranks;
  HostBarrier& host;
  // Those that MPS leaves it.
  int sms;
  cudaStream_t stream;
  Timer timer;
  Report report;

  Pe(int rank, int ranks, HostBarrier& host) : rank(rank), ranks(ranks), host(host) {
    CUDA_OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA_OK(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
    load_kernels(stream);
  }

  // Collective: returns when every rank's earlier work is over.
  void meet() {
    CUDA_OK(cudaGetLastError());
    nvshmemx_barrier_all_on_stream(stream);
    CUDA_OK(cudaStreamSynchronize(stream));
  }

  // Collective: the time of the kernel that was launched last, by its own clock.
  double kernel_seconds() {
    meet();
    uint64_t ns;
    CUDA_OK(cudaMemcpyFromSymbol(&ns, elapsed_ns, sizeof ns));
    return ns * 1e-9;
  }
};
