#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/core/time.hpp"

namespace headrace::detail::feed {

/// Decides when a worker that has told its trainers that it takes no new work may stop. It does no I/O and
/// reads no clock.
class Drain {
 public:
  /// A loader of any release pings twice a second while it awaits anything. So one that is silent for this
  /// long has all its payload, and no request of its own is on the way.
  static constexpr Duration quiet_time = std::chrono::seconds{1};

  Drain(Instant now, Duration limit) noexcept : last_activity_{now}, deadline_{after(now, limit)} {}

  /// Each round reports each trainer. One that is `owed` a batch has yet to be sent or lent it.
  void on_trainer(bool owed, Instant last_heard, Instant now) noexcept {
    last_activity_ = std::max(last_activity_, owed ? now : last_heard);
  }

  [[nodiscard]] bool is_over(bool any_trainer, Instant now) const noexcept {
    return !any_trainer || now - last_activity_ > quiet_time || now >= deadline_;
  }

 private:
  Instant last_activity_;
  Instant deadline_;
};

}  // namespace headrace::detail::feed
