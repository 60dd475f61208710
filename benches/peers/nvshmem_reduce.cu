// NVSHMEM's all-reduce of 1 KiB of floats on a stream, among processes that share one GPU.

#include <nvshmem_host.h>

#include <array>

#include "floats.h"
#include "ranks.h"

#define NVSHMEM_OK(call)                                         \
  do {                                                           \
    if (int status = (call)) die("%s: error %d", #call, status); \
  } while (0)

constexpr size_t kCount = 256;
// As in warpwire's benchmark: calls in a sample, and the inputs and outputs that they take in turn.
constexpr int kCalls = 96, kSets = 3;

void join(int rank, int ranks, SharedId<nvshmemx_uniqueid_t>* shared) {
  drop_variables("NVSHMEM_");
  // NVSHMEM has its collectives only if the shares of a GPU's processes add up to 100% at most.
  setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", std::to_string(100 / ranks).c_str(), 1);
  setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo", 1);
  setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 1);
  setenv("NVSHMEM_DISABLE_NCCL", "1", 1);
  CUDA_OK(cudaSetDevice(0));
  const nvshmemx_uniqueid_t id = shared->get(rank, [] {
    nvshmemx_uniqueid_t made = NVSHMEMX_UNIQUEID_INITIALIZER;
    NVSHMEM_OK(nvshmemx_get_uniqueid(&made));
    return made;
  });
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  NVSHMEM_OK(nvshmemx_set_attr_uniqueid_args(rank, ranks, &id, &attributes));
  NVSHMEM_OK(nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes));
}

// The seconds of a call: launched one by one, and replayed from a graph.
std::array<double, 2> run_rank(int rank, int ranks) {
  cudaStream_t stream;
  CUDA_OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  load_kernels(stream);
  auto* input = static_cast<float*>(nvshmem_malloc(kSets * kCount * sizeof(float)));
  auto* output = static_cast<float*>(nvshmem_malloc(kSets * kCount * sizeof(float)));
  if (!input || !output) die("nvshmem_malloc failed");

  Timer timer;
  size_t first = 0;
  auto seconds_of = [&](auto calls) {
    return median_of([&] {
      first += kSets * kCount;
      fill<<<1, 256, 0, stream>>>(input, kSets * kCount, rank, first);
      nvshmemx_barrier_all_on_stream(stream);
      calls();
      timer.start(stream);
      calls();
      timer.stop(stream);
      verify(stream, output, kSets * kCount, 0, ranks, first);
      nvshmemx_barrier_all_on_stream(stream);
      return timer.wait_for_seconds() / kCalls;
    });
  };
  auto launch = [&] {
    for (int call = 0; call < kCalls; call++) {
      const size_t at = call % kSets * kCount;
      NVSHMEM_OK(nvshmemx_float_sum_reduce_on_stream(NVSHMEM_TEAM_WORLD, output + at, input + at,
                                                     kCount, stream));
    }
  };
  const double launched = seconds_of(launch);

  cudaGraph_t graph;
  cudaGraphExec_t executable;
  CUDA_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  launch();
  CUDA_OK(cudaStreamEndCapture(stream, &graph));
  CUDA_OK(cudaGraphInstantiate(&executable, graph, 0));
  const double replayed = seconds_of([&] { CUDA_OK(cudaGraphLaunch(executable, stream)); });

  CUDA_OK(cudaStreamSynchronize(stream));
  nvshmem_free(output);
  nvshmem_free(input);
  nvshmemx_hostlib_finalize();
  return {launched, replayed};
}

int main(int argc, char** argv) {
  const int ranks = ranks_argument(argc, argv);
  auto* id = shared_with_ranks<SharedId<nvshmemx_uniqueid_t>>(1);
  const auto all = run_ranks(ranks, [&](int rank) {
    join(rank, ranks, id);
    return run_rank(rank, ranks);
  });
  Report report;
  for (int graph : {0, 1}) {
    double slowest = 0;
    for (const auto& seconds : all) slowest = std::max(slowest, seconds[graph]);
    const std::string parameters = "\"bytes\": " + std::to_string(kCount * sizeof(float)) +
                                   ", \"graph\": " + std::to_string(graph);
    report.add("all_reduce", parameters, slowest * 1e6, "us");
  }
  report.print("NVSHMEM", NVSHMEM_VENDOR_MAJOR_VERSION * 10000 +
                              NVSHMEM_VENDOR_MINOR_VERSION * 100 + NVSHMEM_VENDOR_PATCH_VERSION);
}
