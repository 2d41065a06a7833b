// Open epochs: the trainer's requests, and the places that they may be bound to.
#include "plan/fleet.hpp"

namespace test::plan {
namespace {

using Places = std::vector<std::optional<WorkerPlace>>;
constexpr std::nullopt_t anywhere = std::nullopt;

// Worker 1 holds place 0, and so on.
void hold_places(Fleet& fleet, WorkerPlace count, std::size_t threads = 1) {
  for (WorkerPlace place = 0; place < count; ++place) fleet.add_worker(threads, place);
}

Places in_turn(WorkerPlace places, std::size_t count) {
  Places all;
  while (all.size() < count) all.emplace_back(static_cast<WorkerPlace>(all.size() % places));
  return all;
}

// Starts an open epoch whose requests each have this many bytes of arguments, which they share.
void open_with(Driver& driver, const Places& places, std::size_t size = 0) {
  driver.planner.start_open_plan(2, 0, OpenEpoch{1});
  std::map<std::optional<WorkerPlace>, SharedRequest> shared;
  for (std::size_t step = 0; step < places.size(); ++step) {
    SharedRequest& request = shared[places[step]];
    if (!request)
      request =
          std::make_shared<const BatchRequest>(BatchRequest{1, std::vector<std::byte>(size), places[step]});
    driver.planner.on_request(step, request);
  }
}

TEST_CASE("an open epoch asks for what is requested and no more, and goes on after it has run out") {
  Fleet fleet{{.rank = 1, .world_size = 3}, 0, 2};
  fleet.open(4, Places(5));
  fleet.finish();
  fleet.run_for(1s);
  CHECK(fleet.begun.size() == 5);
  CHECK(!fleet.driver.planner.window().active());
  fleet.request();
  fleet.finish();
  CHECK(fleet.consumed == Numbers{0, 1, 2, 3, 4, 5});
  CHECK(fleet.begun.back() == BatchId{0, 4, 5});
}

TEST_CASE("the trainer is asked for twice the prefetch, less what it has requested and not consumed") {
  OpenEpoch epoch{1};
  CHECK(epoch.shortfall(0) == 8);
  for (int count = 0; count < 10; ++count) epoch.add({}, anywhere);
  CHECK(epoch.shortfall(4) == 0);
  epoch.consume(1);
  CHECK(epoch.shortfall(8) == 7);
  CHECK(epoch.next() == 0);
  epoch.consume(0);
  CHECK(epoch.next() == 2);
}

TEST_CASE("a slow place is never helped by another worker, and keeps its order under first_ready") {
  Fleet fleet{{.prefetch = 8, .order = Order::first_ready}, 0, 0};
  hold_places(fleet, 2, 2);
  fleet.outlook = [](BatchId batch, WorkerId worker) {
    EXPECT(worker == batch.index % 2 + 1);
    return Fleet::Outlook{batch.index == 0 ? 20s : 20ms};
  };
  fleet.open(0, in_turn(2, 8));
  fleet.finish();
  CHECK(fleet.consumed == Numbers{1, 3, 5, 7, 0, 2, 4, 6});
  CHECK(fleet.begun.size() == 8);
}

TEST_CASE("a vacant place is named while other workers are idle, and its next worker is asked in order") {
  Fleet fleet{{.prefetch = 6}, 0, 0};
  hold_places(fleet, 2);
  fleet.open(0, in_turn(2, 8));
  fleet.run_for(10ms);
  fleet.kill(1);
  fleet.run_for(1s);
  const Stall& stall = fleet.driver.planner.stall();
  CHECK(stall.vacant_place == 0U);
  CHECK(stall.without_workers_since);
  CHECK(stall.bottleneck == Bottleneck::workers);

  Numbers made;
  fleet.outlook = [&](BatchId batch, WorkerId worker) {
    if (worker == 3) made.push_back(batch.index);
    return Fleet::Outlook{20ms};
  };
  fleet.add_worker(1, 0);
  fleet.finish();
  CHECK(made == Numbers{0, 2, 4, 6});
  CHECK(!stall.vacant_place);
}

TEST_CASE("a request that kills its place's workers is blamed, and another epoch of that number is not") {
  Fleet fleet{{}, 0, 0};
  hold_places(fleet, 2);
  fleet.outlook = [](BatchId batch, WorkerId) { return Fleet::Outlook{20ms, batch.index == 0}; };
  fleet.open(0, {0});
  for (int lives = 0; lives < 2; ++lives) {
    fleet.run_for(2s);
    fleet.add_worker(1, 0);
  }
  fleet.finish();
  CHECK(contains(fleet.error, "3 workers were lost"));
  CHECK(fleet.tries(0) == 3);

  // A new worker elsewhere is no reason to wait for a further try.
  fleet.add_worker();
  fleet.plan(0);
  fleet.finish(1s);
  CHECK(contains(fleet.error, "3 workers were lost"));

  fleet.outlook = [](BatchId, WorkerId) { return Fleet::Outlook{20ms}; };
  fleet.open(0, {1});
  CHECK(fleet.finish() < 100ms);
  CHECK(fleet.consumed == Numbers{0});
}

TEST_CASE("a thread that is still making an earlier epoch's request does not serve the new one of that id") {
  Fleet fleet{{}, 0, 2};
  fleet.outlook = [&](BatchId, WorkerId) { return Fleet::Outlook{fleet.begun.empty() ? 200ms : 500ms}; };
  fleet.open(0, {anywhere});
  fleet.run_for(100ms);
  fleet.open(0, {anywhere});
  CHECK(fleet.finish() >= 500ms);
}

TEST_CASE(
    "a request that has hung on its place's only thread fails again at once, whatever the other workers") {
  Fleet fleet{{.batch_timeout = 1s}, 0, 0};
  hold_places(fleet, 2);
  fleet.outlook = [](BatchId, WorkerId) { return Fleet::Outlook{Fleet::hangs}; };
  fleet.open(0, {0});
  fleet.finish();
  CHECK(contains(fleet.error, "batch_timeout"));
  CHECK(fleet.driver.planner.occupation(1).busy_time >= 1s);
  fleet.plan(0);
  fleet.finish(100ms);
  CHECK(contains(fleet.error, "hung past its deadline"));
}

TEST_CASE("requests that outlast batch_timeout together at a place do not wait for a try on another worker") {
  Fleet fleet{{.batch_timeout = 1s}, 0, 0};
  hold_places(fleet, 2, 3);
  fleet.outlook = [](BatchId, WorkerId) { return Fleet::Outlook{Fleet::hangs}; };
  fleet.open(0, {0, 0});
  fleet.finish(2s);
  CHECK(contains(fleet.error, "batch_timeout"));
}

TEST_CASE("a place goes on in order after an error, with retry, skip or a new plan") {
  const OnError on_error = GENERATE(OnError::raise, OnError::retry, OnError::skip);
  Driver driver{{.order = Order::first_ready, .on_error = on_error}, 0, {}};
  driver.planner.on_worker_ready(1, 2, true, 0, 0);
  driver.planner.on_worker_ready(2, 2, true, 0, 1);
  OpenEpoch epoch{1};
  epoch.add({}, 0);
  epoch.add({}, 0);
  driver.planner.start_open_plan(2, 0, epoch);
  driver.round();
  driver.lend(2);
  CHECK(driver.round().deliveries.empty());
  driver.fail(1);
  const Outcome outcome = driver.round();
  if (on_error == OnError::retry) {
    CHECK(outcome.asked_workers() == Numbers{1});
    driver.lend(3);
    CHECK(driver.round().delivered_steps() == Numbers{0, 1});
  } else if (on_error == OnError::skip) {
    CHECK(outcome.delivered_steps() == Numbers{0, 1});
  } else {
    CHECK(outcome.delivered_steps() == Numbers{0});
    // The plan has stopped, so only the next one sees this request.
    const auto& [step, request] = epoch.add({}, 1);
    driver.planner.on_request(step, request);
    CHECK(driver.round().asks.empty());
    driver.planner.start_open_plan(3, 0, epoch);
    CHECK(driver.round().asked_steps() == Numbers{0, 1, 2});
  }
}

TEST_CASE(
    "under first_ready a place's later batches leave room for its earlier ones, and do not evict each "
    "other") {
  Driver driver{{.order = Order::first_ready}, 0, {}};
  driver.planner.on_worker_ready(1, 4, true, 0, 0);
  driver.capacity = 200;
  driver.input.starving = true;
  open_with(driver, {0, 0, 0, anywhere});
  driver.round();
  driver.lend(2);
  driver.lend(3);
  const Outcome held = driver.round();
  CHECK(held.defers == Numbers{3});
  CHECK(held.releases.empty());
  driver.lend(4);
  CHECK(driver.round().delivered_steps() == Numbers{3});
}

TEST_CASE(
    "under first_ready a request that hangs gets a second try though a place's step is queued behind it") {
  Fleet fleet{{.order = Order::first_ready}, 0, 0};
  fleet.add_worker(1, 0);
  fleet.outlook = [](BatchId, WorkerId worker) { return Fleet::Outlook{worker == 1 ? Fleet::hangs : 20ms}; };
  fleet.open(0, {anywhere, 0});
  fleet.run_for(100ms);
  fleet.add_worker();
  fleet.run_for(15s);
  CHECK(fleet.consumed == Numbers{0});
}

TEST_CASE("large arguments are asked for only 128 MiB ahead, and not while much is still to be sent") {
  Driver driver{{.prefetch = 64}, 0, {64}};
  open_with(driver, Places(64), 32 * headrace::detail::mib);
  CHECK(driver.round().asked_steps() == Numbers{0, 1, 2, 3});
  driver.lend(1);
  driver.input.unsent_bytes = 96 * headrace::detail::mib;
  CHECK(driver.round().asks.empty());
  driver.input.unsent_bytes = 0;
  CHECK(driver.round().asked_steps() == Numbers{4});
}

TEST_CASE("too few requests are put down to the prefetch, and a place with a backlog to the workers") {
  Fleet fleet{{}, 0, 0};
  hold_places(fleet, 4);
  const auto bottleneck_with = [&](const Places& places) {
    fleet.open(0, places);
    fleet.run_for(10ms);
    const Bottleneck bottleneck = fleet.driver.planner.stall().bottleneck;
    fleet.finish();
    return bottleneck;
  };
  CHECK(bottleneck_with({anywhere}) == Bottleneck::prefetch);
  CHECK(bottleneck_with({0}) == Bottleneck::prefetch);
  CHECK(bottleneck_with({0, 0}) == Bottleneck::workers);
}

TEST_CASE("a worker counts as hung once another has made its batch, and still does in later epochs") {
  Fleet fleet{{}, 0, 2};
  fleet.outlook = [](BatchId batch, WorkerId worker) {
    return Fleet::Outlook{worker == 1 && batch.index >= 4 ? Fleet::hangs : 20ms};
  };
  fleet.open(0, Places(20));
  fleet.finish();
  CHECK(!fleet.driver.planner.occupation(1).hung);
  fleet.open(1, Places(20));
  fleet.finish();
  fleet.run_for(11s);
  CHECK(fleet.driver.planner.occupation(1).hung);
  CHECK(!fleet.driver.planner.occupation(2).hung);
  CHECK(fleet.driver.planner.occupation(2).busy_time == 0s);
}

TEST_CASE("a new worker's first batch may take minutes before the worker counts as hung") {
  Fleet fleet{{}, 0, 1};
  fleet.outlook = [](BatchId, WorkerId worker) { return Fleet::Outlook{worker == 2 ? Fleet::hangs : 20ms}; };
  fleet.open(0, Places(20));
  fleet.finish();
  fleet.add_worker(1);
  fleet.open(1, Places(20));
  fleet.finish();
  fleet.run_for(1min);
  CHECK(fleet.driver.planner.occupation(2).busy_time > 1min);
  CHECK(!fleet.driver.planner.occupation(2).hung);
  fleet.run_for(4min);
  CHECK(fleet.driver.planner.occupation(2).hung);
}

TEST_CASE("a hang is seen though its epoch was left as it began, and is never held against a place") {
  const std::optional<WorkerPlace> place =
      GENERATE(std::optional<WorkerPlace>{}, std::optional<WorkerPlace>{0});
  Fleet fleet{{}, 0, 0};
  fleet.add_worker(1, 0);
  fleet.outlook = [](BatchId batch, WorkerId) {
    return Fleet::Outlook{batch.epoch == 1 ? Fleet::hangs : 20ms};
  };
  fleet.open(0, {place});
  fleet.finish();
  fleet.open(1, {place});
  fleet.run_for(5ms);
  fleet.open(2, {place});
  fleet.run_for(11s);
  const Occupation occupation = fleet.driver.planner.occupation(1);
  CHECK(occupation.busy_time > 10s);
  CHECK(occupation.hung == !place);
}

TEST_CASE("a worker whose slow batch is still needed is busy, and not hung") {
  Fleet fleet{{}, 0, 1};
  fleet.outlook = [](BatchId batch, WorkerId) { return Fleet::Outlook{batch.index == 1 ? 1min : 20ms}; };
  fleet.open(0, Places(2));
  fleet.run_for(20s);
  CHECK(fleet.driver.planner.occupation(1).busy_time > 19s);
  CHECK(!fleet.driver.planner.occupation(1).hung);
}

}  // namespace
}  // namespace test::plan
