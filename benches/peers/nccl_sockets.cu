// ncclSend and ncclRecv between the GPU buffers of two processes, through sockets on loopback.

#include "nccl_loopback.h"

constexpr size_t kRounds = 400;
constexpr size_t kMessageBytes = 64 << 20;
constexpr size_t kMessageWords = kMessageBytes / sizeof(uint64_t);
constexpr size_t kMessages = 8;
constexpr size_t kBufferWords = kMessages * kMessageWords;

__device__ unsigned wrong_words;

__global__ void fill(uint64_t* words, size_t count, uint64_t first) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    words[i] = random_word(first + i);
}

__global__ void check(const uint64_t* words, size_t count, uint64_t first) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    if (words[i] != random_word(first + i)) atomicAdd(&wrong_words, 1);
}

// Both ranks make the same calls in the same order. The times that count are rank 0's.
class Rank {
 public:
  Rank(int rank, ncclUniqueId id) : rank_(rank) {
    CUDA_OK(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    CUDA_OK(cudaMalloc(&data_, kBufferWords * sizeof(uint64_t)));
    CUDA_OK(cudaMalloc(&echoes_, kRounds * sizeof(uint64_t)));
    CUDA_OK(cudaMalloc(&tokens_, 2 * sizeof(uint64_t)));
    // Loading a kernel can stall behind a spinning one, so load ours before NCCL runs any.
    fill<<<1, 1, 0, stream_>>>(tokens_, 2, first_);
    verify(tokens_, 2);
    NCCL_OK(ncclCommInitRank(&comm_, 2, id, rank));
    // NCCL connects on first use, and both ranks must ask for the same directions at that point.
    meet();
  }

  void close() {
    meet();
    CUDA_OK(cudaStreamSynchronize(stream_));
    NCCL_OK(ncclCommDestroy(comm_));
  }

  // Rank 1 echoes each word. `grouped` puts each send in one kernel with the receive that follows
  // it, which halves the launches; stream order still keeps a single word in flight.
  double round_trip_seconds(bool grouped) {
    begin(kRounds);
    if (rank_ == 0) {
      for (size_t i = 0; i < kRounds; i++) send_then_receive(data_ + i, echoes_ + i, grouped);
    } else {
      receive(echoes_, 1);
      for (size_t i = 1; i < kRounds; i++) send_then_receive(echoes_ + i - 1, echoes_ + i, grouped);
      send(echoes_ + kRounds - 1, 1);
    }
    timer_.stop(stream_);
    verify(echoes_, kRounds);
    return timer_.wait_for_seconds() / kRounds;
  }

  double message_seconds() {
    begin(kBufferWords);
    for (size_t i = 0; i < kMessages; i++) {
      uint64_t* message = data_ + i * kMessageWords;
      rank_ == 0 ? send(message, kMessageWords) : receive(message, kMessageWords);
    }
    // A send finishes before its data arrives, so the clock runs until rank 1 answers.
    rank_ == 0 ? receive(tokens_, 1) : send(tokens_, 1);
    timer_.stop(stream_);
    if (rank_ == 1) verify(data_, kBufferWords);
    return timer_.wait_for_seconds() / kMessages;
  }

 private:
  void send(const uint64_t* words, size_t count) {
    NCCL_OK(ncclSend(words, count, ncclUint64, 1 - rank_, comm_, stream_));
  }

  void receive(uint64_t* words, size_t count) {
    NCCL_OK(ncclRecv(words, count, ncclUint64, 1 - rank_, comm_, stream_));
  }

  void send_then_receive(const uint64_t* out, uint64_t* in, bool grouped) {
    if (grouped) NCCL_OK(ncclGroupStart());
    send(out, 1);
    receive(in, 1);
    if (grouped) NCCL_OK(ncclGroupEnd());
  }

  void meet() { send_then_receive(tokens_, tokens_ + 1, true); }

  // Every sample has new data, so that what an earlier one delivered cannot pass the check.
  void begin(size_t words) {
    first_ += kBufferWords;
    if (rank_ == 0) fill<<<256, 256, 0, stream_>>>(data_, words, first_);
    CUDA_OK(cudaGetLastError());
    meet();
    timer_.start(stream_);
  }

  void verify(const uint64_t* words, size_t count) {
    check<<<256, 256, 0, stream_>>>(words, count, first_);
    CUDA_OK(cudaGetLastError());
    // A copy to pageable memory would wait inside the driver, where it could hold up NCCL's proxy.
    CUDA_OK(cudaStreamSynchronize(stream_));
    unsigned wrong;
    CUDA_OK(cudaMemcpyFromSymbol(&wrong, wrong_words, sizeof wrong));
    if (wrong) die("rank %d received %u wrong words of %zu", rank_, wrong, count);
  }

  int rank_;
  ncclComm_t comm_;
  cudaStream_t stream_;
  uint64_t *data_, *echoes_, *tokens_;
  uint64_t first_ = 0;
  Timer timer_;
};

struct Seconds {
  double round_trip, message;
};

Seconds run_rank(int rank, bool tuned, ncclUniqueId id) {
  Rank self(rank, id);
  Seconds seconds = {};
  if (!tuned) {
    double apart = median_of([&] { return self.round_trip_seconds(false); });
    double grouped = median_of([&] { return self.round_trip_seconds(true); });
    // The baseline is NCCL at its best.
    seconds.round_trip = std::min(apart, grouped);
    if (rank == 0)
      fprintf(stderr, "round trip: %.1f us with separate calls, %.1f us grouped\n", apart * 1e6,
              grouped * 1e6);
  }
  seconds.message = median_of([&] { return self.message_seconds(); });
  if (rank == 0)
    fprintf(stderr, "%s sockets: %.2f GB/s\n", tuned ? "tuned" : "default",
            kMessageBytes / seconds.message * 1e-9);
  self.close();
  return seconds;
}

int main() {
  Report report;
  for (int tuned : {0, 1}) {
    const Seconds seconds = run_on_loopback(
        2, tuned, [&](int rank, ncclUniqueId id) { return run_rank(rank, tuned, id); })[0];
    if (!tuned) report.add("round_trip", "\"bytes\": 8", seconds.round_trip * 1e6, "us");
    std::string parameters =
        "\"bytes\": " + std::to_string(kMessageBytes) + ", \"tuned\": " + std::to_string(tuned);
    report.add("put", parameters, kMessageBytes / seconds.message * 1e-9, "GB/s");
  }
  int version;
  NCCL_OK(ncclGetVersion(&version));
  report.print("NCCL", version);
}
