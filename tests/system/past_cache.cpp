// Shm writes the later part of a long message past the cache, in whole lines.
#include <algorithm>

#include "support/catch.hpp"
#include "support/link.hpp"
#include "support/nodes.hpp"

namespace test {
namespace {

TEST_CASE("a long message fills a list of unaligned slices exactly") {
  const bool raw = GENERATE(false, true);
  constexpr std::size_t size = (12 * mib) + 13;
  constexpr std::size_t cut = (9 * mib) + 1001;
  constexpr std::size_t gap = 67;
  Link link{Backend::of<ShmNode>()};
  const hr::Buffer source = filled(link.tx_node, size, 1);
  hr::Buffer destination = allocate(link.rx_node, size + (3 * gap));
  const std::span<std::byte> first = destination.bytes().subspan(gap, cut);
  const std::span<std::byte> second = destination.bytes().subspan(cut + (2 * gap), size - cut);
  std::array requests{raw ? link.tx.send(tag, source.bytes()) : link.tx.send(tag, source),
                      link.rx.recv(tag, {first, second})};
  REQUIRE(link.finish_all(requests) == success);

  Bytes expected(destination.size());
  std::ranges::copy(source.bytes().first(cut), &expected[gap]);
  std::ranges::copy(source.bytes().subspan(cut), &expected[cut + (2 * gap)]);
  CHECK(std::ranges::equal(destination.bytes(), expected));
}

TEST_CASE("a long list of unequal, unaligned pieces lands exactly") {
  constexpr std::size_t size = 12 * mib;
  Link link{Backend::of<ShmNode>()};
  const hr::Buffer source = filled(link.tx_node, size, 1);
  hr::Buffer destination = allocate(link.rx_node, size);
  const hr::Window window = link.rx.expose(destination);
  Bytes expected(size);
  std::vector<hr::ListPiece> pieces;
  // The pieces land in reverse order, with a gap after each. Some are short enough to be staged.
  constexpr std::size_t longest = 40'000;
  for (std::size_t from = 1; from + longest < size;) {
    const std::size_t length = pieces.size() * 7919 % longest;
    const std::size_t to = size - from - length;
    pieces.emplace_back(source.slice(from, length), to);
    std::ranges::copy(source.bytes().subspan(from, length), &expected[to]);
    from += length + 3;
  }
  REQUIRE(link.finish(link.tx.write(window.token(), pieces)).error == success);
  CHECK(std::ranges::equal(destination.bytes(), expected));
}

}  // namespace
}  // namespace test
