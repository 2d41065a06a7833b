#pragma once

#include <cstdint>
#include <map>

#include "headrace/feed/plan/attempt.hpp"
#include "headrace/feed/plan/step_window.hpp"

namespace headrace::detail::feed {

/// Says how far a step has come, by its most advanced attempt.
struct StepProgress {
  enum class Phase : std::uint8_t { unassigned, making, waiting_for_room, transferring, finished };

  Phase phase = Phase::unassigned;
  /// The worker is 0 while the step is unassigned, and once it is finished.
  WorkerId worker = 0;

  friend bool operator==(const StepProgress&, const StepProgress&) noexcept = default;
};

using WindowProgress = std::map<std::uint64_t, StepProgress>;

/// Describes each step in the window. Of two attempts that are equally far, the later one counts.
inline WindowProgress progress_of(const StepWindow& window, const Attempts& attempts) {
  using Phase = StepProgress::Phase;
  WindowProgress all;
  for (const auto& [number, step] : window.steps())
    all[number].phase = step.pending() ? Phase::unassigned : Phase::finished;
  for (const auto& [request, attempt] : attempts) {
    const auto found = all.find(attempt.step);
    if (attempt.run != window.run() || attempt.overdue || found == all.end()) continue;
    const Phase phase = attempt.fetching()     ? Phase::transferring
                        : attempt.needs_room() ? Phase::waiting_for_room
                                               : Phase::making;
    if (phase >= found->second.phase) found->second = {phase, attempt.worker};
  }
  return all;
}

}  // namespace headrace::detail::feed
