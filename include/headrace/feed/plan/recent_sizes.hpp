#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <deque>
#include <functional>

namespace headrace::detail::feed {

/// Remembers the sizes of the latest batches, and tells the usual ones from outliers. An outlier is more than
/// twice the third largest, so a size that keeps coming is usual however large it is.
class RecentSizes {
 public:
  static constexpr std::size_t length = 128;

  [[nodiscard]] bool empty() const noexcept { return sizes_.empty(); }
  /// Gives the largest size that is no outlier, or 0 if there are none.
  [[nodiscard]] std::size_t usual() const noexcept { return usual_; }

  void add(std::size_t size) {
    sizes_.push_back(size);
    if (sizes_.size() > length) sizes_.pop_front();
    std::array<std::size_t, 3> largest{};
    const auto end = std::ranges::partial_sort_copy(sizes_, largest, std::greater{}).out;
    const std::size_t bound = 2 * *std::prev(end);
    usual_ = *std::find_if(largest.begin(), end, [&](std::size_t each) { return each <= bound; });
  }

  /// Gives the most that `count` batches in a row have taken, with outliers cut to the usual size. A run that
  /// is longer than the record goes on at the record's mean.
  [[nodiscard]] std::size_t largest_run(std::size_t count) const noexcept {
    std::size_t sum = 0;
    std::size_t most = 0;
    for (std::size_t index = 0; index < sizes_.size(); ++index) {
      sum += std::min(sizes_[index], usual_);
      if (index >= count) sum -= std::min(sizes_[index - count], usual_);
      most = std::max(most, sum);
    }
    return empty() || count <= sizes_.size() ? most : most * count / sizes_.size();
  }

 private:
  std::deque<std::size_t> sizes_;
  std::size_t usual_ = 0;
};

}  // namespace headrace::detail::feed
