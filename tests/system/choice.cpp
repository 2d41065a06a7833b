// How two nodes agree on a transport.
#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/nodes.hpp"

namespace test {
namespace {

// A channel between nodes of two types. It may have failed.
struct Meeting {
  Meeting(const Backend& dialling, const Backend& listening) : node{dialling.node()}, hub{listening} {
    hr::Request ready = channel.ready();
    repeat_until([&] {
      hub.node.poll();
      return ready.test();
    });
  }

  hr::AnyNode node;
  Hub hub;
  hr::Channel channel = node.connect(hub.listener.address());
};

TEST_CASE("a node with both transports uses the one that its peer has") {
  const bool peer_has_shm = GENERATE(false, true);
  const bool dialling = GENERATE(false, true);
  CAPTURE(peer_has_shm, dialling);
  const Backend both = Backend::of<ShmTcpNode>();
  const Backend one = peer_has_shm ? Backend::of<ShmNode>() : Backend::of<TcpNode>();
  Meeting meeting{dialling ? both : one, dialling ? one : both};
  REQUIRE(meeting.channel.ready().wait(0s).error == success);

  const hr::ChannelStats stats =
      dialling ? meeting.channel.stats() : accept_from(meeting.hub.listener).stats();
  REQUIRE(stats.rails.size() == 1);
  CHECK(stats.rails[0].transport == (peer_has_shm ? "shm" : "tcp"));
  CHECK(fallback_about(stats, "shm").has_value() == !peer_has_shm);
}

TEST_CASE("nodes that share no transport say so at both ends") {
  Meeting meeting{Backend::of<ShmNode>(), Backend::of<TcpNode>()};
  CHECK(meeting.channel.ready().wait(0s).error == hr::Errc::no_transport);
  CHECK(contains(meeting.channel.stats().reason, "shm"));
  repeat_until([&] {
    meeting.hub.node.poll();
    return meeting.hub.listener.stats().refused > 0;
  });
  CHECK_FALSE(meeting.hub.listener.try_accept().has_value());
  CHECK_FALSE(meeting.hub.listener.stats().last_refusal.empty());
}

TEST_CASE("report lists the transports in the order of the node's type") {
  const std::vector<hr::TransportReport> report = make_node<ShmTcpNode>({}).report();
  REQUIRE(report.size() == 2);
  CHECK(report[0].transport == "shm");
  CHECK(report[1].transport == "tcp");
}

}  // namespace
}  // namespace test
