#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>

#include "headrace/feed/plan/diagnosis.hpp"
#include "headrace/feed/plan/failure_policy.hpp"
#include "headrace/feed/plan/loss_streak.hpp"
#include "headrace/feed/plan/round.hpp"
#include "headrace/feed/plan/work.hpp"

namespace headrace::detail::feed {

/// Follows what holds the trainer back, and since when. It changes nothing of the plan. All that it refers to
/// is the planner's.
class StallWatch {
 public:
  StallWatch(const headrace::feed::LoaderOptions& options, const Work& work, const FailurePolicy& failures,
             const MakeTimes& times, const RoundInput& input) noexcept
      : work_{work},
        failures_{failures},
        times_{times},
        input_{input},
        ordered_{options.order == headrace::feed::Order::repeatable},
        streak_{options.no_worker_timeout} {}

  StallWatch(const StallWatch&) = delete;
  StallWatch& operator=(const StallWatch&) = delete;
  ~StallWatch() = default;

  [[nodiscard]] const Stall& stall() const noexcept { return stall_; }

  void on_plan() noexcept {
    streak_.end();
    stall_ = {stall_.bottleneck, std::nullopt, std::nullopt};
  }

  /// The worker is still in the planner's work.
  void on_worker_lost(WorkerId worker) noexcept { streak_.on_loss(work_.workers, worker, input_.now); }
  void on_landed() noexcept { streak_.end(); }

  /// With `blocked`, the batch that the trainer needs next found no room.
  void on_round_ended(bool blocked, std::size_t prefetch) {
    using headrace::feed::Bottleneck;
    const auto* const head = work_.window.head();
    bool any_fetching = false;
    bool awaited_fetching = false;
    for (const auto& [request, attempt] : work_.attempts) {
      if (!attempt.fetching()) continue;
      any_fetching = true;
      awaited_fetching |= !ordered_ || (head != nullptr && attempt.step == head->first);
    }
    stall_.bottleneck = awaited_fetching ? Bottleneck::network
                        : blocked
                            ? Bottleneck::trainer
                            : bottleneck_in_making(work_.window, work_.workers, times_, prefetch, input_.now);
    stall_.without_room_since =
        since(stall_.without_room_since, blocked && !any_fetching && !input_.memory_returning);
    const std::optional<WorkerPlace> place = work_.window.head_place();
    const bool any_usable = any_serving(work_.workers, place, [&](const WorkerModel& worker) {
      return failures_.is_usable(worker, input_.now);
    });
    stall_.without_workers_since = since(stall_.without_workers_since, !any_usable);
    stall_.vacant_place = is_vacant(work_.workers, place) ? place : std::nullopt;
    if (!starving()) streak_.end();
    stall_.workers_keep_failing = streak_.hopeless();
  }

 private:
  [[nodiscard]] bool starving() const noexcept { return input_.starving && work_.window.active(); }

  /// Says since when the trainer has starved while a condition holds.
  [[nodiscard]] std::optional<Instant> since(std::optional<Instant> start, bool holds) const noexcept {
    if (!holds || !starving()) return std::nullopt;
    return start.value_or(input_.now);
  }

  const Work& work_;
  const FailurePolicy& failures_;
  const MakeTimes& times_;
  const RoundInput& input_;
  const bool ordered_;
  LossStreak streak_;
  Stall stall_;
};

}  // namespace headrace::detail::feed
