#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>

#include "headrace/core/time.hpp"
#include "headrace/feed/types/stats.hpp"

namespace headrace::detail::feed {

/// Keeps a loader's figures for the last few seconds. Older time decays exponentially.
class StallMeter {
 public:
  /// Gives the factor by which a recent count decays in this time.
  static double decay(Duration elapsed) noexcept { return std::exp(-seconds(elapsed) / time_constant); }

  /// `total_stall` is all the time that the trainer has ever waited. What is new in it is put down to
  /// `cause`.
  void advance(Duration elapsed, Duration total_stall, headrace::feed::Bottleneck cause) {
    const double factor = decay(elapsed);
    const Duration new_stall = std::max(total_stall, total_stall_) - total_stall_;
    total_stall_ += new_stall;
    time_ = time_ * factor + seconds(elapsed);
    for (double& stall : stalls_) stall *= factor;
    stalls_.at(static_cast<std::size_t>(cause)) += seconds(std::min(elapsed, new_stall));
  }

  /// Turns a count that has decayed in step with this meter into a rate per second.
  [[nodiscard]] double rate(double recent_count) const noexcept {
    return time_ > 0 ? recent_count / time_ : 0;
  }

  void add_to(headrace::feed::LoaderStats& stats) const noexcept {
    using headrace::feed::Bottleneck;
    const auto [trainer, workers, network, prefetch, batch] = stalls_;
    const double others = workers + network + prefetch + batch;
    stats.stall_fraction = time_ > 0 ? (trainer + others) / time_ : 0;
    const auto worst = std::max_element(stalls_.begin() + 1, stalls_.end()) - stalls_.begin();
    stats.bottleneck =
        others < 0.05 * time_ || time_ == 0 ? Bottleneck::trainer : static_cast<Bottleneck>(worst);
  }

 private:
  // The constant, the time and the stalls are in seconds.
  static constexpr double time_constant = 3;

  static double seconds(Duration time) noexcept { return std::chrono::duration<double>{time}.count(); }

  double time_ = 0;
  /// It is indexed by `Bottleneck`.
  std::array<double, 5> stalls_{};
  Duration total_stall_{};
};

}  // namespace headrace::detail::feed
