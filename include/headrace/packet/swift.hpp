#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "headrace/packet/congestion.hpp"

namespace headrace::detail::packet {

/// Delay-based control, after Swift (Kumar et al., SIGCOMM 2020): the window grows while the round trip is
/// under a target, and shrinks by how far it is over. A small window gets a higher target, which makes flows
/// converge, and it can fall below one packet, which many senders to one receiver need.
///
/// Unlike Swift it starts by doubling, and a large window backs off for loss only when loss is frequent: on a
/// path that damages a few packets in a hundred, a smaller window would mend nothing.
class Swift {
 public:
  static constexpr const char* name = "Swift";

  [[nodiscard]] double window() const noexcept { return draining_ ? window_ / 8 : window_; }
  [[nodiscard]] double pacing_gain() const noexcept { return window_ < 1 ? 1 : starting_ ? 2 : 1.25; }

  void on_ack(const Feedback& ack, const RoundTrip& trip) noexcept {
    note_loss(ack.packets, 0);
    drain(ack, trip);
    // The lesser of two, since one late poll at either end looks like a queue.
    const double delay = seconds(std::min(ack.delay, std::exchange(last_delay_, ack.delay)));
    // On a short path all flows get the same target, whatever queue each found when it first measured.
    const double target = std::max(1.25 * seconds(trip.least()), short_path) + queue + scaling();
    if (delay >= target) return decrease(ack, 1 - std::min(0.8 * (delay - target) / delay, 0.5));
    if (!ack.limited || draining_) return;
    // Little for a small window, or the many senders of an incast would together overshoot at once.
    const double each_round = 0.1 + window_ / 64;
    const double growth = starting_ ? 1 : each_round / std::max(window_, 1.0);
    window_ = std::min(window_ + growth * ack.packets, largest_window);
  }

  void on_loss(const Feedback& loss, const RoundTrip& /*trip*/) noexcept {
    note_loss(loss.packets, 1);
    if (window_ < 8 || loss_rate_ > tolerated_loss) decrease(loss, 0.7);
  }

 private:
  /// Seconds of queue that are aimed for, and the most that a small window adds to that.
  static constexpr double queue = 25e-6;
  static constexpr double scaling_range = 100e-6;
  static constexpr double short_path = 60e-6;
  static constexpr double least_window = 0.02;
  static constexpr double tolerated_loss = 0.04;

  [[nodiscard]] double scaling() const noexcept {
    return scaling_range * std::clamp((1 / std::sqrt(window_) - 0.1) / 3, 0.0, 1.0);
  }

  /// A flow that began behind a queue takes that for part of the path, aims too high, and crowds the others
  /// out. So such flows hold back now and then, all on their receiver's beat, which empties the queue.
  void drain(const Feedback& ack, const RoundTrip& trip) noexcept {
    const bool flipped = std::exchange(beat_, ack.beat) != ack.beat;
    if (ack.now < drain_turn_ || starting_ || (!draining_ && !flipped)) return;
    draining_ = !draining_ && 1.25 * seconds(trip.least()) > short_path;
    drain_turn_ = ack.now + (draining_ ? 3 : 32) * trip.smoothed();
  }

  /// Over the last hundred or so packets.
  void note_loss(double packets, double lost) noexcept {
    loss_rate_ += (lost - loss_rate_) * std::min(packets / 128, 1.0);
  }

  /// Once for each round trip: what was sent before the last decrease cannot show its effect.
  void decrease(const Feedback& cause, double factor) noexcept {
    if (cause.sent < decreased_) return;
    decreased_ = cause.now;
    starting_ = false;
    window_ = std::max(window_ * factor, least_window);
  }

  double window_ = first_window;
  bool starting_ = true;
  bool draining_ = false;
  bool beat_ = false;
  Instant drain_turn_;
  double loss_rate_ = 0;
  Duration last_delay_{};
  Instant decreased_ = Instant::min();
};

}  // namespace headrace::detail::packet
