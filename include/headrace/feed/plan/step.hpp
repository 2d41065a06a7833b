#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/time.hpp"
#include "headrace/feed/plan/actions.hpp"

namespace headrace::detail::feed {

/// Holds what the planner knows of one step, from when it enters the window until it is delivered.
class Step {
 public:
  /// Each state but `pending` is an outcome, which may wait for those of earlier steps.
  enum class State : std::uint8_t { pending, landed, failed, skipped };

  /// The planner sums up a step's live attempts afresh each time, so that no count can drift.
  struct LiveAttempts {
    std::vector<WorkerId> workers;
    bool any_needs_room = false;
  };

  [[nodiscard]] State state() const noexcept { return state_; }
  [[nodiscard]] bool pending() const noexcept { return state_ == State::pending; }

  void enter(State next) noexcept {
    HEADRACE_ASSERT(pending() ? next != State::pending : state_ == State::landed && next == State::pending,
                    "a step has one outcome, and only a batch that has landed can be evicted");
    state_ = next;
  }

  /// A step that has landed has a request and a size, and one that has failed has an error.
  RequestId request = 0;
  std::size_t size = 0;
  std::exception_ptr error;

  LiveAttempts live;
  /// This counts all the attempts that there have been.
  std::size_t asks = 0;
  AskReason next_reason = AskReason::first;
  /// This is when an attempt was last started, or began to fetch.
  Instant last_progress;
  /// These count the exceptions in worker code, and list the workers that threw them.
  std::uint32_t failures = 0;
  std::vector<WorkerId> failed_on;
  /// This many workers were lost while they made the batch.
  std::uint32_t losses = 0;

 private:
  State state_ = State::pending;
};

}  // namespace headrace::detail::feed
