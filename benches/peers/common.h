// What the baseline harnesses share: failing loudly, sampling, test data and the JSON report.
#pragma once

#include <cuda_runtime.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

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

// The median of an odd number of samples, after one that warms up.
template <int kSamples = 5, typename Sample>
double median_of(Sample sample) {
  double samples[kSamples];
  sample();
  for (double& s : samples) s = sample();
  std::sort(samples, samples + kSamples);
  return samples[kSamples / 2];
}

// Holds rows back until `print`, so that a failed run leaves nothing on stdout. It has no pointers
// but to literals, so a forked rank can return one.
//
// A row's name and parameters are those of warpwire's row for the same work. Rows that differ only in
// further parameters are ways to do that work, of which the best counts.
class Report {
 public:
  using Parameters = std::initializer_list<std::pair<const char*, size_t>>;

  void add_time(const char* name, Parameters parameters, double seconds) {
    add_rate(name, parameters, seconds, 0, "us");
  }

  // `amount` things took `seconds`. They are bytes, unless `unit` is "M/s".
  void add_rate(const char* name, Parameters parameters, double seconds, double amount,
                const char* unit = "GB/s") {
    if (count_ == std::size(rows_)) die("a report has at most %zu rows", count_);
    Row& row = rows_[count_++] = {name, unit, seconds, amount};
    std::string text;
    for (const auto& [key, value] : parameters)
      text += (text.empty() ? "\"" : ", \"") + std::string(key) + "\": " + std::to_string(value);
    snprintf(row.parameters, sizeof row.parameters, "%s", text.c_str());
  }

  // Each row at the time of its slowest rank. A rank that did not time a row gives zero.
  static Report slowest(const std::vector<Report>& ranks) {
    Report all = ranks[0];
    for (const Report& rank : ranks)
      for (size_t i = 0; i < all.count_; i++)
        all.rows_[i].seconds = std::max(all.rows_[i].seconds, rank.rows_[i].seconds);
    return all;
  }

  // `version` is in the form of NCCL_VERSION_CODE.
  void print(const char* peer, int version) const {
    printf("{\"peer\": \"%s %d.%d.%d\", \"rows\": [", peer, version / 10000, version / 100 % 100,
           version % 100);
    for (const Row* row = rows_; row < rows_ + count_; row++) {
      const double scale = row->unit[0] == 'G' ? 1e-9 : 1e-6;
      printf("%s\n  {\"name\": \"%s\", \"parameters\": {%s}, \"value\": %.6g, \"unit\": \"%s\"}",
             row == rows_ ? "" : ",", row->name, row->parameters,
             row->amount ? row->amount / row->seconds * scale : row->seconds * 1e6, row->unit);
    }
    puts("\n]}");
  }

  void append(const Report& other) {
    if (count_ + other.count_ > std::size(rows_)) die("a report has too many rows");
    count_ = std::copy_n(other.rows_, other.count_, rows_ + count_) - rows_;
  }

 private:
  struct Row {
    const char *name, *unit;
    double seconds, amount;
    char parameters[112];
  };
  Row rows_[64];
  size_t count_ = 0;
};
