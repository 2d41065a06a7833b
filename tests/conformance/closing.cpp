// Contract 4: what flush and close promise, and how a channel ends.
#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/process.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

TEST_CASE("flush ends only when earlier sends are at the peer") {
  Link link{backend()};
  CHECK(link.finish(link.tx.flush()).error == success);
  const hr::Buffer source = filled(link.tx_node, large, 1);
  hr::Request send = link.tx.send(tag, source);
  hr::Request flush = link.tx.flush();
  link.settle();
  CHECK_FALSE(flush.test());

  // A later send, which is never received, must not hold the flush up.
  hr::Request later = link.tx.send(other_tag, source);
  Bytes destination(large);
  hr::Request receive = link.rx.recv(tag, std::span{destination});
  CHECK(link.finish(flush).error == success);
  CHECK(matches(destination, 1));
}

TEST_CASE("flush covers earlier writes", "[brief]") {
  const std::size_t size = GENERATE(as<std::size_t>{}, small, 8 * large);
  Link link{backend()};
  hr::Buffer target = allocate(link.rx_node, size);
  hr::Window window = link.expose(target);
  const Bytes source = pattern(size, 1);
  hr::Request write = link.tx.write(window.token(), 0, std::span{source});
  CHECK(link.finish(link.tx.flush()).error == success);
  CHECK(matches(target, 1));
}

TEST_CASE("flushed messages survive the sender's death") {
  constexpr std::uint64_t count = 200;
  Hub hub{backend()};
  Peer peer = hub.spawn([](Remote& remote) {
    for (std::uint64_t seed = 0; seed < count; ++seed) {
      const Bytes source = pattern(small, seed);
      EXPECT_OK(remote.channel.send(tag, std::span{source}).wait(patience()));
    }
    EXPECT_OK(remote.channel.flush().wait(patience()));
    remote.parent.say("flushed");
    remote.parent.hear();
  });
  peer.process.line().hear(hub.node);
  peer.process.kill();
  Bytes destination(small);
  REQUIRE(peer.channel.recv(other_tag, std::span{destination}).wait(patience()).error == hr::Errc::peer_lost);

  for (std::uint64_t seed = 0; seed < count; ++seed) {
    EXPECT_OK(peer.channel.recv(tag, std::span{destination}).wait(0s));
    EXPECT(matches(destination, seed));
  }
  CHECK(peer.channel.recv(tag, std::span{destination}).wait(0s).error == hr::Errc::peer_lost);
}

TEST_CASE("a large message that can no longer come fails its receive, and no later one takes its place") {
  const bool closes = GENERATE(false, true);
  CAPTURE(closes);
  Link link{backend()};
  const hr::Buffer load = filled(link.tx_node, large, 1);
  const Bytes note = pattern(small, 2);
  std::array sends{link.tx.send(tag, load), link.tx.send(tag, std::span{note}),
                   link.tx.send(other_tag, std::span{note})};
  Bytes destination(large);
  REQUIRE(link.finish(link.rx.recv(other_tag, std::span{destination})).error == success);
  if (!closes) destroy(link.tx);
  link.finish(closes ? link.rx.close() : link.rx.recv(other_tag, std::span{destination}));

  CHECK(link.rx.recv(tag, std::span{destination}).wait(0s).error == hr::Errc::closed);
  CHECK(link.rx.recv(tag, std::span{destination}).wait(0s).size == small);
  CHECK(link.rx.recv(tag, std::span{destination}).wait(0s).error == hr::Errc::closed);
}

TEST_CASE("after close the peer receives all that was sent, and then closed") {
  Link link{backend()};
  const Bytes note = pattern(small, 1);
  const hr::Buffer load = filled(link.tx_node, large, 2);
  std::array sends{link.tx.send(tag, std::span{note}), link.tx.send(other_tag, load)};
  hr::Request closing = link.tx.close();
  link.settle();
  CHECK_FALSE(closing.test());  // the large message has not arrived
  CHECK(link.tx.stats().state == hr::ChannelState::closing);
  CHECK(link.finish(link.tx.send(tag, std::span{note})).error == hr::Errc::closed);

  Bytes destination(large);
  CHECK(link.finish(link.rx.recv(other_tag, std::span{destination})).error == success);
  CHECK(matches(destination, 2));
  CHECK(link.finish(closing).error == success);
  CHECK(link.finish_all(sends) == success);
  CHECK(link.tx.stats().state == hr::ChannelState::closed);
  link.settle();

  CHECK(link.finish(link.rx.recv(tag, std::span{destination})).size == small);
  CHECK(matches(std::span{destination}.first(small), 1));
  CHECK(link.finish(link.rx.recv(hr::any_tag, std::span{destination})).error == hr::Errc::closed);
  CHECK(link.finish(link.rx.send(tag, std::span{note})).error == hr::Errc::closed);
  CHECK(link.rx.stats().state == hr::ChannelState::closed);
}

TEST_CASE("close lets a begun receive finish") {
  Link link{backend()};
  const Bytes source = pattern(bulk / 2, 1);
  Bytes destination(bulk / 2);
  std::array requests{link.tx.send(tag, std::span{source}), link.rx.recv(tag, std::span{destination})};
  link.poll_until([&] { return touched(destination); });
  CHECK(link.finish(link.rx.close()).error == success);
  CHECK(link.finish_all(requests) == success);
  CHECK(matches(destination, 1));
}

TEST_CASE("a send that waits for a receive fails when the peer closes") {
  Link link{backend()};
  const hr::Buffer source = filled(link.tx_node, large, 1);
  hr::Request send = link.tx.send(tag, source);
  link.settle();
  CHECK(link.finish(link.rx.close()).error == success);
  CHECK(link.finish(send).error == hr::Errc::closed);
}

TEST_CASE("both ends may close at once, and again") {
  Link link{backend()};
  CHECK(link.carries());
  std::array closes{link.tx.close(), link.rx.close(), link.tx.close()};
  CHECK(link.finish_all(closes) == success);
  CHECK(link.finish(link.rx.close()).error == success);
}

TEST_CASE("closes that cross deliver the small messages of both ends, and fail the large ones") {
  const int polls_between = GENERATE(0, 1);
  CAPTURE(polls_between);
  Link link{backend()};
  const Bytes note = pattern(small, 1);
  const Bytes load = pattern(large, 2);
  std::array notes{link.tx.send(tag, std::span{note}), link.rx.send(tag, std::span{note})};
  std::array loads{link.tx.send(other_tag, std::span{load}), link.rx.send(other_tag, std::span{load})};
  hr::Request first = link.tx.close();
  for (int count = 0; count < polls_between; ++count) link.tx_node.poll();
  hr::Request second = link.rx.close();

  CHECK(link.finish_all(notes) == success);
  for (hr::Request& send : loads) CHECK(link.finish(send).error == hr::Errc::closed);
  CHECK(link.finish(first).error == hr::Errc::closed);
  CHECK(link.finish(second).error == hr::Errc::closed);
  for (hr::Channel* const end : {&link.tx, &link.rx}) {
    Bytes destination(small);
    CHECK(end->stats().state == hr::ChannelState::closed);
    CHECK(end->recv(tag, std::span{destination}).wait(0s).error == success);
    CHECK(matches(destination, 1));
  }
}

TEST_CASE("a channel can send and close before its handshake") {
  Link link{backend()};
  const Bytes source = pattern(small, 1);
  hr::Channel dialled = link.tx_node.connect(link.listener.address());
  std::array requests{dialled.send(tag, std::span{source}), dialled.close()};
  hr::Channel accepted = link.accept();
  Bytes destination(small);
  CHECK(link.finish(accepted.recv(tag, std::span{destination})).error == success);
  CHECK(matches(destination, 1));
  CHECK(link.finish_all(requests) == success);
}

TEST_CASE("close ends pending receives first, and nothing old reaches a reused descriptor") {
  const Backend chosen = backend();
  Link link{chosen};
  const Socket server = Socket::listening(host_of(chosen.listen));
  Bytes destination(small);
  std::array own{link.rx.recv(tag, std::span{destination}),
                 link.rx.recv(hr::any_tag, std::span{destination})};
  hr::Request peers = link.tx.recv(tag, std::span{destination});
  link.settle();

  const std::size_t before = open_descriptors().size();
  REQUIRE(link.finish(link.rx.close()).error == success);
  for (hr::Request& receive : own) CHECK(receive.wait(0s).error == hr::Errc::cancelled);
  CHECK(link.finish(peers).error == hr::Errc::closed);
  link.poll_until([&] { return open_descriptors().size() < before; });

  // The kernel gives out the lowest free numbers, so these sockets take the channel's.
  std::vector<Socket> sockets;
  for (int pair = 0; pair < 8; ++pair) {
    sockets.push_back(Socket::connected(server.address()));
    EXPECT(readable(server.fd(), patience()));
    sockets.push_back(server.try_accept().value());
  }
  for (const Socket& socket : sockets) socket.write("mine");
  destroy(link.tx);
  destroy(link.rx);
  link.settle();
  for (const Socket& socket : sockets) CHECK(socket.read().value_or("ended") == "mine");
  CHECK(all_zero(destination));
}

TEST_CASE("destroying a channel gives its requests aborted, and the peer's closed") {
  Link link{backend()};
  hr::Buffer here = allocate(link.tx_node, large);
  hr::Buffer there = allocate(link.rx_node, large);
  std::array own{link.tx.send(tag, here), link.tx.recv(other_tag, here), link.tx.flush()};
  std::array peers{link.rx.send(tag, there), link.rx.recv(other_tag, there)};
  link.settle();
  destroy(link.tx);
  for (hr::Request& request : own) CHECK(request.wait(0s).error == hr::Errc::aborted);
  for (hr::Request& request : peers) CHECK(request.wait(patience()).error == hr::Errc::closed);
}

}  // namespace
}  // namespace test
