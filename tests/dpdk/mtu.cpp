// Frame sizes: agreeing on one, jumbo frames, and a path that does not carry them.
#include "dpdk/harness/backends.hpp"
#include "dpdk/harness/bridge.hpp"
#include "rdma/harness/exchange.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"

namespace test {
namespace {

void expect_mtu(const Link& link, unsigned mtu) {
  for (const hr::ChannelStats& stats : {link.tx.stats(), link.rx.stats()}) {
    EXPECT(contains(stats.rails.at(0).detail, "MTU " + std::to_string(mtu)));
  }
}

void carry_sizes_around(Link& link, std::size_t mtu) {
  for (std::size_t size = mtu - 130; size <= mtu + 10; ++size) EXPECT(link.carries(size));
}

TEST_CASE("the smaller MTU of the two ends is used") {
  const bool dialler_has_more = GENERATE(false, true);
  CAPTURE(dialler_has_more);
  check_in_child([&] {
    const Bridge bridge;
    Link link{on_port(bridge.plug(dialler_has_more ? 1500 : 576)),
              on_port(bridge.plug(dialler_has_more ? 576 : 1500))};
    expect_mtu(link, 576);
    carry_sizes_around(link, 576);
    carry_sizes_around(link, 1500);
    exchange_everything(link, large + 5);
  });
}

TEST_CASE("memif carries jumbo frames, and agrees on an MTU too") {
  check_in_child([] {
    Link jumbo{dpdk_backend()};
    expect_mtu(jumbo, 9000);
    carry_sizes_around(jumbo, 9000);
    Link mixed{dpdk_backend(), on_port({.mtu = 1500})};
    expect_mtu(mixed, 1500);
    exchange_everything(mixed, large + 5);
  });
}

TEST_CASE("a path that loses big frames is named") {
  check_in_child([] {
    const Bridge bridge;
    Link link{on_port(bridge.plug()), on_port(bridge.plug())};
    bridge.drop("meta length gt 1400");
    EXPECT(link.carries(small));
    const Bytes source = pattern(large, 1);
    Bytes destination(large);
    const Stopwatch watch;
    std::array requests{link.tx.send(tag, std::span{source}), link.rx.recv(tag, std::span{destination})};
    EXPECT(link.finish(requests[0]).error);
    EXPECT(watch.elapsed() < hr::Options{}.host_timeout);
    EXPECT(contains(link.tx.stats().reason, "MTU"));
    EXPECT(link.finish(requests[1]).error);
    EXPECT(bridge.dropped() > 0);
  });
}

}  // namespace
}  // namespace test
