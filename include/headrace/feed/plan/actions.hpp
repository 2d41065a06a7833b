#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <variant>

#include "headrace/feed/plan/batch_request.hpp"
#include "headrace/feed/types/batch_id.hpp"

namespace headrace::detail::feed {

/// Numbers one connection to a worker, from 1. A worker that is dialled again gets a new number.
using WorkerId = std::uint64_t;
/// Numbers one attempt at a step, from 1. The number goes on the wire.
using RequestId = std::uint64_t;

/// Says why a connection to a worker has ended.
enum class Loss : std::uint8_t {
  /// The loader chose to close it.
  dismissed,
  /// It failed for a cause on the loader's own side.
  local_fault,
  /// The worker has died, for all that the loader can tell.
  death,
};

enum class AskReason : std::uint8_t {
  first,
  /// An earlier attempt is still running, and is late.
  straggler,
  worker_lost,
  make_failed,
  timed_out,
  transfer_failed,
  /// The worker gave the batch's memory to another batch.
  evicted_by_worker,
  /// The batch had landed, and gave up its room to one that the trainer needs sooner.
  evicted_by_loader,
};

/// The planner tells its owner to do these things, in the order that it gives them.
namespace action {

/// Ask the worker to make the batch.
struct Ask {
  WorkerId worker = 0;
  RequestId request = 0;
  headrace::feed::BatchId batch;
  /// This is the position in the window.
  std::uint64_t step = 0;
  AskReason reason = AskReason::first;
  /// The worker is to make nothing else meanwhile.
  bool alone = false;
  /// Only a step of an open epoch has this.
  SharedRequest wanted{};  // NOLINT(readability-redundant-member-init)
};

/// Ask the worker for its status, to learn whether it is alive.
struct Probe {
  WorkerId worker = 0;
};

/// Find room for a batch that is on offer, and tell the planner the outcome before the next action.
struct PlaceBatch {
  RequestId request = 0;
  std::size_t size = 0;
  /// This many of the largest batches must still fit afterwards, because the trainer needs them first.
  std::size_t reserved = 0;
};

/// Tell the worker that its batch has no room yet.
struct Defer {
  WorkerId worker = 0;
  RequestId request = 0;
};

/// Receive the batch into its room.
struct Fetch {
  WorkerId worker = 0;
  RequestId request = 0;
};

/// Tell the worker to forget the request.
struct Drop {
  WorkerId worker = 0;
  RequestId request = 0;
};

/// This copy of the batch has landed first. Keep it until it is delivered or released.
struct Keep {
  WorkerId worker = 0;
  RequestId request = 0;
};

/// Free all that is held for a request that was offered.
struct Release {
  RequestId request = 0;
};

/// Give the trainer a step's outcome: the batch of `request`, or else `error`. With neither, it is skipped.
struct Deliver {
  /// These give its number in the epoch, and its position in the window.
  std::uint64_t step = 0;
  std::uint64_t position = 0;
  headrace::feed::BatchId batch;
  RequestId request = 0;
  std::exception_ptr error;
};

}  // namespace action

using Action = std::variant<action::Ask, action::Probe, action::PlaceBatch, action::Defer, action::Fetch,
                            action::Drop, action::Keep, action::Release, action::Deliver>;

}  // namespace headrace::detail::feed
