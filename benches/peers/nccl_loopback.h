// NCCL among processes on one GPU, which reach each other through sockets on loopback.
#pragma once

#include <nccl.h>

#include "ranks.h"

#define NCCL_OK(call)                                                                  \
  do {                                                                                 \
    ncclResult_t status = (call);                                                      \
    if (status != ncclSuccess)                                                         \
      die("%s: %s. %s", #call, ncclGetErrorString(status), ncclGetLastError(nullptr)); \
  } while (0)

// Each rank's `body(rank, id)`. NCCL reads its variables once, so each setting needs new processes.
template <typename Body>
auto run_on_loopback(int ranks, bool tuned, Body body) {
  auto* id = shared_with_ranks<SharedId<ncclUniqueId>>(1);
  return run_ranks(ranks, [&](int rank) {
    drop_variables("NCCL_");
    // Ranks that seem to be on different hosts may share a GPU, and must use the network.
    setenv("NCCL_HOSTID", ("host-" + std::to_string(rank)).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    setenv("NCCL_NET", "Socket", 1);
    if (tuned) {
      setenv("NCCL_SOCKET_NTHREADS", "4", 1);
      setenv("NCCL_NSOCKS_PERTHREAD", "2", 1);
    }
    CUDA_OK(cudaSetDevice(0));
    return body(rank, id->get(rank, [] {
      ncclUniqueId made;
      NCCL_OK(ncclGetUniqueId(&made));
      return made;
    }));
  });
}

// Prints the reports of `body(rank, tuned, id)`: with NCCL's defaults, and with more sockets.
template <typename Body>
void print_on_loopback(int ranks, Body body) {
  Report report;
  for (bool tuned : {false, true})
    report.append(Report::slowest(run_on_loopback(
        ranks, tuned, [&](int rank, ncclUniqueId id) { return body(rank, tuned, id); })));
  int version;
  NCCL_OK(ncclGetVersion(&version));
  report.print("NCCL", version);
}
