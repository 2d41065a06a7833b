#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/core/time.hpp"

namespace headrace::detail {

/// The pause that a rail's window must span because an end polls only now and then. The sign of one is a
/// whole window acknowledged before any more could be sent. An end that is merely short of CPU gives the
/// same sign, so the allowance is kept only for as long as growing it raises the rate.
class Pauses {
 public:
  [[nodiscard]] Duration allowance() const noexcept { return allowance_; }

  /// `collapsed`: the window is at its floor, which is where such pauses drive it. Only that starts one.
  void on_pause(Instant now, Duration length, double rate, bool collapsed) noexcept {
    if (!collapsed && allowance_ < length / 4) return;
    if (length > std::chrono::milliseconds{250}) return;  // an outage, and no habit
    last_ = now;
    if (now < held_until_) return;
    if (count_++ % 6 == 0) {
      if (count_ > 1 && rate < 1.1 * rate_before_) return hold(now);
      rate_before_ = rate;
      allowance_before_ = allowance_;
    }
    allowance_ += (length - allowance_) / 2;
  }

  /// Lets the allowance fade while there are no pauses.
  void age(Instant now) noexcept {
    if (now - last_ < std::max<Duration>(std::chrono::milliseconds{100}, 8 * allowance_)) return;
    last_ = now;
    allowance_ -= allowance_ / 4;
    count_ = 0;
  }

 private:
  void hold(Instant now) noexcept {
    allowance_ = allowance_before_;
    held_until_ = now + std::chrono::seconds{2};
    count_ = 0;
  }

  Duration allowance_{};
  Duration allowance_before_{};
  double rate_before_ = 0;
  unsigned count_ = 0;
  Instant last_;
  Instant held_until_;
};

}  // namespace headrace::detail
