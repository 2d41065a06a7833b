#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/feed/types/batch_id.hpp"

namespace headrace::feed {

enum class WorkerState : std::uint8_t {
  /// It has not been reached yet, or was lost and is being dialled again.
  connecting,
  ready,
  /// It has another key or dataset, or is a worker that another address reaches already.
  refused,
};

/// Says what has held the trainer back over the last few seconds.
enum class Bottleneck : std::uint8_t {
  trainer,
  workers,
  network,
  /// The prefetch leaves worker threads idle, so more of them would not help.
  prefetch,
  /// Worker threads are idle while the trainer waits for one batch that is slow or stuck.
  batch,
};

/// Sums up recent durations. Each figure is right to within an eighth, and is zero until there is a sample.
struct Percentiles {
  std::chrono::nanoseconds p50{};
  std::chrono::nanoseconds p90{};
  std::chrono::nanoseconds p99{};
};

/// Describes the batch that the trainer is waiting for.
struct AwaitedBatch {
  BatchId id;
  /// This is the address of the worker that has come furthest with it. It is empty if none has been asked.
  std::string worker;
  /// The loader has wanted the batch for this long.
  std::chrono::nanoseconds age{};
};

/// Describes one worker, as a loader sees it.
struct WorkerStats {
  std::string address;
  WorkerState state = WorkerState::connecting;
  /// This says why it is not ready.
  std::string reason;
  /// This names the transports of its rails, such as "rdma+tcp".
  std::string transport;
  std::uint32_t threads = 0;
  std::uint64_t batches = 0;
  std::uint64_t bytes = 0;
  /// This part of `bytes` was read in place.
  std::uint64_t bytes_lent = 0;
  /// The rate is over the last few seconds.
  double batches_per_second = 0;
  /// A recent batch spent this long in the worker's callback, and on the way here.
  std::chrono::nanoseconds make_time{};
  std::chrono::nanoseconds transfer_time{};
  /// It has died, frozen or been cut off this often.
  std::uint64_t losses = 0;
  /// The oldest of this loader's batches that it is making has run this long. One under 10 ms may not count.
  std::chrono::nanoseconds busy_time{};
  /// One of its threads has long been stuck on a batch that the loader no longer needs from it.
  bool hung = false;
};

/// Holds a snapshot of a loader.
struct LoaderStats {
  /// These count what the trainer has consumed.
  std::uint64_t batches = 0;
  std::uint64_t bytes = 0;
  std::uint64_t skipped = 0;
  /// These count requests that repeated an earlier one, and copies that came too late.
  std::uint64_t asked_again = 0;
  std::uint64_t late_copies = 0;
  /// These count batches that threw, hung or killed their workers, and give the words of the latest.
  std::uint64_t failures = 0;
  std::string last_failure;
  /// These give all the time that the trainer has waited for batches, and its share of the last few seconds.
  std::chrono::nanoseconds stall_time{};
  double stall_fraction = 0;
  Bottleneck bottleneck = Bottleneck::trainer;
  /// These give the batches that the trainer can have at once, and the most that there may be.
  std::size_t queue_depth = 0;
  std::size_t prefetch = 0;
  /// These give the memory of batches that are prefetched or held, and its cap.
  std::size_t memory_used = 0;
  std::size_t memory_cap = 0;
  std::vector<WorkerStats> workers;
  /// This is empty unless the trainer is waiting, or found no batch when it last looked.
  std::optional<AwaitedBatch> awaited;
  /// These cover about the last thousand batches: how long the trainer waited for each, and how long each
  /// spent in its worker's callback.
  Percentiles wait_time;
  Percentiles make_time;
};

/// Gives the enumerator's name, which is in static storage.
[[nodiscard]] constexpr std::string_view name_of(Bottleneck bottleneck) {
  return std::array{"trainer", "workers", "network", "prefetch", "batch"}.at(
      static_cast<std::size_t>(bottleneck));
}

[[nodiscard]] constexpr std::string_view name_of(WorkerState state) {
  return std::array{"connecting", "ready", "refused"}.at(static_cast<std::size_t>(state));
}

}  // namespace headrace::feed
