// NVSHMEM among processes that share one GPU. It takes the number of ranks, and then the benchmarks
// of `warpwire bench` to imitate: latency, bandwidth, barrier and collectives.

#include <nvshmem.h>
#include <nvshmemx.h>

#include <map>

#include "nvshmem_collectives.h"
#include "nvshmem_puts.h"
#include "ranks.h"

void join(int rank, int ranks, SharedId<nvshmemx_uniqueid_t>* shared) {
  drop_variables("NVSHMEM_");
  // NVSHMEM has its collectives only if the shares of a GPU's processes add up to 100% at most.
  setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", std::to_string(100 / ranks).c_str(), 1);
  setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo", 1);
  setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 1);
  // NCCL refuses ranks of one host that share a GPU.
  setenv("NVSHMEM_DISABLE_NCCL", "1", 1);
  CUDA_OK(cudaSetDevice(0));
  const nvshmemx_uniqueid_t id = shared->get(rank, [] {
    nvshmemx_uniqueid_t made = NVSHMEMX_UNIQUEID_INITIALIZER;
    NVSHMEM_OK(nvshmemx_get_uniqueid(&made));
    return made;
  });
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  NVSHMEM_OK(nvshmemx_set_attr_uniqueid_args(rank, ranks, &id, &attributes));
  NVSHMEM_OK(nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes));
}

int main(int argc, char** argv) {
  const std::map<std::string, void (*)(Pe&)> benchmarks = {{"latency", latency},
                                                           {"bandwidth", bandwidth},
                                                           {"barrier", barrier},
                                                           {"collectives", collectives}};
  const int ranks = ranks_argument(argc, argv);
  for (int i = 2; i < argc; i++)
    if (!benchmarks.count(argv[i])) die("there is no benchmark `%s`", argv[i]);

  auto* id = shared_with_ranks<SharedId<nvshmemx_uniqueid_t>>(1);
  auto* host = shared_with_ranks<HostBarrier>(1);
  const auto reports = run_ranks(ranks, [&](int rank) {
    join(rank, ranks, id);
    Pe pe(rank, ranks, *host);
    for (int i = 2; i < argc; i++) benchmarks.at(argv[i])(pe);
    pe.meet();
    nvshmem_finalize();
    return pe.report;
  });
  Report::slowest(reports).print("NVSHMEM", NVSHMEM_VENDOR_MAJOR_VERSION * 10000 +
                                                NVSHMEM_VENDOR_MINOR_VERSION * 100 +
                                                NVSHMEM_VENDOR_PATCH_VERSION);
}
