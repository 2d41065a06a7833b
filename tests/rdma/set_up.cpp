// How queue pairs are joined over the set-up socket, and what the device's events do to a rail.
#include <filesystem>
#include <headrace/channel/wire/control.hpp>
#include <headrace/channel/wire/hello.hpp>
#include <headrace/transport/rdma/handshake.hpp>

#include "rdma/harness/exchange.hpp"
#include "rdma/harness/site.hpp"
#include "rdma/harness/soft_nics.hpp"
#include "rdma/harness/veth.hpp"
#include "support/catch.hpp"
#include "support/process.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

using hr::detail::ControlMessage;
using hr::detail::rdma::Handshake;
using hr::detail::rdma::QpRole;

// These ends meet on the software NICs that have the addresses 127.0.0.1 and 127.0.0.2.
Backend between_two_nics() {
  Backend chosen = backend();
  chosen.options.local_address = "127.0.0.1";
  chosen.listen = "127.0.0.2:0";
  return chosen;
}

TEST_CASE("a rail needs no rdma_cm", "[guest]") {
  Link link{backend()};
  CHECK(link.carries(large));
  for (const int descriptor : open_descriptors()) {
    std::error_code closed;
    CHECK(std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), closed).filename() !=
          "rdma_cm");
  }
}

TEST_CASE("a port needs no IP address, and RoCE prefers a routable GID", "[soft]") {
  const bool roce = GENERATE(false, true);
  CAPTURE(roce);
  const SoftNics nics{roce ? "mlx5_roce,ip=198.18.7.7" : "mlx5"};
  Link link{backend()};
  REQUIRE(link.carries(large));
  CHECK(contains(link.tx.stats().rails.at(0).detail, roce ? "GID ::ffff:198.18.7.7" : "GID fe80::"));
}

// The NICs fail a run whose ends differ in their MTU, or pass that of a port.
TEST_CASE("the ends take the lesser MTU, whichever has it", "[soft]") {
  const bool at_dialler = GENERATE(false, true);
  CAPTURE(at_dialler);
  const SoftNics nics{at_dialler ? "mlx5_roce,ip=127.0.0.1,mtu=1024 mlx5_roce,ip=127.0.0.2"
                                 : "mlx5_roce,ip=127.0.0.1 mlx5_roce,ip=127.0.0.2,mtu=1024"};
  Link link{between_two_nics()};
  REQUIRE(link.carries(large));
  CHECK(link.tx.stats().rails.at(0).detail.starts_with("mlx5_0"));
  CHECK(link.rx.stats().rails.at(0).detail.starts_with("mlx5_1"));
}

TEST_CASE("a link with an MTU of 9000 at the dialler and 1500 at the listener carries everything",
          "[guest]") {
  guest_shell("ip link set a1 mtu 1500");
  CHECK_NOTHROW([] {
    Link link{backend()};
    exchange_everything(link, large / 4);
  }());
  guest_shell("ip link set a1 mtu 9000");
}

TEST_CASE("queue pairs agree on ECE options where both NICs have them", "[soft]") {
  const bool both = GENERATE(true, false);
  CAPTURE(both);
  const SoftNics nics{std::string{"mlx5_roce,ip=127.0.0.1 "} + (both ? "mlx5_roce" : "no_windows") +
                      ",ip=127.0.0.2"};
  Link link{between_two_nics()};
  CHECK(link.carries(large));
  REQUIRE(nics->queue_pairs().size() >= 6);
  for (const soft_verbs::QueuePairCounters& qp : nics->queue_pairs()) CHECK((qp.ece_options != 0) == both);
}

TEST_CASE("with NICs that cannot reach each other, Tcp takes over", "[soft]") {
  const SoftNics nics{"mlx5_roce,ip=127.0.0.1 mlx5_roce,ip=127.0.0.2,subnet=1"};
  Backend chosen = between_two_nics();
  chosen.factory = rdma_tcp_backend().factory;
  chosen.options.rdma.ack_timeout = 10ms;
  Link link{chosen};
  CHECK(link.carries(large));
  CHECK(link.tx.stats().rails.at(0).transport == "tcp");
  CHECK(fallback_about(link.tx.stats(), "rdma").has_value());
}

// With so long a timeout, only the device's event can tell.
Backend slow_to_retry(bool reconnect) {
  Backend chosen = backend();
  chosen.options.rdma.ack_timeout = 1min;
  chosen.options.host_timeout = 1min;
  chosen.options.schedule.rail_timeout = 1min;
  chosen.options.reconnect = reconnect;
  return chosen;
}

void await_failover(Link& link) {
  link.poll_until([&] { return link.tx.stats().rails.at(0).failovers != 0; });
  EXPECT(fallback_about(link.tx.stats(), "port 1 is down") ||
         fallback_about(link.tx.stats(), "no RDMA port"));
}

TEST_CASE("a port that goes down fails an idle rail at once, if that can be replaced", "[soft]") {
  const bool reconnect = GENERATE(true, false);
  CAPTURE(reconnect);
  const SoftNics nics{"mlx5"};
  Link link{slow_to_retry(reconnect)};
  link.settle();
  nics->set_link("mlx5_0", soft_verbs::Link::down);
  if (reconnect) await_failover(link);
  link.settle();
  nics->set_link("mlx5_0", soft_verbs::Link::up);
  CHECK(link.carries(large));
  CHECK((link.tx.stats().rails.at(0).failovers != 0) == reconnect);
}

TEST_CASE("a device that fails ends its rails at once, with the cause", "[soft]") {
  const SoftNics nics{"mlx5"};
  Link link{slow_to_retry(false)};
  link.settle();
  hr::Request receive = link.rx.recv(tag, hr::Slice{});
  nics->set_link("mlx5_0", soft_verbs::Link::fatal);
  CHECK(link.finish(receive).error == hr::Errc::peer_lost);
  CHECK(contains(link.rx.stats().reason, "mlx5_0 reports"));
}

TEST_CASE("a rail that times out names its port, if that is down", "[soft]") {
  const SoftNics nics{"mlx5"};
  Backend chosen = backend();
  chosen.options.rdma.ack_timeout = 10ms;
  Link link{chosen};
  nics->set_link("mlx5_0", soft_verbs::Link::down);
  const hr::Buffer source = filled(link.tx_node, large, 1);
  CHECK(link.tx.send(tag, source).wait(patience()).error == hr::Errc::host_lost);
  CHECK(contains(link.tx.stats().reason, "mlx5_0 port 1 is down"));
}

TEST_CASE("a link that is taken down fails the rails on it at once", "[guest]") {
  guest_shell(
      "ip link add spare type veth && ip address add 203.0.113.1/24 dev spare && ip link set veth0 up && "
      "ip link set spare up && rdma link add unplugged type rxe netdev spare && "
      "until grep -q ACTIVE /sys/class/infiniband/unplugged/ports/1/state; do sleep 0.1; done");
  CHECK_NOTHROW([] {
    Backend chosen = slow_to_retry(true);
    chosen.options.local_address = "203.0.113.1";
    chosen.listen = "203.0.113.1:0";
    Link link{chosen};
    EXPECT(link.tx.stats().rails.at(0).detail.starts_with("unplugged"));
    link.settle();
    guest_shell("ip link set veth0 down");
    link.poll_until([&] { return link.tx.stats().rails.at(0).failovers != 0; });
  }());
  guest_shell("rdma link delete unplugged && ip link delete spare");
}

template <class Value>
std::string text_of_value(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string set_up_message(ControlMessage message, const std::string& text) {
  message.length = static_cast<std::uint16_t>(text.size());
  return text_of_value(message) + text;
}

// The first release has no version in `dial` and `offer`, and its offer is the address of an rdma_cm
// listener.
TEST_CASE("a peer of the first wire format is refused in words that name both versions") {
  using hr::detail::Hello;
  using Type = ControlMessage::Type;
  hr::AnyNode node = backend().node();
  const std::string terms = set_up_message({.words = {4096, 8}}, "rdma");
  const auto await_words = [&](const Socket& socket, const std::string& words) {
    std::string heard;
    repeat_until([&] {
      node.poll();
      heard += socket.read().value_or("");
      return contains(heard, words);
    });
  };

  SECTION("it dials") {
    const hr::Listener listener = node.listen("127.0.0.1:0");
    const Socket peer = Socket::connected(listener.address());
    peer.write(text_of_value(Hello{.secret = {1, 2}}) + terms +
               set_up_message({.type = Type::dial, .serial = 1}, "rdma"));
    await_words(peer, "the dialler speaks version 1 of the rdma wire format and the listener version 2");
  }
  SECTION("it listens") {
    const Socket door = Socket::listening(host_of(backend().listen));
    hr::Channel channel = node.connect(door.address());
    node.poll();
    REQUIRE(readable(door.fd(), patience()));
    const Socket peer = door.try_accept().value();
    peer.write(text_of_value(Hello{.kind = Hello::Kind::welcome}) + terms);
    await_words(peer, text_of_value(std::uint32_t{1}) + std::string(16, '\0') + "rdma");
    peer.write(set_up_message({.type = Type::offer, .serial = 1}, "127.0.0.1:1"));
    CHECK(channel.ready().wait(patience()).error == hr::Errc::no_transport);
    CHECK(contains(channel.stats().reason,
                   "the dialler speaks version 2 of the rdma wire format and the listener version 1"));
  }
}

Handshake handshake_with(std::initializer_list<std::pair<QpRole, QpRole>> roles) {
  Handshake made{{.port = {.mtu = 1}, .max_message = 1U << 20U, .receives = 8, .reads = 1}, {}};
  for (const auto& [role, peer_role] : roles)
    made.queue_pairs.push_back({.number = static_cast<std::uint32_t>(made.queue_pairs.size()),
                                .role = role,
                                .peer_role = peer_role});
  return made;
}

TEST_CASE("queue pairs of matching roles are joined in order, and the rest are left") {
  constexpr std::pair data{QpRole::data, QpRole::data};
  const Handshake own = handshake_with({data, {QpRole::target, QpRole::initiator}, data, data});
  const Handshake sent =
      handshake_with({{QpRole{99}, QpRole::data}, data, data, {QpRole::initiator, QpRole::target}});
  const Handshake peer = Handshake::decode(sent.encode() + "more, from a later release");
  CHECK(peer.partner_of(own, 0) == &peer.queue_pairs.at(1));
  CHECK(peer.partner_of(own, 1) == &peer.queue_pairs.at(3));
  CHECK(peer.partner_of(own, 2) == &peer.queue_pairs.at(2));
  CHECK(peer.partner_of(own, 3) == nullptr);
}

TEST_CASE("a handshake that is cut short, or has impossible limits, is refused") {
  const auto is_refused = [](const std::string& text) {
    return thrown_by([&] { return Handshake::decode(text); }).code == hr::Errc::protocol_violation;
  };
  const Handshake good = handshake_with({{QpRole::control, QpRole::control}});
  const std::string text = good.encode();
  CHECK_FALSE(is_refused(text));
  for (std::size_t size = 0; size < text.size(); ++size) CHECK(is_refused(text.substr(0, size)));
  std::array<Handshake, 5> bad{good, good, good, good, good};
  bad[0].header.reads = 0;
  bad[1].header.receives = 7;
  bad[2].header.max_message = 4096;
  bad[3].header.port.mtu = 0;
  bad[4].header.port.protocol = hr::detail::rdma::Protocol{9};
  for (const Handshake& handshake : bad) CHECK(is_refused(handshake.encode()));
}

}  // namespace
}  // namespace test
