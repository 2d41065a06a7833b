// Contract 7: lengths are 64-bit.
#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

TEST_CASE("a message over 4 GiB arrives") {
  // Both lists repeat one slice, so little memory is needed. A length or an offset that was cut to
  // 32 bits would put the tail in the wrong place.
  constexpr std::size_t repeats = 4096;
  constexpr std::size_t tail_size = mib + 5;
  Link link{backend()};
  const hr::Buffer body = filled(link.tx_node, mib, 1);
  const hr::Buffer tail = filled(link.tx_node, tail_size, 2);
  std::vector<hr::ConstSlice> source(repeats, body.slice(0));
  source.emplace_back(tail.slice(0));

  hr::Buffer head_in = allocate(link.rx_node, mib);
  hr::Buffer body_in = allocate(link.rx_node, mib);
  hr::Buffer tail_in = allocate(link.rx_node, tail_size);
  std::vector<hr::Slice> destination(repeats, body_in.slice(0));
  destination.front() = head_in.slice(0);
  destination.push_back(tail_in.slice(0));

  constexpr std::size_t total = repeats * mib + tail_size;
  hr::Request send = link.tx.send(tag, source);
  const hr::Result refused = link.finish(link.rx.recv(tag, tail_in));
  CHECK(refused.error == hr::Errc::short_buffer);
  CHECK(refused.size == total);

  hr::Request receive = link.rx.recv(tag, destination);
  const Stopwatch watch;
  while (!receive.test() && watch.elapsed() < 5 * patience()) link.poll();
  const hr::Result got = receive.wait(0s);
  REQUIRE(got.error == success);
  CHECK(got.size == total);
  CHECK(link.finish(send).size == total);
  CHECK(matches(head_in, 1));
  CHECK(matches(body_in, 1));
  CHECK(matches(tail_in, 2));
  CHECK(link.rx.stats().bytes_received == total);
}

}  // namespace
}  // namespace test
