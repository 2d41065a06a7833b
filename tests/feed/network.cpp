// The feed behind a load balancer, and through resets.
#include <list>

#include "feed/fixture.hpp"
#include "support/namespaces.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

TEST_CASE("a loader finds every worker behind one load-balanced address") {
  const std::string spread = GENERATE("inc", "random");
  CAPTURE(spread);
  check_in_child([&] {
    enter_empty_network();
    nft("add table ip lb; add chain ip lb out { type nat hook output priority -100; };"
        "add rule ip lb out ip daddr 127.0.0.100 dnat to numgen " +
        spread + " mod 3 map { 0 : 127.0.0.1, 1 : 127.0.0.2, 2 : 127.0.0.3 }");
    std::list<Crew> crews;
    const auto start = [&](const char* address) {
      crews.emplace_back(on_tcp(), serving(50), numbered(), 1, address);
    };
    for (const char* const address : {"127.0.0.1:7000", "127.0.0.2:7000", "127.0.0.3:7000"}) start(address);
    feed::AnyLoader loader = make_loader(on_tcp(), {"127.0.0.100:7000"});
    EXPECT(drain(loader.epoch(0)) == range(0, 50));
    const auto ready = [&] {
      const std::vector<feed::WorkerStats> workers = loader.stats().workers;
      return std::ranges::count(workers, feed::WorkerState::ready, &feed::WorkerStats::state);
    };
    // By chance, finding the last one may take any time.
    if (spread == "random") return;
    sleep_until([&] { return ready() == 3; });
    EXPECT(loader.stats().workers.size() == 3);

    // The balancer still sends connections to a worker that has gone.
    crews.pop_front();
    sleep_until([&] { return ready() == 2; });
    EXPECT(drain(loader.epoch(1)) == range(0, 50));
    start("127.0.0.1:7000");
    sleep_until([&] { return ready() == 3; });
  });
}

TEST_CASE("a loader finds a worker that is added behind an address which had only one") {
  check_in_child([] {
    enter_empty_network();
    nft("add table ip lb; add chain ip lb out { type nat hook output priority -100; };"
        "add rule ip lb out ip daddr 127.0.0.100 dnat to 127.0.0.1");
    Crew first{on_tcp(), serving(50), numbered(), 1, "127.0.0.1:7000"};
    const Crew second{on_tcp(), serving(50), numbered(), 1, "127.0.0.2:7000"};
    const feed::AnyLoader loader = make_loader(on_tcp(), {"127.0.0.100:7000"});
    // These are the loader's own connection, and its first four probes.
    sleep_until([&] { return first.worker.listener_stats().accepted >= 5; });
    nft("flush chain ip lb out; add rule ip lb out ip daddr 127.0.0.100 dnat to numgen inc mod 2 map "
        "{ 0 : 127.0.0.2, 1 : 127.0.0.1 }");
    await_threads(loader, 2);
  });
}

TEST_CASE("a reset of its connections costs a loader neither its worker nor a batch") {
  const Crew crew{on_tcp(), serving(40), numbered(lendable)};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.worker_timeout = 1min});
  feed::Epoch epoch = loader.epoch(0);
  const Indices first = drain(epoch, 10);
  REQUIRE(reset_connections(crew.address(), Connections::all) == 2);
  CHECK(joined(first, drain(epoch)) == range(0, 40));
  CHECK(stats_of(loader, crew.address()).losses == 0);
}

}  // namespace
}  // namespace test
