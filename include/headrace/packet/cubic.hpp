#pragma once

#include <algorithm>
#include <cmath>

#include "headrace/packet/congestion.hpp"

namespace headrace::detail::packet {

/// Controls the window by loss, as CUBIC does in RFC 9438. It fills whatever buffer the path has, and so
/// keeps its share beside kernel TCP, where a delay-based flow would yield.
class Cubic {
 public:
  static constexpr const char* name = "CUBIC";

  [[nodiscard]] double window() const noexcept { return window_; }
  [[nodiscard]] double pacing_gain() const noexcept { return in_slow_start_ ? 2 : 1.25; }

  void on_ack(const CongestionEvent& ack, const RttEstimator& rtt) noexcept {
    // Time in which the window was not used must not count as time without loss.
    const Duration elapsed = ack.now - last_ack_;
    last_ack_ = ack.now;
    if (!ack.window_limited || ack.sent < recovery_start_) return;
    if (in_slow_start_) {
      window_ = std::min(window_ + ack.packets, max_window);
      return;
    }
    seconds_since_loss_ += seconds(std::min(elapsed, 2 * rtt.smoothed()));
    reno_window_ +=
        (reno_window_ < window_at_loss_ ? 3 * (1 - beta) / (1 + beta) : 1) * ack.packets / window_;
    const double ahead = seconds_since_loss_ + seconds(rtt.smoothed()) - seconds_to_regain_;
    const double target = std::clamp(scale * ahead * ahead * ahead + window_at_loss_, window_, 1.5 * window_);
    window_ =
        std::min(std::max(window_ + (target - window_) * std::min(ack.packets / window_, 1.0), reno_window_),
                 max_window);
  }

  void on_loss(const CongestionEvent& loss, const RttEstimator& /*trip*/) noexcept {
    if (loss.sent < recovery_start_) return;
    recovery_start_ = loss.now;
    in_slow_start_ = false;
    // A flow that peaks lower than last time has a new rival, and leaves it room.
    window_at_loss_ = window_ < window_at_loss_ ? window_ * (1 + beta) / 2 : window_;
    window_ = std::max(window_ * beta, 1.0);
    reno_window_ = window_;
    seconds_to_regain_ = std::cbrt(std::max(window_at_loss_ - window_, 0.0) / scale);
    seconds_since_loss_ = 0;
  }

 private:
  static constexpr double beta = 0.7;
  static constexpr double scale = 0.4;

  double window_ = initial_window;
  bool in_slow_start_ = true;
  /// These are the window at the last loss, the seconds that it takes to get back there, and the seconds
  /// since. The RFC calls them W_max, K and t.
  double window_at_loss_ = 0;
  double seconds_to_regain_ = 0;
  double seconds_since_loss_ = 0;
  /// Reno would have this window, which is larger on a short path.
  double reno_window_ = 0;
  Instant recovery_start_ = Instant::min();
  Instant last_ack_;
};

}  // namespace headrace::detail::packet
