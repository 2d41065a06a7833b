// Real Tcp channels through resets, cuts and paths that drop large packets.
#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/namespaces.hpp"
#include "support/nodes.hpp"
#include "support/relay.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

Backend outage_backend(const std::string& listen = "127.0.0.10:0") {
  Backend chosen = Backend::of<TcpNode>();
  chosen.listen = listen;
  chosen.options.host_timeout = 2s;
  return chosen;
}

Backend reconnecting(Backend chosen) {
  chosen.options.reconnect = true;
  return chosen;
}

// Sends small and large messages, runs `fault` while they are on their way, and checks that each comes once.
void carry_through(Link& link, const std::function<void()>& fault) {
  constexpr std::uint64_t count = 12;
  const auto size_of = [](std::uint64_t number) { return number % 2 == 0 ? large : number; };
  const std::uint64_t before = link.rx.stats().messages_received;
  std::vector<Bytes> sources;
  std::vector<hr::Request> sends;
  for (std::uint64_t number = 0; number < count; ++number) {
    sources.push_back(pattern(size_of(number), number));
    sends.push_back(link.tx.send(hr::Tag{number}, std::span{sources.back()}));
  }
  for (std::uint64_t number = 0; number < count; ++number) {
    Bytes destination(size_of(number));
    hr::Request receive = link.rx.recv(hr::any_tag, std::span{destination});
    if (number == 2) {
      link.poll_until([&] { return touched(destination); });
      fault();
    }
    const hr::Result got = link.finish(receive);
    EXPECT_OK(got);
    EXPECT(got.tag == hr::Tag{number} && matches(destination, number));
  }
  EXPECT_CODE(link.finish_all(sends), success);
  EXPECT(link.rx.stats().messages_received == before + count);
}

void poll_for(Link& link, Millis time) {
  const Stopwatch watch;
  link.poll_until([&] {
    link.tx_node.poll(1ms);
    return watch.elapsed() >= time;
  });
}

// The kernel ends the cut, so a starved test cannot make it longer.
void cut_host(const std::string& host, Millis time) {
  nft("add table ip cuts; add set ip cuts hosts { type ipv4_addr; flags timeout; };"
      "add chain ip cuts in { type filter hook input priority 0; };"
      "add rule ip cuts in ip saddr @hosts drop; add rule ip cuts in ip daddr @hosts drop;"
      "add element ip cuts hosts { " +
      host + " timeout " + std::to_string(time.count()) + "ms }");
}

TEST_CASE("with reconnect at either end, a lone rail that is reset is replaced, again and again") {
  const bool dialler_asks = GENERATE(false, true);
  const Connections which = GENERATE(Connections::rails, Connections::all);
  CAPTURE(dialler_asks, which);
  const Backend plain = outage_backend();
  Link link{dialler_asks ? reconnecting(plain) : plain, dialler_asks ? plain : reconnecting(plain)};
  for (int round = 0; round < 3; ++round)
    carry_through(link, [&] { EXPECT(reset_connections(link.listener.address(), which) != 0); });
  CHECK(link.tx.stats().rails.at(0).failovers == 3);
  CHECK(link.finish(link.tx.close()).error == success);
}

TEST_CASE("without reconnect, a lone rail that is reset ends the channel at both ends") {
  Link link{outage_backend()};
  Bytes idle(small);
  std::array receives{link.tx.recv(tag, std::span{idle}), link.rx.recv(tag, std::span{idle})};
  REQUIRE(reset_connections(link.listener.address(), Connections::rails) == 1);
  for (hr::Request& receive : receives) CHECK(link.finish(receive).error == hr::Errc::peer_lost);
}

TEST_CASE("with a peer that cannot resume, reconnect changes nothing") {
  Relay relay;
  relay.hide("+resume");
  Link link{reconnecting(outage_backend()), &relay};
  CHECK(link.carries(large));
  // Only a rail whose chunks are acknowledged is timed.
  CHECK(link.tx.stats().rails.at(0).delay == 0s);
  Bytes idle(small);
  std::array receives{link.tx.recv(tag, std::span{idle}), link.rx.recv(tag, std::span{idle})};
  relay.reset();
  for (hr::Request& receive : receives) CHECK(link.finish(receive).error == hr::Errc::peer_lost);
  CHECK(link.listener.stats().refused == 0);
}

TEST_CASE("a set-up socket that is reset is replaced, and brings the peer's last word") {
  Link link{GENERATE(false, true) ? Backend::of<ShmNode>() : outage_backend()};
  for (int round = 0; round < 2; ++round) {
    REQUIRE(reset_connections(link.listener.address(), Connections::set_up) == 1);
    link.poll_until([&] { return count_connections(link.listener.address(), Connections::set_up) == 1; });
    link.settle();
    CHECK(link.carries(large));
  }
  Bytes idle(small);
  hr::Request receive = link.rx.recv(tag, std::span{idle});
  destroy(link.tx);
  CHECK(link.finish(receive).error == hr::Errc::closed);
}

TEST_CASE("a set-up socket is replaced even if its replacement is reset before it has brought the terms") {
  Link link{outage_backend()};
  const std::string address = link.listener.address();
  REQUIRE(reset_connections(address, Connections::set_up) == 1);
  repeat_until([&] {
    link.tx_node.poll(1ms);
    return count_connections(address, Connections::set_up) == 1;
  });
  // The listener takes the hello, and the dialler does not see the welcome.
  while (link.rx_node.poll(50ms)) continue;
  REQUIRE(reset_connections(address, Connections::set_up) == 1);
  poll_for(link, 800ms);
  CHECK(link.carries(large));
}

TEST_CASE("a channel outlives its set-up socket while the dialler is busy and the listener is gone") {
  Link link{outage_backend()};
  const std::string address = link.listener.address();
  destroy(link.listener);
  REQUIRE(reset_connections(address, Connections::set_up) == 1);
  Bytes idle(small);
  hr::Request receive = link.rx.recv(other_tag, std::span{idle});
  CHECK(receive.wait(4500ms).error == hr::Errc::timed_out);
  poll_for(link, 300ms);
  CHECK(link.carries(large));
  destroy(link.tx);
  CHECK(link.finish(receive).error == hr::Errc::peer_lost);
}

TEST_CASE("a channel is not resumed with another node that has taken the peer's port") {
  const Backend chosen = reconnecting(outage_backend());
  Link link{chosen};
  const std::string address = link.listener.address();
  destroy(link.listener);
  hr::AnyNode other = chosen.node();
  hr::Listener stranger = other.listen(address);
  REQUIRE(reset_connections(address, Connections::all) == 2);
  Bytes idle(small);
  hr::Request receive = link.tx.recv(tag, std::span{idle});
  repeat_until([&] {
    other.poll();
    return receive.test();
  });
  CHECK(receive.wait().error == hr::Errc::peer_lost);
  CHECK_FALSE(stranger.try_accept().has_value());

  // The accepting end cannot dial, so it waits for as long as an outage may last.
  CHECK(link.rx.recv(tag, std::span{idle}).wait(patience()).error == hr::Errc::peer_lost);
  CHECK(contains(link.rx.stats().reason, "was reset"));
}

TEST_CASE("two rails survive cuts that overlap") {
  check_in_child([] {
    enter_empty_network();
    Backend chosen = outage_backend("127.0.0.10:0,127.0.0.11:0");
    chosen.options.host_timeout = 10s;
    Link link{chosen};
    cut_host("127.0.0.10", 1500ms);
    link.poll_until([&] { return link.carries(large) && link.tx.stats().rails.at(0).failovers != 0; });
    carry_through(link, [] { cut_host("127.0.0.11", 1h); });
    EXPECT_OK(link.finish(link.tx.close()));
  });
}

TEST_CASE("a lone rail survives a cut that is only just shorter than host_timeout") {
  const bool busy = GENERATE(false, true);
  CAPTURE(busy);
  check_in_child([&] {
    enter_empty_network();
    Link link{outage_backend()};
    // The cut then begins just before a keep-alive would have been answered.
    poll_for(link, 850ms);
    if (busy) return carry_through(link, [] { cut_host("127.0.0.10", 1900ms); });
    cut_host("127.0.0.10", 1900ms);
    poll_for(link, 3500ms);
    EXPECT(link.carries(large));
  });
}

TEST_CASE("a set-up message that is sent late in an outage does not put off its end") {
  check_in_child([] {
    enter_empty_network();
    Backend chosen = reconnecting(outage_backend());
    chosen.options.host_timeout = 4s;
    Link link{chosen};
    Bytes idle(small);
    hr::Request receive = link.tx.recv(tag, std::span{idle});
    link.settle();
    cut_host("127.0.0.10", 1h);
    const Stopwatch watch;
    poll_for(link, 4s);
    EXPECT(reset_connections(link.listener.address(), Connections::rails) == 1);
    EXPECT_CODE(link.finish(receive).error, hr::Errc::host_lost);
    EXPECT(watch.elapsed() < 9s);
  });
}

TEST_CASE("replacing rails does not go on for ever on a path that drops large packets") {
  const std::string listen = GENERATE("127.0.0.10:0", "127.0.0.10:0,127.0.0.11:0");
  CAPTURE(listen);
  check_in_child([&] {
    enter_empty_network();
    ip({"link", "set", "lo", "mtu", "9000", "gso_max_segs", "1"});
    nft("add table ip mtu; add chain ip mtu in { type filter hook input priority 0; };"
        "add rule ip mtu in meta length > 1500 drop");
    Link link{reconnecting(outage_backend(listen))};
    EXPECT(link.carries(100));
    Bytes source(large);
    Bytes destination(large);
    hr::Request receive = link.rx.recv(tag, std::span{destination});
    const Stopwatch watch;
    EXPECT_CODE(link.finish(link.tx.send(tag, std::span{source})).error, hr::Errc::host_lost);
    EXPECT(watch.elapsed() < 8s);
    EXPECT(link.finish(receive).error != success);
    EXPECT(contains(link.tx.stats().reason, "MTU") && contains(link.rx.stats().reason, "MTU"));
  });
}

}  // namespace
}  // namespace test
