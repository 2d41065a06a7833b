#pragma once

#include <exception>
#include <string>

#include "headrace/feed/loader/batch_pool.hpp"
#include "headrace/feed/loader/worker_table.hpp"
#include "headrace/feed/plan/planner.hpp"

namespace headrace::detail::feed {

/// Decides when a trainer has waited too long for what is not coming, and says why in the error.
class WaitErrors {
 public:
  WaitErrors(const headrace::feed::LoaderOptions& options, const Planner& planner, const WorkerTable& table,
             const BatchPool& pool) noexcept
      : hold_timeout_{options.hold_timeout},
        no_worker_timeout_{options.no_worker_timeout},
        planner_{planner},
        table_{table},
        pool_{pool} {}

  // Both give null if no error is due.

  /// The trainer is waiting for a batch.
  [[nodiscard]] std::exception_ptr for_batch(Instant now) const {
    const Stall& stall = planner_.stall();
    if (stall.without_room_since && now - *stall.without_room_since >= hold_timeout_) {
      return error(Errc::pool_exhausted, "the loader has no room for the next batch: " +
                                             pool_.describe_use() + "; " + pool_.remedy());
    }
    if (stall.workers_keep_failing) {
      return error(Errc::no_worker, "no batch has come for " + format_duration(no_worker_timeout_) +
                                        ", and the workers are lost again and again: " + table_.reasons() +
                                        describe_suspects());
    }
    if (!stall.without_workers_since) return nullptr;
    const Duration waited = now - *stall.without_workers_since;
    if (waited < no_worker_timeout_) return for_worker(waited);
    if (planner_.window().head_place() && !table_.only_wrong_datasets())
      return no_worker(describe_place() + describe_suspects());
    if (table_.any_usable())
      return no_worker("their threads are all held by batches that have outlasted batch_timeout");
    const std::string suspects = describe_suspects();
    return suspects.empty() ? for_worker(waited) : no_worker(table_.reasons() + suspects);
  }

  /// The trainer has waited this long with no usable worker.
  [[nodiscard]] std::exception_ptr for_worker(Duration waited) const {
    if (table_.all_have_wrong_key() && table_.none_pending())
      return error(Errc::wrong_key, "no worker has this loader's key: " + table_.reasons());
    const bool timed_out = waited >= no_worker_timeout_;
    // A worker of the wrong dataset is seldom about to be joined by a right one, unless one is still being
    // dialled.
    if (table_.only_wrong_datasets() && (timed_out || table_.none_pending()))
      return error(Errc::dataset_mismatch, "no worker serves the right dataset: " + table_.reasons());
    return timed_out ? no_worker(table_.reasons()) : nullptr;
  }

  /// Says why the next batch has no usable worker. It must be bound to a place.
  [[nodiscard]] std::string describe_place() const {
    const std::string bound =
        "the next batch is bound to place " + std::to_string(planner_.window().head_place().value_or(0));
    return planner_.stall().vacant_place
               ? bound + ", which no ready worker holds; " + table_.reasons()
               : bound + ", whose threads are all held by batches that have outlasted batch_timeout";
  }

 private:
  static std::exception_ptr error(Errc code, const std::string& text) {
    return std::make_exception_ptr(Error{code, text});
  }

  [[nodiscard]] std::exception_ptr no_worker(const std::string& reasons) const {
    return error(Errc::no_worker,
                 "no worker has been available for " + format_duration(no_worker_timeout_) + ": " + reasons);
  }

  /// Gives a clause to follow the workers' reasons, or nothing.
  [[nodiscard]] std::string describe_suspects() const {
    const std::string suspects = planner_.suspects().describe();
    return suspects.empty() ? suspects : "; more than one worker was lost while it had " + suspects;
  }

  const Duration hold_timeout_;
  const Duration no_worker_timeout_;
  const Planner& planner_;
  const WorkerTable& table_;
  const BatchPool& pool_;
};

}  // namespace headrace::detail::feed
