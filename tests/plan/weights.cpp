// Who fetches weights from whom.
#include <random>

#include "plan/weights_cluster.hpp"

namespace test::weights {
namespace {

constexpr int copy_chunks = 200;

/// Publishes a version, and gives the chain in which `count` new subscribers have begun to fetch it.
std::vector<SubscriberId> start_chain(Cluster& cluster, std::size_t count) {
  cluster.publish();
  for (std::size_t i = 0; i < count; ++i) cluster.fetch(cluster.join());
  cluster.run(1);
  REQUIRE(cluster.chain().size() == count);
  return cluster.chain();
}

TEST_CASE("subscribers that wait for a version take one copy from the source, in about the time of one") {
  Cluster cluster{copy_chunks};
  for (int i = 0; i < 8; ++i) cluster.join();
  for (Version version = 1; version <= 3; ++version) {
    for (const auto& [id, host] : cluster.hosts) cluster.fetch(id, version);
    cluster.run(5);
    cluster.publish();
    CHECK(cluster.finish() < copy_chunks + 20);
    CHECK(cluster.sent_by_source == version * copy_chunks);
  }
}

TEST_CASE("a subscriber that joins late reads from the others, even while they wait for the next version") {
  Cluster cluster{copy_chunks};
  start_chain(cluster, 2);
  cluster.run(copy_chunks / 2);
  cluster.fetch(cluster.join());
  cluster.fetch(cluster.join());
  CHECK(cluster.finish() < copy_chunks + 20);
  for (const auto& [id, host] : cluster.hosts) cluster.fetch(id, 2);
  const SubscriberId last = cluster.join();
  cluster.fetch(last);
  cluster.run(copy_chunks + 5);
  CHECK(cluster.hosts.at(last).fetched == 1);
  CHECK(cluster.sent_by_source == copy_chunks);
  CHECK(cluster.policy.repairs().lagging == 0);
}

TEST_CASE("the chain closes over a subscriber that dies or gives up, and the rest keep what they have") {
  const std::size_t place = GENERATE(0U, 1U, 3U);
  const bool dies = GENERATE(true, false);
  Cluster cluster{copy_chunks};
  std::vector<SubscriberId> chain = start_chain(cluster, 4);
  cluster.run(copy_chunks / 2);
  if (dies) cluster.kill(chain[place]);
  if (!dies) cluster.end_fetch(chain[place]);
  cluster.run(1);
  std::erase(chain, SubscriberId{chain[place]});
  CHECK(cluster.chain() == chain);
  CHECK(cluster.finish() < copy_chunks / 2 + 20);
  CHECK(cluster.sent_by_source < copy_chunks + 10);
}

TEST_CASE("a stopped subscriber costs the others one timeout, and finishes from them when it continues") {
  const std::size_t place = GENERATE(0U, 1U, 2U);
  Cluster cluster{copy_chunks};
  const SubscriberId stopped = start_chain(cluster, 4)[place];
  cluster.run(copy_chunks / 2);
  cluster.hosts.at(stopped).stopped = true;
  CHECK(cluster.finish() < copy_chunks / 2 + 20 + timeout_ticks);
  cluster.hosts.at(stopped).stopped = false;
  CHECK(cluster.finish() < copy_chunks / 2 + 20);
  CHECK(cluster.sent_by_source < copy_chunks + 10);
}

TEST_CASE("a slow subscriber is moved behind the others") {
  Cluster cluster{copy_chunks};
  const std::vector<SubscriberId> chain = start_chain(cluster, 4);
  cluster.hosts.at(chain[1]).speed = 0.1;
  cluster.run(copy_chunks / 2);
  CHECK(cluster.chain() == std::vector{chain[0], chain[2], chain[3], chain[1]});
  cluster.run(copy_chunks);
  CHECK(cluster.hosts.at(chain[3]).fetched == 1);
  CHECK(cluster.sent_by_source == copy_chunks);
  CHECK(cluster.policy.repairs().lagging == 1);
}

TEST_CASE("a slow subscriber that was first in the chain is last from the third version on") {
  Cluster cluster{copy_chunks};
  const SubscriberId slow = start_chain(cluster, 3)[0];
  cluster.hosts.at(slow).speed = 0.2;
  for (Version version = 2; version <= 6; ++version) {
    cluster.finish();
    for (const auto& [id, host] : cluster.hosts) cluster.fetch(id, version);
    cluster.publish();
    cluster.run(1);
    if (version >= 3) CHECK(cluster.chain().back() == slow);
  }
}

TEST_CASE("subscribers that cannot reach each other read from the source, and soon try no other") {
  Cluster cluster{copy_chunks};
  for (const SubscriberId id : start_chain(cluster, 4)) cluster.hosts.at(id).isolated = true;
  for (Version version = 2; version <= 5; ++version) {
    cluster.finish();
    cluster.publish();
    for (const auto& [id, host] : cluster.hosts) cluster.fetch(id, version);
  }
  CHECK(cluster.finish() < 4 * copy_chunks + 5);
  CHECK(cluster.policy.repairs().unreachable <= 4 * max_unreachable);
}

TEST_CASE("a subscriber that does not listen is nobody's parent") {
  Cluster cluster{copy_chunks};
  const SubscriberId listening = cluster.join();
  const SubscriberId other = cluster.join(false);
  cluster.fetch(listening);
  cluster.fetch(other);
  cluster.publish();
  cluster.run(1);
  CHECK(cluster.chain() == std::vector{listening, other});
}

TEST_CASE("a subscriber whose parameters were changed serves nobody until it fetches again") {
  Cluster cluster{copy_chunks};
  const SubscriberId changed = start_chain(cluster, 1)[0];
  cluster.finish();
  cluster.hosts.at(changed).memory[copy_chunks / 2] = 0;
  for (int i = 0; i < 2; ++i) {
    cluster.fetch(cluster.join());
    cluster.finish();
  }
  CHECK(cluster.policy.repairs().altered == 1);
  CHECK(cluster.sent_by_source == copy_chunks * 3 / 2);

  cluster.publish();
  cluster.fetch(changed);
  cluster.run(5);
  cluster.fetch(cluster.join());
  cluster.finish();
  CHECK(cluster.sent_by_source == copy_chunks * 5 / 2);
}

TEST_CASE("every fetch ends though versions come faster than they can be fetched") {
  Cluster cluster{copy_chunks};
  const SubscriberId first = start_chain(cluster, 1)[0];
  for (int round = 0; round < 60; ++round) {
    cluster.run(copy_chunks / 10);
    cluster.publish();
    if (round < 15) cluster.fetch(cluster.join());
  }
  CHECK(cluster.hosts.at(first).fetched == 1);
  for (const auto& [id, host] : cluster.hosts) CHECK(host.fetched != 0);
}

TEST_CASE("a second snapshot is used only for a fetch that is going on") {
  Cluster cluster{copy_chunks};
  const SubscriberId only = start_chain(cluster, 1)[0];
  const bool stopped = GENERATE(true, false);
  cluster.hosts.at(only).stopped = stopped;
  cluster.run(timeout_ticks + 1);
  CHECK(cluster.policy.withdraw_snapshot() == (stopped ? 0U : 1U));
}

TEST_CASE("a report about an earlier parent or version is ignored") {
  Cluster cluster{copy_chunks};
  const std::vector<SubscriberId> chain = start_chain(cluster, 3);
  const Order earlier = *cluster.policy.order_of(chain[2]);
  cluster.kill(chain[1]);
  cluster.run(1);
  const Order current = *cluster.policy.order_of(chain[2]);
  cluster.policy.on_altered(chain[2], earlier.assignment);
  cluster.policy.on_unreachable(chain[2], earlier.assignment, Instant{1h});
  cluster.policy.on_progress(chain[2], current.version + 1, copy_chunks, Instant{1h});
  CHECK(cluster.policy.order_of(chain[2]) == current);
}

void disturb(Cluster& cluster, std::mt19937& random) {
  if (cluster.hosts.size() < 2) cluster.join();
  auto& [id, host] = *std::next(cluster.hosts.begin(), static_cast<long>(random() % cluster.hosts.size()));
  switch (random() % 12) {
    case 0: cluster.kill(SubscriberId{id}); break;
    case 1: cluster.publish(); break;
    case 2: host.stopped = !host.stopped; break;
    case 3: host.isolated = !host.isolated; break;
    case 4: host.speed = random() % 2 == 0 ? 1 : 0.2; break;
    case 5: host.memory[random() % host.memory.size()] = 0; break;
    case 6: cluster.end_fetch(id); break;
    case 7:
    case 8: cluster.fetch(cluster.join(random() % 8 != 0)); break;
    default: cluster.fetch(id, cluster.newest + random() % 2);
  }
}

TEST_CASE("under random schedules no subscribers wait for each other, and every fetch of weights ends") {
  for (unsigned seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    Cluster cluster{1 + random() % 60};
    for (int event = 0; event < 60; ++event) {
      disturb(cluster, random);
      cluster.run(static_cast<int>(random() % 12));
    }
    cluster.publish();
    cluster.finish();
    for (auto& [id, host] : cluster.hosts) {
      host.stopped = false;
      cluster.fetch(id, cluster.newest);
    }
    cluster.finish();
    for (const auto& [id, host] : cluster.hosts) CHECK(host.fetched == cluster.newest);
  }
}

}  // namespace
}  // namespace test::weights
