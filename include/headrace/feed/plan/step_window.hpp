#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/feed/plan/cursor.hpp"
#include "headrace/feed/plan/step.hpp"

namespace headrace::detail::feed {

/// Holds the steps that a loader is working on. It slides over the epoch as the trainer consumes.
class StepWindow {
 public:
  using Steps = std::map<std::uint64_t, Step>;

  [[nodiscard]] Steps& steps() noexcept { return steps_; }
  [[nodiscard]] const Steps& steps() const noexcept { return steps_; }
  /// The window is active while its plan has steps left to deliver.
  [[nodiscard]] bool active() const noexcept { return active_; }
  [[nodiscard]] std::uint64_t generation() const noexcept { return generation_; }
  [[nodiscard]] std::uint64_t epoch() const noexcept { return start_.epoch; }
  [[nodiscard]] const Remainder& remainder() const noexcept { return start_.remainder; }

  /// Gives null if the step is of an earlier plan, or has its outcome.
  [[nodiscard]] Step* find_pending(std::uint64_t generation, std::uint64_t number) noexcept {
    const auto found = steps_.find(number);
    if (generation != generation_ || found == steps_.end() || !found->second.pending()) return nullptr;
    return &found->second;
  }

  void start(std::uint64_t generation, Cursor from) noexcept {
    HEADRACE_ASSERT(!active_ && steps_.empty(), "a plan starts only when the last one has stopped");
    HEADRACE_ASSERT(generation > generation_, "each plan has a new generation");
    generation_ = generation;
    start_ = std::move(from);
    next_ = start_.next;
    active_ = true;
  }

  void stop() noexcept {
    steps_.clear();
    active_ = false;
  }

  /// Adds steps of an epoch that has `epoch_steps`, while they and `queued` come to less than `prefetch`.
  void fill(std::uint64_t epoch_steps, std::size_t queued, std::size_t prefetch) {
    for (; active_ && next_ < epoch_steps && steps_.size() + queued < prefetch; ++next_) {
      if (!steps_.empty() && next_ - steps_.begin()->first >= Cursor::max_ahead) return;
      if (!start_.ahead.contains(next_)) steps_.try_emplace(next_);
    }
    if (next_ >= epoch_steps && steps_.empty()) active_ = false;
  }

 private:
  bool active_ = false;
  std::uint64_t generation_ = 0;
  Cursor start_;
  std::uint64_t next_ = 0;
  Steps steps_;
};

}  // namespace headrace::detail::feed
