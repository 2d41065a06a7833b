// Which worker the planner asks, and when it asks a second one.
#include "plan/driver.hpp"

namespace test::plan {
namespace {

// Worker 1 has taken 10 ms over a batch and worker 2 has taken 30 ms. No step is in the window.
struct WithMeasuredWorkers : Driver {
  explicit WithMeasuredWorkers(std::size_t prefetch) : Driver{{.prefetch = prefetch}, 100, {1, 1}} {
    planner.start_plan(2, {0, 98, {}});
    // The second request goes out only if the first has left room in the prefetch.
    round();
    wait(10ms);
    lend(1);
    round();
    take();
    round();
    wait(planner.attempts().at(2).since + 30ms - input.now);
    EXPECT(planner.attempts().at(2).worker == 2);
    lend(2);
    round();
    take();
    planner.start_plan(3, {2, 0, {}});
  }
};

TEST_CASE("a worker of unknown pace gets one batch for each thread and one more") {
  Driver driver{{.prefetch = 20}, 100, {1, 3}};
  const Numbers workers = driver.round().asked_workers();
  CHECK(Numbers{workers.begin(), workers.begin() + 2} == Numbers{1, 2});
  CHECK(std::ranges::count(workers, 1U) == 2);
  CHECK(std::ranges::count(workers, 2U) == 4);
}

TEST_CASE("workers are asked in proportion to their pace") {
  WithMeasuredWorkers driver{12};
  const Numbers workers = driver.round().asked_workers();
  CHECK(std::ranges::count(workers, 1U) == 9);
  CHECK(std::ranges::count(workers, 2U) == 3);
}

TEST_CASE("a worker that has been passed over for long is tried again") {
  WithMeasuredWorkers driver{1};
  Numbers workers;
  while (workers.size() < 300) {
    const action::Ask ask = driver.round().asks.at(0);
    workers.push_back(ask.worker);
    driver.wait(ask.worker == 1 ? 10ms : 30ms);
    driver.lend(ask.request, 0);
    driver.round();
    driver.take();
    driver.planner.start_plan(4 + workers.size(), {});
  }
  CHECK(std::ranges::count(workers, 2U) == 1);
  CHECK(std::ranges::find(workers, 2U) - workers.begin() == 151);
}

TEST_CASE("a straggler is asked of another worker after three times that one's pace and 50 ms") {
  WithMeasuredWorkers driver{1};
  REQUIRE(driver.round().asked_workers() == Numbers{1});
  driver.wait(3 * 30ms + 50ms);
  CHECK(driver.round().asks.empty());
  driver.wait(1ms);
  const Outcome copy = driver.round();
  REQUIRE(copy.asked_workers() == Numbers{2});
  CHECK(copy.asks[0].reason == AskReason::straggler);
  CHECK(driver.planner.counts().asked_again == 1);

  const bool copy_wins = GENERATE(false, true);
  const RequestId first = copy_wins ? 4 : 3;
  const RequestId second = copy_wins ? 3 : 4;
  driver.lend(first);
  CHECK(driver.round().deliveries.at(0).request == first);
  driver.offer(second);
  const Outcome late = driver.round();
  CHECK(late.drops == Numbers{second});
  CHECK(late.fetches.empty());
  CHECK(driver.planner.counts().late_copies == 1);
}

TEST_CASE("no copy is asked for while the trainer has a batch ready") {
  WithMeasuredWorkers driver{2};
  const Outcome first = driver.round();
  REQUIRE(first.asked_workers() == Numbers{1, 1});
  driver.lend(first.asks[0].request);
  driver.round();
  driver.wait(1s);
  CHECK(driver.round().asks.empty());
  driver.take();
  CHECK(driver.round().asks.at(0).reason == AskReason::straggler);
}

TEST_CASE("a worker is judged neither by a slow first batch, nor for long by one hiccup") {
  headrace::detail::feed::Pace pace;
  const Instant start{1h};
  pace.on_made(start + 1s, start, 1s);
  pace.on_made(start + 1001ms, start, 1ms);
  CHECK(pace.make_time() == 1ms);

  pace.on_made(start + 1006ms, start, 5ms);
  CHECK(pace.make_time() == 2ms);
  CHECK(!pace.stale(start + 1106ms));
  CHECK(pace.stale(start + 1107ms));
}

TEST_CASE("a worker whose code throws gets one batch now and then, and ever less often") {
  Driver driver{{.prefetch = 1, .on_error = OnError::skip}, 100'000, {1, 1}};
  std::vector<Duration> pauses;
  Instant last = driver.input.now;
  driver.fail(driver.round().asks.at(0).request);
  while (pauses.size() < 3) {
    driver.input.queued = 0;
    for (const action::Ask& ask : driver.round().asks) {
      if (ask.worker == 1) {
        pauses.push_back(driver.input.now - last);
        last = driver.input.now;
        driver.fail(ask.request);
      } else {
        driver.wait(10ms);
        driver.lend(ask.request, 0);
      }
    }
  }
  CHECK((pauses == std::vector<Duration>{100ms, 200ms, 400ms}));
}

}  // namespace
}  // namespace test::plan
