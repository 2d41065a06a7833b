#pragma once

#include <algorithm>
#include <cstddef>

#include "headrace/core/size.hpp"

namespace headrace::detail {

/// Bounds what a driver copies in one poll, however many rails are busy, so that a wait can end on time. A
/// rail's turn is never cut short, so the last may overdraw it.
class WorkBudget {
 public:
  /// A turn costs as much as copying this many bytes, besides those that it moves.
  static constexpr std::size_t turn_cost = 2 * kib;

  [[nodiscard]] std::size_t left() const noexcept { return per_poll - std::min(used_, per_poll); }
  [[nodiscard]] bool spent() const noexcept { return used_ >= per_poll; }

  void renew() noexcept { used_ = 0; }
  void spend(std::size_t bytes) noexcept { used_ += bytes; }

 private:
  static constexpr std::size_t per_poll = 512 * kib;

  std::size_t used_ = 0;
};

}  // namespace headrace::detail
