#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/core/time.hpp"

namespace headrace::detail::feed {

/// Keeps a time that passes only while its thread runs. A process that was stopped, or starved of a core,
/// must not wake up and blame its peers for the silence.
class RunningClock {
 public:
  /// A progress thread never sleeps longer than this.
  static constexpr Duration longest_sleep = std::chrono::milliseconds{100};

  [[nodiscard]] Instant now() const noexcept { return now_; }

  /// Gives the time that has passed since the last call.
  Duration advance() noexcept {
    const Instant real = std::chrono::steady_clock::now();
    const Duration elapsed = std::min<Duration>(real - last_real_, 2 * longest_sleep);
    last_real_ = real;
    now_ += elapsed;
    return elapsed;
  }

 private:
  Instant last_real_ = std::chrono::steady_clock::now();
  Instant now_ = last_real_;
};

}  // namespace headrace::detail::feed
