// Two pinned processes, for the programs that headrace is compared with. It reads none of the library.
#pragma once

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <exception>
#include <iostream>
#include <span>
#include <system_error>

namespace duet {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline void require(bool holds, const char* doing) {
  if (!holds) throw std::system_error(errno, std::generic_category(), doing);
}

inline void pin(std::size_t cpu) {
  cpu_set_t set{};
  CPU_SET(cpu, &set);
  require(sched_setaffinity(0, sizeof set, &set) == 0, "cannot pin to a core");
}

/// It lasts as long as the process. Private memory gets huge pages where the system has them.
inline std::span<char> map_memory(std::size_t size, int sharing) {
  void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, "cannot allocate");
  madvise(start, size, MADV_HUGEPAGE);
  return {static_cast<char*>(std::memset(start, 0, size)), size};
}

/// A process that runs until this object, or this process, goes.
class Partner {
 public:
  template <class Body>
  Partner(std::size_t cpu, Body body) : pid_{fork()} {
    require(pid_ >= 0, "cannot fork");
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      pin(cpu);
      body();
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
    }
    // The other process may be spinning for this one.
    kill(getppid(), SIGTERM);
    std::_Exit(EXIT_FAILURE);
  }
  Partner(const Partner&) = delete;
  Partner& operator=(const Partner&) = delete;
  ~Partner() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  [[nodiscard]] pid_t pid() const noexcept { return pid_; }

 private:
  pid_t pid_;
};

/// Of all its threads. Zero names this process.
inline double cpu_seconds(pid_t process) {
  clockid_t clock{};
  timespec time{};
  require(clock_getcpuclockid(process, &clock) == 0 && clock_gettime(clock, &time) == 0,
          "cannot read CPU time");
  return static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) / 1e9);
}

/// Calls `receive`, which gives a count of messages, through a warm-up and then for `duration`. Prints the
/// figures under the keys of `throughput`. `sender` is zero if there is none.
template <class Receive>
void report_stream(std::size_t size, Seconds duration, pid_t sender, Receive receive) {
  for (const auto end = Clock::now() + duration / 5; Clock::now() < end;) receive();

  const double own_cpu = cpu_seconds(0);
  const double senders_cpu = cpu_seconds(sender);
  const auto start = Clock::now();
  double messages = 0;
  Seconds elapsed{};
  for (; elapsed < duration; elapsed = Clock::now() - start) messages += static_cast<double>(receive());

  const double gigabytes = messages * static_cast<double>(size) / 1e9;
  std::cout << R"({"messages_per_s": )" << messages / elapsed.count() << R"(, "gbit_per_s": )"
            << gigabytes * 8 / elapsed.count() << R"(, "sender_cpu_s_per_gb": )"
            << (sender != 0 ? (cpu_seconds(sender) - senders_cpu) / gigabytes : 0)
            << R"(, "receiver_cpu_s_per_gb": )" << (cpu_seconds(0) - own_cpu) / gigabytes << "}\n";
}

}  // namespace duet
