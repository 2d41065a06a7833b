// Host names and IPv6, in a network that holds nothing else, so that no look-up leaves the test.
#include <filesystem>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/namespaces.hpp"
#include "support/nodes.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

void need_ipv6() {
  if (!std::filesystem::exists("/proc/net/if_inet6")) throw Unsupported{"this kernel has no IPv6"};
}

void expect_reachable(Hub& hub, const std::string& host) {
  hr::Channel channel = hub.node.connect(host + ":" + port_of(hub.listener.address()));
  EXPECT_OK(channel.ready().wait(patience()));
}

TEST_CASE("IPv6 carries a channel") {
  Backend chosen = GENERATE(false, true) ? Backend::of<ShmNode>() : Backend::of<TcpNode>();
  chosen.listen = "[::1]:0";
  check_in_child([&] {
    need_ipv6();
    enter_empty_network();
    Link link{chosen};
    EXPECT(link.listener.address().starts_with("[::1]:"));
    EXPECT(link.tx.stats().peer == link.listener.address());
    EXPECT(link.carries(large));
  });
}

TEST_CASE("a host name can be listened on and dialled") {
  Backend chosen = Backend::of<TcpNode>();
  // Where localhost is ::1 first, the second case has to go on to the next address.
  chosen.listen = GENERATE("localhost:0", "127.0.0.1:0");
  check_in_child([&] {
    enter_empty_network();
    Hub hub{chosen};
    expect_reachable(hub, "localhost");
  });
}

TEST_CASE("an unknown host is named") {
  check_in_child([] {
    enter_empty_network();
    hr::AnyNode node = make_node<TcpNode>({});
    for (const Thrown& error : {thrown_by([&] { return node.connect("nowhere.invalid:7000"); }),
                                thrown_by([&] { return node.listen("nowhere.invalid:7000"); })}) {
      EXPECT_CODE(error.code, hr::Errc::unknown_host);
      EXPECT(contains(error.text, "nowhere.invalid"));
    }
    EXPECT_CODE(thrown_by([&] { return node.connect("127.0.0.256:7000"); }).code, hr::Errc::bad_address);
  });
}

TEST_CASE("trust_network allows listening on every address") {
  Backend chosen = Backend::of<TcpNode>();
  chosen.options.trust_network = true;
  chosen.listen = "0.0.0.0:0";
  check_in_child([&] {
    enter_empty_network();
    Hub hub{chosen};
    expect_reachable(hub, "127.0.0.1");
  });
}

TEST_CASE("an address that is not this host's, or has no route, gives the system's error") {
  check_in_child([] {
    enter_empty_network();
    const std::string elsewhere = far_host + ":7000";
    hr::AnyNode node = make_node<TcpNode>({.trust_network = true});
    const Thrown error = thrown_by([&] { return node.listen(elsewhere); });
    EXPECT(error.code == std::errc::address_not_available);
    EXPECT(contains(error.text, elsewhere));

    hr::Channel channel = node.connect(elsewhere);
    EXPECT(channel.ready().wait(patience()).error == std::errc::network_unreachable);
    EXPECT(contains(channel.stats().reason, elsewhere));
  });
}

}  // namespace
}  // namespace test
