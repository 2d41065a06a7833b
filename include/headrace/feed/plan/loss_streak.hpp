#pragma once

#include <algorithm>
#include <cstdint>

#include "headrace/core/time.hpp"
#include "headrace/feed/plan/assignment.hpp"

namespace headrace::detail::feed {

/// Follows the connections that fail while the trainer waits and no batch comes. Workers that keep coming
/// back, only to be lost again, are as good as none.
class LossStreak {
 public:
  explicit LossStreak(Duration no_worker_timeout) noexcept : timeout_{no_worker_timeout} {}

  [[nodiscard]] bool hopeless() const noexcept { return hopeless_; }

  /// Only a loss can make the streak hopeless, so a batch that takes long on a worker that stays never does.
  void on_loss(const WorkerModels& workers, WorkerId lost, Instant now) noexcept {
    if (losses_ == 0) start_ = now;
    ++losses_;
    longest_life_ = std::max(longest_life_, now - std::max(start_, workers.at(lost).joined));
    const bool any_lasts = std::ranges::any_of(workers, [&](const auto& entry) {
      const WorkerModel& worker = entry.second;
      return entry.first != lost && worker.load.requests > worker.load.overdue &&
             now - worker.joined > 2 * longest_life_;
    });
    // One bad batch may cost `max_cost` workers, and has an error of its own.
    hopeless_ = losses_ > max_cost && now - start_ >= timeout_ && !any_lasts;
  }

  void end() noexcept { *this = LossStreak{timeout_}; }

 private:
  Duration timeout_;
  std::uint64_t losses_ = 0;
  Instant start_;
  /// None of the lost connections lasted longer than this within the streak.
  Duration longest_life_{};
  bool hopeless_ = false;
};

}  // namespace headrace::detail::feed
