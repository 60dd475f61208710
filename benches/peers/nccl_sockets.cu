// ncclSend and ncclRecv between the GPU buffers of two processes, through sockets on loopback.

#include "nccl_loopback.h"
#include "words.h"

constexpr size_t kBufferWords = (256 << 20) / sizeof(uint64_t);

// Both ranks make the same calls in the same order. The times that count are rank 0's. Calls can be
// `grouped`, so that several share a kernel.
class Rank {
 public:
  Rank(int rank, ncclUniqueId id) : rank_(rank) {
    CUDA_OK(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    CUDA_OK(cudaMalloc(&data_, kBufferWords * sizeof(uint64_t)));
    CUDA_OK(cudaMalloc(&echoes_, kBufferWords * sizeof(uint64_t)));
    CUDA_OK(cudaMalloc(&tokens_, 2 * sizeof(uint64_t)));
    // Loading a kernel can stall behind a spinning one, so load ours before NCCL runs any.
    fill_words<<<1, 1, 0, stream_>>>(tokens_, 2, first_);
    verify_words(stream_, tokens_, 2, first_);
    NCCL_OK(ncclCommInitRank(&comm_, 2, id, rank));
    // NCCL connects on first use, and both ranks must ask for the same directions at that point.
    meet();
  }

  void close() {
    meet();
    CUDA_OK(cudaStreamSynchronize(stream_));
    NCCL_OK(ncclCommDestroy(comm_));
  }

  // Rank 1 echoes each message. A group is a send and the receive that follows it; stream order still
  // keeps a single message in flight.
  double round_trip_seconds(size_t words, bool grouped) {
    const size_t rounds = std::clamp<size_t>((1 << 20) / words, 8, 100), all = rounds * words;
    begin(all);
    if (rank_ == 0) {
      for (size_t at = 0; at < all; at += words) exchange(data_ + at, echoes_ + at, words, grouped);
    } else {
      receive(echoes_, words);
      for (size_t at = words; at < all; at += words)
        exchange(echoes_ + at - words, echoes_ + at, words, grouped);
      send(echoes_ + all - words, words);
    }
    timer_.stop(stream_);
    verify_words(stream_, echoes_, all, first_);
    return seconds() / rounds;
  }

  // As many messages as warpwire's benchmark sends, in one group or in none.
  double message_seconds(size_t words, bool grouped) {
    const size_t messages = std::clamp<size_t>((8 << 20) / words, 4, 256), all = messages * words;
    begin(all);
    if (grouped) NCCL_OK(ncclGroupStart());
    for (size_t at = 0; at < all; at += words)
      rank_ == 0 ? send(data_ + at, words) : receive(data_ + at, words);
    if (grouped) NCCL_OK(ncclGroupEnd());
    // A send finishes before its data arrives, so the clock runs until rank 1 answers.
    rank_ == 0 ? receive(tokens_, 1) : send(tokens_, 1);
    timer_.stop(stream_);
    if (rank_ == 1) verify_words(stream_, data_, all, first_);
    return seconds() / messages;
  }

 private:
  void send(const uint64_t* words, size_t count) {
    NCCL_OK(ncclSend(words, count, ncclUint64, 1 - rank_, comm_, stream_));
  }

  void receive(uint64_t* words, size_t count) {
    NCCL_OK(ncclRecv(words, count, ncclUint64, 1 - rank_, comm_, stream_));
  }

  void exchange(const uint64_t* out, uint64_t* in, size_t count, bool grouped) {
    if (grouped) NCCL_OK(ncclGroupStart());
    send(out, count);
    receive(in, count);
    if (grouped) NCCL_OK(ncclGroupEnd());
  }

  void meet() { exchange(tokens_, tokens_ + 1, 1, true); }

  // Every sample has new data, so that what an earlier one delivered cannot pass the check.
  void begin(size_t words) {
    first_ += kBufferWords;
    if (rank_ == 0) fill_words<<<256, 256, 0, stream_>>>(data_, words, first_);
    CUDA_OK(cudaGetLastError());
    meet();
    timer_.start(stream_);
  }

  double seconds() {
    const double seconds = timer_.wait_for_seconds();
    return rank_ == 0 ? seconds : 0;
  }

  int rank_;
  ncclComm_t comm_;
  cudaStream_t stream_;
  uint64_t *data_, *echoes_, *tokens_;
  uint64_t first_ = 0;
  Timer timer_;
};

int main() {
  print_on_loopback(2, [](int rank, bool tuned, ncclUniqueId id) {
    Rank self(rank, id);
    Report report;
    for (bool grouped : {false, true}) {
      for (size_t bytes : {8, 256, 4 << 10, 64 << 10, 1 << 20})
        report.add_time("round_trip", {{"bytes", bytes}, {"tuned", tuned}, {"grouped", grouped}},
                        median_of([&] { return self.round_trip_seconds(bytes / 8, grouped); }));
      for (size_t bytes : {4 << 10, 64 << 10, 1 << 20, 8 << 20, 64 << 20})
        report.add_rate("put", {{"bytes", bytes}, {"tuned", tuned}, {"grouped", grouped}},
                        median_of([&] { return self.message_seconds(bytes / 8, grouped); }), bytes);
    }
    self.close();
    return report;
  });
}
