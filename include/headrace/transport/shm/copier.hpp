#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "headrace/core/cpu.hpp"
#include "headrace/core/uncached.hpp"

namespace headrace::detail::shm {

/// Copies into a ring. If the reader's core has a separate cache, taking each line back from it costs several
/// times more than going through memory. If the cores share a cache, it costs less. Threads move, and a
/// virtual machine hides where they are, so now and then one copy of each kind is timed.
template <class Clock = std::chrono::steady_clock>
class Copier {
 public:
  /// A `lone` record is awaited, so the time that the reader takes to fetch it counts too.
  [[nodiscard]] bool prefers_uncached(bool lone) const noexcept { return uncached_speedup_ > (lone ? 2 : 1); }

  /// Returns whether the next long record of a burst should go through `copy`. If not, it counts as copied.
  bool wants_next() noexcept {
    if (copies_until_trial_ <= 0 || prefers_uncached(false)) return true;
    count_copy();
    return false;
  }

  void copy(std::byte* to, ConstBytes from, bool lone) noexcept {
    if (from.size() < min_uncached_size) return copy_bytes(to, from.data(), from.size());
    copy_long(to, from, lone);
  }

 private:
  static constexpr int copies_per_trial = 128;

  void count_copy() noexcept {
    if (can_copy_uncached) --copies_until_trial_;
  }

  [[gnu::noinline]] void copy_long(std::byte* to, ConstBytes from, bool lone) noexcept {
    if (copies_until_trial_ > 0 && prefers_uncached(lone)) {
      copy_uncached(to, from.data(), from.size());
    } else if (copies_until_trial_ > 0) {
      copy_bytes(to, from.data(), from.size());
    } else if (copies_until_trial_ == 0) {
      cached_cost_ = time_copy(copy_bytes, to, from);
    } else {
      // The cap keeps one interruption from deciding it for long.
      uncached_speedup_ +=
          (std::min(cached_cost_ / time_copy(copy_uncached, to, from), 4.0) - uncached_speedup_) / 4;
      copies_until_trial_ = copies_per_trial;
    }
    count_copy();
  }

  /// Makes the copy, and returns its clock ticks per byte, which are never zero.
  template <class Copy>
  static double time_copy(Copy copy_function, std::byte* to, ConstBytes from) noexcept {
    full_fence();
    const auto start = Clock::now();
    copy_function(to, from.data(), from.size());
    full_fence();
    return static_cast<double>((Clock::now() - start).count() + 1) / static_cast<double>(from.size());
  }

  /// A trial times a cached copy when this is 0, and then an uncached one when it is -1.
  int copies_until_trial_ = copies_per_trial;
  double cached_cost_ = 0;
  /// The writer is this many times quicker when it goes through memory.
  double uncached_speedup_ = 0;
};

}  // namespace headrace::detail::shm
