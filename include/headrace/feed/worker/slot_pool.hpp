#pragma once

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/size.hpp"
#include "headrace/memory/block.hpp"

namespace headrace::detail::feed {

/// Holds a worker's memory, within a cap. Each batch gets a slot, which is an allocation of its own and is
/// reused. They are not cut from one buffer, because memory that a trainer may still be reading can only be
/// given up, never reused. Any thread may use it.
class SlotPool {
 public:
  SlotPool(std::size_t capacity, bool shareable) noexcept : capacity_{capacity}, shareable_{shareable} {}

  [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }

  /// Gives a slot of at least `min_size` bytes, or none if there is no room for now. A new slot has
  /// `preferred_size` if that fits. Throws when the system has no memory.
  BlockRef acquire(std::size_t min_size, std::size_t preferred_size) {
    const std::lock_guard lock{mutex_};
    // The latest is the likeliest to be in cache, and to be mapped by its trainer.
    const auto fits = std::find_if(free_.rbegin(), free_.rend(), [&](const BlockRef& slot) {
      return size_of(slot) >= min_size && size_of(slot) / 4 <= preferred_size;
    });
    if (fits != free_.rend()) {
      BlockRef slot = std::move(*fits);
      free_.erase(std::next(fits).base());
      in_use_ += size_of(slot);
      return slot;
    }
    if (min_size > capacity_ - in_use_) return {};
    // None of them suits the batches that are made now.
    free_.clear();
    const std::size_t size =
        std::min(round_up(std::max(min_size, preferred_size), 4 * kib), capacity_ - in_use_);
    BlockRef slot = whole_block(Region::allocate(size, Memory::host, shareable_));
    in_use_ += size;
    return slot;
  }

  /// Unless the slot is `reusable`, its memory is left to whoever still maps it.
  void release(BlockRef slot, bool reusable) {
    const std::lock_guard lock{mutex_};
    HEADRACE_ASSERT(size_of(slot) <= in_use_, "only a slot that is in use is released");
    in_use_ -= size_of(slot);
    if (reusable) free_.push_back(std::move(slot));
  }

  static std::size_t size_of(const BlockRef& slot) noexcept { return slot.get()->bytes.size(); }

 private:
  const std::size_t capacity_;
  const bool shareable_;
  std::mutex mutex_;
  std::size_t in_use_ = 0;
  std::vector<BlockRef> free_;
};

}  // namespace headrace::detail::feed
