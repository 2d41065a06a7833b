#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "headrace/core/size.hpp"
#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {

/// Chooses how far ahead of the trainer a loader works, unless its options say. The depth starts at what
/// keeps every thread busy. It doubles when batches pile up behind a slow one, and halves when that has
/// stopped.
class PrefetchDepth {
 public:
  explicit PrefetchDepth(const headrace::feed::LoaderOptions& options) noexcept
      : fixed_{options.prefetch}, max_bytes_{options.memory.cuda_device() ? 256 * mib : 1024 * mib} {}

  /// This many steps may be in the window or in the trainer's queue.
  [[nodiscard]] std::size_t depth() const noexcept { return std::clamp(deepened_, base_, most_); }
  /// No more than this many of them are pending. Further ones would only queue, perhaps behind a slow batch.
  [[nodiscard]] std::size_t base() const noexcept { return base_; }

  /// The pool holds `pool_batches` of the largest batches.
  void update(std::size_t threads, std::size_t pool_batches) noexcept {
    if (fixed_ != 0) {
      base_ = fixed_;
      most_ = fixed_;
      return;
    }
    const std::size_t enough = std::max(std::min<std::size_t>(2 * threads, 32), threads + 3);
    // A batch that has no room here waits in its worker's memory, which other trainers need.
    base_ = std::min({enough, threads + pool_batches, max_prefetch});
    const std::size_t affordable =
        std::min(max_bytes_ / std::max<std::size_t>(largest_, 1), pool_batches / 2);
    most_ = std::clamp(std::min(affordable, max_factor * base_), base_, max_prefetch);
  }

  void deepen() noexcept {
    if (depth() == most_) return;
    deepened_ = 2 * depth();
    start_period();
  }

  /// `overtaken_by` other batches were made while this one was.
  void on_made(std::size_t size, std::uint64_t overtaken_by) noexcept {
    largest_ = std::max(size, largest_ - largest_ / 64);
    needed_ = std::max<std::size_t>(needed_, overtaken_by);
    ++made_in_period_;
    if (made_in_period_ < std::max<std::size_t>(2 * depth(), 256)) return;
    // A batch that queues is overtaken by up to `base_` others, which is no reason for more.
    const std::size_t enough = needed_ > base_ ? needed_ + base_ : 0;
    deepened_ = std::min(deepened_, std::max(enough, depth() / 2));
    start_period();
  }

 private:
  static constexpr std::size_t max_factor = 16;

  void start_period() noexcept {
    made_in_period_ = 0;
    needed_ = 0;
  }

  /// Zero lets the depth be chosen.
  const std::size_t fixed_;
  /// The depth grows only while its batches fit in this.
  const std::size_t max_bytes_;
  std::size_t base_ = 0;
  std::size_t most_ = 0;
  std::size_t deepened_ = 0;
  /// This is the size of the largest recent batch.
  std::size_t largest_ = 0;
  std::size_t made_in_period_ = 0;
  /// This depth would have covered the period's slowest batch.
  std::size_t needed_ = 0;
};

}  // namespace headrace::detail::feed
