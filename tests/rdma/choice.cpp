// Which device is used, and what is said when none can be.
#include "rdma/harness/site.hpp"
#include "rdma/harness/spy.hpp"
#include "rdma/harness/veth.hpp"
#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/nodes.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

std::string route_of(const hr::Channel& channel) { return channel.stats().rails.at(0).detail; }

Backend on_loopback() {
  Backend chosen = backend();
  chosen.listen = "127.0.0.1:0";
  chosen.options.local_address.clear();
  chosen.options.trust_network = false;
  return chosen;
}

TEST_CASE("ends that meet on loopback use one of the host's RDMA addresses, and stats name it") {
  Link link{on_loopback()};
  CHECK(link.carries(large));
  const std::string route = route_of(link.tx);
  CAPTURE(route);
  CHECK(route == route_of(link.rx));
  CHECK(contains(link.tx_node.report().at(0).detail, route.substr(0, route.find(" port "))));
  CHECK(contains(route, ", GID "));
}

TEST_CASE("on loopback, it is the host's first", "[guest]") {
  const std::string first = guest_shell("ip -4 -oneline address show scope global | sed -n 1p");
  const std::string route = route_of(Link{on_loopback()}.tx);
  CAPTURE(first, route);
  CHECK(route.starts_with(contains(first, " a0 ") ? "rxe0" : "rxe1"));
}

TEST_CASE("the route picks the device and the GID, again for each channel", "[guest]") {
  Backend chosen = backend();
  const std::string from = chosen.options.local_address;
  const std::string to = host_of(chosen.listen);
  chosen.options.local_address.clear();
  hr::AnyNode node = chosen.node();
  for (const auto& [host, device] : {std::pair{from, "rxe0"}, std::pair{to, "rxe1"}}) {
    const hr::Listener listener = node.listen(host + ":0");
    hr::Channel channel = node.connect(listener.address());
    REQUIRE(channel.ready().wait(patience()).error == success);
    CHECK(route_of(channel) == std::string{device} + " port 1, GID ::ffff:" + host + ", memory windows");
  }

  const Link link{backend()};
  CHECK(route_of(link.tx).starts_with("rxe0 port 1, GID ::ffff:" + from));
  CHECK(route_of(link.rx).starts_with("rxe1 port 1, GID ::ffff:" + to));
}

TEST_CASE("a device that cannot serve is skipped with the reason, and Tcp takes over") {
  const bool port_down = GENERATE(false, true);
  const std::string reason = port_down ? "is down" : "no reliable connected queue pairs";
  CAPTURE(reason);
  const Spy spy{{.reliable_connections = port_down, .ports_up = !port_down}};

  const Thrown error = thrown_by([] { return backend().node(); });
  CHECK(error.code == hr::Errc::no_transport);
  CHECK(contains(error.text, reason));

  Link link{rdma_tcp_backend()};
  CHECK(link.carries(large));
  CHECK_FALSE(link.tx_node.report().at(0).usable);
  const hr::ChannelStats stats = link.tx.stats();
  REQUIRE(stats.rails.size() == 1);
  CHECK(stats.rails[0].transport == "tcp");
  CHECK(contains(fallback_about(stats, "rdma").value_or(""), reason));
}

TEST_CASE("a device whose link is down does not keep the others from serving", "[guest]") {
  guest_shell("ip link add spare type veth && rdma link add unplugged type rxe netdev spare");
  CHECK_NOTHROW([] {
    Link link{backend()};
    EXPECT(contains(link.tx_node.report().at(0).detail, "unplugged is skipped: port 1 is down"));
    EXPECT(link.carries(large));
  }());
  guest_shell("rdma link delete unplugged && ip link delete spare");
}

TEST_CASE("a node with only Tcp opens no device") {
  const Spy spy;
  CHECK(Link{Backend::of<TcpNode>()}.carries(large));
  CHECK(spy.devices_opened == 0);
  const hr::AnyNode with_rdma = backend().node();
  CHECK(spy.devices_opened > 0);  // so the spy can tell
}

}  // namespace
}  // namespace test
