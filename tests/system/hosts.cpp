// Two hosts: network namespaces joined by a veth.
#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/namespaces.hpp"
#include "support/nodes.hpp"
#include "support/process.hpp"
#include "support/relay.hpp"

namespace test {
namespace {

// The far host listens, echoes once, and then runs `then`. This process is the near host.
struct TwoHosts {
  explicit TwoHosts(const Backend& chosen, const std::function<void(Remote&)>& then = &Remote::serve)
      : far{start_far_host([&](const Line& near) { run_far_host(chosen, near, then); })},
        node{chosen.node()},
        channel{node.connect(far.line().hear())} {}

  static void run_far_host(Backend chosen, const Line& near, const std::function<void(Remote&)>& then) {
    chosen.options.trust_network = true;
    hr::AnyNode own = chosen.node();
    hr::Listener listener = own.listen(far_host + ":0");
    near.say(listener.address());
    Remote remote{.node = std::move(own), .channel = accept_from(listener), .parent = near};
    give_echo(remote.node, remote.channel);
    then(remote);
  }

  Child far;
  hr::AnyNode node;
  hr::Channel channel;
};

Backend with_short_host_timeout(Backend chosen) {
  chosen.options.host_timeout = 2s;
  return chosen;
}

TEST_CASE("between hosts, a node with Shm and Tcp falls back and gives the reason") {
  check_in_child([] {
    TwoHosts hosts{Backend::of<ShmTcpNode>()};
    ask_echo(hosts.node, hosts.channel);
    const hr::ChannelStats stats = hosts.channel.stats();
    EXPECT(stats.rails.size() == 1);
    EXPECT(stats.rails[0].transport == "tcp");
    EXPECT(stats.rails[0].address.starts_with(far_host));
    EXPECT(!fallback_about(stats, "shm").value_or("").empty());
  });
}

TEST_CASE("on a host with a bridge's, a link-local and a routed address, rails go only to a forwarded port") {
  check_in_child([] {
    enter_empty_network();
    ip({"link", "add", "docker0", "up", "type", "veth", "peer", "name", "eth0"});
    ip({"link", "set", "eth0", "up"});
    ip({"address", "add", "172.17.0.1/16", "dev", "docker0"});
    ip({"address", "add", "169.254.0.7/16", "dev", "eth0"});
    ip({"address", "add", near_host + "/24", "dev", "eth0"});
    Backend chosen = Backend::of<TcpNode>();
    chosen.options.trust_network = true;
    chosen.listen = near_host + ":0,172.17.0.1:0,169.254.0.7:0";
    Relay relay;
    Link link{chosen, &relay};
    EXPECT(link.carries(large) && relay.forwarded() >= large);
    const hr::ChannelStats stats = link.tx.stats();
    EXPECT(stats.rails.size() == 1 && stats.rails[0].address == relay.address());
  });
}

TEST_CASE("between hosts, a node with only Shm fails") {
  check_in_child([] {
    TwoHosts hosts{Backend::of<ShmNode>()};
    EXPECT_CODE(hosts.channel.ready().wait(patience()).error, hr::Errc::no_transport);
    EXPECT(contains(hosts.channel.stats().reason, "shm"));
  });
}

TEST_CASE("off loopback SEND_ZC is tried, and given up when the kernel copies") {
  check_in_child([] {
    if (const std::string why = why_no_io_uring(); !why.empty()) throw Unsupported{why};
    if (!kernel_is_at_least(6, 2)) throw Unsupported{"kernels before 6.2 do not report their copies"};
    TwoHosts hosts{Backend::of<TcpNode>()};
    EXPECT_OK(hosts.channel.ready().wait(patience()));
    EXPECT(!fallback_about(hosts.channel.stats(), "copie"));
    ask_echo(hosts.node, hosts.channel);
    const hr::ChannelStats stats = hosts.channel.stats();
    EXPECT(fallback_about(stats, "copie"));  // a veth always copies
    EXPECT(stats.bytes_copied >= stats.bytes_sent + stats.bytes_received);
  });
}

TEST_CASE("a host that goes silent is lost soon after host_timeout") {
  const bool sending = GENERATE(false, true);
  CAPTURE(sending);
  check_in_child([&] {
    TwoHosts hosts{with_short_host_timeout(Backend::of<TcpNode>()), [](Remote& remote) {
                     remote.serve();
                     // With no address, the host drops what comes and tells nobody.
                     ip({"address", "flush", "dev", far_device});
                     remote.parent.say("silent");
                     remote.parent.hear();
                   }};
    ask_echo(hosts.node, hosts.channel);
    hosts.far.line().say();
    hosts.far.line().hear();

    const Stopwatch watch;
    hr::Buffer buffer = hosts.node.allocate(large);
    hr::Request request = sending ? hosts.channel.send(tag, buffer) : hosts.channel.recv(tag, buffer);
    EXPECT_CODE(request.wait(patience()).error, hr::Errc::host_lost);
    EXPECT(watch.elapsed() < 6s);
    EXPECT(contains(hosts.channel.stats().reason, far_host));
  });
}

TEST_CASE("a frozen peer on a live host is not lost, even with its socket full") {
  check_in_child([] {
    constexpr std::size_t count = 1000;
    constexpr std::size_t size = 16 * kib;
    Backend chosen = with_short_host_timeout(Backend::of<TcpNode>());
    chosen.options.max_unread_bytes = 2 * count * size;  // so that only the socket holds the sends back
    TwoHosts hosts{chosen};
    ask_echo(hosts.node, hosts.channel);
    hosts.far.freeze();

    const hr::Buffer source = hosts.node.allocate(size);
    std::vector<hr::Request> sends(count);
    for (hr::Request& send : sends) send = hosts.channel.send(tag, source);
    hr::Request flush = hosts.channel.flush();
    EXPECT_CODE(flush.wait(4s).error, hr::Errc::timed_out);
    hosts.far.thaw();
    EXPECT_OK(flush.wait(patience()));
  });
}

}  // namespace
}  // namespace test
