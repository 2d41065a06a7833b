#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "headrace/core/time.hpp"
#include "headrace/feed/types/stats.hpp"

namespace headrace::detail::feed {

/// Counts durations in eight buckets for each power of two. It covers about the last thousand samples, since
/// older ones decay.
class Histogram {
 public:
  void add(Duration sample) noexcept {
    if (total_ >= horizon) {
      for (double& weight : weights_) weight /= 2;
      total_ /= 2;
    }
    ++weights_[bucket_of(static_cast<std::uint64_t>(std::max(sample, Duration{}).count()))];
    ++total_;
  }

  /// Gives the duration that this share of the samples do not exceed, or zero if there are none.
  [[nodiscard]] Duration quantile(double share) const noexcept {
    double below = 0;
    for (std::size_t bucket = 0; bucket < weights_.size(); ++bucket) {
      below += weights_[bucket];
      if (below >= share * total_) return middle_of(bucket);
    }
    return {};
  }

  [[nodiscard]] headrace::feed::Percentiles percentiles() const noexcept {
    return {.p50 = quantile(0.5), .p90 = quantile(0.9), .p99 = quantile(0.99)};
  }

 private:
  static constexpr double horizon = 1024;

  /// A bucket is named by a number's four leading bits, and by how far those are shifted.
  static std::size_t bucket_of(std::uint64_t nanoseconds) noexcept {
    const auto shift = static_cast<std::size_t>(std::bit_width(nanoseconds >> 4));
    return 8 * shift + (nanoseconds >> shift);
  }

  static Duration middle_of(std::size_t bucket) noexcept {
    const std::size_t shift = std::max<std::size_t>(bucket / 8, 1) - 1;
    const std::uint64_t width = std::uint64_t{1} << shift;
    return Duration{static_cast<Duration::rep>((bucket - 8 * shift) * width + width / 2)};
  }

  std::array<double, 8 * 61> weights_{};
  double total_ = 0;
};

}  // namespace headrace::detail::feed
