#pragma once

#include <algorithm>

#include "headrace/core/time.hpp"
#include "headrace/feed/plan/make_times.hpp"
#include "headrace/feed/plan/work.hpp"

namespace headrace::detail::feed {

/// Tells whoever owns a worker's process whether to replace it. The fields are as in `WorkerStats`.
struct Occupation {
  Duration busy_time{};
  bool hung = false;
};

/// A batch that is bound to a place may wait for its source, and no other worker shows how long it should
/// take. So it never counts as hung. A worker's first batch may include its set-up, which each replacement
/// would repeat, so that one gets much longer.
inline Occupation occupation_of(WorkerId worker, const Work& work, const MakeTimes& times, Instant now) {
  const Duration limit = work.workers.at(worker).has_made ? 10 * times.stuck_after() : times.hung_after();
  Occupation occupation;
  for (const auto& [request, attempt] : work.attempts) {
    if (attempt.worker != worker || !attempt.running()) continue;
    const Duration ran = now - attempt.started;
    const bool needed = !attempt.overdue && work.window.is_pending(attempt.run, attempt.step);
    occupation.busy_time = std::max(occupation.busy_time, ran);
    occupation.hung |= !attempt.place() && !needed && ran > limit;
  }
  return occupation;
}

}  // namespace headrace::detail::feed
