#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>

#include "headrace/core/limits.hpp"
#include "headrace/feed/loader/step_result.hpp"
#include "headrace/feed/plan/keep_policy.hpp"

namespace headrace::detail::feed {

/// Follows the batches that a loader with `keep` has delivered, and finds the loans to give up. It belongs to
/// the progress thread.
class KeptBatches {
 public:
  struct Loan {
    std::uint64_t worker = 0;
    std::uint64_t request = 0;
  };

  [[nodiscard]] bool should_borrow(const Region& slot, std::size_t size) const {
    return slot.peer_access() == PeerAccess::write && policy_.should_borrow(size, CountedLoan::count());
  }

  /// Takes every result that goes to the trainer's queue, in order.
  void on_delivered(StepResult& result) {
    result.delivery = delivered_;
    ++delivered_;
    if (!result.memory) return;
    result.needs_fence = result.region->memory().is_pinned();
    policy_.on_delivered(*result.delivery);
    if (result.lent_request != 0)
      open_.try_emplace(*result.delivery, Loan{result.worker, result.lent_request});
  }

  /// The trainer no longer keeps this result, though a GPU may still be reading it.
  void on_dropped(const StepResult& result) noexcept {
    if (result.delivery) policy_.on_released(*result.delivery);
  }

  /// Takes any result. Gives false if it was delivered and has no loan left to return.
  bool on_released(const StepResult& result) noexcept {
    return !result.delivery || open_.erase(*result.delivery) != 0;
  }

  /// Passes to `give_up` each loan that the trainer is now seen to keep. It has yet to take `queued` results.
  template <class GiveUp>
  void review(std::size_t queued, GiveUp give_up) {
    policy_.on_taken(delivered_ - std::min<std::uint64_t>(queued, delivered_));
    while (const std::optional<std::uint64_t> kept = policy_.next_kept()) {
      if (const auto loan = open_.extract(*kept)) give_up(loan.mapped());
    }
  }

 private:
  KeepPolicy policy_{mapping_limit()};
  std::uint64_t delivered_ = 0;
  /// The key is the delivery.
  std::map<std::uint64_t, Loan> open_;
};

}  // namespace headrace::detail::feed
