// Puts with signals from rank 0 to the last rank: the same work as in warpwire's kernels.
#pragma once

#include "nvshmem_pe.h"

// As in warpwire's benchmark, launches take turns on places in memory and on blocks, and a sample is
// the mean of several.
constexpr size_t kCourts = 173, kCourtWords = 4224 / 8, kSignalWords = 8, kLaunchesEach = 8;

// Rank 0 puts `message` into `inbox` on `other`, which puts that into `echo`. With `kOp` a signal is
// set to the round, or has one added to it.
template <bool kBlock, int kOp>
__global__ __launch_bounds__(512) void ping_pong(const uint64_t* message, uint64_t* inbox,
                                                 uint64_t* echo, size_t words, uint64_t* ping,
                                                 uint64_t rounds, int seat, int me, int other) {
  if (blockIdx.x != seat) return;
  uint64_t* pong = ping + kSignalWords;
  const uint64_t played = me == 0 ? *pong : *ping;
  nvshmemx_barrier_all_block();
  if (!kBlock && threadIdx.x != 0) return;
  auto put = [&](uint64_t* to, const uint64_t* from, uint64_t* signal, uint64_t round, int pe) {
    const uint64_t value = kOp == NVSHMEM_SIGNAL_SET ? round : 1;
    if (kBlock) nvshmemx_uint64_put_signal_nbi_block(to, from, words, signal, value, kOp, pe);
    else nvshmem_uint64_put_signal_nbi(to, from, 1, signal, value, kOp, pe);
  };
  // A block's put begins by synchronising, so its wait need not.
  auto wait = [&](uint64_t* signal, uint64_t round) {
    if (!kBlock || threadIdx.x == 0) nvshmem_signal_wait_until(signal, NVSHMEM_CMP_GE, round);
  };
  const uint64_t began = now_ns();
  if (me == 0) {
    for (uint64_t round = played + 1; round <= played + rounds; round++) {
      put(inbox, message, ping, round, other);
      wait(pong, round);
    }
  } else if (me == other) {
    for (uint64_t round = played + 1; round <= played + rounds; round++) {
      wait(ping, round);
      put(echo, inbox, pong, round, 0);
    }
  }
  if (threadIdx.x == 0) elapsed_ns = now_ns() - began;
}

inline void latency(Pe& pe) {
  constexpr size_t kMost = (1 << 20) / 8, kSpread = kCourts * kCourtWords;
  const Symmetric<uint64_t> message(kMost + kSpread), inbox(kMost + kSpread), echo(kMost + kSpread);
  const Symmetric<uint64_t> signals(kSpread);
  const int other = pe.ranks - 1;
  uint64_t launches = 0;
  for (size_t bytes : {8, 256, 4 << 10, 64 << 10, 1 << 20}) {
    const size_t words = bytes / 8, rounds = std::min(kRounds, (64 << 20) / bytes) / kLaunchesEach;
    const unsigned threads = std::clamp<size_t>(bytes / 16, 32, 512);
    for (int add : {0, 1}) {
      const auto kernel = words == 1 ? (add ? ping_pong<false, NVSHMEM_SIGNAL_ADD>
                                            : ping_pong<false, NVSHMEM_SIGNAL_SET>)
                                     : (add ? ping_pong<true, NVSHMEM_SIGNAL_ADD>
                                            : ping_pong<true, NVSHMEM_SIGNAL_SET>);
      auto launch = [&] {
        const uint64_t first = ++launches * kMost, at = launches % kCourts * kCourtWords;
        fill_words<<<8, 256, 0, pe.stream>>>(message.at + at, words, first);
        kernel<<<pe.sms, threads, 0, pe.stream>>>(
            message.at + at, inbox.at + at, echo.at + at, words, signals.at + at, rounds,
            launches * (1 + 6 * pe.rank) % pe.sms, pe.rank, other);
        const double seconds = pe.kernel_seconds();
        if (pe.rank == 0) verify_words(pe.stream, echo.at + at, words, first);
        return pe.rank == 0 ? seconds : 0;
      };
      const double seconds = median_of<kSamples>([&] {
        double sum = 0;
        for (size_t i = 0; i < kLaunchesEach; i++) sum += launch();
        return sum / (kLaunchesEach * rounds);
      });
      pe.report.add_time("round_trip",
                         {{"bytes", bytes}, {"threads", words == 1 ? 1 : threads}, {"add", add}},
                         seconds);
    }
  }
}

// Each block sends its share in puts of `piece` words, each with a signal.
__global__ __launch_bounds__(1024) void block_puts(uint64_t* to, const uint64_t* from, size_t words,
                                                   size_t piece, uint64_t* signal, int other) {
  const size_t share = ((words + gridDim.x - 1) / gridDim.x + 15) / 16 * 16;
  const size_t end = min(words, (blockIdx.x + 1) * share);
  for (size_t at = blockIdx.x * share; at < end; at += piece)
    nvshmemx_uint64_put_signal_nbi_block(to + at, from + at, min(piece, end - at), signal, 1,
                                         NVSHMEM_SIGNAL_ADD, other);
}

inline void bandwidth(Pe& pe) {
  constexpr size_t kBytes = 384 << 20, kWords = kBytes / 8, kSweepBlocks = 24;
  const Symmetric<uint64_t> source(kWords), target(kWords), signal(1);
  const int other = pe.ranks - 1;
  uint64_t first = 0;
  auto seconds_of = [&](size_t blocks, size_t bytes) {
    first += kWords;
    fill_words<<<256, 256, 0, pe.stream>>>(source.at, kWords, first);
    pe.meet();
    auto launch = [&] {
      block_puts<<<blocks, 1024, 0, pe.stream>>>(target.at, source.at, kWords, bytes / 8, signal.at,
                                                 other);
    };
    const double seconds = pe.rank != 0 ? 0 : median_of<kSamples>([&] {
      launch();
      pe.timer.start(pe.stream);
      launch();
      pe.timer.stop(pe.stream);
      return pe.timer.wait_for_seconds();
    });
    // The other ranks wait here, where they hold no SM.
    pe.host.wait(pe.ranks);
    pe.meet();
    if (pe.rank == other) verify_words(pe.stream, target.at, kWords, first);
    return seconds;
  };
  for (size_t blocks : {1, 8, 24, pe.sms})
    pe.report.add_rate("put", {{"blocks", blocks}, {"bytes", kBytes}, {"threads", 1024}},
                       seconds_of(blocks, kBytes), kBytes);
  for (size_t bytes = 4 << 10; bytes <= 4 << 20; bytes *= 4)
    pe.report.add_rate("put_pieces", {{"blocks", kSweepBlocks}, {"bytes", bytes}, {"threads", 1024}},
                       seconds_of(kSweepBlocks, bytes), kBytes);
}
