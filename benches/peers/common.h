// What the baseline harnesses share: failing loudly, sampling, test data and the JSON report.
#pragma once

#include <cuda_runtime.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <string>

// Skips exit handlers, because CUDA's can wait for a kernel that will never finish.
[[noreturn]] __attribute__((format(printf, 1, 2))) inline void die(const char* format, ...) {
  va_list args;
  va_start(args, format);
  fputs("error: ", stderr);
  vfprintf(stderr, format, args);
  fputc('\n', stderr);
  va_end(args);
  _exit(1);
}

#define CUDA_OK(call)                                                                \
  do {                                                                               \
    cudaError_t status = (call);                                                     \
    if (status != cudaSuccess) die("%s: %s", #call, cudaGetErrorString(status));     \
  } while (0)

// A pseudo-random word for each index (SplitMix64), so that a checker needs no copy of the data.
__host__ __device__ inline uint64_t random_word(uint64_t index) {
  uint64_t x = (index + 1) * 0x9e3779b97f4a7c15ull;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

// Times the work enqueued on a stream between `start` and `stop`.
class Timer {
 public:
  Timer() {
    CUDA_OK(cudaEventCreate(&start_));
    CUDA_OK(cudaEventCreate(&stop_));
  }
  void start(cudaStream_t stream) { CUDA_OK(cudaEventRecord(start_, stream)); }
  void stop(cudaStream_t stream) { CUDA_OK(cudaEventRecord(stop_, stream)); }
  double wait_for_seconds() {
    float ms;
    CUDA_OK(cudaEventSynchronize(stop_));
    CUDA_OK(cudaEventElapsedTime(&ms, start_, stop_));
    return ms * 1e-3;
  }

 private:
  cudaEvent_t start_, stop_;
};

// The median of five samples, after one that warms up.
template <typename Sample>
double median_of(Sample sample) {
  double samples[5];
  sample();
  for (double& s : samples) s = sample();
  std::sort(samples, samples + 5);
  return samples[2];
}

// Holds rows back until `print`, so that a failed run leaves nothing on stdout.
class Report {
 public:
  // `parameters` is the inside of a JSON object.
  void add(const char* name, const std::string& parameters, double value, const char* unit) {
    char row[256];
    snprintf(row, sizeof row, R"({"name": "%s", "parameters": {%s}, "value": %.6g, "unit": "%s"})",
             name, parameters.c_str(), value, unit);
    rows_ += rows_.empty() ? "  " : ",\n  ";
    rows_ += row;
  }
  // `version` is in the form of NCCL_VERSION_CODE.
  void print(const char* peer, int version) const {
    printf("{\"peer\": \"%s %d.%d.%d\", \"rows\": [\n%s\n]}\n", peer, version / 10000,
           version / 100 % 100, version % 100, rows_.c_str());
  }

 private:
  std::string rows_;
};
