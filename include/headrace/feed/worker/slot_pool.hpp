#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/limits.hpp"
#include "headrace/core/size.hpp"
#include "headrace/core/time.hpp"
#include "headrace/feed/plan/recent_sizes.hpp"
#include "headrace/feed/plan/slot_demand.hpp"
#include "headrace/feed/worker/job.hpp"
#include "headrace/memory/block.hpp"

namespace headrace::detail::feed {

/// Holds a worker's memory, within a cap. Each batch gets a slot, which is an allocation of its own and is
/// reused. They are not cut from one buffer, because memory that a trainer may still be reading can only be
/// given up, never reused. Slots have the size of the usual batch, and those that lie unused are freed. A
/// slot that trainers can write to serves only the jobs of those that asked for that. Any thread may use it.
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
    demand_.set_threads(threads);
    const std::size_t least = std::max(usual_slot(), job.min_slot);
    const std::size_t preferred = !sizes_.empty() ? least + least / 4 : job.borrows ? guess(threads) : least;
    BlockRef slot = acquire(access_for(job), least, std::max(least, preferred));
    // The batch may be smaller than expected. If it is not, it fails with the cause, and the worker goes on.
    if (!slot && in_use_ == 0) slot = allocate(access_for(job), smallest_slot());
    return {std::move(slot), least};
  }

  /// Gives a batch that has `held` bytes of slots another of at least `min_size`, or none if there is no room
  /// for now. Throws when the system has no memory, and no other batch has any to give back.
  BlockRef acquire_more(const Job& job, std::size_t min_size, std::size_t preferred_size, std::size_t held) {
    const std::lock_guard lock{mutex_};
    BlockRef slot = acquire(access_for(job), min_size, preferred_size);
    if (!slot && in_use_ == held && min_size <= capacity_ - in_use_)
      slot = allocate(access_for(job), min_size);
    return slot;
  }

  /// Gives a slot that has pages already, for a large batch whose own `slot` has none, or else gives none.
  /// It may wait a moment for one.
  BlockRef acquire_resident(const BlockRef& slot, std::size_t size) {
    if (slot_of(slot).access != PeerAccess::write || size < SlotDemand::min_awaited_size) return {};
    std::unique_lock lock{mutex_};
    const auto find = [&] {
      return std::find_if(free_.rbegin(), free_.rend(), [&](const FreeSlot& each) {
        const Slot& state = slot_of(each.slot);
        return state.access == PeerAccess::write && state.touched != 0 && state.bytes.size() >= size;
      });
    };
    if (slot_of(slot).touched != 0) {
      demand_.on_slot_reused();
      return {};
    }
    if (demand_.should_wait(slots_in_use_))
      released_.wait_for(lock, SlotDemand::longest_wait, [&] { return find() != free_.rend(); });
    const auto found = find();
    if (found == free_.rend()) {
      demand_.on_new_slot(slots_in_use_);
      return {};
    }
    demand_.on_slot_reused();
    return take(found);
  }

  /// Unless the slot is `reusable`, its memory is left to whoever still maps it.
  void release(BlockRef slot, bool reusable) {
    const std::lock_guard lock{mutex_};
    HEADRACE_ASSERT(size_of(slot) <= in_use_, "only a slot that is in use is released");
    in_use_ -= size_of(slot);
    --slots_in_use_;
    if (!reusable) return;
    const std::size_t preferred_size = usual_slot() + usual_slot() / 4;
    if (is_oversized(slot, preferred_size) && !trim(slot, preferred_size)) return;
    free_bytes_ += size_of(slot);
    // The last is the first to be reused, and should be one that has pages.
    const bool is_new = slot_of(slot).access == PeerAccess::write && slot_of(slot).touched == 0;
    free_.insert(is_new ? free_.begin() : free_.end(), {std::move(slot), acquisitions_});
    released_.notify_one();
  }

  /// Frees the writable slots that have lain unused for a while. Their workers often wait between epochs, in
  /// processes that serve one trainer. The latest is spared, or a slow trainer would get a new one every
  /// step.
  void free_idle(Instant now) {
    // The pages are freed after the lock is released.
    std::vector<BlockRef> idle;
    const std::lock_guard lock{mutex_};
    for (FreeSlot& each : free_) {
      each.seen_free = std::min(each.seen_free, now);
      const bool spared = slot_of(each.slot).access == PeerAccess::read || &each == &free_.back();
      if (spared || now - each.seen_free < max_idle) continue;
      free_bytes_ -= size_of(each.slot);
      idle.push_back(std::move(each.slot));
    }
    if (!idle.empty()) std::erase_if(free_, [](const FreeSlot& each) { return !each.slot; });
  }

  /// The slot's holder is about to fill this part of it. Pages that are new cost less in one call than in a
  /// fault each.
  static void prepare(const BlockRef& slot, Bytes part) noexcept {
    Slot& state = slot_of(slot);
    const auto end = static_cast<std::size_t>(part.data() + part.size() - state.bytes.data());
    if (end <= state.touched) return;
    const Bytes fresh = state.bytes.subspan(state.touched, end - state.touched);
    state.touched = end;
    if (state.access == PeerAccess::write && fresh.size() >= 16 * kib) populate(fresh);
  }

  static std::size_t size_of(const BlockRef& slot) noexcept { return slot.get()->bytes.size(); }

 private:
  static constexpr Duration max_idle = std::chrono::seconds{1};

  struct Slot : Block {
    std::unique_ptr<Region> owned;
    /// It was made for the jobs of trainers that want this.
    PeerAccess access = PeerAccess::read;
    /// No batch has reached further than this.
    std::size_t touched = 0;
  };

  struct FreeSlot {
    BlockRef slot;
    /// There had been this many acquisitions when it was released.
    std::uint64_t since = 0;
    Instant seen_free = never;
  };

  static Slot& slot_of(const BlockRef& slot) noexcept { return static_cast<Slot&>(*slot.get()); }
  static PeerAccess access_for(const Job& job) noexcept {
    return job.writes ? PeerAccess::write : PeerAccess::read;
  }

  static bool is_oversized(const BlockRef& slot, std::size_t preferred_size) noexcept {
    return size_of(slot) / 4 > preferred_size;
  }

  /// Cuts a slot that was a `guess` down to size, so that its pages are not faulted in for one batch alone.
  /// The rest goes on taking addresses, so this gives false where those are limited.
  static bool trim(const BlockRef& slot, std::size_t size) noexcept {
    Slot& state = slot_of(slot);
    if (state.access == PeerAccess::read || state.touched > size || resource_limit(RLIMIT_AS) != no_limit)
      return false;
    state.bytes = state.bytes.first(round_up(size, 4 * kib));
    return true;
  }

  [[nodiscard]] std::size_t smallest_slot() const noexcept { return std::min(4 * kib, capacity_); }
  [[nodiscard]] std::size_t usual_slot() const noexcept { return std::max(sizes_.usual(), smallest_slot()); }

  /// Only a batch in one slot can be lent, and pages that are not touched cost nothing but addresses.
  [[nodiscard]] std::size_t guess(std::size_t threads) const noexcept {
    const std::size_t room = std::min(capacity_, resource_limit(RLIMIT_AS) / 16);
    return std::min({room / std::max<std::size_t>(2 * threads, 8), 256 * mib, file_size_limit() / 2});
  }

  /// Gives none if the cap or the system has no room.
  BlockRef acquire(PeerAccess access, std::size_t min_size, std::size_t preferred_size) {
    // A smaller slot would have no memfd, and so could not be lent.
    if (access == PeerAccess::write) preferred_size = std::max(preferred_size, Region::min_shared_size);
    BlockRef slot = reuse(access, min_size, preferred_size);
    if (!slot && min_size <= capacity_ - in_use_)
      slot = try_allocate(access, std::max(min_size, preferred_size));
    if (!slot && min_size <= capacity_ - in_use_) {
      while (!free_.empty()) free_oldest();
      slot = try_allocate(access, min_size);
      if (!slot) usable_ = in_use_;
    }
    if (!slot) return slot;
    ++acquisitions_;
    while (!free_.empty() && acquisitions_ - free_.front().since > RecentSizes::length + free_.size())
      free_oldest();
    return slot;
  }

  BlockRef reuse(PeerAccess access, std::size_t min_size, std::size_t preferred_size) {
    // The latest is the likeliest to be in cache, and to be mapped by its trainer.
    const auto fits = std::find_if(free_.rbegin(), free_.rend(), [&](const FreeSlot& each) {
      return slot_of(each.slot).access == access && size_of(each.slot) >= min_size &&
             !is_oversized(each.slot, preferred_size);
    });
    return fits != free_.rend() ? take(fits) : BlockRef{};
  }

  BlockRef take(const std::deque<FreeSlot>::reverse_iterator& free) {
    BlockRef slot = std::move(free->slot);
    free_.erase(std::next(free).base());
    free_bytes_ -= size_of(slot);
    in_use_ += size_of(slot);
    ++slots_in_use_;
    return slot;
  }

  void free_oldest() noexcept {
    free_bytes_ -= size_of(free_.front().slot);
    free_.pop_front();
  }

  BlockRef allocate(PeerAccess access, std::size_t wanted) {
    const std::size_t size = std::min(round_up(wanted, 4 * kib), capacity_ - in_use_);
    while (size > capacity_ - in_use_ - free_bytes_) free_oldest();
    auto slot = std::make_unique<Slot>();
    slot->owned = Region::allocate(size, Memory::host, shareable_, access);
    slot->access = access;
    slot->region = slot->owned.get();
    slot->bytes = slot->region->bytes();
    slot->dispose = [](Block& self) noexcept { delete &static_cast<Slot&>(self); };
    in_use_ += size;
    ++slots_in_use_;
    return BlockRef{slot.release()};
  }

  BlockRef try_allocate(PeerAccess access, std::size_t wanted) {
    try {
      const Mapping headroom = Mapping::headroom();
      BlockRef slot = allocate(access, wanted);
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
  std::condition_variable released_;
  std::size_t in_use_ = 0;
  std::size_t slots_in_use_ = 0;
  SlotDemand demand_;
  /// The oldest comes first.
  std::deque<FreeSlot> free_;
  std::size_t free_bytes_ = 0;
  std::uint64_t acquisitions_ = 0;
};

}  // namespace headrace::detail::feed
