// ScheduleMode::offload_first and ScheduleMode::weighted, in virtual time.
#include "sim/harness/stream.hpp"
#include "support/catch.hpp"

namespace test::sim {
namespace {

// At its full rate, the CPU rail takes half a core.
const World::Cables offload_then_cpu{{.rate = gbit(2), .lends = true}, {.rate = gbit(2), .cpu_per_byte = 2}};

hr::Options with_budget(double budget) {
  return {.schedule = {.mode = hr::ScheduleMode::offload_first, .cpu_budget = budget}};
}

hr::Options with_shares(std::vector<double> shares) {
  return {.schedule = {.mode = hr::ScheduleMode::weighted, .shares = std::move(shares)}};
}

// The second rail carries nothing, but while the first is down.
void check_kept_for_failover(World& world, Pair& pair) {
  Stream stream{world, pair};
  time_message(world, pair, 64);
  CHECK(stream.rate_over(1s) / gbit(2) >= 0.97);
  CHECK(pair.rail(1).bytes_sent == 0);
  CHECK(pair.rail(1).state == hr::RailState::standby);

  pair.cables[0]->cut();
  world.run_for(200ms);
  CHECK(stream.rate_over(500ms) / gbit(2) >= 0.95);

  pair.cables[0]->heal();
  world.run_for(1s);
  const std::uint64_t carried = pair.rail(1).bytes_sent;
  time_message(world, pair, 64);
  CHECK(stream.rate_over(500ms) / gbit(2) >= 0.97);
  CHECK(pair.rail(1).bytes_sent == carried);
}

TEST_CASE("with a budget of 0, asked for by either end, a CPU rail is kept for failover") {
  const bool by_sender = GENERATE(true, false);
  CAPTURE(by_sender);
  World world;
  Host& from = world.add_host(by_sender ? with_budget(0) : hr::Options{}, Transports::offload_and_cpu);
  Host& to = world.add_host(by_sender ? hr::Options{} : with_budget(0), Transports::offload_and_cpu);
  check_kept_for_failover(world, world.connect(from, to, offload_then_cpu));
}

TEST_CASE("with a share of 0, a rail is kept for failover") {
  World world;
  check_kept_for_failover(world, world.connect({{.rate = gbit(2)}, {.rate = gbit(2)}}, with_shares({1, 0})));
}

TEST_CASE("CPU rails take the overflow, and use their budget but no more") {
  const double budget = GENERATE(0.05, 0.25);
  const std::size_t senders = GENERATE(as<std::size_t>{}, 1, 2);
  CAPTURE(budget, senders);
  World world;
  Host& trainer = world.add_host(with_budget(budget), Transports::offload_and_cpu);
  std::deque<Stream> streams;
  while (streams.size() < senders) {
    Host& worker = world.add_host({}, Transports::offload_and_cpu);
    streams.emplace_back(world, world.connect(worker, trainer, offload_then_cpu));
  }
  world.run_for(500ms);
  const Duration before = trainer.machine.cpu_used;
  CHECK(streams.front().rate_over(2s) / gbit(2) >= 0.99);
  const double share = hr::detail::in_seconds(trainer.machine.cpu_used - before) / 2;
  CHECK(share <= 1.05 * budget);
  CHECK(share >= 0.8 * budget);
}

TEST_CASE("CPU rails carry nothing while the offload rail keeps up") {
  World world;
  Pair& pair = world.connect(offload_then_cpu, with_budget(1), Transports::offload_and_cpu);
  for (int count = 0; count < 100; ++count) {
    time_message(world, pair, 64 * kib);
    world.run_for(10ms);
  }
  CHECK(pair.rail(0).bytes_sent == 64 * kib * 100);
}

TEST_CASE("weighted rails get their shares, whatever their rates") {
  const double share = GENERATE(0.25, 1.0, 3.0);
  CAPTURE(share);
  World world;
  Pair& pair = world.connect({{.rate = gbit(4)}, {.rate = gbit(1)}}, with_shares({share}));
  Stream stream{world, pair};
  CHECK(stream.rate_over(1s) / (gbit(1) * (1 + share)) >= 0.95);
  const double ratio =
      static_cast<double>(pair.rail(0).bytes_sent) / static_cast<double>(pair.rail(1).bytes_sent);
  CHECK(std::abs(ratio / share - 1) < 0.03);
}

}  // namespace
}  // namespace test::sim
