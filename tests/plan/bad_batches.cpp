// Batches that crash or hang their workers, and workers that die for reasons of their own.
#include "plan/fleet.hpp"

namespace test::plan {
namespace {

using Outlook = Fleet::Outlook;

// Batch 20 goes so, and the others take 10 ms.
auto with_bad_batch(Outlook bad) {
  return [bad](BatchId id, WorkerId) { return id.index == 20 ? bad : Outlook{10ms}; };
}

TEST_CASE("a batch that crashes its workers costs three, however long it takes to") {
  const bool modern = GENERATE(true, false);
  const Duration time = GENERATE(as<Duration>{}, 0ms, 300ms, 5s);
  const Order order = GENERATE(as<Order>{}, Order::repeatable, Order::first_ready);
  const std::size_t threads = GENERATE(1U, 4U);
  CAPTURE(modern, time.count(), order, threads);
  Fleet fleet{{.order = order, .on_error = OnError::skip}, 60, 8, threads, modern};
  fleet.tick_time = 5ms;
  fleet.outlook = with_bad_batch({time, true});
  fleet.finish();
  fleet.run_for(6s);
  CHECK(fleet.workers.size() == 5);
  CHECK(fleet.skipped == Numbers{20});
  CHECK(fleet.driver.planner.counts().last_failure ==
        "batch 20 of epoch 0 failed because 3 workers were lost while they made it");
}

TEST_CASE("a batch that crashes costs three workers that have long queues of slow batches") {
  const std::size_t threads = GENERATE(1U, 2U);
  CAPTURE(threads);
  Fleet fleet{{.prefetch = 48, .on_error = OnError::skip}, 100, 6, threads};
  fleet.tick_time = 5ms;
  fleet.outlook = [](BatchId id, WorkerId) { return Outlook{id.index == 60 ? 0ms : 100ms, id.index == 60}; };
  fleet.finish();
  CHECK(fleet.workers.size() == 3);
  CHECK(fleet.skipped == Numbers{60});
}

TEST_CASE("batches that crash side by side are each blamed, and no other is") {
  Fleet fleet{{.on_error = OnError::skip}, 60, 12, 2};
  fleet.outlook = [](BatchId id, WorkerId) { return Outlook{10ms, id.index >= 20 && id.index < 23}; };
  fleet.finish();
  CHECK(fleet.skipped == Numbers{20, 21, 22});
  CHECK(fleet.workers.size() >= 3);
}

TEST_CASE("a trainer that asks again for a batch that was blamed stakes only a new worker on it") {
  Fleet fleet{{.on_error = GENERATE(as<OnError>{}, OnError::raise, OnError::retry)}, 40, 8};
  fleet.outlook = with_bad_batch({0ms, true});
  for (int call = 0; call < 3; ++call) {
    fleet.finish();
    CHECK(fleet.error.starts_with("batch 20 of epoch 0 failed because 3 workers"));
    fleet.plan(0);
  }
  CHECK(fleet.workers.size() == 5);
  fleet.outlook = with_bad_batch({10ms});
  fleet.add_worker();
  fleet.finish();
  CHECK(fleet.cursor.next == 40);
}

TEST_CASE("a fleet that is pre-empted again and again is not blamed on a batch") {
  const bool modern = GENERATE(true, false);
  const Duration gap = GENERATE(as<Duration>{}, 0ms, 20ms, 100ms);
  CAPTURE(modern, gap.count());
  Fleet fleet{{}, 20, 6, 1, modern};
  fleet.tick_time = 5ms;
  fleet.outlook = [](BatchId, WorkerId) { return Outlook{3s}; };
  for (int wave = 0; wave < 4; ++wave) {
    fleet.run_for(1s);
    while (!fleet.workers.empty()) {
      fleet.kill(fleet.workers.begin()->first);
      fleet.run_for(gap);
    }
    while (fleet.workers.size() < 6) fleet.add_worker();
  }
  fleet.finish();
  CHECK(fleet.driver.planner.counts().failures == 0);
}

TEST_CASE("a rolling restart is not blamed on a batch") {
  const Duration gap = GENERATE(as<Duration>{}, 200ms, 700ms, 1500ms);
  Fleet fleet{{}, 40, 8};
  fleet.tick_time = 5ms;
  fleet.outlook = [](BatchId, WorkerId) { return Outlook{2s}; };
  for (int turn = 0; turn < 16; ++turn) {
    fleet.run_for(gap);
    fleet.kill(fleet.workers.begin()->first);
    fleet.add_worker();
  }
  fleet.finish();
  CHECK(fleet.driver.planner.counts().failures == 0);
}

TEST_CASE("a lone worker that is restarted again and again is not blamed on the batches in its queue") {
  const Duration life = GENERATE(as<Duration>{}, 2300ms, 2900ms, 3700ms);
  const std::size_t threads = GENERATE(1U, 2U);
  CAPTURE(life.count(), threads);
  Fleet fleet{{.prefetch = 8 * threads, .on_error = OnError::skip}, 40 * threads, 1, threads};
  fleet.tick_time = 10ms;
  fleet.outlook = [](BatchId, WorkerId) { return Outlook{1s}; };
  for (int turn = 0; turn < 8; ++turn) {
    fleet.run_for(life);
    fleet.kill(fleet.workers.begin()->first);
    fleet.add_worker(threads);
  }
  fleet.finish();
  CHECK(fleet.skipped.empty());
}

TEST_CASE("a worker that dies just after a batch was moved from it counts against that batch") {
  Driver driver{{.prefetch = 2}, 2, {}};
  driver.planner.on_worker_ready(1, 1, true);
  REQUIRE(driver.round().asked_steps() == Numbers{0, 1});
  driver.planner.on_worker_ready(2, 8, true);
  driver.wait(1s);
  REQUIRE(driver.round().drops == Numbers{2});
  driver.planner.on_worker_lost(1, Loss::death);
  CHECK(driver.planner.suspects().losses({{0, 0, 1}}) == 1);
}

TEST_CASE("a last try that was never admitted does not count against its batch") {
  Driver driver{{.prefetch = 1}, 1, {}};
  std::size_t alone = 0;
  for (WorkerId worker = 1; worker <= 20; ++worker) {
    driver.wait(1s);
    std::vector<action::Ask> asks;
    while (asks.empty()) {
      driver.planner.on_worker_ready(worker, 1, true);
      asks = driver.round().asks;
    }
    alone += asks[0].alone ? 1U : 0U;
    driver.planner.on_worker_lost(worker, Loss::death);
  }
  CHECK(alone == 18);
  CHECK(driver.planner.counts().failures == 0);
}

TEST_CASE("a batch that hangs takes three threads, and is given up after five minutes") {
  const std::size_t workers = GENERATE(1U, 8U);
  Fleet fleet{{.on_error = OnError::skip}, 40, workers, workers == 1 ? 4U : 1U};
  fleet.outlook = with_bad_batch({Fleet::hangs});
  fleet.run_for(4s);
  CHECK(fleet.tries(20) == 3);
  CHECK(fleet.driver.planner.stall().bottleneck == Bottleneck::batch);
  fleet.tick_time = 1s;
  CHECK(fleet.finish(10min) > 290s);
  CHECK(fleet.tries(20) == 3);
  CHECK(fleet.skipped == Numbers{20});
}

TEST_CASE("a batch that outlasts batch_timeout fails under on_error, and those queued behind it do not") {
  const bool modern = GENERATE(true, false);
  const bool second_tries = GENERATE(true, false);
  const OnError policy = GENERATE(as<OnError>{}, OnError::raise, OnError::retry, OnError::skip);
  CAPTURE(modern, second_tries, policy);
  Fleet fleet{{.on_error = policy, .retries = 9, .batch_timeout = 300ms, .second_tries = second_tries},
              60,
              8,
              1,
              modern};
  fleet.outlook = with_bad_batch({Fleet::hangs});
  CHECK(fleet.finish() < (policy == OnError::retry ? 1500ms : 800ms));
  if (policy == OnError::skip) CHECK(fleet.skipped == Numbers{20});
  for (int call = 0; call < 5 && policy != OnError::skip; ++call) {
    CHECK(fleet.error.starts_with("batch 20 of epoch 0 failed because it"));
    fleet.plan(0);
    fleet.finish();
  }
  CHECK(fleet.tries(20) <= 3);
}

TEST_CASE("time in a worker's queue does not count against batch_timeout") {
  const bool modern = GENERATE(true, false);
  Fleet fleet{{.prefetch = 20, .batch_timeout = 30ms}, 40, 1, 1, modern};
  fleet.finish();
  CHECK(fleet.error.empty());
}

TEST_CASE("time for which workers are stopped or cut off does not count against batch_timeout") {
  const bool modern = GENERATE(true, false);
  const bool second_tries = GENERATE(true, false);
  const std::size_t stopped = GENERATE(1U, 2U);
  CAPTURE(modern, second_tries, stopped);
  Fleet fleet{{.batch_timeout = 500ms, .second_tries = second_tries}, 40, 2, 2, modern};
  fleet.tick_time = 5ms;
  fleet.outlook = [](BatchId, WorkerId) { return Outlook{200ms}; };
  fleet.run_for(900ms);
  for (WorkerId id = 1; id <= stopped; ++id) fleet.workers.at(id).frozen = true;
  fleet.run_for(1500ms);
  for (auto& [id, worker] : fleet.workers) worker.frozen = false;
  fleet.finish();
  CHECK(fleet.driver.planner.counts().failures == 0);
}

TEST_CASE("a batch that hangs every thread of its worker is the only one to fail") {
  const bool modern = GENERATE(true, false);
  const bool second_tries = GENERATE(true, false);
  const std::uint64_t bad = GENERATE(0U, 7U, 20U, 41U);
  CAPTURE(modern, second_tries, bad);
  Fleet fleet{
      {.on_error = OnError::skip, .batch_timeout = 1s, .second_tries = second_tries}, 60, 4, 4, modern};
  fleet.tick_time = 5ms;
  fleet.outlook = [&](BatchId id, WorkerId) {
    return id.index == bad && id.epoch == 0 ? Outlook{.time = Fleet::hangs, .locks = true} : Outlook{50ms};
  };
  fleet.finish();
  CHECK(fleet.skipped == Numbers{bad});
  CHECK(fleet.tries(bad) <= 4);
}

TEST_CASE("workers that are lost again and again without dying end the wait, and no batch is blamed") {
  const Loss loss = GENERATE(as<Loss>{}, Loss::local_fault, Loss::death);
  Driver driver{{.prefetch = 1, .on_error = OnError::skip, .no_worker_timeout = 10s}, 1, {}};
  driver.input.starving = true;
  for (WorkerId worker = 1; worker <= 11; ++worker) {
    CHECK(!driver.planner.stall().workers_keep_failing);
    // The same identity shows that the worker lived on.
    driver.planner.on_worker_ready(worker, 1, true, loss == Loss::death ? 77 : worker);
    driver.wait(1s);
    REQUIRE(!driver.round().asks.at(0).alone);
    driver.planner.on_worker_lost(worker, loss);
    driver.round();
  }
  CHECK(driver.planner.stall().workers_keep_failing);
  CHECK(driver.planner.counts().failures == 0);
  driver.planner.start_plan(2, {});
  driver.round();
  CHECK(!driver.planner.stall().workers_keep_failing);
}

TEST_CASE("a worker that keeps failing does not end the wait for a long batch on another") {
  Fleet fleet{{.no_worker_timeout = 1s}, 2, 1};
  fleet.tick_time = 10ms;
  fleet.outlook = [](BatchId, WorkerId) { return Outlook{8s}; };
  for (int turn = 0; turn < 12; ++turn) {
    fleet.run_for(400ms);
    CHECK(!fleet.driver.planner.stall().workers_keep_failing);
    fleet.add_worker();
    fleet.run_for(100ms);
    fleet.kill(fleet.workers.rbegin()->first);
  }
}

TEST_CASE("a worker whose threads have all hung counts as none") {
  Fleet fleet{{.on_error = OnError::skip, .batch_timeout = 100ms}, 40, 1};
  fleet.outlook = with_bad_batch({Fleet::hangs});
  fleet.run_for(1s);
  CHECK(fleet.skipped == Numbers{20});
  CHECK(fleet.driver.planner.stall().without_workers_since);
  fleet.add_worker();
  fleet.finish();
  CHECK(fleet.skipped == Numbers{20});
}

TEST_CASE("a batch that is stuck once is made on an idle thread of the same worker") {
  Fleet fleet{{}, 40, 1, 4, GENERATE(true, false)};
  fleet.outlook = [&](BatchId id, WorkerId) {
    return Outlook{id.index == 20 && fleet.tries(20) == 0 ? Fleet::hangs : 10ms};
  };
  CHECK(fleet.finish() < 400ms);
  CHECK(fleet.driver.planner.counts().failures == 0);
}

TEST_CASE("a transfer that stalls on every try is an error, even under skip") {
  Driver driver{{.prefetch = 1, .on_error = OnError::skip}, 1, {}};
  Outcome outcome;
  for (WorkerId worker = 1; worker <= 3; ++worker) {
    driver.wait(1s);
    do {
      driver.planner.on_worker_ready(worker, 1);
      outcome = driver.round();
    } while (outcome.asks.empty());
    driver.offer(outcome.asks[0].request);
    driver.round();
    driver.wait(2s);
    driver.round();
    driver.planner.on_worker_lost(worker, Loss::death);
  }
  CHECK(text_of(driver.round().deliveries.at(0).error).find("MTU") != std::string::npos);
}

}  // namespace
}  // namespace test::plan
