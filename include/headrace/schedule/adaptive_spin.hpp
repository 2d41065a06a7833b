#pragma once

#include <algorithm>

#include "headrace/core/time.hpp"

namespace headrace::detail {

/// Chooses how long a wait polls before it sleeps. That follows the waits that polling has ended, so a slow
/// round trip is still caught. Polling that keeps ending in sleep is cut short, since the peer may need this
/// core.
class AdaptiveSpin {
 public:
  explicit AdaptiveSpin(Duration limit) noexcept : limit_{limit}, time_{limit} {}

  /// Every so often it gives the full time, or a short spin could never learn that a longer one pays.
  [[nodiscard]] Duration time() const noexcept { return misses_ % 64 == 0 ? limit_ : time_; }

  /// Records that polling found work after this long.
  void on_hit(Duration after) noexcept { time_ = std::clamp(4 * after, std::max(time_, limit_ / 4), limit_); }

  /// Records that polling ended in sleep.
  void on_miss() noexcept {
    ++misses_;
    time_ = std::max(time_ - time_ / 4, limit_ / 128);
  }

 private:
  Duration limit_;
  Duration time_;
  unsigned misses_ = 0;
};

}  // namespace headrace::detail
