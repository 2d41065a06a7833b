// These cases test the parts of schedule/ on their own. tests/sim has them at work together.
#include <headrace/schedule/backoff.hpp>
#include <headrace/schedule/scheduler.hpp>
#include <headrace/schedule/silence_detector.hpp>

#include "support/catch.hpp"

namespace {

namespace inner = headrace::detail;
using namespace std::chrono_literals;

constexpr inner::Instant origin{1h};

// Returns a rail that has answered a probe after `delay`, and then delivered a megabyte at `rate`.
inner::ScheduledRail measured_rail(double rate, inner::Duration delay) {
  inner::ScheduledRail rail;
  rail.usable = true;
  const inner::Instant start = origin - inner::from_seconds(1e6 / rate);
  rail.estimate.on_sent(start - delay, 16, true);
  rail.estimate.on_acked(start, 16, 3ms);
  rail.estimate.on_sent(start, 1'000'000, false);
  rail.estimate.on_acked(origin, rail.estimate.sent(), 3ms);
  return rail;
}

TEST_CASE("among rivals, a wait behind the rail's own backlog does not pass for a long path") {
  const auto window_after_first_flight = [](std::uint64_t backlog) {
    constexpr std::size_t flight = 128 * inner::kib;
    constexpr std::chrono::milliseconds wait{50};
    const inner::Instant start{std::chrono::hours{1}};
    inner::RailEstimate estimate{backlog};
    estimate.on_sent(start, flight / 2, true);
    estimate.on_sent(start, flight / 2, true);
    estimate.on_acked(start + wait, backlog + (flight / 2), wait, inner::Contention::yielding);
    estimate.on_acked(start + wait + std::chrono::microseconds{100}, backlog + flight, wait,
                      inner::Contention::yielding);
    return estimate.window(wait);
  };
  CHECK(window_after_first_flight(32 * inner::mib) <= 160 * inner::kib);
  CHECK(window_after_first_flight(0) > 256 * inner::kib);
}

TEST_CASE("a token bucket opens when its debt is paid, and saves little") {
  inner::TokenBucket bucket;
  bucket.set_rate(origin, 1000);
  bucket.spend(origin + 1h, 510);
  CHECK(std::chrono::round<std::chrono::milliseconds>(bucket.available_at() - origin - 1h).count() == 500);
  bucket.set_rate(origin + 1h, 0);
  CHECK((bucket.available_at() <= origin));
}

TEST_CASE("a back-off doubles up to its limit, and starts afresh after a long success") {
  inner::Backoff backoff;
  inner::Instant now = origin;
  for (const auto wait : {50ms, 100ms, 200ms, 400ms, 500ms, 500ms}) {
    CHECK((backoff.due(now, 500ms) == now + wait));
    now += wait;
    backoff.on_attempt(now);
  }
  CHECK((backoff.due(now + 1min, 500ms) == now + 1min + 50ms));
}

TEST_CASE("silence counts only while a probe is out and another rail answers") {
  const inner::RailEstimate estimate;
  inner::SilenceDetector silence;
  const auto ticks_to_failure = [&](bool another_answers) {
    int ticks = 1;
    while (ticks < 100 && !silence.tick(another_answers, 80ms, estimate)) ++ticks;
    return ticks;
  };
  CHECK(ticks_to_failure(true) == 100);
  silence.on_probe();
  CHECK(ticks_to_failure(false) == 100);
  CHECK(ticks_to_failure(true) == inner::SilenceDetector::ticks + 1);
}

TEST_CASE("a slow rail is given no chunk that would end a transfer late") {
  inner::ScheduledRail fast = measured_rail(500e6, 100us);
  inner::ScheduledRail slow = measured_rail(5e6, 100us);
  inner::Scheduler scheduler;
  scheduler.rails = {&fast, &slow};
  scheduler.on_chunk_sent(fast, origin, fast.estimate.window(3ms));
  CHECK_FALSE(scheduler.choose(origin, 100'000, 100'000).has_value());
  CHECK(scheduler.choose(origin, 16'000'000, 16'000'000).value().rail == 1);
}

TEST_CASE("idle rails never all defer to each other") {
  const std::array rates{5e6, 30e6, 125e6, 500e6};
  const std::array<inner::Duration, 4> delays{20us, 200us, 1ms, 5ms};
  int stalls = 0;
  for (std::size_t mix = 0; mix < 4096; ++mix) {
    const auto rail = [&](std::size_t bits) {
      return measured_rail(rates.at(bits % 4), delays.at(bits / 4 % 4));
    };
    std::array rails{rail(mix), rail(mix / 16), rail(mix / 256)};
    inner::Scheduler scheduler;
    for (inner::ScheduledRail& each : rails) scheduler.rails.push_back(&each);
    for (std::uint64_t left = 1000; left < 1'000'000; left *= 2)
      stalls += !scheduler.choose(origin, left, left);
  }
  CHECK(stalls == 0);
}

TEST_CASE("frames do not move to a rail that has yet to answer") {
  inner::ScheduledRail known = measured_rail(125e6, 1ms);
  inner::ScheduledRail unknown;
  unknown.usable = true;
  inner::Scheduler scheduler;
  scheduler.rails = {&known, &unknown};
  CHECK(scheduler.choose_primary(origin, 0, 0, false) == 0);
}

}  // namespace
