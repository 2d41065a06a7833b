// What the planner does when a worker's code throws, a worker is lost, or a transfer fails.
#include "plan/driver.hpp"

namespace test::plan {
namespace {

TEST_CASE("a raised error comes in its step's place, and ends the plan") {
  Driver driver{{.prefetch = 4}, 10, {4}};
  driver.round();
  driver.fail(2);
  driver.lend(3);
  CHECK(driver.round().deliveries.empty());
  driver.lend(1);
  const Outcome outcome = driver.round();
  REQUIRE(outcome.delivered_steps() == Numbers{0, 1});
  CHECK(text_of(outcome.deliveries[1].error) == "batch 1 of epoch 0 failed on purpose");
  CHECK(outcome.drops == Numbers{4});
  CHECK(outcome.releases == Numbers{3});
  driver.input.queued = 0;
  CHECK(driver.round().asks.empty());
  CHECK(driver.planner.counts().last_failure == "batch 1 of epoch 0 failed on purpose");
}

TEST_CASE("a skipped step is delivered with neither a batch nor an error, and the plan goes on") {
  Driver driver{{.prefetch = 2, .on_error = OnError::skip}, 10, {4}};
  driver.round();
  driver.fail(1);
  const action::Deliver skipped = driver.round().deliveries.at(0);
  CHECK((skipped.request == 0 && !skipped.error));
  driver.take();
  CHECK(driver.round().asked_steps() == Numbers{2});
}

TEST_CASE("retries go to the workers that have not failed, then to any, and then the error is raised") {
  Driver driver{{.on_error = OnError::retry, .retries = 4}, 1, {1, 1, 1}};
  Numbers workers;
  Outcome outcome = driver.round();
  while (!outcome.asks.empty()) {
    const action::Ask ask = outcome.asks[0];
    CHECK(ask.reason == (workers.empty() ? AskReason::first : AskReason::make_failed));
    workers.push_back(ask.worker);
    driver.fail(ask.request);
    outcome = driver.round();
  }
  REQUIRE(workers.size() == 5);
  CHECK(Numbers{workers.begin(), workers.begin() + 3} == Numbers{1, 2, 3});
  CHECK(outcome.deliveries.at(0).error);
  CHECK(driver.planner.counts().failures == 5);
}

TEST_CASE("a copy that fails leaves its step to the attempt that is still running") {
  Driver driver{{}, 1, {1, 1}};
  driver.round();
  driver.wait(1s);
  REQUIRE(driver.round().asked_workers() == Numbers{2});
  driver.fail(2);
  driver.wait(1h);
  const Outcome waiting = driver.round();
  CHECK((waiting.deliveries.empty() && waiting.asks.empty()));
  driver.lend(1);
  CHECK(driver.round().deliveries.at(0).request == 1);
}

TEST_CASE("a lost worker's steps are asked of another, but for those that have landed") {
  Driver driver{{.prefetch = 4}, 4, {4}};
  driver.capacity = 300;
  driver.round();
  driver.offer(2);
  driver.lend(3);
  driver.offer(4);
  driver.round();
  driver.planner.on_worker_lost(1, Loss::death);
  driver.planner.on_worker_ready(2, 4);
  const Outcome outcome = driver.round();
  CHECK(outcome.releases == Numbers{2, 4});
  CHECK(outcome.drops.empty());
  REQUIRE(outcome.asked_steps() == Numbers{0, 1, 3});
  CHECK(outcome.asks[0].reason == AskReason::worker_lost);
}

TEST_CASE("a worker that is removed, or dies after its offer, is not blamed on the batch") {
  const bool offered = GENERATE(false, true);
  Driver driver{{}, 1, {1}};
  for (WorkerId worker = 1; worker <= 40; ++worker) {
    const RequestId request = driver.round().asks.at(0).request;
    if (offered) driver.offer(request);
    driver.planner.on_worker_lost(worker, offered ? Loss::death : Loss::dismissed);
    driver.planner.on_worker_ready(worker + 1, 1);
  }
  CHECK(driver.planner.counts().failures == 0);
}

TEST_CASE("an evicted or broken transfer is asked for again, unless the fault is the loader's own") {
  Driver driver{{}, 1, {1}};
  driver.round();
  const auto start_fetch = [&](RequestId request) {
    driver.offer(request);
    REQUIRE(driver.round().fetches == Numbers{request});
  };
  start_fetch(1);
  driver.planner.on_evicted(1);
  CHECK(driver.round().asks.at(0).reason == AskReason::evicted_by_worker);
  start_fetch(2);
  driver.planner.on_fetch_failed(2, nullptr);
  CHECK(driver.round().asks.at(0).reason == AskReason::transfer_failed);
  start_fetch(3);
  driver.planner.on_fetch_failed(3, std::make_exception_ptr(std::runtime_error{"no GPU"}));
  CHECK(text_of(driver.round().deliveries.at(0).error) == "no GPU");
  CHECK(driver.held.empty());
}

}  // namespace
}  // namespace test::plan
