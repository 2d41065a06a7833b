#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "headrace/feed/plan/pace.hpp"
#include "headrace/feed/plan/step.hpp"

// These rules say which worker the planner asks for a step.
namespace headrace::detail::feed {

/// Holds what the planner knows of one ready worker.
struct WorkerModel {
  /// A worker is taken to be slow itself after this many slow batches in a row.
  static constexpr std::uint32_t lag_limit = 3;
  static constexpr Duration probe_interval = std::chrono::milliseconds{100};

  std::size_t threads = 0;
  /// It says when it starts a batch, and can make one alone. Workers of the first release do neither.
  bool reports = false;
  /// A worker that is dialled again has the same identity, unless it has been restarted. 0 is unknown.
  std::uint64_t identity = 0;
  std::optional<WorkerPlace> place;
  Instant joined;
  /// It has offered a batch, which may have been a late copy.
  bool has_made = false;
  bool has_delivered = false;
  Pace pace;
  Load load;
  /// These count the exceptions in its code since its last good batch, and say when the latest came.
  std::uint32_t failures = 0;
  Instant failed_at;
  std::uint32_t slow_in_a_row = 0;
  /// It was alive then, unless that probe is still unanswered.
  Instant probed_at;
  bool owes_status = false;
  Instant status_at;

  [[nodiscard]] bool lags() const noexcept { return slow_in_a_row >= lag_limit; }
  [[nodiscard]] bool silent(Instant now) const noexcept {
    return owes_status && now - probed_at > probe_interval;
  }
  [[nodiscard]] bool alive_since(Instant time) const noexcept { return !owes_status && probed_at > time; }
  /// Some thread is not held by a batch that has run out of time.
  [[nodiscard]] bool has_threads() const noexcept { return threads > load.overdue; }

  /// Says whether it may make a batch that is bound to that place, or to none.
  [[nodiscard]] bool serves(std::optional<WorkerPlace> wanted) const noexcept {
    return !wanted || wanted == place;
  }

  /// A worker that cannot keep other work away by itself must be idle.
  [[nodiscard]] bool can_take(const Step& step) const noexcept {
    if (!has_threads() || load.has_suspect || !serves(step.place())) return false;
    return !step.next_try_is_last() || reports || (load.unmade == load.overdue && load.oldest_fetch == never);
  }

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
    // Other workers may be about to answer, and this one may be the slowest. Its outliers that are made do
    // not count, since they may be waiting for room behind the very batch that it is needed for.
    if (load.unmade > threads) return Duration::max();
    if (explore && load.requests < threads) return Duration{static_cast<Duration::rep>(load.requests)};
    return pace.forecast(now, load, threads) + std::chrono::milliseconds{100};
  }
};

using WorkerModels = std::map<WorkerId, WorkerModel>;

/// Says whether `holds` is true of some worker that serves the place.
template <class Predicate>
bool any_serving(const WorkerModels& workers, std::optional<WorkerPlace> place, Predicate holds) noexcept {
  return std::ranges::any_of(
      workers, [&](const auto& entry) { return entry.second.serves(place) && holds(entry.second); });
}

inline bool is_vacant(const WorkerModels& workers, std::optional<WorkerPlace> place) noexcept {
  return !any_serving(workers, place, [](const WorkerModel& worker) { return worker.threads != 0; });
}

/// Says whether some worker for the place, other than `except`, has threads and none of them is past a
/// deadline.
inline bool any_free_of_hangs(const WorkerModels& workers, std::optional<WorkerPlace> place,
                              WorkerId except = 0) noexcept {
  return std::ranges::any_of(workers, [&](const auto& entry) {
    const WorkerModel& worker = entry.second;
    return entry.first != except && worker.serves(place) && worker.threads != 0 && worker.load.overdue == 0;
  });
}

struct Assignment {
  /// The worker is 0 if none may be asked now.
  WorkerId worker = 0;
  Duration forecast = Duration::max();
};

/// Chooses the eligible worker that would deliver the step first. It is never `spared`.
inline Assignment choose_worker(const WorkerModels& workers, const Step& step, Instant now,
                                WorkerId spared = 0) {
  const auto listed = [](const std::vector<WorkerId>& list, WorkerId id) {
    return std::ranges::find(list, id) != list.end();
  };
  const bool avoid_failed =
      !step.live.workers.empty() || std::ranges::any_of(workers, [&](const auto& entry) {
        return entry.second.has_threads() && entry.second.serves(step.place()) &&
               !listed(step.failed_on, entry.first);
      });
  const bool avoid_hung = step.excused != 0 && any_free_of_hangs(workers, step.place());
  const auto eligible = [&](WorkerId id, const WorkerModel& worker) {
    return id != spared && worker.can_take(step) && !listed(step.live.workers, id) &&
           !(avoid_failed && listed(step.failed_on, id)) && !(avoid_hung && worker.load.overdue != 0);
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

/// Chooses a worker for a suspect's last try, or gives 0. It must be the least likely to be lost to anything
/// else: one that has answered since `last_loss`, and that joined last, since fleets are restarted from the
/// oldest on. After a broken transfer, one whose path is known to work comes first.
inline WorkerId choose_for_last_try(const WorkerModels& workers, const Step& step, Instant last_loss,
                                    Instant joined_after) noexcept {
  WorkerId best = 0;
  int best_merit = 0;
  for (const auto& [id, worker] : workers) {
    if (!worker.can_take(step) || !worker.alive_since(last_loss) || worker.joined < joined_after) continue;
    const int merit =
        (worker.failures == 0 ? 2 : 0) + (step.lost_in_transfer && worker.has_delivered ? 1 : 0);
    if (merit < best_merit) continue;
    best = id;
    best_merit = merit;
  }
  return best;
}

}  // namespace headrace::detail::feed
