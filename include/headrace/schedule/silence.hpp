#pragma once

#include <algorithm>
#include <utility>

#include "headrace/schedule/estimate.hpp"

namespace headrace::detail {

/// Judges one rail's silence. It counts only the time in which the peer answered on another rail and not
/// on this one, so a peer that is not polling, or this end being away, condemns nothing.
class Silence {
 public:
  /// The rail is looked at this many times within its timeout.
  static constexpr int ticks = 8;

  /// The rail has acknowledged something.
  void on_answer() noexcept {
    answered_ = true;
    probed_ = doubted_ = false;
    missed_ = {};
  }

  void on_probe() noexcept { probed_ = true; }

  /// Until it answers, the other rails are probed for comparison. Those probes raise no doubt of their own,
  /// or slow rails would keep each other probed for ever.
  void doubt() noexcept { doubted_ = true; }

  /// This end has left input on the rail unread, and an answer may be behind it.
  void excuse() noexcept { excused_ = true; }

  /// Since the last tick.
  [[nodiscard]] bool answered() const noexcept { return answered_; }
  [[nodiscard]] bool probed() const noexcept { return probed_; }
  [[nodiscard]] bool doubted() const noexcept { return doubted_; }

  /// True when the rail is to be given up. A slow rail is allowed the time that its next chunk needs.
  bool tick(bool another_answered, Duration timeout, const RailEstimate& estimate) noexcept {
    const bool excused = std::exchange(excused_, false);
    if (std::exchange(answered_, false) || excused || !probed_ || !another_answered) return false;
    missed_ += timeout / ticks;
    const double chunk_time = static_cast<double>(RailEstimate::least_window) / estimate.rate();
    return missed_ >=
           timeout + std::min(2 * estimate.base_delay() + from_seconds(2 * chunk_time), 8 * timeout);
  }

 private:
  bool answered_ = false;
  bool probed_ = false;
  bool doubted_ = false;
  bool excused_ = false;
  Duration missed_{};
};

}  // namespace headrace::detail
