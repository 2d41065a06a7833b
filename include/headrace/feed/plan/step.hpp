#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/time.hpp"
#include "headrace/feed/plan/attempt.hpp"
#include "headrace/feed/plan/batch_request.hpp"

namespace headrace::detail::feed {

/// A batch may crash or hang this many workers.
inline constexpr std::uint32_t max_cost = 3;

/// Holds what the planner knows of one step, from when it enters the window until it is delivered.
class Step {
 public:
  /// Each state but `pending` is an outcome, which may wait for those of earlier steps.
  enum class State : std::uint8_t { pending, landed, failed, skipped };

  /// The planner sums up a step's live attempts afresh each time, so that no count can drift.
  struct LiveAttempts {
    std::vector<WorkerId> workers;
    bool any_needs_room = false;
    /// The pointer is valid only within a round.
    const Attempt* latest = nullptr;
    RequestId latest_request = 0;
    /// This many are known to be running, and the first of them began then.
    std::uint32_t running = 0;
    Instant first_start = never;
  };

  [[nodiscard]] State state() const noexcept { return state_; }
  [[nodiscard]] bool pending() const noexcept { return state_ == State::pending; }

  [[nodiscard]] BatchKey key() const noexcept { return {batch, wanted ? wanted->opening : 0}; }
  [[nodiscard]] std::optional<WorkerPlace> place() const noexcept {
    return wanted ? wanted->place : std::nullopt;
  }

  /// The batch has taken this many workers, or may yet.
  [[nodiscard]] std::size_t cost() const noexcept { return losses + overdue + live.workers.size(); }

  /// The last try is made alone, so that only the right batch is blamed if that worker is lost too.
  [[nodiscard]] bool next_try_is_last() const noexcept {
    const bool replaces_latest = live.latest != nullptr && live.latest->queued();
    return losses + excused + live.workers.size() + (replaces_latest ? 0 : 1) >= max_cost;
  }

  /// Takes the live attempts in the order of their requests.
  void add(RequestId attempt_request, const Attempt& attempt) {
    live.workers.push_back(attempt.worker);
    live.any_needs_room |= attempt.needs_room();
    live.latest = &attempt;
    live.latest_request = attempt_request;
    last_progress = std::max(last_progress, attempt.since);
    if (!attempt.running()) return;
    ++live.running;
    live.first_start = std::min(live.first_start, attempt.started);
    last_progress = std::max(last_progress, attempt.started);
  }

  void enter(State next) noexcept {
    HEADRACE_ASSERT(pending() ? next != State::pending : state_ == State::landed && next == State::pending,
                    "a step has one outcome, and only a batch that has landed can be evicted");
    state_ = next;
  }

  void fail(std::exception_ptr cause) noexcept {
    enter(State::failed);
    error = std::move(cause);
  }

  headrace::feed::BatchId batch;
  /// Only a step of an open epoch has this.
  SharedRequest wanted;
  Instant wanted_since;

  /// A step that has landed has a request and a size, and one that has failed has an error.
  RequestId request = 0;
  std::size_t size = 0;
  std::exception_ptr error;

  LiveAttempts live;
  /// This counts all the attempts that there have been.
  std::size_t asks = 0;
  AskReason next_reason = AskReason::first;
  /// This is when an attempt was last asked for, began to run, or began to fetch.
  Instant last_progress;
  /// These count the exceptions in worker code, and list the workers that threw them.
  std::uint32_t failures = 0;
  std::vector<WorkerId> failed_on;
  /// This many workers were lost with the batch, and this many threads are making it past its deadline.
  std::uint32_t losses = 0;
  std::uint32_t overdue = 0;
  /// This many of those threads may be held up by another batch.
  std::uint32_t excused = 0;
  bool lost_in_transfer = false;
  /// A request to this worker was taken back, and it may have begun the batch just before.
  WorkerId moved_from = 0;
  /// A speculative copy has been asked for.
  bool speculated = false;

 private:
  State state_ = State::pending;
};

}  // namespace headrace::detail::feed
