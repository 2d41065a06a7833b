// Contract 3: cancelling needs no peer, and what it ends stays ended.
#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

Backend short_grace() {
  Backend chosen = backend();
  chosen.options.cancel_grace = scaled(50ms);
  return chosen;
}

// Under this grace, a cancel that does not come at once outlasts the test.
Backend endless_grace() {
  Backend chosen = backend();
  chosen.options.cancel_grace = 1h;
  return chosen;
}

TEST_CASE("an unmatched receive cancels at once, and takes no message") {
  Link link{endless_grace()};
  Bytes abandoned(small);
  hr::Request receive = link.rx.recv(hr::any_tag, std::span{abandoned});
  link.settle();
  SECTION("by cancel") {
    CHECK(receive.cancel().error == hr::Errc::cancelled);
    CHECK(receive.wait().error == hr::Errc::cancelled);
  }
  SECTION("by its destructor") { destroy(receive); }
  SECTION("by assignment") { receive = hr::Request{}; }
  CHECK(link.carries());
  CHECK(all_zero(abandoned));
}

TEST_CASE("a send that has not begun cancels at once, and is never delivered") {
  const bool announced = GENERATE(false, true);
  Link link{endless_grace()};
  const hr::Buffer source = filled(link.tx_node, large, 1);
  hr::Request send = link.tx.send(tag, source);
  if (announced) link.settle();
  CHECK(send.cancel().error == hr::Errc::cancelled);
  link.settle();

  const Bytes next = pattern(small, 2);
  Bytes destination(large);
  hr::Request next_send = link.tx.send(tag, std::span{next});
  const hr::Result got = link.finish(link.rx.recv(tag, std::span{destination}));
  CHECK(got.error == success);
  CHECK(got.size == small);
}

TEST_CASE("a send cancelled during the handshake is never delivered") {
  Link link{endless_grace()};
  const Bytes source = pattern(large, 1);
  hr::Channel dialled = link.tx_node.connect(link.listener.address());
  CHECK(dialled.send(tag, std::span{source}).cancel().error == hr::Errc::cancelled);
  hr::Request next = dialled.send(other_tag, std::span{source});
  hr::Channel accepted = link.accept();
  Bytes destination(large);
  CHECK(link.finish(accepted.recv(hr::any_tag, std::span{destination})).tag == other_tag);
}

TEST_CASE("a receive that had just matched a cancelled send delivers nothing of it") {
  const bool later_match = GENERATE(false, true);
  Link link{endless_grace()};
  hr::Buffer source = filled(link.tx_node, large, 1);
  const Bytes later = pattern(small, 2);
  hr::Request send = link.tx.send(tag, source);
  hr::Request later_send = link.tx.send(tag, std::span{later});
  link.settle();

  // The receiver matches before it can have heard of the cancel.
  REQUIRE(send.cancel().error == hr::Errc::cancelled);
  fill(source, 3);
  Bytes destination(large);
  Bytes second(small);
  hr::Request receive = link.rx.recv(tag, std::span{destination});
  if (later_match) {
    CHECK(link.finish(link.rx.recv(tag, std::span{second})).error == success);
    CHECK(link.finish(receive).error == hr::Errc::withdrawn);
  } else {
    const hr::Result got = link.finish(receive);
    CHECK(got.error == success);
    CHECK(got.size == small);
    CHECK(matches(std::span{destination}.first(small), 2));
  }
  CHECK(link.carries(large));
}

TEST_CASE("a flush and an unstarted write cancel at once") {
  Link link{endless_grace()};
  hr::Buffer target = allocate(link.rx_node, large);
  // A direct window would wait the endless grace for a peer that this thread does not poll.
  hr::Window window = link.rx.expose(target);
  const hr::Buffer source = filled(link.tx_node, large, 1);
  hr::Request write = link.tx.write(window.token(), 0, source);
  CHECK(link.tx.flush().cancel().error == hr::Errc::cancelled);
  CHECK(write.cancel().error == hr::Errc::cancelled);
  CHECK(link.carries());
  link.settle();
  CHECK(all_zero(target));
}

TEST_CASE("a wait that times out ends nothing, except on a temporary") {
  Link link{backend()};
  Bytes abandoned(small);
  Bytes destination(small);
  CHECK(link.rx.recv(tag, std::span{abandoned}).wait(1ms).error == hr::Errc::timed_out);
  hr::Request receive = link.rx.recv(tag, std::span{destination});
  const Stopwatch watch;
  const std::error_code error = receive.wait(20ms).error;
  CHECK(watch.elapsed() >= 20ms);
  CHECK(error == hr::Errc::timed_out);
  CHECK(error == std::errc::timed_out);

  const Bytes source = pattern(small, 1);
  hr::Request send = link.tx.send(tag, std::span{source});
  CHECK(link.finish(receive).error == success);
  CHECK(matches(destination, 1));
  CHECK(all_zero(abandoned));
}

TEST_CASE("a begun transfer that ends within the grace reports success") {
  const bool by_wait = GENERATE(false, true);
  const Backend chosen = endless_grace();
  hr::AnyNode node = chosen.node();  // has both ends, so the grace progresses both
  hr::Listener listener = node.listen(chosen.listen);
  hr::Channel tx = node.connect(listener.address());
  hr::Channel rx = listener.accept();
  const Bytes source = pattern(bulk / 2, 1);
  Bytes destination(bulk / 2);
  hr::Request send = tx.send(tag, std::span{source});
  hr::Request receive = rx.recv(tag, std::span{destination});
  repeat_until([&] { return receive.test() || touched(destination); });

  const hr::Result got = by_wait ? std::move(receive).wait(0s) : receive.cancel();
  CHECK(got.error == success);
  CHECK(matches(destination, 1));
  CHECK(rx.stats().state == hr::ChannelState::open);
}

TEST_CASE("cancelling a stalled receive aborts the channel, and its memory is then left alone", "[brief]") {
  Link link{short_grace()};
  const Bytes source = pattern(bulk, 1);
  hr::Buffer destination = allocate(link.rx_node, bulk);
  Bytes idle(small);
  hr::Request bystander = link.rx.recv(other_tag, std::span{idle});
  hr::Request send = link.tx.send(tag, std::span{source});
  hr::Request receive = link.rx.recv(tag, destination);
  link.poll_until([&] { return touched(destination); });

  // The sender is not polled, so the rest cannot come.
  const Stopwatch watch;
  const std::error_code error = receive.cancel().error;
  CHECK(watch.elapsed() < scaled(3s));
  CHECK((error == hr::Errc::aborted || error == hr::Errc::cancelled));
  fill(destination, 2);

  CHECK(link.finish(bystander).error == hr::Errc::aborted);
  CHECK(link.finish(send).error == hr::Errc::aborted);
  link.settle();
  CHECK(matches(destination, 2));
  CHECK(link.rx.stats().state == hr::ChannelState::failed);
}

TEST_CASE("nothing written to a cancelled send's source is delivered", "[brief]") {
  const bool raw = GENERATE(false, true);
  Link link{short_grace()};
  hr::Buffer source = filled(link.tx_node, bulk, 1);
  Bytes destination(bulk);
  hr::Request send =
      raw ? link.tx.send(tag, Foreign{link.tx_node, source}.slice()) : link.tx.send(tag, source);
  hr::Request receive = link.rx.recv(tag, std::span{destination});
  link.poll_until([&] { return touched(destination); });

  const Stopwatch watch;
  const std::error_code sent = send.cancel().error;
  CHECK(watch.elapsed() < scaled(3s));
  fill(source, 2);

  // A transport that needs no CPU at the receiver may have finished within the grace.
  hr::Request closing = link.tx.close();
  const std::error_code received = link.finish(receive).error;
  CAPTURE(sent, received);
  CHECK(!sent == !received);
  CHECK((received || matches(destination, 1)));
}

TEST_CASE("a close that the peer never answers can be cancelled") {
  Link link{short_grace()};
  const hr::Buffer source = filled(link.tx_node, large, 1);
  hr::Request send = link.tx.send(tag, source);
  hr::Request closing = link.tx.close();
  const Stopwatch watch;
  CHECK(closing.cancel().error != success);
  CHECK(watch.elapsed() < scaled(3s));
  CHECK(send.wait(patience()).error == hr::Errc::aborted);
  CHECK(link.tx.stats().state == hr::ChannelState::failed);
}

}  // namespace
}  // namespace test
