#pragma once

#include <cstdint>
#include <optional>

#include "headrace/core/time.hpp"

namespace headrace::detail {

/// Decides when replacing rails has stopped helping, as on a path that passes probes and drops large packets.
/// Time alone never decides that, since a peer may be too busy to poll: rails must have failed meanwhile.
class StallDetector {
 public:
  /// Takes a count that rises when the peer gets something, or nothing if nothing waits for it.
  void observe(Instant now, std::optional<std::uint64_t> delivered) noexcept {
    if (delivered == delivered_) return;
    delivered_ = delivered;
    since_ = now;
    replacements_failed_ = 0;
  }

  /// Records the failure of a rail that was begun at `began`. `timed_out` says that it was the last rail, and
  /// gave up on silence by itself. It gives true if the channel should end.
  bool on_rail_failed(Instant now, Instant began, bool timed_out, Duration timeout) noexcept {
    if (!delivered_) return false;
    if (began > since_) ++replacements_failed_;
    // The rail's clock started a little before this one.
    if (timed_out && now - since_ >= timeout - timeout / 8) return true;
    return replacements_failed_ >= 2 && now - since_ >= timeout;
  }

 private:
  std::optional<std::uint64_t> delivered_;
  Instant since_;
  int replacements_failed_ = 0;
};

}  // namespace headrace::detail
