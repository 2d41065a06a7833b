// The write of a list into the peer's node-wide window, and what the peer checks at its notice.
#pragma once

#include <numeric>
#include <vector>

#include "soak/nodes.hpp"

namespace test::soak {

// A node's window has two areas of this size for each route: for the lists of even rounds, and of odd ones.
// It is enough for an engine to spread a list over its threads.
inline constexpr std::size_t list_area = std::size_t{3} << 19;

inline std::size_t pick_list_size(Random& random) {
  return random.one_in(16) ? list_area : pick_size(random, list_area);
}

// The numbers below `count`, in no order.
inline std::vector<std::uint64_t> shuffled(std::size_t count, Random& random) {
  std::vector<std::uint64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  for (; count > 1; --count) std::swap(numbers[count - 1], numbers[random.below(count)]);
  return numbers;
}

inline bool is_zero(std::span<const std::byte> bytes) {
  return bytes.empty() ||
         (bytes[0] == std::byte{0} && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

// Page `i` of the content belongs in block `table[i]` of an area. The blocks that are left out must stay
// zero.
struct Pages {
  explicit Pages(Random& random)
      : block_size{random.pick<std::size_t>({1, 3}) << random.below(17)},
        table{shuffled(std::min<std::size_t>(pick_list_size(random) / block_size, 4000), random)},
        content{tape().subspan(random.below(largest), (table.size() - table.size() / 8) * block_size)},
        notice{pick_content(random, random.one_in(10) ? 100'000 : 100)} {}

  [[nodiscard]] std::size_t count() const { return content.size() / block_size; }

  // `source` holds the content, and the area starts at `offset` in the window.
  [[nodiscard]] hr::PieceList list(const std::vector<hr::Slice>& source, std::uint64_t offset,
                                   Random& random) const {
    const std::vector<std::uint64_t> pages = shuffled(count(), random);
    std::vector<std::uint64_t> blocks;
    blocks.reserve(pages.size());
    for (const std::uint64_t page : pages) blocks.push_back(offset / block_size + table[page]);
    return hr::PieceList::blocks(source, pages, blocks, block_size);
  }

  [[nodiscard]] std::span<std::byte> part_of(std::span<std::byte> area) const {
    return area.first(table.size() * block_size);
  }

  void check(std::span<const std::byte> area, const char* what) const {
    for (std::size_t page = 0; page < table.size(); ++page) {
      const auto block = area.subspan(table[page] * block_size, block_size);
      if (page < count()) {
        check_bytes(block, content.subspan(page * block_size, block_size), what);
      } else if (!is_zero(block)) {
        throw Violation{std::string{"wrong byte between the pieces of "} + what};
      }
    }
  }

  std::size_t block_size;  // divides `list_area`
  std::vector<std::uint64_t> table;
  std::span<const std::byte> content;
  std::span<const std::byte> notice;
};

}  // namespace test::soak
