// Work that has to wait: a sender for its receiver, and a read for earlier packets.
#include <fstream>
#include <thread>

#include "rdma/harness/exchange.hpp"
#include "rdma/harness/spy.hpp"
#include "rdma/harness/veth.hpp"
#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

std::uint64_t packets_from_dialler() {
  std::uint64_t packets = 0;
  EXPECT(std::ifstream{"/sys/class/net/a0/statistics/tx_packets"} >> packets);
  return packets;
}

TEST_CASE("a chunk that cannot be exposed yet sends no packets while it waits", "[guest]") {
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

TEST_CASE("a read that has to wait strands no packet behind it", "[guest]") {
  const Spy spy;
  Link link{backend()};
  const hr::Buffer source = filled(link.tx_node, large / 4, 1);
  hr::Buffer destination = link.rx_node.allocate(source.size());
  std::array requests{link.rx.recv(tag, destination), link.tx.send(tag, source)};
  poll_until_lent(link, spy);
  std::this_thread::sleep_for(100ms);

  // The first note goes ahead of the read, and the second is sent before the first is acknowledged.
  constexpr int notes = 2;
  const Loss delay{0, 80ms};
  const Bytes note = pattern(8, 2);
  for (int count = 0; count < notes; ++count) {
    REQUIRE(link.rx.send(other_tag, std::span{note}).wait(patience()).error == success);
    link.rx_node.poll();
  }
  for (int count = 0; count < notes; ++count) {
    Bytes heard(note.size());
    REQUIRE(link.tx.recv(other_tag, std::span{heard}).wait(patience()).error == success);
    CHECK(heard == note);
  }
  CHECK(link.finish_all(requests) == success);
  CHECK(matches(destination.bytes(), 1));
}

TEST_CASE("steady packets do not keep a read waiting", "[guest]") {
  constexpr std::size_t most = 400;
  Link link{backend()};
  const hr::Buffer source = filled(link.tx_node, large / 4, 1);
  hr::Buffer destination = link.rx_node.allocate(source.size());
  // Notes go more often than they are acknowledged, and too seldom to use up the credit.
  const Loss delay{0, 20ms};
  const Bytes note = pattern(8, 2);
  std::vector<hr::Request> notes;
  hr::Request receive = link.rx.recv(tag, destination);
  hr::Request send = link.tx.send(tag, source);
  while (notes.size() < most && !touched(destination.bytes())) {
    notes.push_back(link.rx.send(other_tag, std::span{note}));
    link.poll();
    std::this_thread::sleep_for(5ms);
  }
  CHECK(notes.size() < most);
  CHECK(link.finish(receive).error == success);
  CHECK(link.finish(send).error == success);
  CHECK(link.finish_all(notes) == success);
  CHECK(matches(destination.bytes(), 1));
}

}  // namespace
}  // namespace test
