#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <optional>

#include "headrace/feed/plan/assignment.hpp"
#include "headrace/feed/plan/make_times.hpp"
#include "headrace/feed/plan/step_window.hpp"
#include "headrace/feed/types/stats.hpp"

// These rules say why a trainer would wait for a batch that is not made yet.
namespace headrace::detail::feed {

/// Says whether a good part of the threads that are worth asking have nothing to make for this loader.
inline bool many_threads_idle(const WorkerModels& workers) noexcept {
  std::size_t threads = 0;
  std::size_t idle = 0;
  for (const auto& [id, worker] : workers) {
    if (worker.lags() || worker.failures != 0) continue;
    threads += worker.threads;
    idle += worker.threads - std::min(worker.threads, worker.load.unmade);
  }
  return idle != 0 && 4 * idle >= threads;
}

/// Says whether most of the window is finished, and waits for a step that is taking long to make.
inline bool is_held_up_by_head(const StepWindow& window, const MakeTimes& times, Instant now) noexcept {
  const auto* const head = window.head();
  if (head == nullptr || head->second.live.latest == nullptr || !head->second.live.latest->unmade())
    return false;
  if (now - head->second.wanted_since < 2 * times.usual() + std::chrono::milliseconds{10}) return false;
  const auto landed = std::ranges::count_if(
      window.steps(), [](const auto& entry) { return entry.second.state() == Step::State::landed; });
  return 2 * static_cast<std::size_t>(landed) >= window.steps().size();
}

/// More workers help only while those that there are have work, and the prefetch would give more of them
/// some.
inline headrace::feed::Bottleneck bottleneck_in_making(const StepWindow& window, const WorkerModels& workers,
                                                       const MakeTimes& times, std::size_t prefetch,
                                                       Instant now) {
  using headrace::feed::Bottleneck;
  std::size_t threads = 0;
  for (const auto& [id, worker] : workers) threads += worker.threads;
  const auto* const head = window.head();
  const bool stuck = head != nullptr && head->second.live.running != 0 &&
                     now - head->second.live.first_start > times.stuck_after();
  if (stuck) return Bottleneck::batch;
  const std::optional<WorkerPlace> place = window.head_place();
  if (is_vacant(workers, place)) return Bottleneck::workers;
  if (prefetch <= threads) return Bottleneck::prefetch;
  if (!many_threads_idle(workers)) return Bottleneck::workers;
  // Idle threads elsewhere cannot help a place that has batches queued.
  const auto keeps_up = [](const WorkerModel& worker) { return worker.load.unmade <= worker.threads; };
  if (place && !any_serving(workers, place, keeps_up)) return Bottleneck::workers;
  // An open epoch is prefetched only as far as the trainer's requests go.
  return window.is_open() || window.steps().size() >= prefetch ? Bottleneck::prefetch : Bottleneck::batch;
}

}  // namespace headrace::detail::feed
