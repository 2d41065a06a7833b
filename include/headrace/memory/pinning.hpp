#pragma once

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <iterator>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/limits.hpp"
#include "headrace/memory/mapping.hpp"

namespace headrace::detail {

/// Keeps pages locked in RAM. The kernel does not count locks, and adopted ranges may share pages, so
/// the process's locks are counted here. Any thread may use it.
class PageLock {
 public:
  PageLock() = default;
  PageLock(const PageLock&) = delete;
  PageLock& operator=(const PageLock&) = delete;

  void lock(Bytes bytes) {
    const Bytes pages = pages_of(bytes);
    const std::lock_guard guard{registry().mutex};
    // The call bypasses libc, because sanitizers replace its `mlock` with nothing.
    if (::syscall(SYS_mlock, pages.data(), pages.size()) != 0) {
      throw memlock_error("cannot pin", pages.size(), process_bytes("VmLck:"));
    }
    const auto end = add_boundary(pages.data() + pages.size());
    for (auto at = add_boundary(pages.data()); at != end; ++at) ++at->second.lock_count;
    pages_ = pages;
  }

  ~PageLock() {
    if (pages_.empty() || fork_detector_.forked()) return;
    const std::lock_guard guard{registry().mutex};
    Boundaries& boundaries = registry().boundaries;
    const auto first = boundaries.find(pages_.data());
    const auto end = boundaries.find(pages_.data() + pages_.size());
    HEADRACE_ASSERT(first != boundaries.end() && end != boundaries.end(), "both ends of a lock are recorded");
    for (auto at = first; at != end; ++at) {
      HEADRACE_ASSERT(at->second.lock_count > 0, "the pages of a lock are counted as locked");
      --at->second.lock_count;
      if (at->second.lock_count == 0) ::syscall(SYS_munlock, at->first, std::next(at)->first - at->first);
    }
    for (const auto boundary : {first, end}) {
      --boundary->second.references;
      if (boundary->second.references == 0) boundaries.erase(boundary);
    }
  }

 private:
  /// Describes an address where locks start or end. It counts those locks, and the locks that cover the pages
  /// up to the next boundary.
  struct Boundary {
    std::size_t references = 0;
    std::size_t lock_count = 0;
  };
  using Boundaries = std::map<std::byte*, Boundary>;

  struct Registry {
    static constexpr const char* process_key = "PageLock::Registry 1";

    /// A child inherits no locks.
    explicit Registry(const Registry* /*parent*/) {}

    std::mutex mutex;
    Boundaries boundaries;
    ForkDetector fork_detector;
  };

  static Boundaries::iterator add_boundary(std::byte* address) {
    Boundaries& boundaries = registry().boundaries;
    const auto [at, added] = boundaries.try_emplace(address);
    if (added && at != boundaries.begin()) at->second.lock_count = std::prev(at)->second.lock_count;
    ++at->second.references;
    return at;
  }

  static Registry& registry() { return process_wide<RenewedAfterFork<Registry>>().get(); }

  Bytes pages_;
  ForkDetector fork_detector_;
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
    // A kernel without NUMA has just node 0.
    if (number == ENOSYS && node == 0) return;
  }
  const std::string doing = "cannot bind memory to NUMA node " + std::to_string(node);
  if (number == EPERM) throw system_failure(doing + " (a container needs CAP_SYS_NICE)", number);
  throw Error{Errc::bad_option, doing + ": this process has no such node; see `numactl --hardware`"};
}

}  // namespace headrace::detail
