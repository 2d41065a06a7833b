// Peers that are not the feed, or that break its protocol.
#include "feed/actor.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

TEST_CASE("a worker drops a peer that sends junk, and serves on") {
  FOR_EACH_SETTING;
  const Crew crew{setting, serving(100)};
  feed::AnyLoader loader = make_loader(setting, {crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch, 10) == range(0, 10));

  const Socket browser = Socket::connected(crew.address());
  browser.write("GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\nConnection: close\r\n\r\n");
  sleep_until([&] { return !browser.read(); });

  Actor actor{setting};
  const auto is_dropped_after = [&](const std::function<void()>& act) {
    actor.channel = actor.node.connect(crew.address());
    EXPECT(actor.receive<wire::Status>());
    act();
    return actor.is_dropped();
  };
  for (const std::size_t size :
       {std::size_t{0}, sizeof(wire::MessageHeader) - 1, sizeof(wire::MessageHeader), small, large})
    CHECK(is_dropped_after([&] { actor.send_bytes(pattern(size, 1)); }));
  CHECK(is_dropped_after([&] { actor.send(wire::Ask{.request = 1, .batch = {.index = 100}}); }));
  CHECK(is_dropped_after([&] { actor.send(wire::Ask{.request = 0}); }));
  CHECK(is_dropped_after([&] { actor.send(wire::Ready{.request = 1}); }));
  CHECK(is_dropped_after([&] {
    actor.send(wire::Ask{.request = 1});
    actor.send(wire::Ask{.request = 1});
  }));

  // These are harmless, and may come from a loader.
  actor.channel = actor.node.connect(crew.address());
  actor.send(wire::Drop{.request = 5});
  actor.send(wire::Fetch{.request = 6});
  CHECK(actor.receive<wire::Evicted>().value().request == 6);

  CHECK(drain(epoch) == range(10, 100));
  CHECK(stats_of(loader, crew.address()).losses == 0);
}

TEST_CASE("a loader says that an address is not a worker, and uses the others") {
  const Socket web = Socket::listening("127.0.0.1");
  Actor mute{on_tcp()};
  const Crew crew{on_tcp(), serving(10)};
  feed::AnyLoader loader = make_loader(on_tcp(), {web.address(), mute.listener.address(), crew.address()},
                                       {.worker_timeout = 200ms});
  std::vector<Socket> visitors;
  sleep_until([&] {
    mute.node.poll();
    if (std::optional<Socket> visitor = web.try_accept())
      visitors.emplace_back(std::move(*visitor))
          .write("HTTP/1.1 400 Bad Request\r\n" + std::string(200, ' '));
    return contains(stats_of(loader, web.address()).reason, "headrace") &&
           contains(stats_of(loader, mute.listener.address()).reason, "silent");
  });
  CHECK(drain(loader.epoch(0)) == range(0, 10));
}

TEST_CASE("a loader drops a peer that does not greet it as a worker") {
  Actor actor{on_tcp()};
  const std::string address = actor.listener.address();
  const feed::AnyLoader loader = make_loader(on_tcp(), {address});
  actor.channel = accept_from(actor.listener);
  SECTION("junk") { actor.send_bytes(pattern(GENERATE(0U, 47U, 48U, 8U << 20), 1)); }
  SECTION("another version") {
    actor.send_bytes(wire::pack({wire::MessageKind::status, wire::protocol_id + 1, 1, 10, 1}));
  }
  SECTION("no batches") { actor.send(wire::Status{.identity = 1, .batches = 0, .threads = 1}); }
  SECTION("a batch first") { actor.offer(1, 64); }
  CHECK(actor.is_dropped());
  CHECK(contains(stats_of(loader, address).reason, "protocol"));
}

TEST_CASE("a worker that breaks the protocol is dropped, and its batch made by another") {
  FOR_EACH_SETTING;
  Actor actor{setting};
  feed::AnyLoader loader = make_loader(setting, {actor.listener.address()});
  feed::Epoch epoch = loader.epoch(0);
  const std::uint64_t request = actor.await_request(10);
  actor.listener = {};
  SECTION("a damaged header") {
    actor.send(wire::Ready{.request = request, .size = 64, .header = pattern(30, 1)});
  }
  SECTION("payload with no header") { actor.send(wire::Ready{.request = request, .size = 64}); }
  SECTION("a trainer's message") { actor.send(wire::Fetch{.request = request}); }
  SECTION("an offer made twice") {
    actor.offer(request, 64);
    actor.offer(request, 64);
  }
  SECTION("payload of another size, after a loan that is not there") {
    actor.offer(request, 128, 12345);
    REQUIRE(actor.receive<wire::Fetch>());
    actor.send_bytes(Bytes(GENERATE(64U, 192U)), hr::Tag{request});
  }
  CHECK(actor.is_dropped());
  const Crew crew{setting, serving(10)};
  loader.add_worker(crew.address());
  CHECK(drain(epoch) == range(0, 10));
}

TEST_CASE("a worker that goes between an offer and its payload loses nothing", "[transport]") {
  FOR_EACH_SETTING;
  std::optional<Actor> actor{setting};
  feed::AnyLoader loader = make_loader(setting, {actor->listener.address()}, {.pool_bytes = large});
  feed::Epoch epoch = loader.epoch(0);
  const std::uint64_t request = actor->await_request(5);
  actor->offer(request, large);
  REQUIRE(actor->receive<wire::Fetch>());
  SECTION("by hanging up") { actor.reset(); }
  SECTION("by evicting the batch") { actor->send(wire::Evicted{.request = request}); }
  const Crew crew{setting, serving(5), numbered(large)};
  loader.add_worker(crew.address());
  CHECK(drain(epoch) == range(0, 5));
}

TEST_CASE("an offer of more than the machine has is an error that the loader outlives") {
  std::optional<Actor> actor{on_tcp()};
  feed::AnyLoader loader = make_loader(on_tcp(), {actor->listener.address()});
  feed::Epoch epoch = loader.epoch(0);
  actor->offer(actor->await_request(5), std::int64_t{1} << GENERATE(43, 60));
  CHECK(next_error(epoch).code);
  actor.reset();
  const Crew crew{on_tcp(), serving(5)};
  loader.add_worker(crew.address());
  CHECK(drain(epoch) == range(0, 5));
}

}  // namespace
}  // namespace test
