// Several real Tcp connections to one address.
#include <sys/socket.h>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/namespaces.hpp"
#include "support/nodes.hpp"
#include "support/process.hpp"
#include "support/relay.hpp"

namespace test {
namespace {

Backend with_connections(std::uint32_t count) {
  Backend chosen = Backend::of<TcpNode>();
  chosen.options.tcp.connections = count;
  return chosen;
}

std::uint32_t open_connections(const hr::Channel& channel) { return channel.stats().rails.at(0).connections; }

// The far host lets the near one read a pattern. The kernel holds each of its connections to 2 MB/s.
struct CappedHost {
  static constexpr std::size_t size = 2 * mib;

  CappedHost() : far{start_far_host(&run)}, channel{node.connect(far.line().hear())} {
    EXPECT_OK(channel.recv(tag, std::as_writable_bytes(std::span{&token, 1})).wait(patience()));
  }

  static void run(const Line& near) {
    Backend chosen = Backend::of<TcpNode>();
    chosen.options.trust_network = true;
    hr::AnyNode own = chosen.node();
    hr::Listener listener = own.listen(far_host + ":0");
    // Accepted sockets inherit this. It fails for the descriptors that are no sockets.
    const unsigned rate = 2'000'000;
    for (const int fd : open_descriptors())
      ::setsockopt(fd, SOL_SOCKET, SO_MAX_PACING_RATE, &rate, sizeof rate);
    near.say(listener.address());
    hr::Buffer source = filled(own, size, 1);
    Remote remote{.node = std::move(own), .channel = accept_from(listener), .parent = near};
    hr::Window window = remote.channel.expose(source, hr::Access::read);
    const hr::WindowToken shared = window.token();
    EXPECT_OK(remote.channel.send(tag, std::as_bytes(std::span{&shared, 1})).wait(patience()));
    remote.serve();
  }

  // Reads and checks the pattern again and again, until `seen` has been true at some moment.
  void read_until(const std::function<bool()>& seen) {
    bool was_seen = false;
    repeat_until([&] {
      Bytes destination(size);
      hr::Request read = channel.read(token, 0, std::span{destination});
      repeat_until([&] {
        node.poll(1ms);
        was_seen = was_seen || seen();
        return read.done();
      });
      EXPECT_OK(read.wait());
      EXPECT(matches(destination, 1));
      return was_seen;
    });
  }

  Child far;
  hr::AnyNode node = Backend::of<TcpNode>().node();
  hr::Channel channel;
  hr::WindowToken token;
};

TEST_CASE("a number of connections at either end holds for both, and the smaller of two") {
  const auto [dialling, listening, expected] = GENERATE(table<std::uint32_t, std::uint32_t, std::uint32_t>(
      {{0, 0, 1}, {4, 0, 4}, {0, 3, 3}, {5, 2, 2}, {1, 8, 1}}));
  Link link{with_connections(dialling), with_connections(listening)};
  const std::uint32_t count = expected;
  link.poll_until([&] { return open_connections(link.tx) == count && open_connections(link.rx) == count; });
  CHECK(link.carries(large));
  CHECK(link.tx.stats().rails.size() == 1);
  CHECK(link.finish(link.tx.close()).error == success);
}

TEST_CASE("too many connections are refused") {
  CHECK(contains(thrown_by([] { return with_connections(65).node(); }).text, "at most 64"));
}

TEST_CASE("a peer of an earlier release gets one connection, and the stats say why") {
  Relay relay;
  relay.hide("+connections");
  Link link{with_connections(4), &relay};
  CHECK(link.carries(large));
  CHECK(open_connections(link.tx) == 1);
  CHECK(contains(fallback_about(link.tx.stats(), "tcp connections").value_or(""), "earlier release"));
}

TEST_CASE("a channel opens more connections when the kernel caps each") {
  check_in_child([] {
    CappedHost host;
    host.read_until([&] { return open_connections(host.channel) >= 8; });
  });
}

TEST_CASE("a process that is short of descriptors opens no more connections, and says why") {
  check_in_child([] {
    CappedHost host;
    std::vector<Socket> others;
    while (others.empty() || others.back().fd() < 64) others.push_back(Socket::bound("127.0.0.1"));
    limit_descriptors(100);
    host.read_until([&] { return fallback_about(host.channel.stats(), "ulimit -n").has_value(); });
    EXPECT(open_connections(host.channel) == 1);
  });
}

}  // namespace
}  // namespace test
