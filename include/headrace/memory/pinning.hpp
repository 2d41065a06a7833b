#pragma once

#include <linux/mempolicy.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/size.hpp"
#include "headrace/memory/mapping.hpp"

namespace headrace::detail {

/// The whole pages that `bytes` touches.
inline Bytes pages_of(Bytes bytes) noexcept {
  const std::size_t head = reinterpret_cast<std::uintptr_t>(bytes.data()) % page_size();
  return {bytes.data() - head, round_up(head + bytes.size(), page_size())};
}

/// A size from this process's status file, such as "VmLck:". Zero if it cannot be read.
inline std::size_t process_bytes(const char* field) noexcept {
  std::size_t kibibytes = 0;
  if (std::FILE* const status = std::fopen("/proc/self/status", "re")) {
    for (std::array<char, 128> line{}; std::fgets(line.data(), line.size(), status) != nullptr;) {
      const std::size_t length = std::strlen(field);
      if (std::strncmp(line.data(), field, length) == 0)
        kibibytes = std::strtoull(&line[length], nullptr, 10);
    }
    static_cast<void>(std::fclose(status));
  }
  return kibibytes * kib;
}

/// The limit, the need and the remedy. `held` is what counts against the limit already.
inline Error memlock_error(const std::string& doing, std::size_t need, std::size_t held) {
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY || held + need <= limit.rlim_cur) {
    return system_failure(doing + " " + format_size(need), ENOMEM);
  }
  return {Errc::memlock_limit, doing + " " + format_size(need) + ": the memlock limit is " +
                                   format_size(limit.rlim_cur) + ", with " + format_size(held) +
                                   " in use; raise it with `ulimit -l " +
                                   std::to_string((held + need) / kib + 1) +
                                   "` (in Docker, `--ulimit memlock=-1`), or use less pinned memory"};
}

/// Keeps pages locked in RAM. The kernel does not count locks, and adopted ranges may share pages, so
/// the process's locks are listed here. Any thread.
class PageLock {
 public:
  PageLock() = default;
  PageLock(const PageLock&) = delete;
  PageLock& operator=(const PageLock&) = delete;

  void lock(Bytes bytes) {
    const Bytes pages = pages_of(bytes);
    const std::lock_guard guard{registry().mutex};
    registry().held.reserve(registry().held.size() + 1);
    // Not through libc, whose `mlock` sanitizers replace with nothing.
    if (::syscall(SYS_mlock, pages.data(), pages.size()) != 0) {
      throw memlock_error("cannot pin", pages.size(), process_bytes("VmLck:"));
    }
    registry().held.push_back(pages_ = pages);
  }

  ~PageLock() {
    if (pages_.empty() || birth_.forked()) return;
    const std::lock_guard guard{registry().mutex};
    std::vector<Bytes>& held = registry().held;
    held.erase(std::find_if(held.begin(), held.end(), [&](Bytes other) {
      return other.data() == pages_.data() && other.size() == pages_.size();
    }));
    // Unlock the gaps between the ranges that others still need.
    std::byte* const end = pages_.data() + pages_.size();
    for (std::byte* from = pages_.data(); from < end;) {
      std::byte* gap_end = end;
      std::byte* resume = from;
      for (const Bytes other : held) {
        if (other.data() > from) gap_end = std::min(gap_end, other.data());
        if (other.data() <= from) resume = std::max(resume, other.data() + other.size());
      }
      if (resume == from) ::syscall(SYS_munlock, from, gap_end - from);
      from = resume == from ? gap_end : resume;
    }
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::vector<Bytes> held;
    Birth birth;
  };

  static Registry& registry() {
    static std::atomic<Registry*> current{new Registry};
    // A child inherits no locks, and the mutex may have been held by a thread that it lacks.
    Registry* seen = current.load();
    if (seen->birth.forked()) {
      auto* const fresh = new Registry;
      if (!current.compare_exchange_strong(seen, fresh)) delete fresh;
    }
    return *current.load();
  }

  Bytes pages_;
  Birth birth_;
};

inline void bind_to_numa_node(Bytes bytes, int node) {
  std::array<unsigned long, 16> mask{};
  constexpr int word_bits = 8 * sizeof(unsigned long);
  constexpr int bits = word_bits * mask.size();
  int number = EINVAL;
  if (node >= 0 && node < bits - 1) {
    mask[static_cast<std::size_t>(node / word_bits)] = 1UL << (node % word_bits);
    const Bytes pages = pages_of(bytes);
    if (::syscall(SYS_mbind, pages.data(), pages.size(), MPOL_BIND, mask.data(), bits, MPOL_MF_MOVE) == 0)
      return;
    number = errno;
    if (number == ENOSYS && node == 0) return;  // a kernel without NUMA has just that node
  }
  const std::string doing = "cannot bind memory to NUMA node " + std::to_string(node);
  if (number == EPERM) throw system_failure(doing + " (a container needs CAP_SYS_NICE)", number);
  throw Error{Errc::bad_option, doing + ": this process has no such node; see `numactl --hardware`"};
}

}  // namespace headrace::detail
