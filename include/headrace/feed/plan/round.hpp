#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "headrace/core/time.hpp"
#include "headrace/feed/plan/batch_request.hpp"
#include "headrace/feed/types/options.hpp"
#include "headrace/feed/types/stats.hpp"

// These values pass between the planner and its owner once in each round.
namespace headrace::detail::feed {

/// Describes the world outside the planner as a round starts.
struct RoundInput {
  Instant now;
  /// This is the number of batches in the dataset, or 0 while that is unknown.
  std::uint64_t batches = 0;
  /// This many steps have been delivered, and the trainer has yet to take them.
  std::size_t queued = 0;
  /// The trainer waits for a step, or found none when it last looked.
  bool starving = false;
  /// The pool holds this many of the largest batches.
  std::size_t pool_batches = max_prefetch;
  /// The trainer has dropped batches whose memory a GPU stream is still reading.
  bool memory_returning = false;
  /// No worker that has requests is still to be sent more than this.
  std::size_t unsent_bytes = 0;
};

/// Says what holds the trainer back as a round ends.
struct Stall {
  headrace::feed::Bottleneck bottleneck = headrace::feed::Bottleneck::workers;
  /// The trainer has starved since then, because its own batches fill the pool.
  std::optional<Instant> without_room_since;
  /// The trainer has starved since then, with no worker that can make a batch.
  std::optional<Instant> without_workers_since;
  /// The trainer has starved for `no_worker_timeout`, while one connection after another has failed.
  bool workers_keep_failing = false;
  /// The earliest step is bound to this place, and no worker with a thread holds it.
  std::optional<WorkerPlace> vacant_place{};  // NOLINT(readability-redundant-member-init)
};

/// The fields mean what they do in `LoaderStats`.
struct PlannerCounts {
  std::uint64_t asked_again = 0;
  std::uint64_t late_copies = 0;
  std::uint64_t failures = 0;
  std::string last_failure;
};

}  // namespace headrace::detail::feed
