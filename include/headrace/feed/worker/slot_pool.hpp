#pragma once

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <utility>
#include <vector>

#include "headrace/core/size.hpp"
#include "headrace/memory/block.hpp"

namespace headrace::detail::feed {

/// A worker's memory: one allocation for each batch, reused, and within a cap. It is not one pool, because
/// memory that a trainer may still be reading can only be given up, never reused. Any thread.
class SlotPool {
 public:
  SlotPool(std::size_t cap, bool shareable) noexcept : cap_{cap}, shareable_{shareable} {}

  [[nodiscard]] std::size_t cap() const noexcept { return cap_; }

  /// A slot of at least `least` bytes; a new one has `wanted`, if there is room. Empty when there is none for
  /// now. Throws when the system has no memory.
  BlockRef take(std::size_t least, std::size_t wanted) {
    const std::lock_guard lock{mutex_};
    // The latest is the likeliest to be in cache, and to be mapped by its trainer.
    const auto fits = std::find_if(free_.rbegin(), free_.rend(), [&](const BlockRef& slot) {
      return size_of(slot) >= least && size_of(slot) / 4 <= wanted;
    });
    if (fits != free_.rend()) {
      BlockRef slot = std::move(*fits);
      free_.erase(std::next(fits).base());
      taken_ += size_of(slot);
      return slot;
    }
    if (least > cap_ - taken_) return {};
    // None of them suits the batches that are made now.
    free_.clear();
    const std::size_t size = std::min(round_up(std::max(least, wanted), 4 * kib), cap_ - taken_);
    BlockRef slot = whole_block(Region::allocate(size, Memory::host, shareable_));
    taken_ += size;
    return slot;
  }

  /// Without `reusable`, its memory is left to whoever still maps it.
  void give_back(BlockRef slot, bool reusable) {
    const std::lock_guard lock{mutex_};
    taken_ -= size_of(slot);
    if (reusable) free_.push_back(std::move(slot));
  }

  static std::size_t size_of(const BlockRef& slot) noexcept { return slot.get()->bytes.size(); }

 private:
  const std::size_t cap_;
  const bool shareable_;
  std::mutex mutex_;
  std::size_t taken_ = 0;
  std::vector<BlockRef> free_;
};

}  // namespace headrace::detail::feed
