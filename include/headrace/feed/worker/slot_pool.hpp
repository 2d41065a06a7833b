#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/limits.hpp"
#include "headrace/core/size.hpp"
#include "headrace/feed/plan/recent_sizes.hpp"
#include "headrace/feed/worker/job.hpp"
#include "headrace/memory/block.hpp"

namespace headrace::detail::feed {

/// Holds a worker's memory, within a cap. Each batch gets a slot, which is an allocation of its own and is
/// reused. They are not cut from one buffer, because memory that a trainer may still be reading can only be
/// given up, never reused. Slots have the size of the usual batch, and those that lie unused are freed. Any
/// thread may use it.
class SlotPool {
 public:
  SlotPool(std::size_t capacity, bool shareable) noexcept
      : capacity_{capacity}, shareable_{shareable}, usable_{capacity} {}

  [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }
  /// This is less than the capacity while the system refuses more.
  [[nodiscard]] std::size_t usable() const noexcept { return usable_; }

  /// A batch has been made, in this much slot memory.
  void on_made(std::size_t needed) {
    const std::lock_guard lock{mutex_};
    sizes_.add(needed);
  }

  struct FirstSlot {
    /// This is empty if there is no room for now.
    BlockRef slot;
    /// The job needs this much to start.
    std::size_t least = 0;
  };

  /// Finds the slot that a job starts with, on a worker with this many threads. Throws only when the system
  /// has not a page left.
  FirstSlot acquire_first(const Job& job, std::size_t threads) {
    const std::lock_guard lock{mutex_};
    const std::size_t least = std::max(usual_slot(), job.min_slot);
    const std::size_t preferred = !sizes_.empty() ? least + least / 4 : job.borrows ? guess(threads) : least;
    BlockRef slot = acquire(least, std::max(least, preferred));
    // The batch may be smaller than expected. If it is not, it fails with the cause, and the worker goes on.
    if (!slot && in_use_ == 0) slot = allocate(smallest_slot());
    return {std::move(slot), least};
  }

  /// Gives a batch that has `held` bytes of slots another of at least `min_size`, or none if there is no room
  /// for now. Throws when the system has no memory, and no other batch has any to give back.
  BlockRef acquire_more(std::size_t min_size, std::size_t preferred_size, std::size_t held) {
    const std::lock_guard lock{mutex_};
    BlockRef slot = acquire(min_size, preferred_size);
    if (!slot && in_use_ == held && min_size <= capacity_ - in_use_) slot = allocate(min_size);
    return slot;
  }

  /// Unless the slot is `reusable`, its memory is left to whoever still maps it.
  void release(BlockRef slot, bool reusable) {
    const std::lock_guard lock{mutex_};
    HEADRACE_ASSERT(size_of(slot) <= in_use_, "only a slot that is in use is released");
    in_use_ -= size_of(slot);
    if (!reusable || is_oversized(slot, usual_slot() + usual_slot() / 4)) return;
    free_bytes_ += size_of(slot);
    free_.push_back({std::move(slot), acquisitions_});
  }

  static std::size_t size_of(const BlockRef& slot) noexcept { return slot.get()->bytes.size(); }

 private:
  struct FreeSlot {
    BlockRef slot;
    /// There had been this many acquisitions when it was released.
    std::uint64_t since = 0;
  };

  static bool is_oversized(const BlockRef& slot, std::size_t preferred_size) noexcept {
    return size_of(slot) / 4 > preferred_size;
  }

  [[nodiscard]] std::size_t smallest_slot() const noexcept { return std::min(4 * kib, capacity_); }
  [[nodiscard]] std::size_t usual_slot() const noexcept { return std::max(sizes_.usual(), smallest_slot()); }

  /// Only a batch in one slot can be lent, and pages that are not touched cost nothing but addresses.
  [[nodiscard]] std::size_t guess(std::size_t threads) const noexcept {
    const std::size_t room = std::min(capacity_, resource_limit(RLIMIT_AS) / 16);
    return std::min({room / std::max<std::size_t>(2 * threads, 8), 256 * mib, file_size_limit() / 2});
  }

  /// Gives none if the cap or the system has no room.
  BlockRef acquire(std::size_t min_size, std::size_t preferred_size) {
    BlockRef slot = reuse(min_size, preferred_size);
    if (!slot && min_size <= capacity_ - in_use_) slot = try_allocate(std::max(min_size, preferred_size));
    if (!slot && min_size <= capacity_ - in_use_) {
      while (!free_.empty()) free_oldest();
      slot = try_allocate(min_size);
      if (!slot) usable_ = in_use_;
    }
    if (!slot) return slot;
    ++acquisitions_;
    while (!free_.empty() && acquisitions_ - free_.front().since > RecentSizes::length + free_.size())
      free_oldest();
    return slot;
  }

  BlockRef reuse(std::size_t min_size, std::size_t preferred_size) {
    // The latest is the likeliest to be in cache, and to be mapped by its trainer.
    const auto fits = std::find_if(free_.rbegin(), free_.rend(), [&](const FreeSlot& each) {
      return size_of(each.slot) >= min_size && !is_oversized(each.slot, preferred_size);
    });
    if (fits == free_.rend()) return {};
    BlockRef slot = std::move(fits->slot);
    free_.erase(std::next(fits).base());
    free_bytes_ -= size_of(slot);
    in_use_ += size_of(slot);
    return slot;
  }

  void free_oldest() noexcept {
    free_bytes_ -= size_of(free_.front().slot);
    free_.pop_front();
  }

  BlockRef allocate(std::size_t wanted) {
    const std::size_t size = std::min(round_up(wanted, 4 * kib), capacity_ - in_use_);
    while (size > capacity_ - in_use_ - free_bytes_) free_oldest();
    BlockRef slot = whole_block(Region::allocate(size, Memory::host, shareable_));
    in_use_ += size;
    return slot;
  }

  BlockRef try_allocate(std::size_t wanted) {
    try {
      const Mapping headroom = Mapping::headroom();
      BlockRef slot = allocate(wanted);
      if (in_use_ > usable_) usable_ = capacity_;
      return slot;
    } catch (const Error&) {
      return {};
    }
  }

  const std::size_t capacity_;
  const bool shareable_;
  std::atomic<std::size_t> usable_;
  std::mutex mutex_;
  RecentSizes sizes_;
  std::size_t in_use_ = 0;
  /// The oldest comes first.
  std::deque<FreeSlot> free_;
  std::size_t free_bytes_ = 0;
  std::uint64_t acquisitions_ = 0;
};

}  // namespace headrace::detail::feed
