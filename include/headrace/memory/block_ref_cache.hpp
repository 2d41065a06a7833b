#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/memory/block.hpp"

namespace headrace::detail {

/// Counts one thread's references to blocks. The users of the latest block share one atomic reference, so a
/// run of receives into one buffer takes no atomic step, and the block is still released with the last of
/// them. A block may be null, and each `acquire` needs a `release`.
class BlockRefCache {
 public:
  void acquire(Block* block) noexcept {
    if (block != cached_.get()) [[unlikely]] {
      switch_to(block);
    }
    ++users_;
  }

  void release(Block* block) noexcept {
    if (block == cached_.get() && users_ > 1) [[likely]] {
      --users_;
    } else {
      drop_reference(block);
    }
  }

 private:
  [[gnu::noinline]] void switch_to(Block* block) noexcept {
    // Each user of the previous block gets a reference of its own.
    const std::size_t users = std::exchange(users_, 0);
    Block* const previous = cached_.release();
    if (previous != nullptr && users > 1)
      previous->references.fetch_add(users - 1, std::memory_order_relaxed);
    cached_ = BlockRef{block};
  }

  [[gnu::noinline]] void drop_reference(Block* block) noexcept {
    if (block != cached_.get()) {
      const BlockRef dropped = BlockRef::adopt(block);
      return;
    }
    HEADRACE_ASSERT(block == nullptr || users_ == 1, "the cached block is released by its last user");
    users_ = 0;
    cached_ = {};
  }

  BlockRef cached_;
  std::size_t users_ = 0;
};

}  // namespace headrace::detail
