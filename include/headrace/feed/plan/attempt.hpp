#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>

#include "headrace/core/assert.hpp"
#include "headrace/core/time.hpp"
#include "headrace/feed/plan/actions.hpp"
#include "headrace/feed/plan/batch_request.hpp"

namespace headrace::detail::feed {

/// An attempt is one request to one worker for one step. It may end in any state, and is then erased.
class Attempt {
 public:
  enum class State : std::uint8_t {
    /// The worker has the batch in its queue, or is making it.
    asked,
    /// The worker has made the batch, and the loader has yet to look for room.
    offered,
    /// There was no room, and the worker has been told so.
    deferred,
    /// The payload is on its way, and cannot be called back.
    fetching,
  };

  [[nodiscard]] State state() const noexcept { return state_; }
  [[nodiscard]] bool unmade() const noexcept { return state_ == State::asked; }
  [[nodiscard]] bool queued() const noexcept { return unmade() && started == never; }
  [[nodiscard]] bool running() const noexcept { return unmade() && started != never; }
  [[nodiscard]] bool fetching() const noexcept { return state_ == State::fetching; }
  [[nodiscard]] bool needs_room() const noexcept {
    return state_ == State::offered || state_ == State::deferred;
  }

  [[nodiscard]] BatchKey key() const noexcept { return {batch, wanted ? wanted->opening : 0}; }
  [[nodiscard]] std::optional<WorkerPlace> place() const noexcept {
    return wanted ? wanted->place : std::nullopt;
  }

  void enter(State next) noexcept {
    HEADRACE_ASSERT(next > state_, "an attempt only moves forward");
    HEADRACE_ASSERT((next == State::offered) == (state_ == State::asked),
                    "a batch is offered before it is deferred or fetched");
    state_ = next;
  }

  WorkerId worker = 0;
  /// These name its step: the window's run, and the position in that.
  std::uint64_t run = 0;
  std::uint64_t step = 0;
  headrace::feed::BatchId batch;
  /// Only an attempt in an open epoch has this.
  SharedRequest wanted;
  /// This is when the batch was asked for, or while it is fetched, when that began.
  Instant since;
  /// The worker began to make the batch then, as far as is known.
  Instant started = never;
  /// The worker has been making it for at least this long. An outage or a stopped process adds nothing.
  Duration ran{};
  /// The loader had been offered this many batches when it asked for this one.
  std::uint64_t offers_before = 0;
  /// This loader's earlier requests leave a thread of the worker for it.
  bool has_thread = false;
  /// It was asked for before the trainer had started its epoch, which the worker may not have been ready for.
  bool early = false;
  /// It is a copy that may prove to be wasted.
  bool speculative = false;
  /// The worker was asked to make nothing else meanwhile, and is known to be doing so.
  bool alone = false;
  bool admitted = false;
  /// It has run out of time, and is of no use to its step. It is kept because it still takes up a thread.
  bool overdue = false;
  /// It is overdue, but its whole worker stood still, so another batch may be the cause.
  bool excused = false;
  /// The size is known once the batch is offered.
  std::size_t size = 0;

 private:
  State state_ = State::asked;
};

using Attempts = std::map<RequestId, Attempt>;

}  // namespace headrace::detail::feed
