#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/feed/plan/attempt.hpp"
#include "headrace/feed/plan/step_window.hpp"

namespace headrace::detail::feed {

/// Goes once through the batches on offer, from the earliest step to the latest. On the way it counts the
/// steps that the trainer needs sooner, because a later batch must leave room for those.
class PlacementPass {
 public:
  PlacementPass() = default;

  /// Unless the steps are `ordered`, the trainer needs none before another.
  PlacementPass(const Attempts& attempts, bool ordered) : ordered_{ordered} {
    for (const auto& [request, attempt] : attempts) {
      if (attempt.needs_room()) offers_.emplace_back(attempt.step, request);
    }
    std::sort(offers_.rbegin(), offers_.rend());
  }

  [[nodiscard]] bool done() const noexcept { return offers_.empty(); }
  /// This many steps before the present offer have no room yet.
  [[nodiscard]] std::size_t unplaced() const noexcept { return unplaced_; }
  /// The pass is blocked if the batch that the trainer needs next found no room.
  [[nodiscard]] bool blocked() const noexcept { return blocked_; }

  /// Moves to the next offer, and gives its request.
  RequestId advance(const StepWindow::Steps& steps) noexcept {
    HEADRACE_ASSERT(!done(), "a pass stops at its last offer");
    const auto [number, request] = offers_.back();
    offers_.pop_back();
    if (!ordered_) return request;
    for (auto at = steps.lower_bound(counted_to_); at != steps.end() && at->first < number; ++at) {
      if (!at->second.pending()) continue;
      ++pending_;
      if (!at->second.live.any_fetching) ++unplaced_;
    }
    counted_to_ = number;
    return request;
  }

  void on_no_room() noexcept { blocked_ |= pending_ == 0; }

 private:
  bool ordered_ = false;
  /// Each offer is a step and a request. The next one is at the back.
  std::vector<std::pair<std::uint64_t, RequestId>> offers_;
  /// The two counts cover the steps before this one.
  std::uint64_t counted_to_ = 0;
  std::size_t pending_ = 0;
  std::size_t unplaced_ = 0;
  bool blocked_ = false;
};

}  // namespace headrace::detail::feed
