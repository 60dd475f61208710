// The inputs of collectives, and checks of their results.
#pragma once

#include "common.h"

// A random multiple of 2^-16 in [-1, 1). Sums of up to 128 are exact, in any order.
__device__ inline float random_float(int rank, size_t index) {
  return static_cast<int32_t>(random_word(uint64_t(rank) << 40 | index) >> 47) * 0x1p-16f - 1;
}

__device__ unsigned wrong_floats;

__global__ void fill(float* data, size_t count, int rank, size_t first) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    data[i] = random_float(rank, first + i);
}

// `data` should be the sum of what `fill` made on the ranks from `begin` to `end`.
__global__ void check(const float* data, size_t count, int begin, int end, size_t first) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    float sum = 0;
    for (int rank = begin; rank < end; rank++) sum += random_float(rank, first + i);
    if (data[i] != sum) atomicAdd(&wrong_floats, 1);
  }
}

inline void verify(cudaStream_t stream, const float* data, size_t count, int begin, int end,
                   size_t first) {
  check<<<64, 256, 0, stream>>>(data, count, begin, end, first);
  CUDA_OK(cudaGetLastError());
  // A copy to pageable memory would wait inside the driver, where it could hold up a proxy.
  CUDA_OK(cudaStreamSynchronize(stream));
  unsigned wrong;
  CUDA_OK(cudaMemcpyFromSymbol(&wrong, wrong_floats, sizeof wrong));
  if (wrong) die("%u of %zu results are wrong", wrong, count);
}

// Loading a kernel can stall behind a spinning one, so load ours before the library runs any.
inline void load_kernels(cudaStream_t stream) {
  fill<<<1, 1, 0, stream>>>(nullptr, 0, 0, 0);
  verify(stream, nullptr, 0, 0, 0, 0);
}
