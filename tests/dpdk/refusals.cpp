// What cannot work says why, and what to do.
#include "dpdk/harness/backends.hpp"
#include "dpdk/harness/bridge.hpp"
#include "dpdk/harness/refusal.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/namespaces.hpp"

namespace test {
namespace {

const std::string some_address = "192.0.2.1/24";

// Returns why a channel between the two fails.
std::string why_no_channel(const Backend& dialling, const Backend& listening) {
  hr::AnyNode dialler = dialling.node();
  hr::AnyNode acceptor = listening.node();
  const hr::Listener listener = acceptor.listen(listening.listen);
  hr::Channel channel = dialler.connect(listener.address());
  hr::Request ready = channel.ready();
  repeat_until([&] {
    acceptor.poll(1ms);
    return ready.test();
  });
  EXPECT(ready.wait(0s).error);
  return channel.stats().reason;
}

TEST_CASE("bad options are refused by name") {
  check_in_child([] {
    enter_empty_network();
    const std::string device = "net_af_packet0,iface=lo";
    const auto refused = [](const hr::DpdkOptions& options, const std::string& name) {
      node_refused(on_port(options), {name});
    };
    for (const char* const address : {"", "192.0.2.1/33", "192.0.2/24", "192.0.2.1/x", "2001:db8::1/64"}) {
      refused({.device = device, .address = address}, "dpdk.address");
    }
    for (const char* const gateway : {"router", "198.51.100.1"}) {
      refused({.device = device, .address = some_address, .gateway = gateway}, "dpdk.gateway");
    }
    refused({.mtu = 100}, "dpdk.mtu");
    refused({.device = device, .address = some_address, .mtu = 16000}, "dpdk.mtu");
    refused({.nodes = 0}, "dpdk.nodes");
    refused({.udp_port = 65535}, "dpdk.udp_port");
  });
}

TEST_CASE("a missing device is named, and the process can go on") {
  check_in_child([] {
    enter_empty_network();
    node_refused(on_port({.device = "ffff:ff:1f.7", .address = some_address}),
                 {"ffff:ff:1f.7", "dpdk-devbind"});
    node_refused(on_port({.device = "net_pigeon0", .address = some_address}), {"net_pigeon0", "driver"});
    const hr::DpdkOptions absent{.device = "net_af_packet0,iface=absent", .address = some_address};
    node_refused(on_port(absent), {"absent"});
    EXPECT(Link{dpdk_backend()}.carries());

    Link on_tcp_alone{on_port(absent, dpdk_tcp_backend())};
    EXPECT(on_tcp_alone.carries(large));
    const hr::TransportReport report = on_tcp_alone.tx_node.report().at(0);
    EXPECT(!report.usable && contains(report.detail, "absent"));
  });
}

TEST_CASE("af_packet without permission says which it needs") {
  check_in_child([] {
    enter_empty_network();
    enter_namespaces(0);  // whose root has no say in that network
    node_refused(on_port({.device = "net_af_packet0,iface=lo", .address = some_address}), {"CAP_NET_RAW"});
  });
}

TEST_CASE("an EAL that cannot start says so each time") {
  check_in_child([] {
    const Backend broken = on_port({.eal = {"--no-pci", "--no-shconf", "--huge-dir=/nowhere", "-m", "64"}});
    node_refused(broken, {"cannot start DPDK", "hugepages"});
    node_refused(dpdk_backend(), {"cannot start DPDK"});
  });
}

TEST_CASE("a child forked after the EAL started is told to fork first") {
  check_in_child([] {
    Backend inherited = dpdk_backend();
    inherited.factory = dpdk_plugin().swift;
    Link link{inherited};
    Child{[&](const Line&) { node_refused(inherited, {"fork first"}); }}.join();
    EXPECT(link.carries(large));
  });
}

TEST_CASE("a port takes only so many nodes, and only with the same options") {
  check_in_child([] {
    const Bridge bridge;
    hr::DpdkOptions port = bridge.plug();
    port.nodes = 2;
    std::array nodes{on_port(port).node(), on_port(port).node()};
    node_refused(on_port(port), {"dpdk.nodes"});
    destroy(nodes[0]);
    hr::DpdkOptions different = port;
    different.address = some_address;
    node_refused(on_port(different), {"another node"});
    EXPECT(Link{on_port(port), on_port(bridge.plug())}.carries(large));
  });
}

TEST_CASE("a peer that cannot be reached is explained") {
  check_in_child([] {
    const Bridge bridge;
    Backend hasty = dpdk_backend();
    hasty.options.handshake_timeout = 1s;
    const Backend near = on_port(bridge.plug(), hasty);
    Backend far = on_port(bridge.plug(), hasty);
    expect_mentions(why_no_channel(near, hasty), {"dpdk.device"});
    bridge.drop("ether type ip");
    expect_mentions(why_no_channel(near, far), {"no answer", "UDP"});
    bridge.drop("ether type arp");
    expect_mentions(why_no_channel(near, far), {"ARP"});
    far.options.dpdk.address = some_address;
    expect_mentions(why_no_channel(near, far), {"dpdk.gateway"});
  });
}

}  // namespace
}  // namespace test
