#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <boost/lockfree/stack.hpp>
#include <cstddef>
#include <cstdint>
#include <utility>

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

  std::size_t available() noexcept {
    collect();
    return available_;
  }

  /// After `lease` has failed: whether room may yet come by itself, from leases that wait for GPU streams.
  [[nodiscard]] bool may_find_room(std::size_t size) const noexcept {
    return !fenced_.empty() && size <= capacity() && !forked();
  }

  /// Empty when no free run is long enough.
  BlockRef lease(std::size_t size) {
    if (forked()) return {};
    collect();
    if (size > available_) return {};
    Extent* const extent = size == 0 ? &fresh_extent() : cut(size);
    if (extent == nullptr) return {};
    if (size == 0) extent->offset = extent->length = 0;
    // Every lease has a place waiting in the stack, so that returning never allocates or fails.
    if (++leases_ > return_places_) {
      returned_.reserve(return_places_ + 16);
      return_places_ += return_places_ + 16;
    }
    extent->bytes = bytes.subspan(extent->offset, size);
    extent->arena = BlockRef{this};
    return BlockRef{extent};
  }

 private:
  struct ByAddress;
  struct BySize;
  struct Fenced;

  /// A run of the arena, free or leased. It is free when it is on a list by size.
  struct Extent : Block, Hook<ByAddress>, Hook<BySize>, Hook<Fenced> {
    std::size_t offset = 0;
    std::size_t length = 0;
    BlockRef arena;

    [[nodiscard]] bool free() const noexcept { return Hook<BySize>::linked(); }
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
    Extent& whole = fresh_extent();
    whole.length = available_ = bytes.size();
    by_address_.push_back(whole);
    file(whole);
  }

  static std::size_t size_class(std::size_t length) noexcept {
    return static_cast<std::size_t>(63 - std::countl_zero(length | 1));
  }

  Extent& fresh_extent() {
    Extent& extent = extents_.take();
    extent.region = region;
    extent.device = device;
    extent.dispose = [](Block& self) noexcept {
      auto& lease = static_cast<Extent&>(self);
      // Taken out first: once pushed, the extent belongs to the leasing thread again.
      const BlockRef arena = std::move(lease.arena);
      static_cast<Arena*>(arena.get())->returned_.bounded_push(&lease);
    };
    return extent;
  }

  void file(Extent& extent) noexcept {
    const std::size_t index = size_class(extent.length);
    by_size_[index].push_front(extent);
    classes_in_use_ |= std::uint64_t{1} << index;
  }

  void unfile(Extent& extent) noexcept {
    extent.Hook<BySize>::unlink();
    const std::size_t index = size_class(extent.length);
    if (by_size_[index].empty()) classes_in_use_ &= ~(std::uint64_t{1} << index);
  }

  /// The latest freed run of the same class if it fits, which is likely still in cache; else any run of
  /// a larger class; and only then a search.
  Extent* find(std::size_t size) noexcept {
    const std::size_t index = size_class(size);
    Extent* at = by_size_[index].front();
    if (at != nullptr && at->length >= size) return at;
    if (const std::uint64_t larger = classes_in_use_ >> index >> 1; larger != 0) {
      return by_size_[index + 1 + static_cast<std::size_t>(std::countr_zero(larger))].front();
    }
    while (at != nullptr && at->length < size) at = by_size_[index].next(*at);
    return at;
  }

  Extent* cut(std::size_t size) {
    Extent* found = find(size);
    if (found == nullptr) return nullptr;
    const std::size_t length = round_up(size, cache_line);
    Extent* const head = length < found->length ? &fresh_extent() : nullptr;
    unfile(*found);
    if (head != nullptr) {
      head->offset = std::exchange(found->offset, found->offset + length);
      head->length = length;
      found->length -= length;
      List<Extent, ByAddress>::insert_before(*found, *head);
      file(*std::exchange(found, head));
    }
    available_ -= found->length;
    return found;
  }

  void collect() noexcept {
    if (!returned_.empty()) {
      returned_.consume_all(
          [this](Extent* extent) { extent->fence ? fenced_.push_back(*extent) : take_back(*extent); });
    }
    fenced_.for_each([this](Extent& extent) {
      if (!extent.fence->passed()) return;
      extent.Hook<Fenced>::unlink();
      take_back(extent);
    });
  }

  void take_back(Extent& extent) noexcept {
    --leases_;
    available_ += extent.length;
    if (extent.length == 0) return extents_.give_back(extent);
    for (Extent* const neighbour : {by_address_.previous(extent), by_address_.next(extent)}) {
      if (neighbour == nullptr || !neighbour->free()) continue;
      unfile(*neighbour);
      neighbour->Hook<ByAddress>::unlink();
      extent.offset = std::min(extent.offset, neighbour->offset);
      extent.length += neighbour->length;
      extents_.give_back(*neighbour);
    }
    file(extent);
  }

  ForkDetector fork_detector_;
  BlockRef backing_;
  List<Extent, ByAddress> by_address_;
  std::array<List<Extent, BySize>, 64> by_size_;
  List<Extent, Fenced> fenced_;
  std::uint64_t classes_in_use_ = 0;
  /// Destroyed before the memory, since their fences wait.
  ObjectPool<Extent> extents_;
  std::size_t available_ = 0;
  std::size_t leases_ = 0;
  std::size_t return_places_ = 0;
  boost::lockfree::stack<Extent*> returned_{0};
};

}  // namespace headrace::detail
