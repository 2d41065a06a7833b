#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "headrace/core/time.hpp"
#include "headrace/feed/plan/histogram.hpp"

namespace headrace::detail::feed {

/// Learns how long batches take to make, on all workers together, and so what counts as too long.
class MakeTimes {
 public:
  /// Takes only the copy that is kept, so that a slow worker's late copies do not pass for slow batches.
  void add(Duration make_time) noexcept {
    histogram_.add(make_time);
    ++samples_;
    if (samples_ <= 64 || samples_ % 64 == 0) usual_ = histogram_.quantile(0.5);
    slowest_ = std::max(make_time, slowest_ - slowest_ / 1024);
  }

  [[nodiscard]] const Histogram& histogram() const noexcept { return histogram_; }
  /// This is the median, or zero before the first batch.
  [[nodiscard]] Duration usual() const noexcept { return usual_; }

  [[nodiscard]] bool is_slow(Duration time) const noexcept {
    return samples_ != 0 && time > 3 * usual_ + std::chrono::milliseconds{5};
  }

  /// A try that has run this long is slower than any recent batch's data would explain.
  [[nodiscard]] Duration stuck_after() const noexcept {
    if (samples_ == 0) return std::chrono::seconds{10};
    return std::max<Duration>({std::chrono::seconds{1}, 30 * usual_, 3 * slowest_});
  }

  /// A batch whose second try has run this long too is taken never to end. This is far longer than a
  /// trainer would want to wait, because storage that is down for a while looks the same.
  [[nodiscard]] Duration hung_after() const noexcept {
    return std::max<Duration>(std::chrono::minutes{5}, 10 * stuck_after());
  }

 private:
  Histogram histogram_;
  std::uint64_t samples_ = 0;
  Duration usual_{};
  /// It decays, so that one giant is forgotten.
  Duration slowest_{};
};

}  // namespace headrace::detail::feed
