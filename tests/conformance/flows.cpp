// Priorities, weights and rate limits change when bytes move, and nothing else.
#include <limits>

#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

TEST_CASE("urgent and bulk messages match in send order") {
  constexpr std::size_t count = 24;
  const auto size_of = [](std::size_t index) { return index % 3 == 0 ? large + index : index; };
  Link link{backend()};
  std::vector<Bytes> sources;
  std::vector<Bytes> destinations;
  std::vector<hr::Request> requests;
  for (std::size_t index = 0; index < count; ++index) {
    sources.push_back(pattern(size_of(index), index));
    destinations.emplace_back(size_of(index));
    const hr::Priority priority = index % 2 == 0 ? hr::Priority::bulk : hr::Priority::urgent;
    requests.push_back(link.tx.send(tag, std::span{sources.back()}, priority));
    requests.push_back(link.rx.recv(tag, std::span{destinations.back()}));
  }
  CHECK(link.finish_all(requests) == success);
  CHECK((destinations == sources));
}

TEST_CASE("an urgent transfer overtakes bulk") {
  Link link{backend()};
  const hr::Buffer load = filled(link.tx_node, bulk, 1);
  hr::Buffer landing = allocate(link.rx_node, bulk);
  const hr::Buffer source = filled(link.tx_node, large / 8, 2);
  hr::Buffer destination = allocate(link.rx_node, source.size());
  const hr::Window source_window = link.tx.expose(source);
  const hr::Window destination_window = link.expose(destination);
  // At this rate the bulk outlasts the test's patience.
  link.tx.set_flow({.max_send_rate = mib});
  std::array slow{link.tx.send(tag, load), link.rx.recv(tag, landing)};
  link.poll_until([&] { return touched(landing); });

  constexpr hr::Priority urgent = hr::Priority::urgent;
  std::vector<hr::Request> quick;
  SECTION("a send") {
    quick.push_back(link.tx.send(other_tag, source, urgent));
    quick.push_back(link.rx.recv(other_tag, destination));
  }
  SECTION("a write") { quick.push_back(link.tx.write(destination_window.token(), 0, source, urgent)); }
  SECTION("a read") { quick.push_back(link.rx.read(source_window.token(), 0, destination, urgent)); }
  CHECK(link.finish_all(quick) == success);
  CHECK(matches(destination, 2));
  CHECK_FALSE(slow[1].test());

  link.tx.set_flow({});
  CHECK(link.finish_all(slow) == success);
  CHECK(matches(landing, 1));
}

TEST_CASE("a rate limit at either end holds back small and large messages") {
  const bool at_sender = GENERATE(true, false);
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large / 4);
  CAPTURE(at_sender, size);
  constexpr std::uint64_t limit = 10 * large / 4;
  Link link{backend()};
  at_sender ? link.tx.set_flow({.max_send_rate = limit}) : link.rx.set_flow({.max_receive_rate = limit});
  link.settle();
  const Stopwatch watch;
  for (std::size_t sent = 0; sent < limit / 10; sent += size) EXPECT(link.carries(size));
  CHECK(watch.elapsed() >= 80ms);  // a tenth of a second, less the first burst
}

TEST_CASE("weighted channels of one node all deliver") {
  const bool at_sender = GENERATE(true, false);
  Link link{backend()};
  hr::Channel second_tx = link.tx_node.connect(link.listener.address());
  hr::Channel second_rx = link.accept();
  (at_sender ? link.tx : link.rx).set_flow({.weight = 1000});
  const hr::Buffer source = filled(link.tx_node, bulk, 1);
  hr::Buffer first = allocate(link.rx_node, bulk);
  hr::Buffer second = allocate(link.rx_node, bulk);
  std::array requests{link.tx.send(tag, source), second_tx.send(tag, source), link.rx.recv(tag, first),
                      second_rx.recv(tag, second)};
  CHECK(link.finish_all(requests) == success);
  CHECK(matches(first, 1));
  CHECK(matches(second, 1));
}

TEST_CASE("a flow can be set before the handshake and after the close") {
  Link link{backend()};
  link.tx = link.tx_node.connect(link.listener.address());
  link.tx.set_flow({.weight = 2, .max_send_rate = 100 * mib, .max_receive_rate = 100 * mib});
  link.rx = link.accept();
  const Stopwatch watch;
  CHECK(link.carries(8 * mib));
  CHECK(watch.elapsed() >= 60ms);
  CHECK(link.finish(link.tx.close()).error == success);
  link.tx.set_flow({.max_send_rate = 1});
  CHECK(link.tx.stats().state == hr::ChannelState::closed);
}

TEST_CASE("a weight that cannot be used is refused, and the channel is unharmed") {
  Link link{backend()};
  const auto refusal = [](hr::Channel& channel, double weight) {
    return thrown_by([&] { channel.set_flow({.weight = weight}); }).code;
  };
  using Limits = std::numeric_limits<double>;
  for (const double weight : {0.0, -1.0, Limits::infinity(), Limits::quiet_NaN()})
    CHECK(refusal(link.tx, weight) == hr::Errc::bad_option);
  hr::Channel empty;
  CHECK(refusal(empty, 1) == hr::Errc::invalid_handle);
  CHECK(link.carries(large));
}

}  // namespace
}  // namespace test
