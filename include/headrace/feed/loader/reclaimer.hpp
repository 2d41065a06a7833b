#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/feed/loader/batch_pool.hpp"
#include "headrace/feed/loader/kept_batches.hpp"
#include "headrace/feed/loader/result_queue.hpp"
#include "headrace/feed/loader/worker_table.hpp"

namespace headrace::detail::feed {

/// Frees the memory of batches that are finished with, in the loader's pool or at the workers that lent it.
/// It belongs to the progress thread, and all that it refers to is the puller's.
class Reclaimer {
 public:
  Reclaimer(const headrace::feed::LoaderOptions& options, ResultQueue& results, BatchPool& pool,
            WorkerTable& table)
      : results_{results}, pool_{pool}, table_{table} {
    if (options.keep) kept_.emplace();
  }

  /// The trainer may keep its batches, and write to them.
  [[nodiscard]] bool keeps() const noexcept { return kept_.has_value(); }
  /// Some memory will be freed without the trainer's doing more.
  [[nodiscard]] bool awaits_fences() const noexcept { return !fenced_.empty(); }

  /// Readies a worker's slot for a loan. Gives false if the batch must be fetched instead.
  [[nodiscard]] bool prepare_loan(Region& slot, std::size_t size) const {
    return !kept_ || (kept_->should_borrow(slot, size) && pool_.adapt(slot, size));
  }

  /// Takes every result that goes to the trainer's queue, in order.
  void on_delivered(StepResult& result) {
    if (kept_) kept_->on_delivered(result);
  }

  /// Releases what the trainer has dropped, and gives up the loans that it keeps.
  void reclaim() {
    // This is read first, so that a batch which was dropped in time does not count as kept.
    const std::size_t queued = results_.depth();
    results_.reclaim([&](std::unique_ptr<StepResult> result) {
      if (kept_) kept_->on_dropped(*result);
      fenced_.push_back(std::move(result));
    });
    for (std::unique_ptr<StepResult>& result : fenced_) {
      if (!result->fence || result->fence->passed()) release(std::move(result));
    }
    std::erase(fenced_, nullptr);
    if (!kept_) return;
    // The worker frees the slot and its descriptor, and the trainer's mapping lives on.
    kept_->review(queued,
                  [&](KeptBatches::Loan loan) { table_.send(loan.worker, Drop{loan.request, true}); });
  }

  /// Frees a result's memory, here or at its worker.
  void release(std::unique_ptr<StepResult> result) {
    pool_.release(*result);
    const bool given_up = kept_ && !kept_->on_released(*result);
    if (result->lent_request == 0 || given_up) return;
    // A worker that cannot be told to leave its slot alone never gets the loan back.
    const bool keep = !result->slot_reusable();
    if (!keep || result->keepable) table_.send(result->worker, Drop{result->lent_request, keep});
  }

 private:
  ResultQueue& results_;
  BatchPool& pool_;
  WorkerTable& table_;
  /// This exists exactly when the loader has `keep`.
  std::optional<KeptBatches> kept_;
  /// The trainer has dropped these, but a GPU stream may still be reading them.
  std::vector<std::unique_ptr<StepResult>> fenced_;
};

}  // namespace headrace::detail::feed
