// ncclSend and ncclRecv between the GPU buffers of two processes, through sockets on loopback.
//
// Both ranks use one GPU, so run this under MPS: without it their kernels take turns.

#include <nccl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "common.h"

#define NCCL_OK(call)                                                                          \
  do {                                                                                         \
    ncclResult_t status = (call);                                                              \
    if (status != ncclSuccess)                                                                 \
      die("%s: %s. %s", #call, ncclGetErrorString(status), ncclGetLastError(nullptr));         \
  } while (0)

#define POSIX_OK(call)                                      \
  do {                                                      \
    if ((call) < 0) die("%s: %s", #call, strerror(errno));  \
  } while (0)

constexpr size_t kRounds = 400;
constexpr size_t kMessageBytes = 64 << 20;
constexpr size_t kMessageWords = kMessageBytes / sizeof(uint64_t);
constexpr size_t kMessages = 8;
constexpr size_t kBufferWords = kMessages * kMessageWords;
constexpr unsigned kAlarmSeconds = 20;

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

// The caller's NCCL variables are dropped, but for logging: they would change what is measured,
// and NCCL_COMM_ID would lead off loopback.
void configure(int rank, bool tuned) {
  std::vector<std::string> inherited;
  for (char** entry = environ; *entry; entry++)
    if (!strncmp(*entry, "NCCL_", 5) && strncmp(*entry, "NCCL_DEBUG", 10))
      inherited.emplace_back(*entry, strcspn(*entry, "="));
  for (const std::string& name : inherited) unsetenv(name.c_str());

  // Ranks that seem to be on different hosts may share a GPU, and must use the network.
  setenv("NCCL_HOSTID", rank == 0 ? "host-0" : "host-1", 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_NET", "Socket", 1);
  if (tuned) {
    setenv("NCCL_SOCKET_NTHREADS", "4", 1);
    setenv("NCCL_NSOCKS_PERTHREAD", "2", 1);
  }
}

struct Seconds {
  double round_trip, message;
};

// `id_pipe` is the end that this rank uses: rank 0 writes and rank 1 reads.
Seconds run_rank(int rank, bool tuned, int id_pipe) {
  configure(rank, tuned);
  CUDA_OK(cudaSetDevice(0));
  ncclUniqueId id;
  if (rank == 0) NCCL_OK(ncclGetUniqueId(&id));
  // The id is shorter than PIPE_BUF, so it moves in one piece.
  ssize_t moved = rank == 0 ? write(id_pipe, &id, sizeof id) : read(id_pipe, &id, sizeof id);
  if (moved != ssize_t{sizeof id}) die("rank %d could not pass NCCL's unique id", rank);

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

// NCCL reads its variables once per process, so each setting needs a new pair. The parent never
// calls CUDA, which does not survive a fork.
Seconds run_pair(bool tuned) {
  void* shared =
      mmap(nullptr, 2 * sizeof(Seconds), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) die("mmap: %s", strerror(errno));
  Seconds* results = static_cast<Seconds*>(shared);
  int id_pipe[2];
  POSIX_OK(pipe(id_pipe));

  pid_t children[2];
  for (int rank : {0, 1}) {
    POSIX_OK(children[rank] = fork());
    if (children[rank] != 0) continue;
    // A rank outlives neither its deadline nor the parent, which exits when the other rank fails.
    alarm(kAlarmSeconds);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // NCCL logs to stdout, which is kept for the report.
    POSIX_OK(dup2(STDERR_FILENO, STDOUT_FILENO));
    close(id_pipe[rank]);
    results[rank] = run_rank(rank, tuned, id_pipe[1 - rank]);
    exit(0);
  }
  close(id_pipe[0]);
  close(id_pipe[1]);

  for (int left = 2; left > 0; left--) {
    int status;
    pid_t child;
    POSIX_OK(child = wait(&status));
    if (status == 0) continue;
    const int rank = child == children[1];
    if (left == 2) kill(children[1 - rank], SIGKILL);
    if (WIFEXITED(status)) die("rank %d failed", rank);
    if (WTERMSIG(status) == SIGALRM)
      die("rank %d did not finish in %u s; is MPS running?", rank, kAlarmSeconds);
    die("rank %d ended by signal: %s", rank, strsignal(WTERMSIG(status)));
  }
  return results[0];
}

int main() {
  Report report;
  for (int tuned : {0, 1}) {
    const Seconds seconds = run_pair(tuned);
    if (!tuned) report.add("round_trip", "\"bytes\": 8", seconds.round_trip * 1e6, "us");
    std::string parameters =
        "\"bytes\": " + std::to_string(kMessageBytes) + ", \"tuned\": " + std::to_string(tuned);
    report.add("put", parameters, kMessageBytes / seconds.message * 1e-9, "GB/s");
  }
  int version;
  NCCL_OK(ncclGetVersion(&version));
  report.print(version);
}
