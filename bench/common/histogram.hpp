// Percentiles of any number of samples, in fixed memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

namespace bench {

/// Exact below 2048, and within 0.1% above.
class Histogram {
 public:
  void clear() { std::ranges::fill(counts_, 0); }

  void add(std::uint64_t value) {
    const auto shift = static_cast<unsigned>(std::bit_width(value >> (precision + 1)));
    ++counts_[(std::size_t{shift} << precision) + (value >> shift)];
  }

  /// The least value that `share` of the samples do not exceed.
  std::uint64_t percentile(double share) const {
    const auto total = static_cast<double>(std::reduce(counts_.begin(), counts_.end()));
    const auto rank = static_cast<std::uint64_t>(std::ceil(share * total));
    std::size_t bucket = 0;
    for (std::uint64_t seen = counts_[0]; seen < rank;) seen += counts_[++bucket];
    const std::size_t shift = std::max<std::size_t>(bucket >> precision, 1) - 1;
    return (bucket - (shift << precision)) << shift;
  }

 private:
  static constexpr unsigned precision = 10;

  std::vector<std::uint64_t> counts_ = std::vector<std::uint64_t>(std::size_t{65 - precision} << precision);
};

}  // namespace bench
