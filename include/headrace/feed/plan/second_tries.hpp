#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "headrace/feed/plan/assignment.hpp"
#include "headrace/feed/plan/make_times.hpp"
#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {

/// Says whether a step has taken much longer than another worker would.
inline bool is_straggler(const Step& step, Instant now, Duration elsewhere) noexcept {
  return elsewhere != Duration::max() &&
         now - step.last_progress > 3 * elsewhere + std::chrono::milliseconds{50};
}

struct SecondTry {
  enum class Kind : std::uint8_t {
    none,
    /// The latest attempt has not started, and is dropped in favour of the new one.
    move,
    /// The delay is known to be the worker's, or the try is stuck.
    copy,
    /// The batch may be slow wherever it is made, so the copy may be wasted.
    speculative_copy,
  };

  Kind kind = Kind::none;
  WorkerId worker = 0;
};

/// Decides whether a late step is asked for again. That helps when its worker is slow, and only adds work
/// when the batch itself is. Where nothing tells which, one copy runs at a time, and those that are wasted
/// are held to a small share of all the work.
class SecondTries {
 public:
  explicit SecondTries(const headrace::feed::LoaderOptions& options) noexcept
      : enabled_{options.second_tries},
        batch_timeout_{options.batch_timeout != Duration{} ? options.batch_timeout : Duration::max()} {}

  /// A batch has been made that the trainer needs. With `copy_wasted`, a speculative copy of it lost.
  void on_made(Duration make_time, bool copy_wasted, const MakeTimes& times) noexcept {
    budget_ = std::min(budget_ + make_time / 64, times.stuck_after());
    if (copy_wasted) budget_ -= make_time;
  }

  /// The step has live attempts. With `speculating`, some step has a speculative copy under way.
  [[nodiscard]] SecondTry choose(const Step& step, const WorkerModels& workers, const MakeTimes& times,
                                 Instant now, bool speculating) const {
    using Kind = SecondTry::Kind;
    const Attempt& latest = *step.live.latest;
    const Duration waited = now - step.last_progress;
    const Assignment other = choose_worker(workers, step, now);
    const bool other_is_quicker = is_straggler(step, now, other.forecast);
    if (latest.queued()) {
      // A move may cross the batch's start, which for a suspect would cost one more worker.
      const bool patient = !enabled_ || latest.alone || step.losses != 0;
      if (!other_is_quicker || (patient && waited < std::min(times.stuck_after(), batch_timeout_))) return {};
      // A worker that does not start what it could keeps the request, or it would look idle and attract more.
      const bool keep = latest.has_thread && step.cost() == 1;
      return {keep ? Kind::copy : Kind::move, other.worker};
    }
    if (!enabled_ || step.cost() >= max_cost) return {};
    const WorkerModel& worker = workers.at(latest.worker);
    const bool worker_at_fault = latest.fetching() || worker.silent(now) ||
                                 (worker.lags() && other_is_quicker && !workers.at(other.worker).lags());
    if (worker_at_fault) return other_is_quicker ? SecondTry{Kind::copy, other.worker} : SecondTry{};

    const bool has_idle_thread = worker.load.unmade < worker.threads && !worker.load.has_suspect;
    const bool same_is_quicker = has_idle_thread && is_straggler(step, now, worker.forecast(now, false));
    if (!other_is_quicker && !same_is_quicker) return {};
    const WorkerId best = other_is_quicker ? other.worker : latest.worker;
    if (waited > times.stuck_after() * std::max(step.live.running, 1U)) return {Kind::copy, best};
    if (step.live.running > 1 || speculating || budget_ < Duration{}) return {};
    return {Kind::speculative_copy, best};
  }

 private:
  const bool enabled_;
  const Duration batch_timeout_;
  /// This much of the workers' time may still be wasted. It goes below zero by at most one copy.
  Duration budget_{};
};

}  // namespace headrace::detail::feed
