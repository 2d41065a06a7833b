// Handshakes with something that is not a headrace peer.
#include <thread>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/process.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

std::string web_request() { return "GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n"; }

Backend impatient() {
  Backend chosen = backend();
  chosen.options.handshake_timeout = scaled(200ms);
  return chosen;
}

Socket accept_dial(hr::AnyNode& node, const Socket& server) {
  repeat_until([&] {
    node.poll();
    return readable(server.fd());
  });
  return server.try_accept().value();
}

TEST_CASE("a stranger is turned away and counted, and harms nobody") {
  const std::string words = GENERATE(web_request(), std::string(4096, '\0'), std::string(4096, '\xff'));
  Link link{backend()};
  const Socket stranger = Socket::connected(link.listener.address());
  stranger.write(words);
  link.poll_until([&] { return !stranger.read(); });

  CHECK(link.listener.stats().refused == 1);
  CHECK_FALSE(link.listener.stats().last_refusal.empty());
  CHECK_FALSE(link.listener.try_accept().has_value());
  CHECK(link.carries());
  const hr::Channel next = link.tx_node.connect(link.listener.address());
  CHECK(link.accept().stats().state == hr::ChannelState::open);
}

TEST_CASE("a stranger that hangs up is counted, and leaves no descriptor") {
  Link link{backend()};
  const std::size_t before = open_descriptors().size();
  for (int count = 0; count < 10; ++count) Socket::connected(link.listener.address());
  link.poll_until([&] { return link.listener.stats().refused == 10; });
  link.settle();
  CHECK(open_descriptors().size() == before);
}

TEST_CASE("a silent stranger is dropped after handshake_timeout") {
  Hub hub{impatient()};
  const Stopwatch watch;
  const Socket stranger = Socket::connected(hub.listener.address());
  repeat_until([&] {
    hub.node.poll(1ms);
    return !stranger.read();
  });
  CHECK(watch.elapsed() >= scaled(190ms));
  CHECK(watch.elapsed() < scaled(3s));
  CHECK(hub.listener.stats().refused == 1);
}

TEST_CASE("a silent stranger does not hold up a real peer") {
  Link link{backend()};
  const Socket stranger = Socket::connected(link.listener.address());
  link.settle();
  const hr::Channel dialled = link.tx_node.connect(link.listener.address());
  CHECK(link.accept().stats().state == hr::ChannelState::open);
  CHECK(link.listener.stats().refused == 0);  // so the stranger was still there
}

TEST_CASE("a server of another protocol gives not_headrace") {
  const Backend chosen = backend();
  hr::AnyNode node = chosen.node();
  const Socket server = Socket::listening(host_of(chosen.listen));
  hr::Channel channel = node.connect(server.address());
  const Socket client = accept_dial(node, server);
  client.write("HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
  CHECK(channel.ready().wait(patience()).error == hr::Errc::not_headrace);
  CHECK(contains(channel.stats().reason, server.address()));
}

TEST_CASE("another wire version is named at both ends") {
  Hub hub{backend()};
  const Socket server = Socket::listening(host_of(hub.listener.address()));
  hr::Channel channel = hub.node.connect(server.address());
  const Socket client = accept_dial(hub.node, server);
  repeat_until([&] {
    hub.node.poll();
    return readable(client.fd());
  });
  // In every release, a hello starts with eight bytes of magic and then the version.
  std::string hello = client.read().value();
  hello.at(8) = 99;

  client.write(hello);
  CHECK(channel.ready().wait(patience()).error == hr::Errc::version_mismatch);
  CHECK(contains(channel.stats().reason, "version 99"));

  const Socket newer = Socket::connected(hub.listener.address());
  newer.write(hello);
  repeat_until([&] {
    hub.node.poll();
    return hub.listener.stats().refused == 1;
  });
  CHECK(contains(hub.listener.stats().last_refusal, "version 99"));
  CHECK(readable(newer.fd(), patience()));
  CHECK_FALSE(newer.read().value_or("").empty());  // an answer, so that the other release can say the same
}

TEST_CASE("a mute listener gives handshake_timeout, naming the peer and the phase") {
  const Backend chosen = impatient();
  hr::AnyNode node = chosen.node();
  const Socket mute = Socket::listening(host_of(chosen.listen));
  const std::size_t before = open_descriptors().size();

  const Stopwatch watch;
  hr::Channel channel = node.connect(mute.address());
  CHECK(channel.ready().wait(patience()).error == hr::Errc::handshake_timeout);
  CHECK(watch.elapsed() >= scaled(190ms));
  CHECK(watch.elapsed() < scaled(3s));
  const std::string reason = channel.stats().reason;
  CAPTURE(reason);
  CHECK(contains(reason, mute.address()));
  CHECK(contains(reason, "handshake"));
  CHECK(open_descriptors().size() == before);
}

TEST_CASE("a wait on a mute listener can be woken from another thread and cancelled") {
  const Backend chosen = backend();
  hr::AnyNode node = chosen.node();
  const Socket mute = Socket::listening(host_of(chosen.listen));
  const std::size_t before = open_descriptors().size();

  for (int round = 0; round < 5; ++round) {
    hr::Channel channel = node.connect(mute.address());
    hr::Request ready = channel.ready();
    const std::jthread waker{[&] {
      std::this_thread::sleep_for(5ms);
      node.wake();
    }};
    CHECK(ready.wait(patience()).error == hr::Errc::interrupted);
    CHECK(ready.cancel().error == hr::Errc::cancelled);
    CHECK(contains(channel.stats().reason, mute.address()));
  }
  node.poll();
  CHECK(open_descriptors().size() == before);
}

}  // namespace
}  // namespace test
