#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/core/time.hpp"

namespace headrace::detail {

/// When to try again something that keeps failing.
class Backoff {
 public:
  /// The first call after a failure starts the wait, which is twice the last one, up to `longest`. Gives
  /// the time to try at.
  Instant due(Instant now, Duration longest) noexcept {
    if (due_ == never) {
      // What lasted a while was a success, and what fails again at once is not tried more eagerly for it.
      if (now - last_try_ > longest + std::chrono::seconds{10}) delay_ = {};
      delay_ = std::clamp<Duration>(2 * delay_, std::chrono::milliseconds{50}, longest);
      due_ = now + delay_;
    }
    return due_;
  }

  void on_try(Instant now) noexcept {
    last_try_ = now;
    due_ = never;
  }

 private:
  Instant due_ = never;
  Instant last_try_;
  Duration delay_{};
};

}  // namespace headrace::detail
