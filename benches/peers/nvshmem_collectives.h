// A barrier among one block of each rank, and all-reduce and all-to-all of floats on a stream.
#pragma once

#include "nvshmem_pe.h"

__global__ void barriers() {
  nvshmemx_barrier_all_block();
  const uint64_t began = now_ns();
  for (uint64_t round = 0; round < kRounds; round++) nvshmemx_barrier_all_block();
  if (threadIdx.x == 0) elapsed_ns = now_ns() - began;
}

// Hands words to the next rank one by one, with nothing but a barrier to say that each has arrived.
__global__ void pass_through_barriers(uint64_t* slots, uint64_t* seen, int next) {
  for (uint64_t round = 0; round < kRounds; round++) {
    if (threadIdx.x == 0) nvshmem_uint64_p(slots + round, random_word(round), next);
    nvshmemx_barrier_all_block();
    if (threadIdx.x == 0) seen[round] = *static_cast<volatile uint64_t*>(slots + round);
  }
}

inline void barrier(Pe& pe) {
  const Symmetric<uint64_t> slots(kRounds), seen(kRounds);
  const double seconds = median_of<kSamples>([&] {
    barriers<<<1, 32, 0, pe.stream>>>();
    return pe.kernel_seconds() / kRounds;
  });
  pass_through_barriers<<<1, 32, 0, pe.stream>>>(slots.at, seen.at, (pe.rank + 1) % pe.ranks);
  verify_words(pe.stream, seen.at, kRounds, 0);
  pe.report.add_time("barrier", {{"ranks", pe.ranks}, {"threads", 32}}, seconds);
}

// Small calls are launched one by one, and then replayed from a graph. Large ones need no graph.
inline void collective(Pe& pe, bool sums, size_t bytes) {
  // As in warpwire's benchmark, calls take three inputs and outputs in turn.
  constexpr int kSets = 3;
  const bool small = bytes < 1 << 20;
  // Without NCCL, one block does a whole reduction, and a large one takes long.
  const int sets = small || !sums ? kSets : 1, calls = small ? 32 * sets : sets;
  const size_t part = bytes / sizeof(float) / pe.ranks, count = part * pe.ranks;
  const Symmetric<float> input(sets * count), output(sets * count);
  const cudaStream_t stream = pe.stream;

  size_t first = 0;
  auto measure = [&](bool graph, auto run) {
    const double seconds = median_of([&] {
      first += sets * count;
      fill<<<64, 256, 0, stream>>>(input.at, sets * count, pe.rank, first);
      nvshmemx_barrier_all_on_stream(stream);
      // Small calls need a flying start, or the host's delays would count.
      if (small) run();
      pe.timer.start(stream);
      run();
      pe.timer.stop(stream);
      if (sums) verify(stream, output.at, sets * count, 0, pe.ranks, first);
      for (int i = 0; !sums && i < sets * pe.ranks; i++) {
        const int set = i / pe.ranks, from = i % pe.ranks;
        verify(stream, output.at + i * part, part, from, from + 1,
               first + set * count + pe.rank * part);
      }
      pe.meet();
      return pe.timer.wait_for_seconds() / calls;
    });
    pe.report.add_time(sums ? "all_reduce" : "all_to_all",
                       {{"bytes", bytes}, {"element", 4}, {"graph", graph}}, seconds);
  };
  auto launch = [&] {
    for (int call = 0; call < calls; call++) {
      float *to = output.at + call % sets * count, *from = input.at + call % sets * count;
      if (sums)
        NVSHMEM_OK(nvshmemx_float_sum_reduce_on_stream(NVSHMEM_TEAM_WORLD, to, from, count, stream));
      else
        NVSHMEM_OK(nvshmemx_float_alltoall_on_stream(NVSHMEM_TEAM_WORLD, to, from, part, stream));
    }
  };
  measure(false, launch);
  if (!small) return;

  cudaGraph_t graph;
  cudaGraphExec_t executable;
  CUDA_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  launch();
  CUDA_OK(cudaStreamEndCapture(stream, &graph));
  CUDA_OK(cudaGraphInstantiate(&executable, graph, 0));
  measure(true, [&] { CUDA_OK(cudaGraphLaunch(executable, stream)); });
}

inline void collectives(Pe& pe) {
  for (bool sums : {true, false})
    for (size_t bytes : {1 << 10, 64 << 20}) collective(pe, sums, bytes);
}
