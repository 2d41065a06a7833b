// Which steps the planner works on, and the order in which it delivers them.
#include "plan/driver.hpp"

namespace test::plan {
namespace {

TEST_CASE("the planner asks for a rank's batches, and padding wraps their indices") {
  Driver driver{{.seed = 7, .rank = 2, .world_size = 3, .prefetch = 9, .pad = true}, 7, {8}};
  driver.planner.start_plan(2, {5, 0, {}});
  std::vector<headrace::feed::BatchId> batches;
  for (const action::Ask& ask : driver.round().asks) batches.push_back(ask.batch);
  CHECK(batches == std::vector<headrace::feed::BatchId>{{7, 5, 2}, {7, 5, 5}, {7, 5, 1}});
}

TEST_CASE("the planner asks for nothing until it has a dataset and a worker with a thread") {
  Driver driver{{}, 0, {0}};
  CHECK(driver.round().asks.empty());
  driver.input.batches = 1;
  CHECK(driver.round().asks.empty());
  driver.planner.on_worker_ready(1, 1);
  CHECK(driver.round().asked_steps() == Numbers{0});
}

TEST_CASE("a step that the trainer has yet to take counts against the prefetch") {
  Driver driver{{.prefetch = 2}, 10, {8}};
  CHECK(driver.round().asked_steps() == Numbers{0, 1});
  driver.lend(1);
  const Outcome outcome = driver.round();
  CHECK(outcome.delivered_steps() == Numbers{0});
  CHECK(outcome.asks.empty());
  driver.take();
  CHECK(driver.round().asked_steps() == Numbers{2});
}

TEST_CASE("the default prefetch follows the threads, within what the pool can hold") {
  const auto prefetch = [](const Numbers& threads, std::size_t pool_batches = max_prefetch) {
    Driver driver{{}, 0, threads};
    driver.input.pool_batches = pool_batches;
    driver.round();
    return driver.planner.prefetch();
  };
  CHECK(prefetch({1}) == 4);
  CHECK(prefetch({4, 4}) == 16);
  CHECK(prefetch({20}) == 32);
  CHECK(prefetch({40}) == 43);
  CHECK(prefetch({4, 4}, 1) == 9);
  CHECK(prefetch({65536}) == max_prefetch);
}

TEST_CASE("a plan leaves out the steps that its cursor has consumed") {
  Driver driver{{.prefetch = 3}, 7, {8}};
  driver.planner.start_plan(2, {0, 2, {3, 5}});
  CHECK(driver.round().asked_steps() == Numbers{2, 4, 6});
}

TEST_CASE("a step waits for earlier ones, unless the order is first_ready") {
  const Order order = GENERATE(as<Order>{}, Order::repeatable, Order::first_ready);
  const bool ordered = order == Order::repeatable;
  Driver driver{{.order = order}, 2, {2}};
  driver.round();
  driver.lend(2);
  CHECK(driver.round().delivered_steps() == (ordered ? Numbers{} : Numbers{1}));
  CHECK(driver.planner.window().active());
  driver.lend(1);
  CHECK(driver.round().delivered_steps() == (ordered ? Numbers{0, 1} : Numbers{0}));
  CHECK(!driver.planner.window().active());
}

TEST_CASE("first_ready runs no further past a stuck step than a saved state can record") {
  Driver driver{{.prefetch = 2, .order = Order::first_ready}, 3 * Cursor::max_ahead, {2}};
  std::uint64_t latest = driver.round().asks.back().step;
  for (RequestId request = 2; driver.planner.attempts().contains(request); ++request) {
    driver.lend(request, 0);
    driver.round();
    driver.take();
    for (const action::Ask& ask : driver.round().asks) latest = ask.step;
  }
  CHECK(latest == Cursor::max_ahead - 1);
}

TEST_CASE("a new plan drops what it can, and throws away what is already on its way") {
  Driver driver{{.prefetch = 3}, 10, {8}};
  driver.round();
  driver.offer(2);
  driver.lend(3);
  CHECK(driver.round().fetches == Numbers{2});
  driver.planner.start_plan(2, {1, 0, {}});
  const Outcome restart = driver.round();
  CHECK(restart.drops == Numbers{1});
  CHECK(restart.releases == Numbers{3});
  CHECK(restart.asked_steps() == Numbers{0, 1, 2});

  driver.lend(4);
  driver.arrive(2);
  const Outcome late = driver.round();
  CHECK(late.releases == Numbers{2});
  CHECK(late.delivered_steps() == Numbers{0});
  CHECK(driver.planner.counts().late_copies == 1);
}

}  // namespace
}  // namespace test::plan
