// Many peers, and several nodes, on one port.
#include "dpdk/harness/backends.hpp"
#include "dpdk/harness/bridge.hpp"
#include "dpdk/harness/sharing.hpp"
#include "rdma/harness/exchange.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"

namespace test {
namespace {

TEST_CASE("forty peers send to one port at once") {
  check_in_child([] {
    constexpr std::size_t count = 40;
    constexpr std::size_t size = 256 * kib;
    const Bridge bridge;
    Link link{on_port(bridge.plug()), on_port(bridge.plug())};
    std::array others{on_port(bridge.plug()).node(), on_port(bridge.plug()).node()};
    const auto poll_all = [&] {
      link.poll();
      for (hr::AnyNode& node : others) node.poll();
    };
    std::vector<hr::Channel> channels;
    std::vector<Bytes> sources;
    std::vector<Bytes> destinations(count, Bytes(size));
    for (std::size_t index = 0; index < count; ++index) {
      hr::AnyNode& node = index % 3 == 2 ? link.tx_node : others.at(index % 3);
      channels.push_back(node.connect(link.listener.address()));
      repeat_until([&] {
        poll_all();
        std::optional<hr::Channel> accepted = link.listener.try_accept();
        if (accepted) channels.push_back(std::move(*accepted));
        return accepted.has_value();
      });
      sources.push_back(pattern(size, index));
    }
    std::vector<hr::Request> requests;
    for (std::size_t index = 0; index < count; ++index) {
      requests.push_back(channels[2 * index].send(tag, std::span{sources[index]}));
      requests.push_back(channels[2 * index + 1].recv(tag, std::span{destinations[index]}));
    }
    repeat_until([&] {
      poll_all();
      return std::ranges::all_of(requests, &hr::Request::test);
    });
    EXPECT_CODE(link.finish_all(requests), success);
    EXPECT(destinations == sources);
  });
}

TEST_CASE("nodes on threads share a port, and one that does not poll blocks nobody") {
  check_in_child([] {
    const Bridge bridge;
    const hr::ChannelStats stats = echo_from_shared_port(on_port(bridge.plug()), on_port(bridge.plug()));
    EXPECT(fallback_about(stats, "dpdk flow steering"));
  });
}

TEST_CASE("two nodes on one port meet without the wire") {
  check_in_child([] {
    const Bridge bridge;
    const Backend shared = on_port(bridge.plug());
    bridge.shell("ip link set switch down");
    Link link{shared};
    exchange_everything(link, large + 5);
    const std::string detail = link.tx.stats().rails.at(0).detail;
    EXPECT(contains(detail, ":7400 to ") && contains(detail, ":7401"));
  });
}

}  // namespace
}  // namespace test
