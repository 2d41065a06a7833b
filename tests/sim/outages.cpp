// Channels that have no working rail for a while, in virtual time.
#include "sim/harness/stream.hpp"
#include "support/catch.hpp"

namespace test::sim {
namespace {

World::Cables like_cables(std::size_t count) { return World::Cables(count, {.rate = mbit(100)}); }

// Runs until both ends have failed, and gives the time that it took.
Duration time_to_fail(World& world, Pair& pair) {
  const Instant start = world.now();
  REQUIRE(world.run_until(
      [&] {
        return std::ranges::all_of(
            pair.ends, [](const hr::Channel& end) { return end.stats().state == hr::ChannelState::failed; });
      },
      1min));
  return world.now() - start;
}

TEST_CASE("a channel that loses every rail goes on if one comes back within host_timeout") {
  const std::size_t rails = GENERATE(as<std::size_t>{}, 1, 2, 3);
  const Duration outage = GENERATE(as<Duration>{}, 0ms, 700ms, 9900ms);
  const bool resets_sockets = GENERATE(false, true);
  CAPTURE(rails, outage.count(), resets_sockets);
  World world;
  Pair& pair = world.connect(like_cables(rails), {.reconnect = rails == 1});
  Stream stream{world, pair, mib, 4};
  world.run_for(300ms);
  for (Cable* const cable : pair.cables) world.network.break_cable(*cable, world.now(), 100ms);
  if (resets_sockets) pair.reset_sockets();
  world.run_for(outage);
  pair.cables.back()->heal();
  world.run_for(1500ms);
  CHECK(stream.rate_over(1s) / mbit(100) >= 0.9);
}

TEST_CASE("outages do not add up, even if each new rail is slow to answer") {
  World world;
  Pair& pair = world.connect({{.rate = mbit(100), .delay = 150ms}}, {.reconnect = true});
  for (int round = 0; round < 8; ++round) {
    world.network.break_cable(*pair.cables[0], world.now());
    pair.cables[0]->heal();
    world.run_for(5s);
    REQUIRE(pair.in_service(0));
  }
  CHECK(pair.rail(0).failovers == 8);
}

TEST_CASE("a rail that has healed takes over from the last one, which is silent") {
  World world;
  Pair& pair = world.connect(like_cables(2));
  Stream stream{world, pair, mib, 4};
  world.run_for(300ms);
  pair.cables[0]->cut();
  world.run_for(500ms);
  pair.cables[1]->cut();
  world.run_for(500ms);
  pair.cables[0]->heal();
  world.run_for(2s);
  CHECK(stream.rate_over(1s) / mbit(100) >= 0.9);
}

TEST_CASE("the time in which an end does not poll is no part of an outage") {
  const std::size_t side = GENERATE(as<std::size_t>{}, dialler, acceptor);
  const Duration before = GENERATE(as<Duration>{}, 0ms, 60ms, 1s);
  CAPTURE(side, before.count());
  World world;
  Pair& pair = world.connect(like_cables(1), {.reconnect = true});
  Stream stream{world, pair, mib, 4};
  world.run_for(300ms);
  world.network.break_cable(*pair.cables[0], world.now());
  world.run_for(before);
  pair.hosts.at(side)->away_until = world.now() + 1min;
  world.run_for(1s);
  pair.cables[0]->heal();
  world.run_for(61s);
  CHECK(stream.rate_over(1s) / mbit(100) >= 0.9);
}

TEST_CASE("a channel that can make no rail for host_timeout fails, and says why") {
  const std::size_t rails = GENERATE(as<std::size_t>{}, 1, 2);
  World world;
  Pair& pair = world.connect(like_cables(rails), {.reconnect = true});
  for (Cable* const cable : pair.cables) world.network.break_cable(*cable, world.now());
  const Duration time = time_to_fail(world, pair);
  CHECK((time > 10s && time < 13s));
  for (const hr::Channel& end : pair.ends) {
    const hr::ChannelStats stats = end.stats();
    INFO(stats.reason);
    CHECK(stats.error == hr::Errc::peer_lost);
    CHECK(contains(stats.reason, "no rail is left"));
    CHECK(contains(stats.reason, "the cable broke"));
  }
}

TEST_CASE("rails that pass probes and drop large packets end the channel, with a word on the MTU") {
  const std::size_t rails = GENERATE(as<std::size_t>{}, 1, 2, 3);
  const std::size_t size = GENERATE(4 * kib, 20 * kib, mib);
  CAPTURE(rails, size);
  World world;
  Pair& pair = world.connect(like_cables(rails), {.reconnect = true});
  world.run_for(100ms);
  for (Cable* const cable : pair.cables) cable->mtu = 1500;
  Bytes bytes(size);
  const hr::Request receive = pair.ends[acceptor].recv(hr::any_tag, std::span{bytes});
  const hr::Request send = pair.ends[dialler].send(hr::Tag{1}, std::span{bytes});
  CHECK((time_to_fail(world, pair) < 13s));
  INFO(pair.ends[dialler].stats().reason);
  CHECK(contains(pair.ends[dialler].stats().reason, "MTU"));
}

TEST_CASE("a NIC that gives up on the last rail leaves the channel its time to find another") {
  World world;
  Pair& pair = world.connect(like_cables(2), {}, Transports::offload_and_cpu);
  Cable& offload = *pair.cables[0];
  Cable& cpu = *pair.cables[1];
  world.run_for(100ms);
  offload.mtu = 1500;
  world.network.break_cable(cpu, world.now());
  world.run_for(100ms);
  Stream stream{world, pair, mib, 4};
  REQUIRE(world.run_until([&] { return !pair.in_service(0); }, 1min));
  cpu.heal();
  world.run_for(25s);
  CHECK(stream.rate_over(5s) / mbit(100) >= 0.7);
}

TEST_CASE("one path that drops large packets costs the channel only that rail") {
  World world;
  Pair& pair = world.connect(like_cables(2));
  Stream stream{world, pair, mib, 4};
  pair.cables.at(GENERATE(as<std::size_t>{}, 0, 1))->mtu = 1500;
  world.run_for(25s);
  CHECK(stream.rate_over(5s) / mbit(100) >= 0.7);
}

}  // namespace
}  // namespace test::sim
