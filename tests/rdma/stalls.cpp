// A sender that has to wait for its receiver.
#include <fstream>

#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

std::uint64_t packets_from_dialler() {
  std::uint64_t packets = 0;
  EXPECT(std::ifstream{"/sys/class/net/a0/statistics/tx_packets"} >> packets);
  return packets;
}

TEST_CASE("a chunk that cannot be lent yet sends no packets while it waits", "[guest]") {
  Link link{backend()};
  const Bytes source = pattern(large, 1);  // raw, and more than the staging memory holds
  hr::Buffer destination = link.rx_node.allocate(large);
  hr::Request send = link.tx.send(tag, std::span{source});
  link.settle();
  const std::uint64_t before = packets_from_dialler();
  hr::Request receive = link.rx.recv(tag, destination);
  link.rx_node.poll();

  repeat_until([&] {
    link.tx_node.poll();
    return link.tx.stats().bytes_staged != 0;
  });
  CHECK(send.wait(scaled(150ms)).error == hr::Errc::timed_out);
  CHECK(link.tx.stats().bytes_staged < large);
  // Four chunks fit. Empty packets would go on until the credit for dozens was spent.
  const std::uint64_t packets = packets_from_dialler() - before;
  CHECK(packets > 0);
  CHECK(packets < 20);

  CHECK(link.finish(receive).error == success);
  CHECK(link.finish(send).error == success);
  CHECK(matches(destination.bytes(), 1));
}

}  // namespace
}  // namespace test
