#pragma once

#include <chrono>
#include <cstdint>
#include <ctime>
#include <string>

namespace headrace {

/// Says how long a call may block: any duration, or `forever`. A negative one counts as zero.
class Timeout {
 public:
  template <class Rep, class Period>
  constexpr Timeout(std::chrono::duration<Rep, Period> limit) noexcept {
    // The limit is compared as a double, since `hours::max()` overflows in nanoseconds.
    const double seconds = std::chrono::duration<double>{limit}.count();
    if (seconds >= 1e9) {
      limit_ = std::chrono::nanoseconds::max();
    } else if (seconds > 0) {
      limit_ = std::chrono::duration_cast<std::chrono::nanoseconds>(limit);
    }
  }

  /// `forever` is the longest that there is.
  [[nodiscard]] constexpr std::chrono::nanoseconds duration() const noexcept { return limit_; }

 private:
  std::chrono::nanoseconds limit_{0};
};

inline constexpr Timeout forever{std::chrono::nanoseconds::max()};

namespace detail {

using Duration = std::chrono::nanoseconds;
using Instant = std::chrono::steady_clock::time_point;

inline constexpr Instant never = Instant::max();

inline Instant after(Instant start, Duration length) noexcept {
  return length >= never - start ? never : start + length;
}

/// Changes every few milliseconds, and costs a fraction of a real clock reading.
inline std::int64_t coarse_tick() noexcept {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec ^ now.tv_nsec;
}

inline std::string format_duration(Duration length) {
  return std::to_string(std::chrono::duration_cast<std::chrono::milliseconds>(length).count()) + " ms";
}

}  // namespace detail
}  // namespace headrace
