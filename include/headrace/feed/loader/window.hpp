#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "headrace/feed/loader/result_queue.hpp"
#include "headrace/feed/plan/saved_state.hpp"
#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {

/// The steps that a loader is working on: it opens them as the trainer consumes, and hands them over in
/// order.
class StepWindow {
 public:
  struct Want {
    /// Set once the step has its outcome, which may wait for earlier ones.
    std::unique_ptr<StepResult> result;
    /// The connections of its requests that are in progress, and the number that there have been.
    std::vector<std::uint64_t> live;
    std::size_t asked = 0;
    /// When the latest was made, or last moved on a stage; and whether one waits only for room here.
    Instant stirred;
    bool offered = false;
    bool fetching = false;
    /// Exceptions in worker code, and the connections that they came on.
    std::uint32_t failures = 0;
    std::vector<std::uint64_t> failed_on;
    /// Workers that were lost while they made it.
    std::uint32_t losses = 0;
  };

  using Wants = std::map<std::uint64_t, Want>;

  StepWindow(ResultQueue& handover, headrace::feed::Order order) noexcept
      : handover_{handover}, ordered_{order == headrace::feed::Order::repeatable} {}

  [[nodiscard]] Wants& wants() noexcept { return wants_; }
  [[nodiscard]] bool ordered() const noexcept { return ordered_; }
  [[nodiscard]] bool active() const noexcept { return active_; }
  [[nodiscard]] std::uint64_t generation() const noexcept { return generation_; }
  [[nodiscard]] std::uint64_t epoch() const noexcept { return from_.epoch; }

  /// Null if the step is of an earlier plan, or has its outcome.
  [[nodiscard]] Want* open(std::uint64_t generation, std::uint64_t step) noexcept {
    const auto found = wants_.find(step);
    return generation == generation_ && found != wants_.end() && !found->second.result ? &found->second
                                                                                       : nullptr;
  }

  /// `wants` is empty by now.
  void begin(std::uint64_t generation, Cursor from) noexcept {
    generation_ = generation;
    from_ = std::move(from);
    next_ = from_.next;
    active_ = true;
  }

  void halt() noexcept { active_ = false; }

  void fill(std::uint64_t steps, std::size_t prefetch) {
    for (; active_ && next_ < steps && wants_.size() + handover_.depth() < prefetch; ++next_) {
      if (!wants_.empty() && next_ - wants_.begin()->first >= Cursor::max_ahead) return;
      if (!from_.ahead.contains(next_)) wants_[next_];
    }
    if (next_ >= steps && wants_.empty()) active_ = false;
  }

  /// Hands over what is due. True if that was an error, after which the trainer makes a new plan.
  bool deliver() {
    for (auto at = wants_.begin(); at != wants_.end();) {
      if (!at->second.result) {
        if (ordered_) break;
        ++at;
        continue;
      }
      const bool failed = at->second.result->error != nullptr;
      handover_.give(std::move(at->second.result));
      at = wants_.erase(at);
      if (failed) return true;
    }
    return false;
  }

 private:
  ResultQueue& handover_;
  const bool ordered_;
  bool active_ = false;
  std::uint64_t generation_ = 0;
  Cursor from_;
  std::uint64_t next_ = 0;
  Wants wants_;
};

}  // namespace headrace::detail::feed
