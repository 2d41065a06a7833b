#pragma once

#include <cstddef>
#include <limits>

#include "headrace/feed/plan/assignment.hpp"

namespace headrace::detail::feed {

/// The next epoch may not exist, and a worker's code may crash or hang on it. So until one of its batches has
/// been made, one worker of a fleet is given none, and can finish the present epoch.
class GuessLimit {
 public:
  struct Limit {
    /// This worker takes no guess, unless it is 0.
    WorkerId spared = 0;
    /// Only this many of the next epoch's steps are asked for, so that they do not pile up on the others.
    std::size_t steps = std::numeric_limits<std::size_t>::max();
  };

  void on_plan() noexcept { *this = {}; }
  void on_guess_made() noexcept { epoch_exists_ = true; }
  /// The last worker is still spared, since guesses may be what took the others.
  void on_worker_died() noexcept { lost_worker_ = true; }

  /// It spares the worker that was dialled first, which other ranks are likely to do too.
  [[nodiscard]] Limit of(const WorkerModels& workers) const noexcept {
    if (epoch_exists_) return {};
    Limit limit{.steps = 0};
    for (const auto& [id, worker] : workers) {
      if (!worker.has_threads()) continue;
      if (limit.spared == 0) {
        limit.spared = id;
      } else {
        limit.steps += worker.threads;
      }
    }
    return limit.steps != 0 || lost_worker_ ? limit : Limit{};
  }

 private:
  bool epoch_exists_ = false;
  bool lost_worker_ = false;
};

}  // namespace headrace::detail::feed
