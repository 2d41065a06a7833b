// The prefetch runs on into the next epoch, on a guess.
#include "plan/fleet.hpp"

namespace test::plan {
namespace {

// Epoch 0 has two steps, and the trainer has taken both. Requests 3 and 4 are for epoch 1.
Driver after_first_epoch(const LoaderOptions& options) {
  Driver driver{options, 2, {8}};
  driver.round();
  driver.lend(1);
  driver.lend(2);
  const Outcome outcome = driver.round();
  EXPECT(outcome.deliveries.size() == 2 && outcome.asks.size() == 2 &&
         outcome.asks[0].batch == BatchId{0, 1, 0});
  driver.input.queued = 0;
  return driver;
}

TEST_CASE("a trainer does not wait at the start of an epoch") {
  Fleet fleet{
      {.order = GENERATE(as<Order>{}, Order::repeatable, Order::first_ready)}, GENERATE(5U, 20U), 1, 4};
  fleet.outlook = [](BatchId, WorkerId) { return Fleet::Outlook{50ms}; };
  fleet.step_time = 25ms;
  fleet.finish();
  fleet.waited = {};
  for (std::uint64_t epoch = 1; epoch < 5; ++epoch) {
    fleet.plan(epoch);
    fleet.finish();
  }
  CHECK(fleet.waited == 0ms);
  CHECK(std::set(fleet.begun.begin(), fleet.begun.end()).size() == fleet.begun.size());
}

TEST_CASE("guessed batches are delivered only to the plan that was guessed") {
  Driver driver = after_first_epoch({});
  driver.lend(3);
  CHECK(driver.round().deliveries.empty());
  CHECK(!driver.planner.window().active());
  SECTION("the next epoch") {
    CHECK(driver.planner.start_plan(2, {1, 0, {}}));
    const Outcome outcome = driver.execute_all();
    CHECK(outcome.delivered_steps() == Numbers{0});
    CHECK((outcome.drops.empty() && outcome.releases.empty()));
  }
  SECTION("any other") {
    const Cursor from = GENERATE(Cursor{0, 0, {}}, Cursor{2, 0, {}}, Cursor{1, 1, {}}, Cursor{1, 0, {1}},
                                 Cursor{1, 0, {}, false, {1, {}}});
    CHECK(!driver.planner.start_plan(2, from));
    const Outcome outcome = driver.round();
    CHECK(outcome.deliveries.empty());
    CHECK(outcome.releases == Numbers{3});
    CHECK(outcome.drops == Numbers{4});
  }
}

TEST_CASE("a guess that fails is not shown, and is asked for again only when it is needed") {
  Driver driver = after_first_epoch({.on_error = GENERATE(as<OnError>{}, OnError::raise, OnError::skip)});
  driver.fail(3);
  driver.offer(4, driver.capacity + 1);
  driver.wait(1s);
  const Outcome quiet = driver.round();
  CHECK((quiet.asks.empty() && quiet.deliveries.empty()));
  CHECK(driver.planner.counts().failures == 0);
  driver.planner.start_plan(2, {1, 0, {}});
  const Outcome outcome = driver.round();
  CHECK(outcome.deliveries.empty());
  CHECK(outcome.asks.at(0).batch == BatchId{0, 1, 0});
}

TEST_CASE("a guess takes no room in the caller's own pool") {
  Driver driver = after_first_epoch({.pool = headrace::Pool{headrace::Buffer{}}});
  driver.offer(3);
  CHECK(driver.round().defers == Numbers{3});
  driver.planner.start_plan(2, {1, 0, {}});
  CHECK(driver.round().fetches == Numbers{3});
}

TEST_CASE("a guess that finds no room is no stall") {
  Driver driver = after_first_epoch({.order = Order::first_ready});
  driver.capacity = 200;
  driver.input.starving = true;
  driver.offer(3);
  CHECK(driver.round().defers == Numbers{3});
  CHECK(!driver.planner.stall().without_room_since);
}

TEST_CASE("a batch that was bad is not asked for on a guess") {
  Fleet fleet{{.on_error = OnError::skip}, 10, 8};
  fleet.outlook = [](BatchId id, WorkerId) { return Fleet::Outlook{10ms, id.index == 3}; };
  fleet.finish();
  fleet.run_for(1s);
  CHECK(fleet.workers.size() == 5);
}

}  // namespace
}  // namespace test::plan
