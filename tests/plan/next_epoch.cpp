// The prefetch runs on into the next epoch, on a guess.
#include "plan/fleet.hpp"

namespace test::plan {
namespace {

// Epoch 0 has two steps, and the trainer has taken both. Requests 3 and 4 are for epoch 1.
struct AfterFirstEpoch : Driver {
  explicit AfterFirstEpoch(const LoaderOptions& options) : Driver{options, 2, {8}} {
    round();
    lend(1);
    lend(2);
    const Outcome outcome = round();
    EXPECT(outcome.deliveries.size() == 2 && outcome.asks.size() == 2 &&
           outcome.asks[0].batch == BatchId{0, 1, 0});
    input.queued = 0;
  }
};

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
  AfterFirstEpoch driver{LoaderOptions{}};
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
  AfterFirstEpoch driver{{.on_error = GENERATE(as<OnError>{}, OnError::raise, OnError::skip)}};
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

TEST_CASE("a guess that fails just after its epoch has started is asked for again") {
  AfterFirstEpoch driver{{.on_error = GENERATE(as<OnError>{}, OnError::raise, OnError::skip)}};
  driver.planner.start_plan(2, {1, 0, {}});
  driver.fail(3);
  const Outcome outcome = driver.round();
  CHECK(outcome.deliveries.empty());
  REQUIRE(outcome.asks.at(0).batch == BatchId{0, 1, 0});
  driver.fail(outcome.asks[0].request);
  CHECK(driver.round().deliveries.at(0).request == 0);
}

TEST_CASE("guesses are thrown away when a worker has gone") {
  AfterFirstEpoch driver{LoaderOptions{}};
  driver.lend(3);
  driver.round();
  driver.planner.on_worker_lost(1, GENERATE(as<Loss>{}, Loss::death, Loss::dismissed));
  driver.planner.on_worker_ready(2, 8);
  driver.planner.start_plan(2, {1, 0, {}});
  const Outcome outcome = driver.round();
  CHECK(outcome.deliveries.empty());
  CHECK(outcome.asks.at(0).batch == BatchId{0, 1, 0});
}

TEST_CASE("a fleet whose code crashes or hangs after the last epoch finishes that, and keeps a worker") {
  const bool crashes = GENERATE(true, false);
  const std::size_t workers = GENERATE(2U, 8U);
  const std::size_t threads = GENERATE(1U, 4U);
  CAPTURE(crashes, workers, threads);
  Fleet fleet{{}, 101, workers, threads};
  fleet.tick_time = 5ms;
  fleet.outlook = [&](BatchId id, WorkerId) {
    if (id.epoch == 2) return Fleet::Outlook{crashes ? 0ms : Fleet::hangs, crashes};
    return Fleet::Outlook{id.index == 100 ? 60ms : 20ms};
  };
  // The last plan stands for other work, such as another rank's.
  for (const std::uint64_t epoch : {0U, 1U, 9U}) {
    if (epoch != 0) fleet.plan(epoch);
    fleet.finish();
    fleet.run_for(500ms);
    CHECK(fleet.cursor.next == 101);
  }
  CHECK(fleet.driver.planner.counts().failures == 0);
}

TEST_CASE("a fleet stays busy from one epoch into the next") {
  const std::size_t workers = GENERATE(2U, 8U);
  Fleet fleet{{}, 100, workers, 2};
  fleet.outlook = [](BatchId id, WorkerId) {
    return Fleet::Outlook{40ms + static_cast<int>(id.index * 7 % 20) * 1ms};
  };
  Duration time = fleet.finish();
  for (std::uint64_t epoch = 1; epoch < 5; ++epoch) {
    fleet.plan(epoch);
    time += fleet.finish();
  }
  CHECK(time < 1.1 * 500 * 50ms / (2 * workers));
}

TEST_CASE("without prefetch_next_epoch no batch is made before its epoch starts") {
  Fleet fleet{{.prefetch_next_epoch = false}, 10, 2};
  for (std::uint64_t epoch = 0; epoch < 3; ++epoch) {
    if (epoch != 0) fleet.plan(epoch);
    fleet.finish();
    fleet.run_for(1s);
    CHECK(fleet.begun.size() == 10 * (epoch + 1));
  }
}

TEST_CASE("a guess takes no room in the caller's own pool") {
  AfterFirstEpoch driver{{.pool = headrace::Pool{headrace::Buffer{}}}};
  driver.offer(3);
  CHECK(driver.round().defers == Numbers{3});
  driver.planner.start_plan(2, {1, 0, {}});
  CHECK(driver.round().fetches == Numbers{3});
}

TEST_CASE("a guess that finds no room is no stall") {
  AfterFirstEpoch driver{{.order = Order::first_ready}};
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
