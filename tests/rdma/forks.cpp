// What a fork copies of registered memory.
#include <sys/mman.h>

#include <algorithm>

#include "rdma/harness/exchange.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"

namespace test {
namespace {

// The memory starts at a page's start.
bool has_resident_page(std::span<const std::byte> memory) {
  std::vector<unsigned char> pages(memory.size() / (4 * kib) + 1);
  checked(::mincore(const_cast<std::byte*>(memory.data()), memory.size(), pages.data()), "mincore");
  return std::ranges::any_of(pages, [](unsigned char page) { return (page & 1U) != 0; });
}

TEST_CASE("a forked child gets no page of a rail's packets or staging memory") {
  Backend chosen = backend();
  chosen.options.rdma.trusted_peers = true;  // so that every registration lasts
  Spy spy;
  Link link{chosen};
  std::erase_if(spy.registered, [](std::span<const std::byte> memory) { return memory.size() <= 16 * kib; });
  REQUIRE(link.carries(large));  // which replaces the first, small staging rings
  REQUIRE(spy.registered.size() >= 4);
  REQUIRE(std::ranges::all_of(spy.registered, has_resident_page));
  check_in_child([&] { EXPECT(std::ranges::none_of(spy.registered, has_resident_page)); });
}

TEST_CASE("a forked child sees registered buffers, unless they are to be wiped") {
  Backend chosen = backend();
  const bool wipe = GENERATE(false, true);
  CAPTURE(wipe);
  chosen.options.rdma.wipe_on_fork = wipe;
  Link link{chosen};
  hr::Buffer source = link.tx_node.allocate(large);
  Bytes own(large);
  hr::Buffer adopted = link.rx_node.adopt(own);
  pass_buffer(link, source, adopted, 1);
  // The pages at its ends hold other data too.
  const std::span<const std::byte> middle = std::span{own}.subspan(64 * kib, large / 2);
  check_in_child([&] { EXPECT(wipe ? all_zero(middle) : matches(own, 1)); });

  destroy(adopted);
  check_in_child([&] { EXPECT(matches(own, 1)); });
}

}  // namespace
}  // namespace test
