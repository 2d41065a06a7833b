#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

#include "headrace/memory/block.hpp"

namespace headrace::detail {

/// Counts one thread's references to blocks. Those to the latest block share one of its own count, so a run
/// of receives into one buffer takes no atomic step, and the block is still let go with the last of them.
/// A block may be null, and each `join` needs a `leave`.
class BlockRefCache {
 public:
  void join(Block* block) noexcept {
    if (block != latest_.get()) [[unlikely]] {
      move_to(block);
    }
    ++tenants_;
  }

  void leave(Block* block) noexcept {
    if (block == latest_.get() && tenants_ > 1) [[likely]] {
      --tenants_;
    } else {
      let_go(block);
    }
  }

 private:
  [[gnu::noinline]] void move_to(Block* block) noexcept {
    // Each of the tenants so far gets a reference of its own.
    const std::size_t tenants = std::exchange(tenants_, 0);
    if (Block* const before = latest_.release(); before != nullptr && tenants > 1)
      before->references.fetch_add(tenants - 1, std::memory_order_relaxed);
    latest_ = BlockRef{block};
  }

  [[gnu::noinline]] void let_go(Block* block) noexcept {
    if (block != latest_.get()) return static_cast<void>(BlockRef::adopt(block));
    tenants_ = 0;
    latest_ = {};
  }

  BlockRef latest_;
  std::size_t tenants_ = 0;
};

}  // namespace headrace::detail
