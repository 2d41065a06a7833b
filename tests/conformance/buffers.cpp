// Contract 2: whose memory it is, before and after a request ends.
#include <sys/mman.h>

#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

// Anonymous memory at one address, whose pages can be swapped for fresh ones.
class Mapping {
 public:
  Mapping() : address_{map(nullptr, 0)} {}
  Mapping(const Mapping&) = delete;
  Mapping(Mapping&&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  Mapping& operator=(Mapping&&) = delete;
  ~Mapping() { ::munmap(address_, large); }

  std::span<std::byte> renew() { return {static_cast<std::byte*>(map(address_, MAP_FIXED)), large}; }

 private:
  static void* map(void* where, int flags) {
    void* address = ::mmap(where, large, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    EXPECT(address != MAP_FAILED);
    return address;
  }

  void* address_;
};

TEST_CASE("a source may be overwritten as soon as its send has ended") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, 24 * kib, 200 * kib, 4 * large);
  const bool raw = GENERATE(false, true);
  CAPTURE(size, raw);
  Link link{backend()};
  hr::Buffer source = allocate(link.tx_node, size);
  Bytes destination(size);
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    fill(source, seed);
    hr::Request receive = link.rx.recv(tag, std::span{destination});
    hr::Request send =
        raw ? link.tx.send(tag, Foreign{link.tx_node, source}.slice()) : link.tx.send(tag, source);
    EXPECT_OK(link.finish(send));
    zero(source);
    EXPECT_OK(link.finish(receive));
    CHECK(matches(destination, seed));
  }
}

TEST_CASE("a request keeps its buffer alive") {
  const bool through_slice = GENERATE(false, true);
  Link link{backend()};
  hr::Buffer source = filled(link.tx_node, large, 1);
  hr::Request send = through_slice ? link.tx.send(tag, source.slice(0)) : link.tx.send(tag, source);
  destroy(source);
  const hr::Buffer decoy = filled(link.tx_node, large, 2);  // would get the same address
  Bytes destination(large);
  CHECK(link.finish(link.rx.recv(tag, std::span{destination})).error == success);
  CHECK(matches(destination, 1));
}

TEST_CASE("a lease returns only when the request that uses it has ended") {
  Link link{backend()};
  hr::Pool pool{allocate(link.rx_node, large)};
  hr::Request receive = link.rx.recv(tag, {pool.acquire(large).slice(0)});
  CHECK(pool.available() == 0);

  const Bytes source = pattern(large, 1);
  hr::Request send = link.tx.send(tag, std::span{source});
  CHECK(link.finish(receive).error == success);
  destroy(receive);
  CHECK(pool.available() == large);
}

TEST_CASE("new pages at an old address carry new bytes") {
  enum class Use : std::uint8_t { raw, adopted, adopted_pinned };
  const Use use = GENERATE(Use::raw, Use::adopted, Use::adopted_pinned);
  CAPTURE(use);
  const hr::Memory memory = use == Use::adopted_pinned ? hr::Memory::pinned : hr::Memory::host;
  Link link{backend()};
  Mapping source_pages;
  Mapping destination_pages;
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    const std::span<std::byte> from = source_pages.renew();
    const std::span<std::byte> to = destination_pages.renew();
    fill(from, seed);
    std::array requests = use == Use::raw
                              ? std::array{link.tx.send(tag, from), link.rx.recv(tag, to)}
                              : std::array{link.tx.send(tag, link.tx_node.adopt(from, memory)),
                                           link.rx.recv(tag, link.rx_node.adopt(to, memory).slice(0))};
    CHECK(link.finish_all(requests) == success);
    CHECK(matches(to, seed));
  }
}

TEST_CASE("a new buffer is never mistaken for one that was freed", "[brief]") {
  Link link{backend()};
  std::size_t wrong = 0;
  for (std::uint64_t seed = 0; seed < 150 / backend().shrink; ++seed) {
    const hr::Buffer source = filled(link.tx_node, 128 * kib, seed);
    hr::Buffer destination = allocate(link.rx_node, source.size());
    std::array requests{link.tx.send(tag, source), link.rx.recv(tag, destination)};
    EXPECT_CODE(link.finish_all(requests), success);
    if (!matches(destination, seed)) ++wrong;
  }
  CHECK(wrong == 0);
}

TEST_CASE("many live buffers can be sent from in turn") {
  Link link{backend()};
  std::vector<hr::Buffer> sources;
  while (sources.size() < 150) sources.push_back(filled(link.tx_node, 64 * kib, sources.size()));
  Bytes destination(64 * kib);
  std::size_t wrong = 0;
  for (int round = 0; round < 2; ++round) {
    std::vector<hr::Request> sends;
    sends.reserve(sources.size());
    for (const hr::Buffer& source : sources) sends.push_back(link.tx.send(tag, source));
    for (std::uint64_t seed = 0; seed < sources.size(); ++seed) {
      EXPECT_OK(link.finish(link.rx.recv(tag, std::span{destination})));
      if (!matches(destination, seed)) ++wrong;
    }
    CHECK(link.finish_all(sends) == success);
  }
  CHECK(wrong == 0);
}

TEST_CASE("a buffer works on another node than the one that made it") {
  Link link{backend()};
  hr::AnyNode third = backend().node();
  const hr::Buffer source = filled(third, large, 1);
  destroy(third);
  hr::Buffer destination = allocate(link.tx_node, large);
  std::array requests{link.tx.send(tag, source), link.rx.recv(tag, destination)};
  CHECK(link.finish_all(requests) == success);
  CHECK(matches(destination, 1));
}

}  // namespace
}  // namespace test
