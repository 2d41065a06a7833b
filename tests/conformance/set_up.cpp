// Listening and connecting, and contract 12's refusal to listen beyond loopback.
#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

TEST_CASE("a channel is connecting, then open") {
  const Backend chosen = backend();
  hr::AnyNode node = chosen.node();
  hr::Listener listener = node.listen(chosen.listen);
  CHECK(host_of(listener.address()) == host_of(chosen.listen));
  CHECK(port_of(listener.address()) != "0");

  hr::Channel dialled = node.connect(listener.address());
  CHECK(dialled.stats().state == hr::ChannelState::connecting);
  CHECK(contains(dialled.stats().reason, first_address(listener.address())));

  // Nothing else polls: accept has to progress both ends of the handshake.
  hr::Channel accepted = listener.accept();
  CHECK(dialled.ready().wait(patience()).error == success);
  CHECK(accepted.ready().wait(patience()).error == success);
  CHECK(dialled.stats().state == hr::ChannelState::open);
  CHECK(accepted.stats().state == hr::ChannelState::open);
  CHECK(contains(dialled.stats().peer, first_address(listener.address())));
  CHECK(listener.stats().accepted == 1);
  CHECK(listener.stats().refused == 0);
}

TEST_CASE("calls need not wait for the handshake") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, large);
  Link link{backend()};
  const Bytes question = pattern(size, 1);
  Bytes heard(size);
  Bytes answer(size);
  hr::Channel dialled = link.tx_node.connect(link.listener.address());
  std::array early{dialled.send(tag, std::span{question}), dialled.recv(tag, std::span{answer}),
                   dialled.flush()};

  hr::Channel accepted = link.accept();
  REQUIRE(link.finish(accepted.recv(tag, std::span{heard})).error == success);
  REQUIRE(link.finish(accepted.send(tag, std::span{heard})).error == success);
  CHECK(link.finish_all(early) == success);
  CHECK(matches(answer, 1));
}

TEST_CASE("one listener keeps many peers apart") {
  constexpr std::size_t count = 12;
  Link link{backend()};
  std::vector<hr::Channel> dialled;
  std::vector<Bytes> greetings;
  std::vector<hr::Request> sends;
  for (std::size_t index = 0; index < count; ++index) {
    dialled.push_back(link.tx_node.connect(link.listener.address()));
    greetings.push_back(pattern(small, index));
    sends.push_back(dialled.back().send(hr::Tag{index}, std::span{greetings.back()}));
  }

  // Each greeting is sent back, and must reach the channel that it came from.
  std::vector<hr::Channel> accepted;
  Bytes message(small);
  for (std::size_t index = 0; index < count; ++index) {
    accepted.push_back(link.accept());
    EXPECT_OK(link.finish(accepted.back().recv(hr::any_tag, std::span{message})));
    EXPECT_OK(link.finish(accepted.back().send(tag, std::span{message})));
  }
  for (std::size_t index = 0; index < count; ++index) {
    EXPECT_OK(link.finish(dialled[index].recv(tag, std::span{message})));
    CHECK(matches(message, index));
  }
  CHECK(link.listener.stats().accepted == count + 1);
}

TEST_CASE("try_accept gives nothing when nobody comes") {
  Hub hub{backend()};
  CHECK_FALSE(hub.listener.try_accept().has_value());
  const Stopwatch watch;
  CHECK_FALSE(hub.listener.try_accept(20ms).has_value());
  CHECK(watch.elapsed() >= 20ms);
}

TEST_CASE("channels outlive their listener, whose port is free at once") {
  Link link{backend()};
  const std::string address = link.listener.address();
  destroy(link.listener);
  CHECK(link.carries(large));
  CHECK(link.rx_node.listen(address).address() == address);
}

TEST_CASE("a port in use is named, and the node stays usable") {
  Link link{backend()};
  const std::string taken = first_address(link.listener.address());
  const Thrown error = thrown_by([&] { return link.tx_node.listen(taken); });
  CHECK(error.code == std::errc::address_in_use);
  CHECK(contains(error.text, taken));
  CHECK(link.carries());
}

TEST_CASE("a refused connection fails every request and names the peer") {
  const Backend chosen = backend();
  const Socket nobody = Socket::bound(host_of(chosen.listen));
  hr::AnyNode node = chosen.node();
  hr::Buffer buffer = allocate(node, large);
  hr::Channel channel = node.connect(nobody.address());
  std::array requests{channel.ready(), channel.send(tag, buffer), channel.recv(tag, buffer), channel.flush()};
  for (hr::Request& request : requests) {
    CHECK(request.wait(patience()).error == std::errc::connection_refused);
  }
  CHECK(channel.send(tag, buffer).wait(patience()).error == std::errc::connection_refused);

  const hr::ChannelStats stats = channel.stats();
  CHECK(stats.state == hr::ChannelState::failed);
  CHECK(stats.error == std::errc::connection_refused);
  CHECK(contains(stats.reason, nobody.address()));
}

TEST_CASE("listening beyond loopback needs a key or trust_network") {
  const std::string address = GENERATE("0.0.0.0:0", "[::]:0", "127.0.0.1:0,0.0.0.0:0");
  CAPTURE(address);
  Backend chosen = backend();
  chosen.options.trust_network = false;
  chosen.options.key = {};
  hr::AnyNode node = chosen.node();
  const Thrown error = thrown_by([&] { return node.listen(address); });
  CHECK(error.code == hr::Errc::untrusted_network);
  CHECK(contains(error.text, "trust_network"));
}

TEST_CASE("report says how each transport runs") {
  const Backend chosen = backend();
  const std::vector<hr::TransportReport> report = chosen.node().report();
  REQUIRE_FALSE(report.empty());
  CHECK(report.front().transport == chosen.rails.front());
  CHECK(contains(report.front().detail, chosen.detail));
  for (const hr::TransportReport& transport : report) {
    CHECK(transport.usable);
    CHECK_FALSE(transport.detail.empty());
  }
}

}  // namespace
}  // namespace test
