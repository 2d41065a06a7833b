#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>

#include "headrace/feed/format/header.hpp"
#include "headrace/feed/types/batch_id.hpp"
#include "headrace/memory/block.hpp"
#include "headrace/memory/fork_guard.hpp"

namespace headrace::detail {
enum class TrackId : std::uint64_t;
}

namespace headrace::detail::feed {

class ResultQueue;

/// The progress thread gives the trainer one of these for each step. It holds a batch or an error, or says
/// that the step was skipped. It is a block, so that the batch and all that is made from its tensors share
/// it.
struct StepResult : Block {
  StepResult() = default;
  StepResult(const StepResult&) = delete;
  StepResult& operator=(const StepResult&) = delete;
  /// The fence must pass before `memory` is released.
  ~StepResult() { fence.reset(); }

  /// The trainer takes the batch. A child that is forked from now on must go on seeing it as it is.
  void guard_against_forks() {
    if (lent_request != 0) {
      forks.emplace();
    } else if (!bytes.empty() && region->shared()) {
      snapshot.emplace(*region, bytes);
    }
  }

  /// Gives the whole pages of this part back to the system, where that harms nothing else.
  void discard(Bytes part) const {
    if (lent_request == 0 && !part.empty()) region->discard(part);
  }

  /// This numbers the plan that asked for the step.
  std::uint64_t generation = 0;
  std::uint64_t step = 0;
  headrace::feed::BatchId id;
  std::exception_ptr error;
  bool skipped = false;
  Header header;
  /// The batch lies in a lease, or in a mapping of the worker's memory.
  BlockRef memory;
  /// A borrowed batch goes back to its worker under this request. Any other batch has 0.
  std::uint64_t lent_request = 0;
  /// Its worker understands `Drop::keep`.
  bool keepable = false;
  /// Once the trainer has it, a borrowed batch has the first, and one in a shared pool has the second.
  std::optional<ForkWitness> forks;
  std::optional<ForkSnapshot> snapshot;
  /// This numbers the connection on which the batch came.
  std::uint64_t worker = 0;
  /// The trace shows the step on this track, if on any.
  TrackId track{};
  /// The result keeps its queue alive while the trainer has it.
  std::shared_ptr<ResultQueue> queue;
};

}  // namespace headrace::detail::feed
