#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "headrace/feed/plan/pace.hpp"
#include "headrace/feed/plan/step.hpp"

// These rules say which worker the planner asks for a step, and when it asks a second one.
namespace headrace::detail::feed {

/// After this many lost workers a step is made alone, so that the steps queued with it are not blamed too.
inline constexpr std::uint32_t losses_before_suspect = 3;

/// Holds what the planner knows of one ready worker.
struct WorkerModel {
  std::size_t threads = 0;
  Pace pace;
  Load load;
  /// These count the exceptions in its code since its last good batch, and say when the latest came.
  std::uint32_t failures = 0;
  Instant failed_at;

  /// After a failure it is tried with one batch at a time, and half as often after each further one.
  [[nodiscard]] bool backing_off(Instant now) const noexcept {
    const Duration pause = std::chrono::milliseconds{50} * (1 << std::min(failures, 10U));
    return failures != 0 && (load.unmade != 0 || now - failed_at < pause);
  }

  /// Says how long one more batch would take, or gives `Duration::max()` if it must not be asked. With
  /// `explore`, an idle worker whose pace is unknown or stale looks the fastest, so that it gets measured.
  [[nodiscard]] Duration forecast(Instant now, bool explore) const noexcept {
    if (pace.measured())
      return explore && load.requests == 0 && pace.stale(now) ? Duration{}
                                                              : pace.forecast(now, load, threads);
    // Other workers may be about to answer, and this one may be the slowest.
    if (load.requests > threads) return Duration::max();
    if (explore && load.requests < threads) return Duration{static_cast<Duration::rep>(load.requests)};
    return pace.forecast(now, load, threads) + std::chrono::milliseconds{100};
  }
};

using WorkerModels = std::map<WorkerId, WorkerModel>;

struct Assignment {
  /// The worker is 0 if none may be asked now.
  WorkerId worker = 0;
  Duration forecast = Duration::max();
};

/// Chooses the eligible worker that would deliver the step first.
inline Assignment choose_worker(const WorkerModels& workers, const Step& step, Instant now) {
  const auto listed = [](const std::vector<WorkerId>& list, WorkerId id) {
    return std::ranges::find(list, id) != list.end();
  };
  const bool avoid_failed =
      !step.live.workers.empty() || std::ranges::any_of(workers, [&](const auto& entry) {
        return entry.second.threads != 0 && !listed(step.failed_on, entry.first);
      });
  const auto eligible = [&](WorkerId id, const WorkerModel& worker) {
    if (worker.threads == 0 || listed(step.live.workers, id)) return false;
    if (avoid_failed && listed(step.failed_on, id)) return false;
    return !worker.load.has_suspect && (step.losses < losses_before_suspect || worker.load.unmade == 0);
  };
  const bool any_healthy = std::ranges::any_of(workers, [&](const auto& entry) {
    return entry.second.failures == 0 && eligible(entry.first, entry.second);
  });
  Assignment best;
  for (const auto& [id, worker] : workers) {
    // A worker whose code throws would otherwise look the fastest, so it gets only a batch now and then.
    if (!eligible(id, worker) || (any_healthy && worker.backing_off(now))) continue;
    const Duration forecast = worker.forecast(now, step.asks == 0);
    if (forecast < best.forecast) best = {id, forecast};
  }
  return best;
}

/// Says whether a step has taken so much longer than another worker would, that it should be asked of that
/// one too. Some batches are slow everywhere, so each further copy waits twice as long.
inline bool is_straggler(const Step& step, Instant now, Duration elsewhere) noexcept {
  const Duration threshold = 3 * elsewhere + std::chrono::milliseconds{50};
  const std::size_t copies = std::min<std::size_t>(step.live.workers.size() - 1, 10);
  return now - step.last_progress > threshold * (Duration::rep{1} << copies);
}

}  // namespace headrace::detail::feed
