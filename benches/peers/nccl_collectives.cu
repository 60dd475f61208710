// ncclAllReduce and ncclAlltoAll of floats, through sockets on loopback.

#include "floats.h"
#include "nccl_loopback.h"

constexpr size_t kBytes = 64 << 20;

Report run_rank(int rank, int ranks, bool tuned, ncclUniqueId id) {
  cudaStream_t stream;
  float *input, *output;
  CUDA_OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  CUDA_OK(cudaMalloc(&input, kBytes));
  CUDA_OK(cudaMalloc(&output, kBytes));
  load_kernels(stream);
  ncclComm_t comm;
  NCCL_OK(ncclCommInitRank(&comm, ranks, id, rank));

  Timer timer;
  Report report;
  size_t first = 0;
  for (size_t bytes : {size_t{1} << 10, kBytes}) {
    const size_t part = bytes / sizeof(float) / ranks, count = part * ranks;
    const Report::Parameters parameters = {{"bytes", bytes}, {"element", 4}, {"tuned", tuned}};
    const int calls = bytes < kBytes ? 32 : 1;
    // Every sample has new data. Its timed calls run right behind one that brings the ranks into step.
    auto sample = [&](auto call) {
      first += count;
      fill<<<64, 256, 0, stream>>>(input, count, rank, first);
      call();
      timer.start(stream);
      for (int i = 0; i < calls; i++) call();
      timer.stop(stream);
      return timer.wait_for_seconds() / calls;
    };
    report.add_time("all_reduce", parameters, median_of([&] {
      const double seconds = sample(
          [&] { NCCL_OK(ncclAllReduce(input, output, count, ncclFloat, ncclSum, comm, stream)); });
      verify(stream, output, count, 0, ranks, first);
      return seconds;
    }));
    report.add_time("all_to_all", parameters, median_of([&] {
      const double seconds =
          sample([&] { NCCL_OK(ncclAlltoAll(input, output, part, ncclFloat, comm, stream)); });
      for (int from = 0; from < ranks; from++)
        verify(stream, output + from * part, part, from, from + 1, first + rank * part);
      return seconds;
    }));
  }
  NCCL_OK(ncclCommDestroy(comm));
  return report;
}

int main(int argc, char** argv) {
  const int ranks = ranks_argument(argc, argv);
  print_on_loopback(ranks, [&](int rank, bool tuned, ncclUniqueId id) {
    return run_rank(rank, ranks, tuned, id);
  });
}
