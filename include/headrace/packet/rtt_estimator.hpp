#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/core/time.hpp"

namespace headrace::detail::packet {

/// Smooths a path's round-trip time as RFC 6298 does.
class RttEstimator {
 public:
  [[nodiscard]] Duration smoothed() const noexcept { return smoothed_; }
  /// Returns the minimum of only the last ten to twenty seconds, since a route may become longer.
  [[nodiscard]] Duration minimum() const noexcept {
    return std::min({period_min_, previous_period_min_, smoothed_});
  }
  /// Returns how long an answer may take before it is overdue.
  [[nodiscard]] Duration timeout() const noexcept { return smoothed_ + 4 * variation_; }

  void add_sample(Instant now, Duration sample) noexcept {
    sample = std::max<Duration>(sample, std::chrono::nanoseconds{100});
    if (now >= period_end_) {
      previous_period_min_ = period_min_;
      period_min_ = sample;
      period_end_ = now + std::chrono::seconds{10};
    }
    period_min_ = std::min(period_min_, sample);
    if (previous_period_min_ == Duration::max() && sample == period_min_ && sample < smoothed_ / 2) {
      // The first samples include the peer's set-up.
      smoothed_ = sample;
      variation_ = sample / 2;
      return;
    }
    // One stray delay must not undo the estimate.
    sample = std::min(sample, 4 * timeout());
    variation_ += (std::chrono::abs(sample - smoothed_) - variation_) / 4;
    smoothed_ += (sample - smoothed_) / 8;
  }

 private:
  Duration smoothed_ = std::chrono::milliseconds{1};
  Duration variation_ = std::chrono::microseconds{500};
  Duration period_min_ = Duration::max();
  Duration previous_period_min_ = Duration::max();
  Instant period_end_ = Instant::min();
};

}  // namespace headrace::detail::packet
