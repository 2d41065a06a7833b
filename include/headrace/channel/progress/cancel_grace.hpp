#pragma once

#include <algorithm>
#include <cstdint>

#include "headrace/core/time.hpp"

namespace headrace::detail {

/// Shares one grace among requests that are cancelled one after another. While the node waits for one of them
/// it runs them all, so each that had been posted by then is using up its grace too.
class CancelGrace {
 public:
  explicit CancelGrace(Duration length) noexcept : length_{length} {}

  /// Gives how long to wait for the op with this `sequence`. `latest` is that of the node's newest op.
  Duration begin(Instant now, std::uint64_t sequence, std::uint64_t latest) noexcept {
    if (sequence > shared_up_to_) {
      shared_up_to_ = latest;
      used_ = {};
    }
    // The grace grows back between waits, or cancels that are far apart would add up.
    used_ -= std::min(used_, now - last_change_);
    last_change_ = now;
    return length_ - used_;
  }

  void end(Instant now) noexcept {
    used_ += std::min(now - last_change_, length_ - used_);
    last_change_ = now;
  }

 private:
  Duration length_;
  Duration used_{};
  /// The ops up to this one had been posted when the present grace began.
  std::uint64_t shared_up_to_ = 0;
  Instant last_change_;
};

}  // namespace headrace::detail
