#pragma once

#include <array>
#include <charconv>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/text.hpp"

namespace headrace::feed {

enum class WorkerState : std::uint8_t {
  /// Not reached yet, or lost and being dialled again.
  connecting,
  ready,
  /// It has another key or dataset, or is a worker that another address reaches already.
  refused,
};

/// What has held the trainer back over the last few seconds.
enum class Bottleneck : std::uint8_t {
  trainer,
  workers,
  network,
  /// `LoaderOptions::prefetch` leaves worker threads idle, so more of them would not help.
  prefetch,
};

/// One worker, as a loader sees it.
struct WorkerStats {
  std::string address;
  WorkerState state = WorkerState::connecting;
  /// Why it is not ready.
  std::string reason;
  /// Those of its rails, such as "rdma+tcp".
  std::string transport;
  std::uint32_t threads = 0;
  std::uint64_t batches = 0;
  std::uint64_t bytes = 0;
  /// The part of `bytes` that was read in place.
  std::uint64_t bytes_lent = 0;
  /// Over the last few seconds.
  double batches_per_second = 0;
  /// For a recent batch: in the worker's callback, and on the way here.
  std::chrono::nanoseconds make_time{};
  std::chrono::nanoseconds transfer_time{};
  /// How often it has died, frozen or been cut off.
  std::uint64_t losses = 0;
};

/// A snapshot of a loader.
struct LoaderStats {
  /// Consumed by the trainer.
  std::uint64_t batches = 0;
  std::uint64_t bytes = 0;
  std::uint64_t skipped = 0;
  /// Requests that repeated an earlier one, and copies that came too late.
  std::uint64_t asked_again = 0;
  std::uint64_t late_copies = 0;
  /// Exceptions in worker code, and the words of the latest.
  std::uint64_t failures = 0;
  std::string last_failure;
  /// All the time that the trainer has waited for batches, and its share of the last few seconds.
  std::chrono::nanoseconds stall_time{};
  double stall_fraction = 0;
  Bottleneck bottleneck = Bottleneck::trainer;
  /// Batches that the trainer can have at once, and the most that there may be.
  std::size_t queue_depth = 0;
  std::size_t prefetch = 0;
  /// The memory of batches that are prefetched or held, and its cap.
  std::size_t memory_used = 0;
  std::size_t memory_cap = 0;
  std::vector<WorkerStats> workers;
};

/// The enumerator's name, in static storage.
[[nodiscard]] constexpr std::string_view name_of(Bottleneck bottleneck) {
  return std::array{"trainer", "workers", "network", "prefetch"}.at(static_cast<std::size_t>(bottleneck));
}

[[nodiscard]] constexpr std::string_view name_of(WorkerState state) {
  return std::array{"connecting", "ready", "refused"}.at(static_cast<std::size_t>(state));
}

/// The stats in Prometheus's text format.
[[nodiscard]] inline std::string to_prometheus(const LoaderStats& stats) {
  std::string text;
  std::string metric;
  const auto declare = [&](std::string_view name, std::string_view help) {
    metric = "headrace_feed_" + std::string{name};
    text += "# HELP " + metric + " " + std::string{help} + "\n# TYPE " + metric +
            (name.ends_with("_total") ? " counter\n" : " gauge\n");
  };
  const auto sample = [&](auto value, std::string_view label = {}, std::string_view label_value = {}) {
    text += metric;
    if (!label.empty()) {
      text += "{" + std::string{label} + "=\"";
      for (const char letter : detail::printable(label_value)) {
        if (letter == '"' || letter == '\\') text += '\\';
        text += letter;
      }
      text += "\"}";
    }
    // Unlike `to_string`, this ignores the locale.
    std::array<char, 32> digits{};
    text += " " + std::string{digits.data(), std::to_chars(digits.data(), &digits.back(), value).ptr} + "\n";
  };
  const auto single = [&](std::string_view name, std::string_view help, auto value) {
    declare(name, help);
    sample(value);
  };
  const auto per_worker = [&](std::string_view name, std::string_view help, auto value_of) {
    declare(name, help);
    for (const WorkerStats& worker : stats.workers) sample(value_of(worker), "worker", worker.address);
  };
  const auto seconds = [](std::chrono::nanoseconds time) {
    return std::chrono::duration<double>{time}.count();
  };

  single("batches_total", "Batches consumed.", stats.batches);
  single("bytes_total", "Bytes consumed.", stats.bytes);
  single("skipped_total", "Batches left out after an error.", stats.skipped);
  single("asked_again_total", "Requests that repeated an earlier one.", stats.asked_again);
  single("late_copies_total", "Copies that came too late.", stats.late_copies);
  single("failures_total", "Exceptions in worker code.", stats.failures);
  single("stall_seconds_total", "Time that the trainer waited.", seconds(stats.stall_time));
  single("stall_ratio", "The share of recent time that the trainer waited.", stats.stall_fraction);
  single("queue_depth", "Batches that are ready.", stats.queue_depth);
  single("prefetch", "The most batches that are asked for ahead.", stats.prefetch);
  single("memory_used_bytes", "Memory of batches prefetched or held.", stats.memory_used);
  single("memory_cap_bytes", "The cap on that memory.", stats.memory_cap);
  declare("bottleneck", "1 for what holds the trainer back.");
  for (const Bottleneck cause :
       {Bottleneck::trainer, Bottleneck::workers, Bottleneck::network, Bottleneck::prefetch})
    sample(cause == stats.bottleneck ? 1 : 0, "cause", name_of(cause));
  using Worker = const WorkerStats&;
  per_worker("worker_up", "1 if the worker is ready.",
             [](Worker at) { return at.state == WorkerState::ready ? 1 : 0; });
  per_worker("worker_threads", "Threads that make batches.", [](Worker at) { return at.threads; });
  per_worker("worker_batches_total", "Batches delivered.", [](Worker at) { return at.batches; });
  per_worker("worker_bytes_total", "Bytes delivered.", [](Worker at) { return at.bytes; });
  per_worker("worker_losses_total", "Times that it was lost.", [](Worker at) { return at.losses; });
  per_worker("worker_batches_per_second", "The recent rate.",
             [](Worker at) { return at.batches_per_second; });
  per_worker("worker_make_seconds", "Time to make a batch.",
             [&](Worker at) { return seconds(at.make_time); });
  per_worker("worker_transfer_seconds", "Time to move a batch.",
             [&](Worker at) { return seconds(at.transfer_time); });
  return text;
}

}  // namespace headrace::feed
