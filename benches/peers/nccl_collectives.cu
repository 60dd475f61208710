// ncclAllReduce and ncclAlltoAll of 64 MiB of floats on each rank, through sockets on loopback.

#include <array>

#include "floats.h"
#include "nccl_loopback.h"

constexpr size_t kBytes = 64 << 20;

// The seconds of an all-reduce and of an all-to-all.
std::array<double, 2> run_rank(int rank, int ranks, ncclUniqueId id) {
  const size_t part = kBytes / sizeof(float) / ranks, count = part * ranks;
  cudaStream_t stream;
  float *input, *output;
  CUDA_OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  CUDA_OK(cudaMalloc(&input, kBytes));
  CUDA_OK(cudaMalloc(&output, kBytes));
  load_kernels(stream);
  ncclComm_t comm;
  NCCL_OK(ncclCommInitRank(&comm, ranks, id, rank));

  Timer timer;
  size_t first = 0;
  // Every sample has new data. Its timed call runs right behind one that brings the ranks into step.
  auto sample = [&](auto call) {
    first += count;
    fill<<<64, 256, 0, stream>>>(input, count, rank, first);
    call();
    timer.start(stream);
    call();
    timer.stop(stream);
    return timer.wait_for_seconds();
  };
  const double all_reduce = median_of([&] {
    const double seconds = sample(
        [&] { NCCL_OK(ncclAllReduce(input, output, count, ncclFloat, ncclSum, comm, stream)); });
    verify(stream, output, count, 0, ranks, first);
    return seconds;
  });
  const double all_to_all = median_of([&] {
    const double seconds =
        sample([&] { NCCL_OK(ncclAlltoAll(input, output, part, ncclFloat, comm, stream)); });
    for (int from = 0; from < ranks; from++)
      verify(stream, output + from * part, part, from, from + 1, first + rank * part);
    return seconds;
  });
  NCCL_OK(ncclCommDestroy(comm));
  return {all_reduce, all_to_all};
}

int main(int argc, char** argv) {
  const int ranks = ranks_argument(argc, argv);
  Report report;
  for (int tuned : {0, 1}) {
    const auto all = run_on_loopback(
        ranks, tuned, [&](int rank, ncclUniqueId id) { return run_rank(rank, ranks, id); });
    const std::string parameters =
        "\"bytes\": " + std::to_string(kBytes) + ", \"tuned\": " + std::to_string(tuned);
    for (int which : {0, 1}) {
      double slowest = 0;
      for (const auto& seconds : all) slowest = std::max(slowest, seconds[which]);
      report.add(which == 0 ? "all_reduce" : "all_to_all", parameters, slowest * 1e6, "us");
    }
  }
  int version;
  NCCL_OK(ncclGetVersion(&version));
  report.print("NCCL", version);
}
