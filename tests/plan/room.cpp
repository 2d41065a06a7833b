// Which batch gets room in the pool, and what the planner says holds the trainer back.
#include <headrace/feed/plan/stall_meter.hpp>
#include <headrace/feed/plan/step_progress.hpp>

#include "plan/driver.hpp"

namespace test::plan {
namespace {

TEST_CASE("a batch is fetched once it has room, and an empty one is not fetched") {
  Driver driver{{}, 2, {2}};
  driver.round();
  driver.offer(1);
  driver.offer(2, 0);
  const Outcome placed = driver.round();
  CHECK(placed.fetches == Numbers{1});
  CHECK(placed.drops == Numbers{2});
  CHECK(placed.deliveries.empty());
  driver.arrive(1);
  CHECK(driver.round().delivered_steps() == Numbers{0, 1});
}

TEST_CASE("a later batch leaves room for earlier ones, and is deferred only once") {
  Driver driver{{}, 3, {3}};
  driver.capacity = 200;
  driver.round();
  driver.offer(3);
  CHECK(driver.round().defers == Numbers{3});
  driver.offer(2);
  const Outcome second = driver.round();
  CHECK(second.fetches == Numbers{2});
  CHECK(second.defers.empty());
  driver.offer(1);
  CHECK(driver.round().fetches == Numbers{1});
}

TEST_CASE("no room is kept for an earlier batch that is on its way, unless that is of an earlier plan") {
  Driver driver{{}, 2, {2}};
  driver.capacity = 200;
  driver.round();
  driver.offer(1);
  REQUIRE(driver.round().fetches == Numbers{1});
  if (GENERATE(false, true)) {
    driver.planner.start_plan(2, {});
    REQUIRE(driver.round().asked_steps() == Numbers{0, 1});
    driver.offer(4);
    CHECK(driver.round().defers == Numbers{4});
  } else {
    driver.offer(2);
    CHECK(driver.round().fetches == Numbers{2});
  }
}

TEST_CASE("a worker whose first batches were slow, and wait for room, can still take over a stuck one") {
  Driver driver{{.prefetch = 3}, 3, {1}};
  driver.capacity = 100;
  driver.input.starving = true;
  driver.round();
  driver.offer(1);
  REQUIRE(driver.round().fetches == Numbers{1});
  // Step 0 is asked for again, and so is the last to be late.
  driver.wait(200ms);
  driver.planner.on_evicted(1);
  REQUIRE(driver.round().asked_steps() == Numbers{0});
  driver.planner.on_worker_ready(2, 1);

  // Worker 1 makes nothing more. Worker 2 is slow with each batch, and only step 0 can have room.
  bool taken_over = false;
  for (int round = 0; round < 100 && !taken_over; ++round) {
    const Outcome outcome = driver.round();
    driver.wait(50ms);
    for (const action::Ask& ask : outcome.asks) {
      if (ask.worker != 2) continue;
      taken_over |= ask.step == 0;
      driver.offer(ask.request);
    }
  }
  CHECK(taken_over);
}

TEST_CASE("under first_ready no room is kept for earlier batches") {
  Driver driver{{.order = Order::first_ready}, 3, {3}};
  driver.capacity = 100;
  driver.round();
  driver.offer(3);
  CHECK(driver.round().fetches == Numbers{3});
}

TEST_CASE("a starving trainer's next batch evicts the latest ones, as far as it needs") {
  Driver driver{{}, 3, {3}};
  driver.capacity = 300;
  driver.round();
  driver.lend(2);
  driver.lend(3);
  driver.round();
  driver.offer(1, 200);
  CHECK(driver.round().releases.empty());

  driver.input.starving = true;
  const Outcome outcome = driver.round();
  CHECK(outcome.releases == Numbers{3});
  CHECK(outcome.fetches == Numbers{1});
  REQUIRE(outcome.asked_steps() == Numbers{2});
  CHECK(outcome.asks[0].reason == AskReason::evicted_by_loader);
}

TEST_CASE("a batch that can never be placed is an error in its place, even under skip") {
  Driver driver{{.on_error = OnError::skip}, 2, {2}};
  driver.round();
  driver.offer(2, driver.capacity + 1);
  const Outcome refused = driver.round();
  CHECK(refused.drops == Numbers{2});
  CHECK(refused.deliveries.empty());
  driver.lend(1);
  CHECK(text_of(driver.round().deliveries.at(1).error) == "too large");
}

TEST_CASE("the time without room runs only while the trainer starves and no memory is on its way back") {
  Driver driver{{}, 2, {2}};
  driver.capacity = 100;
  driver.round();
  driver.lend(1);
  driver.lend(2);
  driver.round();
  driver.take();
  driver.round();
  const Stall& stall = driver.planner.stall();
  CHECK(stall.bottleneck == Bottleneck::trainer);
  CHECK(!stall.without_room_since);

  driver.input.starving = true;
  driver.input.memory_returning = true;
  driver.round();
  CHECK(!stall.without_room_since);

  driver.input.memory_returning = false;
  const Instant start = driver.input.now;
  driver.round();
  driver.wait(1s);
  driver.round();
  CHECK((stall.without_room_since == start));

  driver.free(1);
  CHECK(driver.round().delivered_steps() == Numbers{1});
  CHECK(!stall.without_room_since);
}

TEST_CASE("the time without workers runs while the trainer starves, and starts again with a new plan") {
  Driver driver{{}, 2, {0}};
  const Stall& stall = driver.planner.stall();
  driver.round();
  CHECK(!stall.without_workers_since);
  driver.input.starving = true;
  driver.round();
  driver.wait(1s);
  driver.round();
  CHECK((stall.without_workers_since == driver.input.now - 1s));
  driver.planner.start_plan(2, {});
  driver.round();
  CHECK((stall.without_workers_since == driver.input.now));
  driver.planner.on_worker_ready(1, 1);
  driver.round();
  CHECK(!stall.without_workers_since);
}

TEST_CASE("the bottleneck follows the batch that the trainer needs next") {
  Driver driver{{.prefetch = 3}, 9, {2}};
  const auto bottleneck = [&] {
    driver.round();
    return driver.planner.stall().bottleneck;
  };
  CHECK(bottleneck() == Bottleneck::workers);
  driver.offer(2);
  CHECK(bottleneck() == Bottleneck::workers);
  driver.planner.on_worker_ready(1, 3);
  CHECK(bottleneck() == Bottleneck::prefetch);
  driver.offer(1);
  CHECK(bottleneck() == Bottleneck::network);
}

TEST_CASE("each step's progress names its phase and its worker") {
  using enum StepProgress::Phase;
  Driver driver{{.prefetch = 6}, 9, {4}};
  driver.capacity = 300;
  driver.round();
  driver.offer(2);
  driver.lend(3);
  driver.offer(4);
  driver.round();
  driver.planner.on_worker_ready(1, 0);
  driver.planner.on_evicted(2);
  const WindowProgress before = progress_of(driver.planner.window(), driver.planner.attempts());
  CHECK(before.at(0) == StepProgress{making, 1});
  CHECK(before.at(1) == StepProgress{unassigned, 0});
  CHECK(before.at(2) == StepProgress{finished, 0});
  CHECK(before.at(3) == StepProgress{waiting_for_room, 1});
  driver.offer(1);
  driver.round();
  CHECK(progress_of(driver.planner.window(), driver.planner.attempts()).at(0) ==
        StepProgress{transferring, 1});
}

TEST_CASE("the stall meter blames the worst recent cause, and forgets an old stall") {
  StallMeter meter;
  headrace::feed::LoaderStats stats;
  meter.advance(1s, 200ms, Bottleneck::workers);
  meter.advance(1s, 800ms, Bottleneck::network);
  meter.add_to(stats);
  CHECK(stats.bottleneck == Bottleneck::network);
  CHECK((stats.stall_fraction > 0.4 && stats.stall_fraction < 0.6));
  for (int second = 0; second < 10; ++second) meter.advance(1s, 800ms, Bottleneck::network);
  meter.add_to(stats);
  CHECK(stats.bottleneck == Bottleneck::trainer);
  CHECK(stats.stall_fraction < 0.05);
}

}  // namespace
}  // namespace test::plan
