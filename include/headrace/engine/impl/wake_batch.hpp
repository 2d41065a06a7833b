#pragma once

#include <chrono>
#include <cstddef>

#include "headrace/core/time.hpp"

namespace headrace::detail {

/// Decides when a progress thread wakes those who sleep on requests that have ended. A wake costs as much as
/// moving 64 KiB, so in a stream of requests it waits for a few more to end. Otherwise it is at once.
class WakeBatch {
 public:
  /// Requests are a stream once this many rounds in a row have ended some, each within `max_gap` of the last.
  static constexpr unsigned stream_length = 8;
  static constexpr Duration max_gap = std::chrono::microseconds{20};
  static constexpr Duration max_delay = std::chrono::microseconds{100};

  /// Call this after each round while there are `ended` requests whose waiters have not been woken. `running`
  /// counts those that have yet to end. True starts a new batch.
  bool is_due(Instant now, std::size_t ended, std::size_t running) noexcept {
    if (now - last_end_ > max_gap) streak_ = 0;
    if (held_ == 0) first_end_ = now;
    if (ended > held_) {
      last_end_ = now;
      if (streak_ < stream_length) ++streak_;
    }
    // The callers get to post again while half of their requests still keep the channels busy.
    const bool due = streak_ < stream_length || ended >= running || now - first_end_ >= max_delay;
    held_ = due ? 0 : ended;
    return due;
  }

  /// Records that the waiters were woken before it was due.
  void on_woken() noexcept { held_ = 0; }

 private:
  Instant first_end_;
  Instant last_end_;
  std::size_t held_ = 0;
  unsigned streak_ = 0;
};

}  // namespace headrace::detail
