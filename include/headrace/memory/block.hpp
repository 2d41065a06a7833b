#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/core/internals.hpp"
#include "headrace/memory/region.hpp"

namespace headrace::detail {

/// A `Buffer` points to a block, which is a part of a region that the buffer and its requests share. Any
/// thread may use it.
struct Block {
  std::atomic<std::size_t> references{0};
  Bytes bytes;
  Region* region = nullptr;
  /// This repeats the region's device, so that the send path need not look there.
  Device* device = nullptr;
  /// The memory is not reused or freed before this has passed.
  std::unique_ptr<Fence> fence;
  /// This runs when the last reference goes.
  void (*dispose)(Block&) noexcept = nullptr;
};

/// Holds a counted reference to a block, or to none.
class BlockRef {
 public:
  BlockRef() = default;
  explicit BlockRef(Block* block) noexcept : block_{block} {
    if (block_ != nullptr) block_->references.fetch_add(1, std::memory_order_relaxed);
  }
  BlockRef(BlockRef&& other) noexcept : block_{std::exchange(other.block_, nullptr)} {}
  BlockRef& operator=(BlockRef other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }
  [[gnu::always_inline]] ~BlockRef() {
    if (block_ == nullptr) return;
    const std::size_t before = block_->references.fetch_sub(1, std::memory_order_acq_rel);
    HEADRACE_ASSERT(before != 0, "a block's reference count never goes below zero");
    if (before == 1) block_->dispose(*block_);
  }

  /// These two pass a reference on as a plain pointer, with the count unchanged.
  [[nodiscard]] Block* release() noexcept { return std::exchange(block_, nullptr); }
  static BlockRef adopt(Block* counted) noexcept {
    BlockRef reference;
    reference.block_ = counted;
    return reference;
  }

  [[nodiscard]] Block* get() const noexcept { return block_; }
  explicit operator bool() const noexcept { return block_ != nullptr; }

 private:
  Block* block_ = nullptr;
};

/// Makes a block that covers all of its region, and owns it.
inline BlockRef whole_block(std::unique_ptr<Region> region) {
  auto* const block = new Block;
  block->bytes = region->bytes();
  block->device = region->device();
  block->region = region.release();
  block->dispose = [](Block& self) noexcept {
    self.fence.reset();
    delete self.region;
    delete &self;
  };
  return BlockRef{block};
}

/// Describes contiguous memory to the library's insides. `block` is null for a raw span.
struct Piece {
  std::byte* data = nullptr;
  std::size_t size = 0;
  Block* block = nullptr;

  [[nodiscard]] Region* region() const noexcept { return block != nullptr ? block->region : nullptr; }
  /// Returns null for host memory, which is the only kind that a CPU may touch.
  [[nodiscard]] Device* device() const noexcept { return block != nullptr ? block->device : nullptr; }
};

}  // namespace headrace::detail
