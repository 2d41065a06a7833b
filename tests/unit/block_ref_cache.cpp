#include "headrace/memory/block_ref_cache.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <random>
#include <vector>

#include "support/catch.hpp"

using headrace::detail::Block;
using headrace::detail::BlockRefCache;

TEST_CASE("a BlockRefCache holds each block for exactly as long as it has users") {
  std::array<Block, 3> blocks;
  for (Block& block : blocks) block.dispose = [](Block& /*self*/) noexcept {};
  std::mt19937 random{7};
  BlockRefCache cache;
  std::vector<Block*> users;
  std::size_t wrong = 0;
  for (int step = 0; step < 20000 || !users.empty(); ++step) {
    if (step < 20000 && users.size() <= random() % 8) {
      const std::size_t index = random() % 4;
      cache.acquire(users.emplace_back(index < blocks.size() ? &blocks[index] : nullptr));
    } else {
      std::swap(users[random() % users.size()], users.back());
      cache.release(users.back());
      users.pop_back();
    }
    for (Block& block : blocks) wrong += (block.references != 0) != (std::ranges::count(users, &block) != 0);
  }
  CHECK(wrong == 0);
}
