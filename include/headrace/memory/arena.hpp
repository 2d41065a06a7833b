#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <boost/lockfree/stack.hpp>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/list.hpp"
#include "headrace/core/object_pool.hpp"
#include "headrace/core/size.hpp"
#include "headrace/memory/block.hpp"

namespace headrace::detail {

/// Cuts one block into leases. Its bookkeeping lies outside that block, which a CPU need not be able to
/// touch. Leases are taken on one thread at a time, and come back from any through a lock-free stack.
/// The arena is itself a block, so that the pool, its leases and pending receives all keep it alive.
class Arena : public Block {
 public:
  static BlockRef create(BlockRef backing) { return BlockRef{new Arena{std::move(backing)}}; }
  /// The reference must be one that `create` gave.
  static Arena& of(const BlockRef& block) noexcept { return static_cast<Arena&>(*block.get()); }

  [[nodiscard]] std::size_t capacity() const noexcept { return bytes.size(); }

  /// A child may share the memory with its parent, but not the knowledge of what is leased.
  [[nodiscard]] bool forked() const noexcept { return fork_detector_.forked(); }

  /// From now on any threads may take leases at once, as those of an engine do.
  void share_between_threads() noexcept { shared_.store(true, std::memory_order_relaxed); }

  std::size_t available() noexcept {
    const auto lock = lock_if_shared();
    reclaim();
    return available_;
  }

  /// Tells, after `lease` has failed, whether room may yet come by itself, from leases that wait for GPU
  /// streams.
  [[nodiscard]] bool may_find_room(std::size_t size) const noexcept {
    const auto lock = lock_if_shared();
    return !fenced_.empty() && size <= capacity() && !forked();
  }

  /// From now on, a lease for which there is no room gets host memory of its own.
  void allow_overflow() noexcept { may_overflow_ = true; }

  /// The result is empty when no free run is long enough.
  BlockRef lease(std::size_t size) {
    if (forked()) return {};
    const auto lock = lock_if_shared();
    reclaim();
    if (size > available_) return overflow(size);
    Extent* const extent = size == 0 ? &new_extent() : allocate_extent(size);
    if (extent == nullptr) return overflow(size);
    if (size == 0) {
      extent->offset = 0;
      extent->length = 0;
    }
    HEADRACE_ASSERT(extent->references == 0 && !extent->free(), "an extent has one lease at a time");
    // Every lease has a place waiting in the stack, so that returning never allocates or fails.
    ++leases_;
    if (leases_ > return_capacity_) {
      returned_.reserve(return_capacity_ + 16);
      return_capacity_ += return_capacity_ + 16;
    }
    extent->bytes = bytes.subspan(extent->offset, size);
    extent->arena = BlockRef{this};
    return BlockRef{extent};
  }

 private:
  struct ByAddress;
  struct FreeList;
  struct Fenced;

  /// Describes a run of the arena, which is free if it is on a free list, and leased otherwise.
  struct Extent : Block, Hook<ByAddress>, Hook<FreeList>, Hook<Fenced> {
    std::size_t offset = 0;
    std::size_t length = 0;
    BlockRef arena;

    [[nodiscard]] bool free() const noexcept { return Hook<FreeList>::linked(); }
  };

  explicit Arena(BlockRef backing) : backing_{std::move(backing)} {
    region = backing_.get()->region;
    device = backing_.get()->device;
    dispose = [](Block& self) noexcept { delete &static_cast<Arena&>(self); };
    // Adopted memory may start anywhere.
    const Bytes all = backing_.get()->bytes;
    const auto start = reinterpret_cast<std::uintptr_t>(all.data());
    bytes = all.subspan(std::min(round_up(start, cache_line) - start, all.size()));
    if (bytes.empty()) return;
    Extent& whole = new_extent();
    whole.length = bytes.size();
    available_ = bytes.size();
    by_address_.push_back(whole);
    add_to_free_list(whole);
  }

  /// A forked child lacks the thread that may have held the mutex.
  [[nodiscard]] std::unique_lock<std::mutex> lock_if_shared() const noexcept {
    if (!shared_.load(std::memory_order_relaxed) || forked()) return {};
    return std::unique_lock{mutex_};
  }

  [[gnu::noinline]] BlockRef overflow(std::size_t size) const {
    if (!may_overflow_) return {};
    try {
      return whole_block(Region::allocate(size, Memory::host, false));
    } catch (const Error&) {
      return {};
    }
  }

  static std::size_t size_class(std::size_t length) noexcept {
    return static_cast<std::size_t>(63 - std::countl_zero(length | 1));
  }

  Extent& new_extent() {
    Extent& extent = extents_.acquire();
    extent.region = region;
    extent.device = device;
    extent.dispose = [](Block& self) noexcept {
      auto& lease = static_cast<Extent&>(self);
      // The reference is taken out first, because a pushed extent belongs to the leasing thread again.
      const BlockRef arena = std::move(lease.arena);
      const bool pushed = of(arena).returned_.bounded_push(&lease);
      HEADRACE_ASSERT(pushed, "the stack has a place for every lease");
    };
    return extent;
  }

  void add_to_free_list(Extent& extent) noexcept {
    const std::size_t index = size_class(extent.length);
    free_lists_[index].push_front(extent);
    nonempty_lists_ |= std::uint64_t{1} << index;
  }

  void remove_from_free_list(Extent& extent) noexcept {
    extent.Hook<FreeList>::unlink();
    const std::size_t index = size_class(extent.length);
    if (free_lists_[index].empty()) nonempty_lists_ &= ~(std::uint64_t{1} << index);
  }

  /// Prefers the latest freed run of the same size class, which is likely still in cache, and then any run of
  /// a larger class. It searches only when both fail.
  Extent* find_free_extent(std::size_t size) noexcept {
    const std::size_t index = size_class(size);
    Extent* at = free_lists_[index].front();
    if (at != nullptr && at->length >= size) return at;
    if (const std::uint64_t larger = nonempty_lists_ >> index >> 1; larger != 0) {
      return free_lists_[index + 1 + static_cast<std::size_t>(std::countr_zero(larger))].front();
    }
    while (at != nullptr && at->length < size) at = free_lists_[index].next(*at);
    return at;
  }

  Extent* allocate_extent(std::size_t size) {
    Extent* found = find_free_extent(size);
    if (found == nullptr) return nullptr;
    const std::size_t length = round_up(size, cache_line);
    Extent* const head = length < found->length ? &new_extent() : nullptr;
    remove_from_free_list(*found);
    if (head != nullptr) {
      head->offset = found->offset;
      head->length = length;
      found->offset += length;
      found->length -= length;
      List<Extent, ByAddress>::insert_before(*found, *head);
      add_to_free_list(*found);
      found = head;
    }
    available_ -= found->length;
    return found;
  }

  /// Frees the leases that have come back, unless a GPU stream still uses them.
  void reclaim() noexcept {
    if (!returned_.empty()) {
      returned_.consume_all([this](Extent* extent) {
        if (extent->fence) {
          fenced_.push_back(*extent);
        } else {
          free_extent(*extent);
        }
      });
    }
    fenced_.for_each([this](Extent& extent) {
      if (!extent.fence->passed()) return;
      extent.Hook<Fenced>::unlink();
      free_extent(extent);
    });
  }

  /// Frees an extent, and merges it with its free neighbours.
  void free_extent(Extent& extent) noexcept {
    HEADRACE_ASSERT(leases_ > 0 && !extent.free(), "a lease comes back only once");
    HEADRACE_ASSERT(available_ + extent.length <= capacity(), "no more is free than the arena holds");
    --leases_;
    available_ += extent.length;
    if (extent.length == 0) {
      extents_.release(extent);
      return;
    }
    for (Extent* const neighbour : {by_address_.previous(extent), by_address_.next(extent)}) {
      if (neighbour == nullptr || !neighbour->free()) continue;
      remove_from_free_list(*neighbour);
      neighbour->Hook<ByAddress>::unlink();
      extent.offset = std::min(extent.offset, neighbour->offset);
      extent.length += neighbour->length;
      extents_.release(*neighbour);
    }
    add_to_free_list(extent);
  }

  ForkDetector fork_detector_;
  std::atomic<bool> shared_{false};
  mutable std::mutex mutex_;
  BlockRef backing_;
  List<Extent, ByAddress> by_address_;
  std::array<List<Extent, FreeList>, 64> free_lists_;
  List<Extent, Fenced> fenced_;
  std::uint64_t nonempty_lists_ = 0;
  /// The extents are destroyed before the memory, since their fences wait.
  ObjectPool<Extent> extents_;
  std::size_t available_ = 0;
  std::size_t leases_ = 0;
  std::size_t return_capacity_ = 0;
  boost::lockfree::stack<Extent*> returned_{0};
  bool may_overflow_ = false;
};

}  // namespace headrace::detail
