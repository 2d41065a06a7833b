#pragma once

#include <array>
#include <charconv>
#include <chrono>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/text.hpp"
#include "headrace/feed/types/stats.hpp"

namespace headrace::feed {

/// Formats the stats in Prometheus's text format.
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
  // Workers behind a load balancer share an address, and Prometheus refuses a series that is repeated.
  std::vector<std::string> labels;
  labels.reserve(stats.workers.size());
  std::map<std::string_view, std::size_t> uses;
  for (const WorkerStats& worker : stats.workers) {
    const std::size_t use = ++uses[worker.address];
    labels.push_back(use == 1 ? worker.address : worker.address + "#" + std::to_string(use));
  }
  const auto per_worker = [&](std::string_view name, std::string_view help, auto value_of) {
    declare(name, help);
    for (std::size_t at = 0; at < labels.size(); ++at)
      sample(value_of(stats.workers[at]), "worker", labels[at]);
  };
  const auto seconds = [](std::chrono::nanoseconds time) {
    return std::chrono::duration<double>{time}.count();
  };
  const auto percentiles = [&](std::string_view name, std::string_view help, const Percentiles& times) {
    declare(name, help);
    sample(seconds(times.p50), "percentile", "50");
    sample(seconds(times.p90), "percentile", "90");
    sample(seconds(times.p99), "percentile", "99");
  };

  single("batches_total", "Batches consumed.", stats.batches);
  single("bytes_total", "Bytes consumed.", stats.bytes);
  single("skipped_total", "Batches left out after an error.", stats.skipped);
  single("asked_again_total", "Requests that repeated an earlier one.", stats.asked_again);
  single("late_copies_total", "Copies that came too late.", stats.late_copies);
  single("failures_total", "Batches that threw, hung or killed their workers.", stats.failures);
  single("stall_seconds_total", "Time that the trainer waited.", seconds(stats.stall_time));
  single("stall_ratio", "The share of recent time that the trainer waited.", stats.stall_fraction);
  percentiles("wait_seconds", "The trainer's wait for a recent batch.", stats.wait_time);
  percentiles("make_seconds", "Time to make a recent batch.", stats.make_time);
  single("awaited_age_seconds", "The age of the batch that the trainer waits for, or 0.",
         stats.awaited ? seconds(stats.awaited->age) : 0.0);
  single("queue_depth", "Batches that are ready.", stats.queue_depth);
  single("prefetch", "The most batches that are asked for ahead.", stats.prefetch);
  single("memory_used_bytes", "Memory of batches prefetched or held.", stats.memory_used);
  single("memory_cap_bytes", "The cap on that memory.", stats.memory_cap);
  declare("bottleneck", "1 for what holds the trainer back.");
  for (const Bottleneck cause : {Bottleneck::trainer, Bottleneck::workers, Bottleneck::network,
                                 Bottleneck::prefetch, Bottleneck::batch})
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
  per_worker("worker_busy_seconds", "Time that its oldest running batch has taken.",
             [&](Worker at) { return seconds(at.busy_time); });
  per_worker("worker_hung", "1 if a thread is stuck on a batch that is no longer needed.",
             [](Worker at) { return at.hung ? 1 : 0; });
  return text;
}

}  // namespace headrace::feed
