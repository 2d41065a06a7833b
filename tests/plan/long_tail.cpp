// Batches that are slow because of their data, workers that are slow, and the prefetch that covers both.
#include <cmath>
#include <random>

#include "plan/fleet.hpp"

namespace test::plan {
namespace {

Fleet::Outlook one_in_fifty(BatchId id, WorkerId /*worker*/) { return {id.index % 50 == 10 ? 400ms : 20ms}; }

double ratio_of(Duration one, Duration other) { return std::chrono::duration<double>{one} / other; }

TEST_CASE("with 2% of batches 20 times as slow, an epoch takes 1.25 times the ideal, and 5% more work") {
  const auto [modern, order, prefetch] =
      GENERATE(table<bool, Order, std::size_t>({{true, Order::repeatable, 0},
                                                {false, Order::repeatable, 0},
                                                {true, Order::first_ready, 0},
                                                {true, Order::repeatable, 200}}));
  CAPTURE(modern, order, prefetch);
  Fleet fleet{{.prefetch = prefetch, .order = order}, 800, 8, 1, modern};
  fleet.tick_time = 4ms;
  fleet.outlook = one_in_fifty;
  const Duration needed = 16 * 400ms + 784 * 20ms;
  CHECK(ratio_of(fleet.finish(), needed / 8) < 1.25);
  CHECK(ratio_of(fleet.work, needed) < 1.05);
}

TEST_CASE("the extra work is capped whatever the tail") {
  std::mt19937_64 random{GENERATE(1U, 2U, 3U)};
  std::vector<Duration> times;
  Duration needed{};
  while (times.size() < 1500) {
    const double uniform = static_cast<double>(1 + random() % 1000) / 1000;
    times.emplace_back(static_cast<int>(10 / std::pow(uniform, 0.7)) * 1ms);
    needed += times.back();
  }
  Fleet fleet{{}, times.size(), 4, 2};
  fleet.tick_time = 5ms;
  fleet.outlook = [&](BatchId id, WorkerId) { return Fleet::Outlook{times[id.index]}; };
  fleet.finish();
  CHECK(ratio_of(fleet.work, needed) < 1.05);
}

TEST_CASE("with first_ready, a copy of a batch that hangs gets the last thread only after all the others") {
  const auto [workers, threads] = GENERATE(table<std::size_t, std::size_t>({{1, 2}, {2, 1}, {1, 3}, {3, 1}}));
  const std::size_t prefetch = GENERATE(0U, 2U, 4U);
  const Duration usual = GENERATE(as<Duration>{}, 1ms, 50ms);
  CAPTURE(workers, threads, prefetch, usual.count());
  // All threads but one hang, and the window must have room for that one's work.
  const std::size_t hung = workers * threads - 1;
  if (prefetch != 0 && prefetch <= hung) return;
  Fleet fleet{{.prefetch = prefetch, .order = Order::first_ready}, 300, workers, threads};
  fleet.outlook = [&](BatchId id, WorkerId) {
    const bool others_have_begun = fleet.tries(299) != 0;
    const bool hangs = id.epoch == 0 && id.index >= 20 && id.index < 20 + hung && !others_have_begun;
    return Fleet::Outlook{hangs ? Fleet::hangs : usual};
  };
  fleet.finish();
  CHECK(fleet.error.empty());
}

TEST_CASE("with first_ready, a batch that hangs once has its second try before batch_timeout") {
  Fleet fleet{{.order = Order::first_ready, .batch_timeout = 2s}, 300, 2};
  bool first = true;
  fleet.outlook = [&](BatchId id, WorkerId) {
    return Fleet::Outlook{id.index == 20 && std::exchange(first, false) ? Fleet::hangs : 20ms};
  };
  fleet.finish();
  CHECK(fleet.error.empty());
  CHECK(fleet.driver.planner.counts().failures == 0);
}

TEST_CASE("without second tries each batch is made once") {
  Fleet fleet{{.second_tries = false}, 300, 8};
  fleet.outlook = one_in_fifty;
  fleet.finish();
  CHECK(fleet.work == 6 * 400ms + 294 * 20ms);
  CHECK(fleet.driver.planner.counts().asked_again == 0);
}

TEST_CASE("a worker that turns slow or freezes is routed around") {
  const bool modern = GENERATE(true, false);
  const bool freezes = GENERATE(true, false);
  const std::size_t threads = GENERATE(1U, 4U);
  CAPTURE(modern, freezes, threads);
  Fleet fleet{{}, 600 * threads, 4, threads, modern};
  fleet.tick_time = 5ms;
  fleet.run_for(515ms);
  fleet.workers.at(2).frozen = freezes;
  fleet.outlook = [](BatchId, WorkerId worker) { return Fleet::Outlook{worker == 2 ? 2s : 20ms}; };
  // The other three need 3,330 ms for the rest.
  CHECK(fleet.finish() < 3700ms);
}

TEST_CASE("a frozen worker is routed around when slow batches have used up the extra work") {
  Fleet fleet{{.prefetch = 8}, 200, 4};
  fleet.outlook = [](BatchId id, WorkerId) {
    return Fleet::Outlook{id.index == 10 || id.index == 100 ? 2s : 20ms};
  };
  while (fleet.tries(100) == 0) fleet.run_for(1ms);
  fleet.run_for(1s);
  REQUIRE(fleet.tries(100) == 1);
  for (auto& [id, worker] : fleet.workers) worker.frozen = !worker.running.empty();
  fleet.run_for(250ms);
  CHECK(fleet.tries(100) == 2);
}

TEST_CASE("the prefetch deepens for a tail as far as memory allows, and shrinks when that has gone") {
  const auto [size, deepest] =
      GENERATE(table<std::size_t, std::size_t>({{100, 256}, {32 << 20, 32}, {1 << 30, 16}}));
  Fleet fleet{{}, 3000, 8};
  fleet.tick_time = 5ms;
  fleet.batch_size = size;
  fleet.outlook = [](BatchId id, WorkerId) { return Fleet::Outlook{id.index == 100 ? 1s : 20ms}; };
  fleet.run_for(1250ms);
  CHECK(fleet.driver.planner.prefetch() == deepest);
  fleet.finish();
  CHECK(fleet.driver.planner.prefetch() == 16);
}

TEST_CASE("a trainer that is slower than its workers stops waiting for the tail") {
  Fleet fleet{{}, 1500, 8};
  fleet.outlook = one_in_fifty;
  fleet.step_time = 5ms;
  fleet.run_for(2s);
  fleet.waited = {};
  fleet.finish();
  CHECK(fleet.waited == 0ms);
}

TEST_CASE("more workers are called for only while those that there are have work") {
  const auto bottleneck = [](std::size_t prefetch, Duration tenth) {
    Fleet fleet{{.prefetch = prefetch, .second_tries = false}, 1000, 8};
    fleet.outlook = [&](BatchId id, WorkerId) { return Fleet::Outlook{id.index == 10 ? tenth : 20ms}; };
    fleet.run_for(310ms);
    return fleet.driver.planner.stall().bottleneck;
  };
  CHECK(bottleneck(0, 20ms) == Bottleneck::workers);
  CHECK(bottleneck(16, 400ms) == Bottleneck::prefetch);
  CHECK(bottleneck(8, 20ms) == Bottleneck::prefetch);
}

TEST_CASE("a histogram's percentiles are right to an eighth, and follow recent samples") {
  Histogram histogram;
  CHECK(histogram.percentiles().p99 == 0ms);
  for (int sample = 1; sample <= 1000; ++sample) histogram.add(sample * 1ms);
  CHECK(std::abs(ratio_of(histogram.percentiles().p50, 500ms) - 1) < 0.125);
  CHECK(std::abs(ratio_of(histogram.percentiles().p90, 900ms) - 1) < 0.125);
  for (int sample = 0; sample < 5000; ++sample) histogram.add(0ms);
  CHECK(histogram.percentiles().p99 == 0ms);
  histogram.add(Duration::max());
  CHECK(histogram.quantile(1) > Duration::max() / 2);
}

}  // namespace
}  // namespace test::plan
