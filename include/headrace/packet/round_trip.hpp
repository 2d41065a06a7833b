#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/core/time.hpp"

namespace headrace::detail::packet {

/// A path's round-trip time, smoothed as in RFC 6298.
class RoundTrip {
 public:
  [[nodiscard]] Duration smoothed() const noexcept { return smoothed_; }
  /// The least of the last ten to twenty seconds, since a route may become longer.
  [[nodiscard]] Duration least() const noexcept { return std::min({least_, least_before_, smoothed_}); }
  /// How long an answer may take before it is overdue.
  [[nodiscard]] Duration patience() const noexcept { return smoothed_ + 4 * variation_; }

  void add(Instant now, Duration sample) noexcept {
    sample = std::max<Duration>(sample, std::chrono::nanoseconds{100});
    if (now >= renew_at_) {
      least_before_ = least_;
      least_ = sample;
      renew_at_ = now + std::chrono::seconds{10};
    }
    least_ = std::min(least_, sample);
    if (least_before_ == Duration::max() && sample == least_ && sample < smoothed_ / 2) {
      // The first samples include the peer's set-up.
      smoothed_ = sample;
      variation_ = sample / 2;
      return;
    }
    // One stray delay must not undo the estimate.
    sample = std::min(sample, 4 * patience());
    variation_ += (std::chrono::abs(sample - smoothed_) - variation_) / 4;
    smoothed_ += (sample - smoothed_) / 8;
  }

 private:
  Duration smoothed_ = std::chrono::milliseconds{1};
  Duration variation_ = std::chrono::microseconds{500};
  Duration least_ = Duration::max();
  Duration least_before_ = Duration::max();
  Instant renew_at_ = Instant::min();
};

}  // namespace headrace::detail::packet
