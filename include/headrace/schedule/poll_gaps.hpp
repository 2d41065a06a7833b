#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/core/time.hpp"

namespace headrace::detail {

/// Estimates the gap that a rail's window must span because an end polls only now and then. The sign of a gap
/// is that a whole window is acknowledged before any more could be sent. An end that is merely short of CPU
/// gives the same sign, so the allowance is kept only for as long as growing it raises the rate.
class PollGaps {
 public:
  [[nodiscard]] Duration allowance() const noexcept { return allowance_; }

  /// `collapsing` says that the window is at or on the way to its floor, where such gaps drive it. Only that
  /// starts an allowance.
  void on_gap(Instant now, Duration length, double rate, bool collapsing) noexcept {
    if (!collapsing && allowance_ < length / 4) return;
    // A gap as long as this is an outage, and will not recur.
    if (length > std::chrono::milliseconds{250}) return;
    last_gap_ = now;
    if (now < frozen_until_) return;
    // At every sixth gap, the growth since the last check must have raised the rate.
    const bool check_due = gap_count_ % 6 == 0;
    ++gap_count_;
    if (check_due) {
      if (gap_count_ > 1 && rate < 1.1 * rate_before_) return undo_growth(now);
      rate_before_ = rate;
      allowance_before_ = allowance_;
    }
    allowance_ += (length - allowance_) / 2;
  }

  /// Lets the allowance fade while there are no gaps.
  void decay(Instant now) noexcept {
    if (now - last_gap_ < std::max<Duration>(std::chrono::milliseconds{100}, 8 * allowance_)) return;
    last_gap_ = now;
    allowance_ -= allowance_ / 4;
    gap_count_ = 0;
  }

 private:
  void undo_growth(Instant now) noexcept {
    allowance_ = allowance_before_;
    frozen_until_ = now + std::chrono::seconds{2};
    gap_count_ = 0;
  }

  Duration allowance_{};
  Duration allowance_before_{};
  double rate_before_ = 0;
  unsigned gap_count_ = 0;
  Instant last_gap_;
  Instant frozen_until_;
};

}  // namespace headrace::detail
