// Runs a harness's ranks as processes on one GPU. They need MPS, or their kernels take turns.
#pragma once

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "common.h"

#define POSIX_OK(call)                                     \
  do {                                                     \
    if ((call) < 0) die("%s: %s", #call, strerror(errno)); \
  } while (0)

constexpr unsigned kAlarmSeconds = 30;

// Zeroed memory that the ranks forked later share with this process.
template <typename T>
T* shared_with_ranks(size_t count) {
  void* memory =
      mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) die("mmap: %s", strerror(errno));
  return static_cast<T*>(memory);
}

// A library's unique id, on its way from rank 0 to the others. It lies in shared memory.
template <typename Id>
class SharedId {
 public:
  // The wait is bounded by the rank's alarm.
  template <typename Make>
  Id get(int rank, Make make) {
    if (rank == 0) {
      id_ = make();
      ready_ = true;
    }
    while (!ready_) usleep(1000);
    return id_;
  }

 private:
  Id id_;
  std::atomic<bool> ready_;
};

// Lies in shared memory too.
class HostBarrier {
 public:
  // The wait is bounded by the rank's alarm.
  void wait(unsigned ranks) {
    const unsigned due = (arrived_++ / ranks + 1) * ranks;
    while (arrived_ < due) usleep(100);
  }

 private:
  std::atomic<unsigned> arrived_;
};

inline int ranks_argument(int argc, char** argv) {
  const int ranks = argc >= 2 ? atoi(argv[1]) : 0;
  if (ranks < 2 || ranks > 32) die("the harness takes a number of ranks from 2 to 32");
  return ranks;
}

// Drops the caller's variables with this prefix, but for logging: they would change what is
// measured, and some would lead off loopback.
inline void drop_variables(const std::string& prefix) {
  std::vector<std::string> names;
  for (char** entry = environ; *entry; entry++) {
    const std::string name(*entry, strcspn(*entry, "="));
    if (name.find(prefix) == 0 && name.find(prefix + "DEBUG") != 0) names.push_back(name);
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

// Each rank's `body(rank)`. The caller has never called CUDA, which does not survive a fork.
template <typename Body>
auto run_ranks(int ranks, Body body) {
  using Result = decltype(body(0));
  Result* results = shared_with_ranks<Result>(ranks);
  std::vector<pid_t> children(ranks);
  for (int rank = 0; rank < ranks; rank++) {
    POSIX_OK(children[rank] = fork());
    if (children[rank] != 0) continue;
    // A rank outlives neither its deadline nor the parent, which exits when any rank fails.
    alarm(kAlarmSeconds);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // The libraries log to stdout, which is kept for the report.
    POSIX_OK(dup2(STDERR_FILENO, STDOUT_FILENO));
    results[rank] = body(rank);
    exit(0);
  }
  for (int left = ranks; left > 0; left--) {
    int status;
    pid_t child;
    POSIX_OK(child = wait(&status));
    if (status == 0) continue;
    const int rank = std::find(children.begin(), children.end(), child) - children.begin();
    if (WIFEXITED(status)) die("rank %d failed", rank);
    if (WTERMSIG(status) == SIGALRM)
      die("rank %d did not finish in %u s; is MPS running?", rank, kAlarmSeconds);
    die("rank %d ended by signal: %s", rank, strsignal(WTERMSIG(status)));
  }
  return std::vector<Result>(results, results + ranks);
}
