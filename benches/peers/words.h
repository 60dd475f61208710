// The payloads of puts and sends, and checks of what arrived.
#pragma once

#include "common.h"

__device__ unsigned wrong_words;

__global__ void fill_words(uint64_t* words, size_t count, uint64_t first) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    words[i] = random_word(first + i);
}

__global__ void check_words(const uint64_t* words, size_t count, uint64_t first) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    if (words[i] != random_word(first + i)) atomicAdd(&wrong_words, 1);
}

inline void verify_words(cudaStream_t stream, const uint64_t* words, size_t count, uint64_t first) {
  check_words<<<256, 256, 0, stream>>>(words, count, first);
  CUDA_OK(cudaGetLastError());
  // A copy to pageable memory would wait inside the driver, where it could hold up a proxy.
  CUDA_OK(cudaStreamSynchronize(stream));
  unsigned wrong;
  CUDA_OK(cudaMemcpyFromSymbol(&wrong, wrong_words, sizeof wrong));
  if (wrong) die("%u of %zu words arrived wrong", wrong, count);
}
