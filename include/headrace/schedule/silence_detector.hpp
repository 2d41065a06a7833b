#pragma once

#include <algorithm>

#include "headrace/schedule/estimate.hpp"

namespace headrace::detail {

/// Decides when a silent rail has failed. It counts only the time in which the peer answered on another rail
/// and not on this one. So no rail fails because the peer, or this end, is not polling.
class SilenceDetector {
 public:
  /// The rail is looked at this many times within its timeout.
  static constexpr int ticks = 8;

  /// Records that the rail has acknowledged something.
  void on_answer() noexcept {
    answered_ = true;
    probed_ = false;
    suspect_ = false;
    silent_time_ = {};
  }

  void on_probe() noexcept { probed_ = true; }

  /// Marks the rail as suspect. Until it answers, the other rails are probed for comparison. Those probes
  /// make no rail suspect, or slow rails would keep each other probed for ever.
  void mark_suspect() noexcept { suspect_ = true; }

  /// Records that this end has left input on the rail unread, so an answer may be behind it.
  void on_input_unread() noexcept { input_unread_ = true; }

  /// Records that a chunk has come in on the rail. An answer may be queued behind more of them. They soon
  /// stop if the other direction has failed, since they need acknowledgements.
  void on_chunk_received() noexcept {
    chunk_received_ = true;
    silent_time_ = {};
  }

  /// Returns whether the rail has answered since the last tick.
  [[nodiscard]] bool answered() const noexcept { return answered_; }
  /// Returns whether it has answered or brought a chunk since then.
  [[nodiscard]] bool heard() const noexcept { return answered_ || chunk_received_; }
  [[nodiscard]] bool probed() const noexcept { return probed_; }
  [[nodiscard]] bool suspect() const noexcept { return suspect_; }

  /// Returns true when the rail is to be given up. A slow rail is allowed the time that its next chunk needs,
  /// or that of the channel's longest `queue`, which it may share.
  bool tick(bool another_answered, Duration timeout, const RailEstimate& estimate,
            Duration queue = {}) noexcept {
    const bool silent = probed_ && !answered_ && !input_unread_;
    answered_ = false;
    chunk_received_ = false;
    input_unread_ = false;
    if (!silent || !another_answered) return false;
    silent_time_ += timeout / ticks;
    const Duration allowance = 2 * estimate.base_delay() + std::max(2 * estimate.time_between_acks(), queue);
    return silent_time_ >= timeout + std::min(allowance, 8 * timeout);
  }

 private:
  bool answered_ = false;
  bool chunk_received_ = false;
  bool probed_ = false;
  bool suspect_ = false;
  bool input_unread_ = false;
  Duration silent_time_{};
};

}  // namespace headrace::detail
