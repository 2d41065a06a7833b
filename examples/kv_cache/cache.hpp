// A paged KV cache, with a stand-in for the model that fills it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include <headrace/engine.hpp>

namespace kv_cache {

namespace hr = headrace;

constexpr std::uint64_t layer_count = 6;
constexpr std::size_t block_size = std::size_t{16} << 10;

/// Entry `i` is the block that holds page `i` of a prompt, in every layer.
using BlockTable = std::vector<std::uint64_t>;

/// Stands in for the keys and values of one page of a prompt, in one layer. No two pages are alike.
inline std::vector<std::uint64_t> compute_page(std::uint64_t prompt, std::uint64_t layer,
                                               std::uint64_t page) {
  std::vector<std::uint64_t> words(block_size / sizeof(std::uint64_t));
  std::uint64_t state = (prompt << 40) + (layer << 32) + page;
  for (std::uint64_t& word : words) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    word = state;
  }
  return words;
}

/// Numbers a table's blocks as a list and a window do, which address the layers end to end.
inline std::vector<std::uint64_t> in_every_layer(const BlockTable& table, std::uint64_t blocks_per_layer) {
  std::vector<std::uint64_t> blocks;
  for (std::uint64_t layer = 0; layer < layer_count; ++layer) {
    for (const std::uint64_t block : table) blocks.push_back(layer * blocks_per_layer + block);
  }
  return blocks;
}

/// Each layer is an allocation of its own. Blocks are given out in no order, as after long use.
class Cache {
 public:
  Cache(hr::AnyEngine& engine, std::uint64_t blocks_per_layer) : free_(blocks_per_layer) {
    while (layers.size() < layer_count) layers.push_back(engine.allocate(blocks_per_layer * block_size));
    std::iota(free_.begin(), free_.end(), 0);
    std::ranges::shuffle(free_, std::mt19937_64{blocks_per_layer});
  }

  std::vector<hr::Buffer> layers;

  BlockTable take_blocks(std::size_t count) {
    BlockTable table(count);
    for (std::uint64_t& block : table) {
      block = free_.at(free_.size() - 1);
      free_.pop_back();
    }
    return table;
  }

  void compute(std::uint64_t prompt, const BlockTable& table) {
    for (std::uint64_t layer = 0; layer < layer_count; ++layer) {
      for (std::size_t page = 0; page < table.size(); ++page) {
        const std::span<std::byte> block = layers[layer].slice(table[page] * block_size, block_size).bytes();
        std::memcpy(block.data(), compute_page(prompt, layer, page).data(), block_size);
      }
    }
  }

  [[nodiscard]] bool equals(const Cache& other) const {
    return std::ranges::equal(layers, other.layers, [](const hr::Buffer& left, const hr::Buffer& right) {
      return left.size() == right.size() &&
             std::memcmp(left.bytes().data(), right.bytes().data(), left.size()) == 0;
    });
  }

 private:
  BlockTable free_;
};

}  // namespace kv_cache
