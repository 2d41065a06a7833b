// ScheduleMode::fastest, in virtual time: how much of the rails' capacity a channel gets.
#include "sim/harness/stream.hpp"
#include "support/catch.hpp"

namespace test::sim {
namespace {

double steady_rate(const World::Cables& cables, std::size_t size = 16 * mib, std::size_t depth = 4) {
  World world;
  Pair& pair = world.connect(cables);
  Stream stream{world, pair, size, depth};
  world.run_for(500ms);
  const double rate = stream.rate_over(3s);
  EXPECT(pair.failovers() == 0);
  return rate;
}

TEST_CASE("rails of 4 and 1 Gbit/s give their sum") {
  const std::size_t depth = GENERATE(as<std::size_t>{}, 1, 4);
  CAPTURE(depth);
  CHECK(steady_rate({{.rate = gbit(4)}, {.rate = gbit(1)}}, 16 * mib, depth) / gbit(5) >= 0.95);
  CHECK(steady_rate({{.rate = gbit(1)}, {.rate = gbit(4)}}, 16 * mib, depth) / gbit(5) >= 0.95);
}

TEST_CASE("rails of unlike delay give their sum") {
  CHECK(steady_rate({{.rate = gbit(1)}, {.rate = gbit(1), .delay = 5ms}}) / gbit(2) >= 0.95);
}

TEST_CASE("a rail of 40 Mbit/s does not hold up one of 4 Gbit/s") {
  const std::size_t size = GENERATE(as<std::size_t>{}, mib, 16 * mib);
  const std::size_t depth = GENERATE(as<std::size_t>{}, 1, 4);
  CAPTURE(size, depth);
  const double alone = steady_rate({{.rate = gbit(4)}}, size, depth);
  // One at a time, a striped send also waits for its acknowledgement: a twentieth of a short one's time.
  const double least = size == mib && depth == 1 ? 0.92 : 0.97;
  CHECK(steady_rate({{.rate = gbit(4)}, {.rate = mbit(40)}}, size, depth) / alone >= least);
  CHECK(steady_rate({{.rate = mbit(40)}, {.rate = gbit(4)}}, size, depth) / alone >= least);
}

TEST_CASE("when two rails swap their rates, the channel recovers within a second") {
  const double slow = GENERATE(gbit(1), mbit(40));
  CAPTURE(slow);
  World world;
  Pair& pair = world.connect({{.rate = gbit(4)}, {.rate = slow}});
  Stream stream{world, pair};
  world.run_for(1s);
  pair.cables[0]->set_rate(slow);
  pair.cables[1]->set_rate(gbit(4));
  world.run_for(1s);
  CHECK(stream.rate_over(250ms) / (gbit(4) + slow) >= 0.9);
  CHECK(stream.rate_over(1s) / (gbit(4) + slow) >= 0.95);
}

TEST_CASE("rails that share a wire are no worse than one") {
  const CableSpec near{.rate = gbit(2), .wire = 1};
  const CableSpec far{.rate = gbit(2), .delay = 1ms, .wire = 1};
  const std::size_t depth = GENERATE(as<std::size_t>{}, 1, 4);
  CAPTURE(depth);
  const double alone = steady_rate({near}, 16 * mib, depth);
  CHECK(steady_rate({near, near}, 16 * mib, depth) / alone >= 0.97);
  CHECK(steady_rate({far, near}, 16 * mib, depth) / alone >= 0.97);
}

TEST_CASE("rails that share a core are no worse than the better one") {
  const CableSpec cheap{.rate = gbit(10), .cpu_per_byte = 2};
  const CableSpec dear{.rate = gbit(10), .cpu_per_byte = GENERATE(2.0, 3.0, 8.0)};
  CAPTURE(dear.cpu_per_byte);
  const double alone = steady_rate({cheap});
  CHECK(steady_rate({cheap, dear}) / alone >= 0.97);
  CHECK(steady_rate({dear, cheap}) / alone >= 0.97);
}

TEST_CASE("small messages take the quickest rail") {
  const std::size_t quick = GENERATE(as<std::size_t>{}, 0, 1);
  CAPTURE(quick);
  World::Cables cables(2, {.rate = gbit(4), .delay = 2ms});
  cables[quick] = {.rate = gbit(1), .delay = 50us};
  World world;
  Pair& pair = world.connect(cables);
  world.run_for(10ms);
  double longest = 0;
  for (int count = 0; count < 200; ++count) {
    longest = std::max(longest, time_message(world, pair, 64));
    world.run_for(1ms);
  }
  CHECK(longest < 0.1);
  CHECK(pair.rail(quick).bytes_sent == 200 * 64);
}

TEST_CASE("a flood of small messages moves to the rail that carries more") {
  World world;
  Pair& pair = world.connect({{.rate = mbit(100)}, {.rate = gbit(1), .delay = 300us}});
  Stream stream{world, pair, 4 * kib, 16};
  world.run_for(300ms);
  CHECK(stream.rate_over(500ms) / gbit(1) >= 0.9);
}

TEST_CASE("stats give each rail's rate and delay") {
  World world;
  Pair& pair = world.connect({{.rate = gbit(4)}, {.rate = gbit(1), .delay = 1ms}});
  Stream stream{world, pair};
  world.run_for(1s);
  for (const std::size_t index : {0U, 1U}) {
    const CableSpec& spec = pair.cables[index]->spec;
    CHECK(std::abs(pair.rail(index).rate / spec.rate - 1) < 0.1);
    CHECK((pair.rail(index).delay >= 2 * spec.delay && pair.rail(index).delay < 2 * spec.delay + 5ms));
  }
}

TEST_CASE("ends that take turns to poll still fill the rails") {
  World world;
  Pair& pair = world.connect({{.rate = gbit(1)}, {.rate = gbit(1)}});
  Stream stream{world, pair};
  const auto take_turns = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      for (const std::size_t side : {dialler, acceptor}) {
        pair.hosts.at(side)->away_until = world.now() + 7ms;
        world.run_for(7ms);
      }
      // Both run for a moment, so some round trips are short.
      world.run_for(1ms);
    }
  };
  take_turns(100);
  const double before = stream.received();
  take_turns(100);
  CHECK((stream.received() - before) / 1.5 / gbit(2) >= 0.7);
}

}  // namespace
}  // namespace test::sim
