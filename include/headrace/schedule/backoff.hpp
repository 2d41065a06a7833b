#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/core/time.hpp"

namespace headrace::detail {

/// Decides when to retry something that keeps failing.
class Backoff {
 public:
  /// Returns the time of the next try. The first call after a failure starts the wait, which is twice the
  /// last one, up to `longest`.
  Instant due(Instant now, Duration longest) noexcept {
    if (due_ == never) {
      // A try that lasted a while was a success, so the wait starts afresh. One that failed again at once was
      // not.
      if (now - last_try_ > longest + std::chrono::seconds{10}) delay_ = {};
      delay_ = std::clamp<Duration>(2 * delay_, std::chrono::milliseconds{50}, longest);
      due_ = now + delay_;
    }
    // The caller may have become less patient since the wait began.
    due_ = std::min(due_, now + longest);
    return due_;
  }

  void on_attempt(Instant now) noexcept {
    last_try_ = now;
    due_ = never;
  }

 private:
  Instant due_ = never;
  Instant last_try_;
  Duration delay_{};
};

}  // namespace headrace::detail
