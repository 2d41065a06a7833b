#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>

#include "headrace/core/assert.hpp"
#include "headrace/packet/congestion.hpp"

namespace headrace::detail::packet {

/// Controls the window by delay, after Swift (Kumar et al., SIGCOMM 2020). The window grows while the round
/// trip is under a target, and shrinks by how far it is over. A small window gets a higher target, which
/// makes flows converge. The window can fall below one packet, which many senders to one receiver need.
///
/// Unlike Swift it starts by doubling, and a large window backs off for loss only when loss is frequent. On a
/// path that damages a few packets in a hundred, a smaller window would mend nothing.
class Swift {
 public:
  static constexpr const char* name = "Swift";

  [[nodiscard]] double window() const noexcept { return phase_ == Phase::draining ? window_ / 8 : window_; }

  [[nodiscard]] double pacing_gain() const noexcept {
    if (window_ < 1) return 1;
    return phase_ == Phase::slow_start ? 2 : 1.25;
  }

  void on_ack(const CongestionEvent& ack, const RttEstimator& rtt) noexcept {
    update_loss_rate(ack.packets, 0);
    update_draining(ack, rtt);
    // The lesser of the last two samples is used, since one late poll at either end looks like a queue.
    const double delay = seconds(std::min(ack.delay, last_delay_));
    last_delay_ = ack.delay;
    // On a short path all flows get the same target, whatever queue each found when it first measured.
    const double target = std::max(1.25 * seconds(rtt.minimum()), short_path) + target_queue + flow_scaling();
    if (delay >= target) return decrease(ack, 1 - std::min(0.8 * (delay - target) / delay, 0.5));
    if (!ack.window_limited || phase_ == Phase::draining) return;
    // A small window grows little, or the many senders of an incast would all overshoot at once.
    const double each_round = 0.1 + window_ / 64;
    const double growth = phase_ == Phase::slow_start ? 1 : each_round / std::max(window_, 1.0);
    window_ = std::min(window_ + growth * ack.packets, max_window);
  }

  void on_loss(const CongestionEvent& loss, const RttEstimator& /*trip*/) noexcept {
    update_loss_rate(loss.packets, 1);
    if (window_ < 8 || loss_rate_ > tolerated_loss) decrease(loss, 0.7);
  }

 private:
  enum class Phase : std::uint8_t { slow_start, avoidance, draining };

  /// The target has this many seconds of queue, and a small window adds up to `scaling_range` to that.
  static constexpr double target_queue = 25e-6;
  static constexpr double scaling_range = 100e-6;
  static constexpr double short_path = 60e-6;
  static constexpr double min_window = 0.02;
  static constexpr double tolerated_loss = 0.04;

  void enter(Phase next) noexcept {
    HEADRACE_ASSERT(next == (phase_ == Phase::avoidance ? Phase::draining : Phase::avoidance),
                    "slow start ends once, and avoidance then alternates with draining");
    phase_ = next;
  }

  [[nodiscard]] double flow_scaling() const noexcept {
    return scaling_range * std::clamp((1 / std::sqrt(window_) - 0.1) / 3, 0.0, 1.0);
  }

  /// A flow that began behind a queue takes that for part of the path, aims too high, and crowds the others
  /// out. So such flows hold back now and then, all by their receiver's clock, which empties the queue.
  void update_draining(const CongestionEvent& ack, const RttEstimator& rtt) noexcept {
    const bool clock_flipped = peer_clock_ != ack.peer_clock;
    peer_clock_ = ack.peer_clock;
    if (ack.now < next_drain_change_) return;
    if (phase_ == Phase::draining) {
      enter(Phase::avoidance);
    } else if (phase_ == Phase::slow_start || !clock_flipped) {
      return;
    } else if (1.25 * seconds(rtt.minimum()) > short_path) {
      enter(Phase::draining);
    }
    next_drain_change_ = ack.now + (phase_ == Phase::draining ? 3 : 32) * rtt.smoothed();
  }

  /// The rate covers the last hundred or so packets.
  void update_loss_rate(double packets, double lost) noexcept {
    loss_rate_ += (lost - loss_rate_) * std::min(packets / 128, 1.0);
  }

  /// The window shrinks at most once in a round trip, since what was sent before the last decrease cannot
  /// show its effect.
  void decrease(const CongestionEvent& cause, double factor) noexcept {
    if (cause.sent < last_decrease_) return;
    last_decrease_ = cause.now;
    if (phase_ == Phase::slow_start) enter(Phase::avoidance);
    window_ = std::max(window_ * factor, min_window);
  }

  double window_ = initial_window;
  Phase phase_ = Phase::slow_start;
  bool peer_clock_ = false;
  Instant next_drain_change_;
  double loss_rate_ = 0;
  Duration last_delay_{};
  Instant last_decrease_ = Instant::min();
};

}  // namespace headrace::detail::packet
