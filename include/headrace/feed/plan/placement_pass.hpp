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
  /// Unless the steps are `ordered`, the trainer needs none before another, but for those of one place.
  explicit PlacementPass(bool ordered) noexcept : ordered_{ordered} {}

  /// Starts a pass over the attempts.
  void start(const Attempts& attempts, const StepWindow& window) {
    HEADRACE_ASSERT(done(), "a pass starts only when the last one has ended");
    fetching_.clear();
    for (const auto& [request, attempt] : attempts) {
      if (attempt.needs_room()) offers_.emplace_back(attempt.step, request);
      if (attempt.fetching() && attempt.run == window.run()) on_fetching(attempt.step);
    }
    std::sort(offers_.rbegin(), offers_.rend());
    first_guess_ = window.end();
    counted_to_ = 0;
    pending_ = 0;
    unplaced_ = 0;
    blocked_ = false;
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
    is_guess_ = number >= first_guess_;
    if (!ordered_ && !is_guess_) {
      count_same_place(steps, number);
      return request;
    }
    for (auto at = steps.lower_bound(counted_to_); at != steps.end() && at->first < number; ++at) count(*at);
    counted_to_ = number;
    return request;
  }

  void on_fetching(std::uint64_t step) { fetching_.insert(std::ranges::upper_bound(fetching_, step), step); }
  void on_no_room() noexcept { blocked_ |= pending_ == 0 && !is_guess_; }

 private:
  void count(const StepWindow::Steps::value_type& earlier) noexcept {
    if (!earlier.second.pending()) return;
    ++pending_;
    if (!std::ranges::binary_search(fetching_, earlier.first)) ++unplaced_;
  }

  /// The next offer may be of another place, so this counts afresh. No guess follows a step that has a place.
  void count_same_place(const StepWindow::Steps& steps, std::uint64_t number) noexcept {
    pending_ = 0;
    unplaced_ = 0;
    const auto offered = steps.find(number);
    if (offered == steps.end() || !offered->second.place()) return;
    for (auto at = steps.begin(); at != offered; ++at) {
      if (at->second.place() == offered->second.place()) count(*at);
    }
  }

  const bool ordered_;
  /// Each offer is a step and a request. The next one is at the back.
  std::vector<std::pair<std::uint64_t, RequestId>> offers_;
  /// These steps have room, and their payload is on its way. They are sorted.
  std::vector<std::uint64_t> fetching_;
  /// The steps from here on are guesses, which come after all others in any order. The present offer may be
  /// one.
  std::uint64_t first_guess_ = 0;
  bool is_guess_ = false;
  /// The two counts cover the steps before this one.
  std::uint64_t counted_to_ = 0;
  std::size_t pending_ = 0;
  std::size_t unplaced_ = 0;
  bool blocked_ = false;
};

}  // namespace headrace::detail::feed
