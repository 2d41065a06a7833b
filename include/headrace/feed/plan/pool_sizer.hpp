#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>

#include "headrace/core/size.hpp"
#include "headrace/feed/plan/recent_sizes.hpp"

namespace headrace::detail::feed {

/// Chooses the size of a loader's pool, which is to hold the prefetch and a few more of the usual batches. A
/// batch that does not fit is a miss, and gets memory of its own. Replacing the pool is dear, so it grows
/// only after several misses, and shrinks only when it has been far too large for a whole period.
class PoolSizer {
 public:
  [[nodiscard]] const RecentSizes& sizes() const noexcept { return sizes_; }

  /// This many batches may be prefetched or held, whatever their sizes.
  [[nodiscard]] std::size_t max_batches() const noexcept { return with_margin(deepest_ + held_batches); }

  void on_placed(std::size_t size, bool missed) {
    sizes_.add(size);
    ++placed_;
    if (missed) ++misses_;
  }

  /// Comes before each attempt to place a batch. Gives a new size for the pool, if one is due.
  std::optional<std::size_t> review(std::size_t capacity, std::size_t next_size, std::size_t prefetch) {
    deepest_ = std::max(deepest_, prefetch);
    // One batch alone may be an outlier.
    if (sizes_.empty()) return std::nullopt;
    if (state_ == State::unsized) {
      state_ = State::sized;
      start_period(prefetch);
      return pool_for(std::min(sizes_.usual(), next_size) * (prefetch + held_batches));
    }
    const bool period_over = placed_ >= std::max(RecentSizes::length, 2 * deepest_);
    if (misses_ < misses_before_growth && !period_over) return std::nullopt;
    const std::size_t target = pool_for(sizes_.largest_run(deepest_ + held_batches));
    if (misses_ >= misses_before_growth && target > capacity) {
      start_period(prefetch);
      return std::max(target, pool_for(capacity));
    }
    misses_ = 0;
    if (!period_over) return std::nullopt;
    start_period(prefetch);
    return capacity > target + target / 2 ? std::optional{target} : std::nullopt;
  }

 private:
  enum class State : bool { unsized, sized };

  /// The trainer may always hold this many batches at once.
  static constexpr std::size_t held_batches = 4;
  static constexpr std::size_t misses_before_growth = 4;

  static std::size_t with_margin(std::size_t need) noexcept { return need + need / 4; }
  static std::size_t pool_for(std::size_t bytes) noexcept {
    return std::max(round_up(with_margin(bytes), 64 * kib), mib);
  }

  void start_period(std::size_t prefetch) noexcept {
    placed_ = 0;
    misses_ = 0;
    deepest_ = prefetch;
  }

  RecentSizes sizes_;
  State state_ = State::unsized;
  // These three cover the present period.
  std::size_t placed_ = 0;
  std::size_t misses_ = 0;
  std::size_t deepest_ = 0;
};

}  // namespace headrace::detail::feed
