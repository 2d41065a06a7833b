#pragma once

#include <atomic>
#include <cstddef>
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

/// Counts a writable loan among the process's for as long as it lives, since each takes a mapping.
class CountedLoan {
 public:
  CountedLoan() { ++total_; }
  CountedLoan(const CountedLoan&) = delete;
  CountedLoan& operator=(const CountedLoan&) = delete;
  ~CountedLoan() { --total_; }

  [[nodiscard]] static std::size_t count() { return process_wide<Total>().loans; }

 private:
  struct Total {
    static constexpr const char* process_key = "feed::CountedLoan 1";
    static constexpr std::uint64_t process_abi = any_abi;

    std::atomic<std::size_t> loans{0};
  };

  std::atomic<std::size_t>& total_ = process_wide<Total>().loans;
};

/// The progress thread gives the trainer one of these for each step. It holds a batch or an error, or says
/// that the step was skipped. It is a block, so that the batch and all that is made from its tensors share
/// it.
struct StepResult : Block {
  StepResult() = default;
  StepResult(const StepResult&) = delete;
  StepResult& operator=(const StepResult&) = delete;
  /// The fence must pass before `memory` is released.
  ~StepResult() {
    fence.reset();
    if (frees_pages) region->discard(bytes);
  }

  [[nodiscard]] bool read_only() const noexcept {
    return lent_request != 0 && region->peer_access() == PeerAccess::read;
  }

  /// A forked child may still read the batch. And a device may have registered the worker's slot, and would
  /// not see the pages that replace those discarded.
  [[nodiscard]] bool slot_reusable() const { return !discarded && !(forks && forks->saw_fork()); }

  /// The trainer takes the batch. A child that is forked from now on must go on seeing it as it is.
  void guard_against_forks() {
    if (lent_request != 0) {
      forks.emplace();
    } else if (!bytes.empty() && region->shared()) {
      snapshot.emplace(*region, bytes);
    }
  }

  /// Gives the whole pages of this part back to the system, where that harms nothing else.
  void discard(Bytes part) {
    if (part.empty() || (forks && forks->saw_fork())) return;
    if (region->discard(part)) discarded = true;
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
  /// A writable loan has this.
  std::optional<CountedLoan> counted;
  /// Some of its pages have gone back to the system.
  std::atomic<bool> discarded{false};
  /// Its pages go back to the system with it, since the rest of their buffer may be kept for long.
  bool frees_pages = false;
  /// Any CUDA stream may be reading it when the trainer drops it, unless `release_after` has named one.
  bool needs_fence = false;
  /// A loader with `keep` numbers the results that it delivers.
  std::optional<std::uint64_t> delivery;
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
