#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "headrace/core/time.hpp"

namespace headrace::detail::feed {

/// How quickly one worker serves this loader, whatever holds it back: its callback, its other trainers or the
/// network. No I/O and no clock.
class Pace {
 public:
  /// What the worker has been asked for and has not delivered.
  struct Load {
    std::size_t requests = 0;
    /// Those of them that are not made yet, and when the oldest of those was asked for.
    std::size_t unmade = 0;
    Instant oldest = never;
    Instant oldest_fetch = never;
    /// One that is not made yet may be what kills workers.
    bool on_trial = false;
  };

  [[nodiscard]] bool measured() const noexcept { return last_made_ != Instant{}; }
  [[nodiscard]] Duration make_time() const noexcept { return make_; }
  [[nodiscard]] Duration transfer_time() const noexcept { return transfer_; }

  /// A worker that is passed over may have become faster.
  [[nodiscard]] bool stale(Instant now) const noexcept {
    return now - last_made_ > std::max<Duration>(std::chrono::seconds{2}, 10 * (make_ + transfer_));
  }

  void on_made(Instant now, Instant asked, Duration make_time) noexcept {
    const bool afresh = !measured() || stale(asked);
    blend(make_, std::clamp<Duration>(make_time, {}, now - asked), afresh);
    blend(make_interval_, now - std::max(asked, last_made_), afresh);
    last_made_ = now;
  }

  void on_fetched(Instant now, Instant started) noexcept {
    const bool afresh = transfer_ == Duration{} || started - last_fetched_ > std::chrono::seconds{2};
    blend(transfer_, now - std::max(started, last_fetched_), afresh);
    last_fetched_ = now;
  }

  /// How long one more batch would take.
  [[nodiscard]] Duration forecast(Instant now, const Load& load, std::size_t threads) const noexcept {
    Duration each = std::max(make_interval_, transfer_);
    // What is overdue is slower than was thought, perhaps for ever; but one thread that hangs leaves the
    // others.
    if (load.unmade >= threads) each = std::max(each, now - std::min(now, std::max(load.oldest, last_made_)));
    each = std::max(each, now - std::min(now, std::max(load.oldest_fetch, last_fetched_)));
    return std::max(make_ + transfer_, each * static_cast<Duration::rep>(load.requests + 1));
  }

 private:
  static void blend(Duration& mean, Duration sample, bool afresh) noexcept {
    mean = afresh ? sample : mean + (sample - mean) / 4;
  }

  Duration make_{};
  /// Between batches, while it has work.
  Duration make_interval_{};
  Duration transfer_{};
  Instant last_made_;
  Instant last_fetched_;
};

}  // namespace headrace::detail::feed
