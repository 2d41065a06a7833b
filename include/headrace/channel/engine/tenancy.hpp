#pragma once

#include <cstddef>

#include "headrace/memory/block.hpp"

namespace headrace::detail {

/// One reference to a block, which many of a node's receives share. A run of receives into one buffer then
/// takes no atomic step, and the block is still let go with the last of them.
class Tenancy {
 public:
  /// False if it holds another block.
  bool join(Block* block) noexcept {
    if (tenants_ == 0) [[unlikely]] {
      move_to(block);
    }
    if (block != block_.get()) return false;
    ++tenants_;
    return true;
  }

  void leave() noexcept {
    if (--tenants_ == 0) [[unlikely]] {
      move_to(nullptr);
    }
  }

 private:
  [[gnu::noinline]] void move_to(Block* block) noexcept { block_ = BlockRef{block}; }

  BlockRef block_;
  std::size_t tenants_ = 0;
};

}  // namespace headrace::detail
