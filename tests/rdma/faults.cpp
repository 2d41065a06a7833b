// A lossy link, a cut link and a killed peer.
#include "rdma/harness/exchange.hpp"
#include "rdma/harness/spy.hpp"
#include "rdma/harness/veth.hpp"
#include "support/catch.hpp"
#include "support/hub.hpp"

namespace test {
namespace {

Backend quick_to_retry() {
  Backend chosen = backend();
  chosen.options.rdma.ack_timeout = 30ms;
  return chosen;
}

TEST_CASE("with 1% loss each way, every byte arrives", "[guest]") {
  constexpr std::size_t size = 2 * large;
  const bool windows = GENERATE(true, false);
  CAPTURE(windows);
  const Spy spy{{.memory_windows = windows}};
  Link link{quick_to_retry()};
  const Loss loss{1};
  const std::uint64_t before = bytes_across_veth();
  CHECK_NOTHROW(exchange_everything(link, size));
  const std::error_code flushed = link.finish(link.tx.flush()).error;
  CAPTURE(link.tx.stats().reason, link.rx.stats().reason);
  CHECK(flushed == success);
  CHECK(bytes_across_veth() - before > 3 * size);
  CHECK(Loss::dropped() > 0);
}

TEST_CASE("a packet that is acknowledged twice does not spoil the read behind it", "[guest]") {
  Backend chosen = backend();
  chosen.options.rdma.ack_timeout = 120ms;
  const Spy spy;
  Link link{chosen};
  const hr::Buffer source = filled(link.tx_node, large / 4, 1);
  hr::Buffer destination = link.rx_node.allocate(source.size());
  hr::Request receive = link.rx.recv(tag, destination);
  hr::Request send = link.tx.send(tag, source);
  poll_until_lent(link, spy);

  // A round trip outlasts the timeout, so everything is sent twice. The loss leaves a gap in the reply.
  const Loss loss{5, 80ms};
  const Bytes note = pattern(3 * kib, 2);  // one to a packet, so the first goes ahead of the read
  std::array requests{link.rx.send(other_tag, std::span{note}), link.rx.send(other_tag, std::span{note}),
                      std::move(receive), std::move(send)};
  const std::error_code error = link.finish_all(requests);
  CAPTURE(link.rx.stats().reason);
  CHECK(error == success);
  CHECK(matches(destination.bytes(), 1));
}

TEST_CASE("a read that the device abandons is not delivered", "[guest]") {
  const bool staged = GENERATE(false, true);
  CAPTURE(staged);
  const Spy spy{{.whole_reads = false}};
  Link link{backend()};
  const hr::Buffer source = filled(link.tx_node, large / 4, 1);
  hr::Buffer buffer = link.rx_node.allocate(source.size());
  Bytes raw(source.size());
  hr::Request send = link.tx.send(tag, source);
  hr::Request receive = staged ? link.rx.recv(tag, std::span{raw}) : link.rx.recv(tag, buffer);
  CHECK(link.finish(receive).error == hr::Errc::peer_lost);
  CHECK(link.finish(send).error == hr::Errc::peer_lost);
  CHECK(contains(link.rx.stats().reason, "the NIC stopped the queue pair"));
}

TEST_CASE("a cut link fails both ends, and once it heals nothing old lands", "[guest]") {
  Backend chosen = quick_to_retry();
  chosen.options.host_timeout = 3s;
  Link link{chosen};
  // A raw source moves only while its sender polls, so the cut comes partway.
  const Bytes source = pattern(4 * large, 1);
  hr::Buffer destination = link.rx_node.allocate(source.size());
  const std::uint64_t before = bytes_across_veth();
  std::array requests{link.rx.recv(tag, destination), link.tx.send(tag, std::span{source})};
  link.poll_until([&] { return touched(destination.bytes().subspan(large)); });
  CHECK(bytes_across_veth() - before > large);
  {
    const Loss cut{100};
    const Stopwatch watch;
    for (hr::Request& request : requests) CHECK(link.finish(request).error == hr::Errc::host_lost);
    CHECK(watch.elapsed() < chosen.options.host_timeout + scaled(1s));
    CHECK(Loss::dropped() > 0);
    fill(destination.bytes(), 2);
  }
  CHECK(link.rx.stats().messages_received == 0);
  CHECK(contains(link.rx.stats().reason, link.rx.stats().peer));

  link.tx = link.tx_node.connect(link.listener.address());
  link.rx = link.accept();
  CHECK(link.carries(large));
  CHECK(matches(destination.bytes(), 2));
}

TEST_CASE("with reconnect, a cut that outlasts the NIC's retries loses nothing", "[guest]") {
  Backend chosen = quick_to_retry();
  chosen.options.host_timeout = 1min;
  chosen.options.reconnect = true;
  Link link{chosen};
  const Bytes source = pattern(4 * large, 1);
  hr::Buffer destination = link.rx_node.allocate(source.size());
  std::array requests{link.rx.recv(tag, destination), link.tx.send(tag, std::span{source})};
  link.poll_until([&] { return touched(destination.bytes().subspan(large)); });
  {
    const Loss cut{100};
    link.poll_until(
        [&] { return link.tx.stats().rails.at(0).failovers + link.rx.stats().rails.at(0).failovers != 0; });
  }
  CHECK(link.finish_all(requests) == success);
  CHECK(matches(destination.bytes(), 1));
  CHECK(link.carries(small));
}

TEST_CASE("when a sender is killed, each message is whole or fails") {
  constexpr std::uint64_t count = 8;
  Hub hub{backend()};
  // The last message is never sent, so at least that receive fails however the two are scheduled.
  Peer peer = hub.spawn([](Remote& remote) {
    std::vector<hr::Request> sends(count - 1);
    for (std::uint64_t seed = 0; seed < sends.size(); ++seed) {
      sends[seed] = remote.channel.send(tag, filled(remote.node, large, seed));
    }
    remote.serve();
  });
  hr::Buffer memory = hub.node.allocate(count * large);
  const auto slot = [&](std::uint64_t index) { return memory.slice(index * large, large); };
  std::vector<hr::Request> receives(count);
  for (std::uint64_t index = 0; index < count; ++index) receives[index] = peer.channel.recv(tag, slot(index));
  REQUIRE(receives[0].wait(patience()).error == success);
  hub.poll_until_touched(slot(1).bytes());

  peer.process.kill();
  const Stopwatch watch;
  CHECK(receives.back().wait(patience()).error == hr::Errc::peer_lost);
  CHECK(watch.elapsed() < scaled(1s));
  for (std::uint64_t index = 0; index < count; ++index) {
    const std::error_code error = receives[index].wait(0s).error;
    CAPTURE(index, error);
    CHECK((error ? error == hr::Errc::peer_lost : matches(slot(index).bytes(), index)));
  }
}

TEST_CASE("when a receiver is killed while it reads, the send fails and the buffer serves another") {
  Hub hub{backend()};
  Peer victim = hub.spawn([](Remote& remote) {
    Bytes destination(4 * large);  // raw, so it fills only while this end polls
    hr::Request receive = remote.channel.recv(tag, std::span{destination});
    repeat_until([&] { return receive.test() || touched(destination); });
    remote.parent.say("begun");
    remote.parent.hear();
  });
  Peer heir = hub.spawn([](Remote& remote) {
    hr::Buffer destination = remote.node.allocate(4 * large);
    EXPECT_OK(remote.channel.recv(tag, destination).wait(patience()));
    EXPECT(matches(destination.bytes(), 1));
    EXPECT_OK(remote.channel.close().wait(patience()));
  });
  const hr::Buffer source = filled(hub.node, 4 * large, 1);
  hr::Request send = victim.channel.send(tag, source);
  victim.process.line().hear(hub.node);

  victim.process.kill();
  const Stopwatch watch;
  CHECK(send.wait(patience()).error == hr::Errc::peer_lost);
  CHECK(watch.elapsed() < scaled(1s));
  CHECK(heir.channel.send(tag, source).wait(patience()).error == success);
  CHECK_NOTHROW(heir.process.join(hub.node));
}

}  // namespace
}  // namespace test
