#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "headrace/packet/congestion.hpp"

namespace headrace::detail::packet {

/// Loss-based control: CUBIC, as in RFC 9438. It fills whatever buffer the path has, and so keeps its share
/// beside kernel TCP, where a delay-based flow would yield.
class Cubic {
 public:
  static constexpr const char* name = "CUBIC";

  [[nodiscard]] double window() const noexcept { return window_; }
  [[nodiscard]] double pacing_gain() const noexcept { return starting_ ? 2 : 1.25; }

  void on_ack(const Feedback& ack, const RoundTrip& trip) noexcept {
    // Time in which the window was not used must not count as time without loss.
    const Duration passed = ack.now - std::exchange(last_ack_, ack.now);
    if (!ack.limited || ack.sent < reduced_) return;
    if (starting_) {
      window_ = std::min(window_ + ack.packets, largest_window);
      return;
    }
    age_ += seconds(std::min(passed, 2 * trip.smoothed()));
    reno_ += (reno_ < peak_ ? 3 * (1 - beta) / (1 + beta) : 1) * ack.packets / window_;
    const double ahead = age_ + seconds(trip.smoothed()) - regain_;
    const double target = std::clamp(scale * ahead * ahead * ahead + peak_, window_, 1.5 * window_);
    window_ = std::min(std::max(window_ + (target - window_) * std::min(ack.packets / window_, 1.0), reno_),
                       largest_window);
  }

  void on_loss(const Feedback& loss, const RoundTrip& /*trip*/) noexcept {
    if (loss.sent < reduced_) return;
    reduced_ = loss.now;
    starting_ = false;
    // A flow that peaks lower than last time has a new rival, and leaves it room.
    peak_ = window_ < peak_ ? window_ * (1 + beta) / 2 : window_;
    reno_ = window_ = std::max(window_ * beta, 1.0);
    regain_ = std::cbrt(std::max(peak_ - window_, 0.0) / scale);
    age_ = 0;
  }

 private:
  static constexpr double beta = 0.7;
  static constexpr double scale = 0.4;

  double window_ = first_window;
  bool starting_ = true;
  /// The window at the last loss, the seconds that it takes to get back there, and the seconds since.
  double peak_ = 0;
  double regain_ = 0;
  double age_ = 0;
  /// What Reno would have, which is more on a short path.
  double reno_ = 0;
  Instant reduced_ = Instant::min();
  Instant last_ack_;
};

}  // namespace headrace::detail::packet
