// Contract 5: progress, and each way to wait for it.
#include <thread>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/process.hpp"

namespace test {
namespace {

// Waits as a caller's own event loop would. A lost wake-up leaves it asleep until it fails.
void sleep_until_ended(hr::AnyNode& node, hr::Request& request) {
  while (!request.test()) {
    if (node.arm()) EXPECT(readable(node.fd(), patience()));
  }
}

void poll_until_quiet(hr::AnyNode& node) {
  repeat_until([&] { return !node.poll(a_moment()); });
}

TEST_CASE("one poll puts a burst of sends on its way") {
  Link link{backend()};
  link.settle();
  const Bytes source = pattern(64, 1);
  std::vector<hr::Request> sends(backend().loses_full_frames ? 8 : 20);
  for (hr::Request& send : sends) send = link.tx.send(tag, std::span{source});
  link.tx_node.poll();

  Bytes destination(64);
  for (std::size_t count = 0; count < sends.size(); ++count) {
    REQUIRE(link.rx.recv(tag, std::span{destination}).wait(patience()).error == success);
  }
}

TEST_CASE("a wait on one request progresses the whole node") {
  const Backend chosen = backend();
  Hub hub{chosen};
  hr::Channel tx = hub.node.connect(hub.listener.address());
  REQUIRE(tx.ready().wait(patience()).error == success);  // though nobody calls accept

  hr::Channel rx = accept_from(hub.listener);
  const hr::Buffer source = filled(hub.node, large, 1);
  hr::Buffer destination = allocate(hub.node, large);
  hr::Request send = tx.send(tag, source);
  CHECK(rx.recv(tag, destination).wait(patience()).error == success);
}

TEST_CASE("poll tells whether anything happened") {
  Link link{backend()};
  link.settle();
  CHECK_FALSE(link.rx_node.poll());
  const Stopwatch watch;
  CHECK_FALSE(link.rx_node.poll(20ms));
  CHECK(watch.elapsed() >= 20ms);

  const Bytes source = pattern(small, 1);
  hr::Request send = link.tx.send(tag, std::span{source});
  link.tx_node.poll();
  CHECK(link.rx_node.poll(hr::forever));
}

TEST_CASE("any duration is a timeout") {
  Link link{backend()};
  Bytes bytes(small);
  hr::Request receive = link.rx.recv(tag, std::span{bytes});
  CHECK(receive.wait(-1s).error == hr::Errc::timed_out);
  CHECK(receive.wait(1ns).error == hr::Errc::timed_out);
  CHECK(receive.wait(std::chrono::duration<double>{0.001}).error == hr::Errc::timed_out);

  // This one overflows the clock, and must not come out as no time at all.
  const std::jthread waker{[&] {
    std::this_thread::sleep_for(20ms);
    link.rx_node.wake();
  }};
  CHECK(receive.wait(std::chrono::hours::max()).error == hr::Errc::interrupted);
}

TEST_CASE("wait_any gives each request that has ended, until it is collected") {
  Link link{backend()};
  Bytes first(small);
  Bytes second(small);
  std::array requests{hr::Request{}, link.rx.recv(tag, std::span{first}),
                      link.rx.recv(other_tag, std::span{second})};
  CHECK_FALSE(link.rx_node.wait_any(requests, 5ms).has_value());

  const Bytes source = pattern(small, 1);
  EXPECT_OK(link.finish(link.tx.send(other_tag, std::span{source})));
  link.tx_node.poll();
  CHECK(link.rx_node.wait_any(requests, patience()) == std::optional<std::size_t>{2});
  CHECK(link.rx_node.wait_any(requests, 0s) == std::optional<std::size_t>{2});
  CHECK(requests[2].wait().error == success);
  CHECK_FALSE(link.rx_node.wait_any(requests, 5ms).has_value());

  destroy(link.tx);
  CHECK(link.rx_node.wait_any(requests, patience()) == std::optional<std::size_t>{1});
  CHECK(requests[1].wait().error == hr::Errc::closed);
  CHECK_FALSE(link.rx_node.wait_any(requests).has_value());  // none is left, so it does not block
  CHECK_FALSE(link.rx_node.wait_any({}).has_value());
}

TEST_CASE("wake ends the next blocking call, and only that one") {
  Link link{backend()};
  link.settle();
  Bytes bytes(small);
  std::array requests{link.rx.recv(tag, std::span{bytes})};
  const Stopwatch watch;
  link.rx_node.wake();
  SECTION("wait") { CHECK(requests[0].wait(patience()).error == std::errc::interrupted); }
  SECTION("wait_any") { CHECK_FALSE(link.rx_node.wait_any(requests, patience()).has_value()); }
  SECTION("poll") { CHECK_FALSE(link.rx_node.poll(patience())); }
  SECTION("try_accept") { CHECK_FALSE(link.listener.try_accept(patience()).has_value()); }
  SECTION("accept") {
    CHECK(thrown_by([&] { return link.listener.accept(); }).code == hr::Errc::interrupted);
  }
  SECTION("arm") { CHECK_FALSE(link.rx_node.arm()); }
  CHECK(watch.elapsed() < patience() / 2);
  CHECK(requests[0].wait(5ms).error == hr::Errc::timed_out);
}

TEST_CASE("an armed descriptor stays quiet until there is something to do") {
  Link link{backend()};
  link.settle();
  poll_until_quiet(link.rx_node);
  REQUIRE(link.rx_node.arm());
  if (!backend().polls_when_idle) CHECK_FALSE(readable(link.rx_node.fd(), a_moment()));

  const Bytes source = pattern(small, 1);
  hr::Request send;
  SECTION("a message") {
    send = link.tx.send(tag, std::span{source});
    link.tx_node.poll();
  }
  SECTION("a new peer") {
    hr::Channel dialled = link.tx_node.connect(link.listener.address());
    link.tx_node.poll();
  }
  SECTION("the peer's end") { destroy(link.tx); }
  SECTION("wake") { link.rx_node.wake(); }
  CHECK(readable(link.rx_node.fd(), patience()));
}

TEST_CASE("an event loop does not sleep on what has happened since it looked") {
  Link link{backend()};
  const Bytes source = pattern(small, 1);
  Bytes destination(small);
  hr::Request passed = link.rx.recv(tag, std::span{destination});
  hr::Request idle = link.rx.recv(other_tag, std::span{destination});
  link.settle();
  poll_until_quiet(link.rx_node);
  // This runs the listening node as a scan would, without a poll of its own.
  const auto scan_until = [&](const auto& done) {
    repeat_until([&] {
      link.tx_node.poll();
      return idle.test() || done();
    });
  };
  hr::Request request;
  std::vector<hr::Channel> dialled;
  SECTION("a request that the test of another ended") {
    request = link.tx.send(tag, std::span{source});
    scan_until([&] { return link.rx.stats().messages_received == 1; });
  }
  SECTION("a send that ended as it was posted") {
    request = link.rx.send(tag, std::span{source});
    CHECK_FALSE(idle.test());
  }
  SECTION("a receive that ended as it was posted") {
    EXPECT_OK(link.finish(link.tx.send(hr::Tag{3}, std::span{source})));
    link.poll_until([&] { return link.rx.stats().messages_received == 1; });
    poll_until_quiet(link.rx_node);
    request = link.rx.recv(hr::Tag{3}, std::span{destination});
  }
  SECTION("a peer that waits to be accepted") {
    request = dialled.emplace_back(link.tx_node.connect(link.listener.address())).ready();
    scan_until([&] { return request.test(); });
  }
  SECTION("a second peer, after the first was accepted") {
    while (dialled.size() < 2)
      EXPECT_OK(link.finish(dialled.emplace_back(link.tx_node.connect(link.listener.address())).ready()));
    link.settle();
    poll_until_quiet(link.rx_node);
    dialled.push_back(link.listener.try_accept().value());
  }
  CHECK_FALSE(link.rx_node.arm());
  link.settle();
  poll_until_quiet(link.rx_node);
  CHECK(link.rx_node.arm());
}

TEST_CASE("no wake-up is lost when both ends sleep for every message") {
  const bool own_loop = GENERATE(false, true);
  constexpr std::size_t rounds = 300;
  const auto size_for = [](std::size_t round) { return round % 50 == 0 ? bulk / 8 : round; };
  const auto complete = [&](hr::AnyNode& node, hr::Request request) {
    if (own_loop) sleep_until_ended(node, request);
    EXPECT_OK(request.wait(patience()));
  };
  Backend chosen = backend();
  chosen.options.max_spin = 0us;
  Hub hub{chosen};
  Peer peer = hub.spawn([&](Remote& remote) {
    Bytes bytes(bulk / 8);
    for (std::size_t round = 0; round < rounds; ++round) {
      complete(remote.node, remote.channel.recv(tag, std::span{bytes}));
      complete(remote.node, remote.channel.send(tag, std::span{bytes}.first(size_for(round))));
    }
    complete(remote.node, remote.channel.flush());
  });
  hr::Buffer source = allocate(hub.node, bulk / 8);
  hr::Buffer echo = allocate(hub.node, bulk / 8);
  for (std::size_t round = 0; round < rounds; ++round) {
    fill(source.slice(0, size_for(round)), round);
    complete(hub.node, peer.channel.send(tag, source.slice(0, size_for(round))));
    complete(hub.node, peer.channel.recv(tag, echo));
    EXPECT(matches(echo.slice(0, size_for(round)), round));
  }
  CHECK_NOTHROW(peer.process.join(hub.node));
}

TEST_CASE("an idle wait sleeps") {
  Link link{backend()};
  CHECK(link.carries(large));
  Bytes bytes(small);
  hr::Request receive = link.rx.recv(tag, std::span{bytes});
  const Millis before = thread_cpu_time();
  CHECK(receive.wait(scaled(300ms)).error == hr::Errc::timed_out);
  CHECK(thread_cpu_time() - before < scaled(30ms));
}

}  // namespace
}  // namespace test
