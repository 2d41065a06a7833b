// Names with several addresses, load balancers, and the odd outcomes of `connect`.
#include <sched.h>
#include <sys/mount.h>

#include <filesystem>
#include <fstream>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/link.hpp"
#include "support/namespaces.hpp"
#include "support/nodes.hpp"
#include "support/socket.hpp"
#include "support/trace.hpp"

namespace test {
namespace {

// Enters an empty network in which the name peer.test has these addresses.
void enter_network_naming(std::initializer_list<const char*> hosts, const std::string& file) {
  enter_empty_network();
  {
    std::ofstream lines{file};
    for (const char* const host : hosts) lines << host << " peer.test\n";
  }
  checked(::unshare(CLONE_NEWNS), "unshare");
  if (::mount(file.c_str(), "/etc/hosts", nullptr, MS_BIND, nullptr) != 0)
    throw Unsupported{"/etc/hosts cannot be covered here"};
}

void drop_all_but(const std::string& host) {
  nft("add table ip walls; add chain ip walls in { type filter hook input priority 0; };"
      "add rule ip walls in tcp dport 7000 ip daddr != " +
      host + " drop");
}

TEST_CASE("a name's silent addresses do not hold up the one that answers") {
  const std::string open = GENERATE("127.0.0.2", "127.0.0.4");
  const ScratchFile hosts;
  check_in_child([&] {
    enter_network_naming({"127.0.0.2", "127.0.0.3", "127.0.0.4"}, hosts.path());
    drop_all_but(open);
    hr::AnyNode node = make_node<TcpNode>({});
    const hr::Listener listener = node.listen(open + ":7000");
    hr::Channel channel = node.connect("peer.test:7000");
    EXPECT_OK(channel.ready().wait(patience()));
    EXPECT(channel.stats().rails.at(0).address == open + ":7000");
  });
}

TEST_CASE("after a reset, a channel waits for its own address, though another of the name answers") {
  const ScratchFile hosts;
  check_in_child([&] {
    enter_network_naming({"127.0.0.2", "127.0.0.3"}, hosts.path());
    hr::AnyNode node = make_node<TcpNode>({.reconnect = true});
    hr::Listener listener = node.listen("127.0.0.2:7000");
    hr::Channel dialled = node.connect("peer.test:7000");
    hr::Channel accepted = accept_from(listener);
    EXPECT_OK(dialled.ready().wait(patience()));
    hr::AnyNode other = make_node<TcpNode>({});
    const hr::Listener stranger = other.listen("127.0.0.3:7000");
    EXPECT(reset_connections(listener.address(), Connections::all) == 2);
    drop_all_but("127.0.0.3");
    const Stopwatch watch;
    repeat_until([&] {
      node.poll(1ms);
      other.poll();
      return watch.elapsed() > 800ms;
    });
    nft("delete table ip walls");
    Bytes bytes(small);
    EXPECT_OK(dialled.send(tag, std::span{bytes}).wait(patience()));
    EXPECT_OK(accepted.recv(tag, std::span{bytes}).wait(patience()));
    EXPECT(stranger.stats().refused == 0);
  });
}

TEST_CASE("a failure to connect names every address, silent or refusing") {
  const ScratchFile hosts;
  check_in_child([&] {
    enter_network_naming({"127.0.0.2", "127.0.0.3"}, hosts.path());
    drop_all_but("127.0.0.3");
    hr::AnyNode node = make_node<TcpNode>({.handshake_timeout = 1500ms});
    hr::Channel channel = node.connect("peer.test:7000");
    EXPECT_CODE(channel.ready().wait(patience()).error, hr::Errc::handshake_timeout);
    EXPECT(contains(channel.stats().reason, "127.0.0.2:7000 (cannot connect to 127.0.0.3:7000"));
  });
}

TEST_CASE("a socket that the kernel joins to itself counts as refused, and leaves the port free") {
  check_in_child([] {
    enter_empty_network();
    if (!(std::ofstream{"/proc/sys/net/ipv4/ip_local_port_range"} << "7000 7000" << std::flush))
      throw Unsupported{"the range of local ports cannot be set here"};
    hr::AnyNode node = make_node<TcpNode>({});
    hr::Channel channel = node.connect("127.0.0.1:7000");
    EXPECT(channel.ready().wait(patience()).error == std::errc::connection_refused);
    const hr::Listener listener = node.listen("127.0.0.1:7000");

    // The listener now has the only port that a dialler could leave from.
    channel = node.connect("127.0.0.1:7000");
    EXPECT(channel.ready().wait(patience()).error == std::errc::address_not_available);
    EXPECT(contains(channel.stats().reason, "no free port"));
  });
}

TEST_CASE("an address that a route forbids, or that has none, fails at once and says so") {
  check_in_child([] {
    enter_empty_network();
    ip({"route", "add", "prohibit", "192.0.2.9"});
    hr::AnyNode node = make_node<TcpNode>({});
    hr::Channel forbidden = node.connect("192.0.2.9:7000");
    EXPECT(forbidden.ready().wait(patience()).error == std::errc::permission_denied);
    EXPECT(contains(forbidden.stats().reason, "forbids"));
    EXPECT(node.connect("192.0.2.8:7000").ready().wait(patience()).error == std::errc::network_unreachable);
  });
}

TEST_CASE("a load balancer that never leads to the same process twice is named") {
  check_in_child([] {
    enter_empty_network();
    nft("add table ip lb; add chain ip lb out { type nat hook output priority -100; };"
        "add rule ip lb out ip daddr 127.0.0.100 dnat to numgen inc mod 1000 "
        "map { 0 : 127.0.0.1, 1-999 : 127.0.0.2 }");
    hr::AnyNode first = make_node<TcpNode>({});
    hr::AnyNode second = make_node<TcpNode>({});
    const std::array listeners{first.listen("127.0.0.1:7000"), second.listen("127.0.0.2:7000")};
    hr::AnyNode node = make_node<TcpNode>({});
    hr::Channel channel = node.connect("127.0.0.100:7000");
    hr::Request ready = channel.ready();
    repeat_until([&] {
      first.poll();
      second.poll();
      return ready.test();
    });
    EXPECT_CODE(ready.wait().error, hr::Errc::no_transport);
    EXPECT(contains(channel.stats().reason, "load balancer"));
  });
}

}  // namespace
}  // namespace test
