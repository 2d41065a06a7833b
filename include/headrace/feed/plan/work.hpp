#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <utility>

#include "headrace/feed/plan/actions.hpp"
#include "headrace/feed/plan/assignment.hpp"
#include "headrace/feed/plan/attempt.hpp"
#include "headrace/feed/plan/step_window.hpp"
#include "headrace/feed/plan/suspects.hpp"

namespace headrace::detail::feed {

/// Holds a loader's work in progress: the steps, the workers, the attempts that join the two, and the
/// actions that are due.
class Work {
 public:
  explicit Work(const Shard& shard) noexcept : window{shard} {}

  /// Gives null if no step needs the attempt any more.
  Step* pending_step(const Attempt& attempt) noexcept {
    return attempt.overdue ? nullptr : window.find_pending(attempt.run, attempt.step);
  }

  /// Nothing that goes wrong with a guess is shown. It is asked for again if a plan comes to need it.
  [[nodiscard]] bool is_guess(const Attempt& attempt) const noexcept {
    return attempt.run == window.run() ? window.is_guess(attempt.step)
                                       : attempt.batch.epoch != window.epoch();
  }

  /// Sums up the attempts afresh, for each worker and each step.
  void recount(Instant now) {
    for (auto& [id, worker] : workers) worker.load = {};
    for (auto& [number, step] : window.steps()) {
      // The list keeps its memory, since this runs in every round.
      step.live.workers.clear();
      step.live = {.workers = std::move(step.live.workers)};
      step.losses = suspects.losses(step.key());
      step.overdue = 0;
      step.excused = 0;
    }
    for (auto& [request, attempt] : attempts) {
      if (attempt.unmade() && (attempt.overdue || attempt.run != window.run())) rejoin(attempt);
      count(request, attempt, now);
    }
  }

  /// Adds one attempt to the sums.
  void count(RequestId request, Attempt& attempt, Instant now) {
    WorkerModel& worker = workers.at(attempt.worker);
    attempt.has_thread = worker.load.unmade < worker.threads;
    // A worker starts one trainer's requests in order.
    if (!worker.reports && attempt.queued() && attempt.has_thread) attempt.started = now;
    worker.load.add(attempt);
    Step* const step = pending_step(attempt);
    if (step == nullptr) return;
    worker.load.has_suspect |= attempt.alone && !attempt.needs_room();
    step->add(request, attempt);
  }

  void emit(Action next) { actions.push_back(std::move(next)); }

  // Both remove an attempt, and give the next.

  /// The worker has forgotten the request already.
  Attempts::iterator end(Attempts::iterator at) {
    if (!at->second.unmade()) emit(action::Release{at->first});
    return attempts.erase(at);
  }

  Attempts::iterator drop(Attempts::iterator at) {
    emit(action::Drop{at->second.worker, at->first});
    return end(at);
  }

  StepWindow window;
  WorkerModels workers;
  Attempts attempts;
  Suspects suspects;
  std::deque<Action> actions;
  /// This counts the batches that have been offered.
  std::uint64_t offers = 0;

 private:
  /// A thread that is still making a batch counts for any step that wants that batch.
  void rejoin(Attempt& attempt) {
    for (auto& [position, step] : window.steps()) {
      if (step.key() != attempt.key()) continue;
      attempt.run = window.run();
      attempt.step = position;
      step.asks = std::max<std::size_t>(step.asks, 1);
      if (attempt.overdue) ++step.overdue;
      if (attempt.excused) ++step.excused;
      return;
    }
  }
};

}  // namespace headrace::detail::feed
