#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "headrace/core/cpu.hpp"
#include "headrace/core/uncached.hpp"

namespace headrace::detail::shm {

/// Copies into a ring. If the reader's core has a cache apart, taking each line back from it costs several
/// times more than going through memory; if they share one, it costs less. Threads move, and a virtual
/// machine hides where they are, so now and then one copy each way is timed.
template <class Clock = std::chrono::steady_clock>
class Copier {
 public:
  /// A `lone` record is awaited, so the time that the reader takes to fetch it counts too.
  [[nodiscard]] bool prefers_uncached(bool lone) const noexcept { return gain_ > (lone ? 2 : 1); }

  /// Whether the next long record of a burst should come through `copy`. If not, it counts as written.
  bool wants_next() noexcept {
    if (until_trial_ <= 0 || prefers_uncached(false)) return true;
    count();
    return false;
  }

  void copy(std::byte* to, ConstBytes from, bool lone) noexcept {
    from.size() < least_uncached ? copy_bytes(to, from.data(), from.size()) : copy_long(to, from, lone);
  }

 private:
  static constexpr int copies_per_trial = 128;

  void count() noexcept { until_trial_ -= can_copy_uncached ? 1 : 0; }

  [[gnu::noinline]] void copy_long(std::byte* to, ConstBytes from, bool lone) noexcept {
    if (until_trial_ > 0) {
      (prefers_uncached(lone) ? copy_uncached : copy_bytes)(to, from.data(), from.size());
    } else if (until_trial_ == 0) {
      cached_pace_ = pace_of(copy_bytes, to, from);
    } else {
      // The cap keeps one interruption from deciding it for long.
      gain_ += (std::min(cached_pace_ / pace_of(copy_uncached, to, from), 4.0) - gain_) / 4;
      until_trial_ = copies_per_trial;
    }
    count();
  }

  /// Ticks a byte, and never zero.
  template <class Copy>
  static double pace_of(Copy way, std::byte* to, ConstBytes from) noexcept {
    full_fence();
    const auto start = Clock::now();
    way(to, from.data(), from.size());
    full_fence();
    return static_cast<double>((Clock::now() - start).count() + 1) / static_cast<double>(from.size());
  }

  int until_trial_ = copies_per_trial;
  double cached_pace_ = 0;
  /// How many times quicker the writer is when it goes through memory.
  double gain_ = 0;
};

}  // namespace headrace::detail::shm
