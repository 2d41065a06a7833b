#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>

#include "headrace/feed/loader/worker_table.hpp"

namespace headrace::detail::feed {

/// The figures of a loader that are about the last few seconds. Older time fades.
class Gauges {
 public:
  /// `passed` has gone by, and `stalled` is the trainer's total. `awaited` is what it would have been waiting
  /// for.
  void advance(Duration passed, Duration stalled, headrace::feed::Bottleneck awaited,
               WorkerTable::Suppliers& suppliers) {
    const double fade = std::exp(-seconds(passed) / memory);
    const double stall = std::min(seconds(passed), seconds(std::max(stalled, stalled_) - stalled_));
    stalled_ = std::max(stalled, stalled_);
    time_ = time_ * fade + seconds(passed);
    for (double& share : stalls_) share *= fade;
    stalls_.at(static_cast<std::size_t>(awaited)) += stall;
    for (auto& [address, supplier] : suppliers) supplier.recent_batches *= fade;
  }

  [[nodiscard]] double rate(const RemoteWorker& supplier) const noexcept {
    return time_ > 0 ? supplier.recent_batches / time_ : 0;
  }

  void add_to(headrace::feed::LoaderStats& stats) const noexcept {
    using headrace::feed::Bottleneck;
    const auto [trainer, workers, network, prefetch] = stalls_;
    const double others = workers + network + prefetch;
    stats.stall_fraction = time_ > 0 ? (trainer + others) / time_ : 0;
    const auto worst = std::max_element(stalls_.begin() + 1, stalls_.end()) - stalls_.begin();
    stats.bottleneck =
        others < 0.05 * time_ || time_ == 0 ? Bottleneck::trainer : static_cast<Bottleneck>(worst);
  }

 private:
  static constexpr double memory = 3;

  static double seconds(Duration time) noexcept { return std::chrono::duration<double>{time}.count(); }

  double time_ = 0;
  /// By `Bottleneck`.
  std::array<double, 4> stalls_{};
  Duration stalled_{};
};

}  // namespace headrace::detail::feed
