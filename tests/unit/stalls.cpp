// The decisions about stalled sockets, SEND_ZC and the cancel grace, with no socket and no clock.
#include <headrace/channel/progress/cancel_grace.hpp>
#include <headrace/core/tcp_progress.hpp>
#include <headrace/transport/tcp/zero_copy_policy.hpp>

#include "support/bytes.hpp"
#include "support/catch.hpp"
#include "support/expect.hpp"
#include "support/time.hpp"

namespace test {
namespace {

using hr::detail::CancelGrace;
using hr::detail::Duration;
using hr::detail::Instant;
using hr::detail::TcpSample;
using hr::detail::TcpStallDetector;
using hr::detail::tcp::ZeroCopyPolicy;

// A kernel whose output stopped at time zero, and which tries again with a back-off.
struct BackingOff {
  Duration longest_interval;
  Duration outage = 1h;
  bool window_closed = false;

  [[nodiscard]] TcpSample at(Duration now) const {
    TcpSample sample{
        .outstanding = mib, .path_mtu = 9000, .window_closed = window_closed, .awaits_answer = true};
    Duration interval = 200ms;
    for (Duration attempt = interval; attempt <= now; attempt += interval) {
      if (attempt >= outage) return {};
      ++sample.attempts;
      sample.quiet = now - attempt;
      interval = std::min(2 * interval, longest_interval);
    }
    sample.since_acknowledgement = now;
    return sample;
  }
};

// Samples when the detector asks, for ten minutes at most, and gives the time of the last sample.
template <class Sample>
Duration follow(TcpStallDetector& detector, Sample sample) {
  for (Duration now = detector.interval();;) {
    const Instant next = detector.on_sample(sample(now), Instant{now});
    if (next > Instant{10min}) return now;
    EXPECT(next > Instant{now});
    now = next.time_since_epoch();
  }
}

TEST_CASE("an outage shorter than the timeout is survived, however far the kernel has backed off") {
  const Duration longest_interval = GENERATE(as<Duration>{}, 1s, 120s);
  for (const Duration timeout : {2s, 10s, 60s}) {
    for (Duration outage = 100ms; outage < timeout; outage += 100ms) {
      TcpStallDetector detector{timeout};
      follow(detector, [&](Duration now) { return BackingOff{longest_interval, outage}.at(now); });
      REQUIRE(detector.state() == TcpStallDetector::State::idle);
    }
  }
}

TEST_CASE("output that stays stalled fails at the first attempt after the timeout") {
  const Duration longest_interval = GENERATE(as<Duration>{}, 1s, 120s);
  const bool window_closed = GENERATE(false, true);
  TcpStallDetector detector{10s};
  const Duration end =
      follow(detector, [&](Duration now) { return BackingOff{longest_interval, 1h, window_closed}.at(now); });
  REQUIRE(detector.state() == TcpStallDetector::State::stalled);
  CHECK(end > 10s);
  CHECK(end < (longest_interval == 1s ? 12s : 14s));
  CHECK(detector.failure().code == hr::Errc::host_lost);
  CHECK(contains(detector.failure().reason, "MTU of at least 9000") == !window_closed);
}

TEST_CASE("output fails even if the kernel never tries again, and a few bytes suggest no MTU") {
  TcpStallDetector detector{10s};
  CHECK(follow(detector, [](Duration) { return TcpSample{.outstanding = 100}; }) < 22s);
  REQUIRE(detector.state() == TcpStallDetector::State::stalled);
  CHECK_FALSE(contains(detector.failure().reason, "MTU"));
}

TEST_CASE("a slow path is no stall, and nor is a closed window whose probes are answered") {
  const bool window_closed = GENERATE(false, true);
  TcpStallDetector detector{2s};
  follow(detector, [&](Duration now) {
    const auto steps = static_cast<std::uint32_t>(now / 1500ms);
    return TcpSample{.outstanding = mib,
                     .acknowledged = window_closed ? 0 : steps,
                     .attempts = steps,
                     .window_closed = window_closed,
                     .awaits_answer = !window_closed};
  });
  using State = TcpStallDetector::State;
  CHECK(detector.state() == (window_closed ? State::held_by_peer : State::moving));
}

// A kernel that probes a window which closed at time zero. The probes from `cut` until `healed` are lost.
TcpSample probing(Duration now, Duration cut, Duration healed) {
  TcpSample sample{.outstanding = mib, .window_closed = true};
  Duration answered{};
  Duration interval = 204ms;
  for (Duration probe = interval; probe <= now; probe += interval) {
    sample.awaits_answer = probe >= cut && probe < healed;
    sample.attempts = sample.awaits_answer ? sample.attempts + 1 : 0;
    if (!sample.awaits_answer) answered = probe;
    interval = std::min<Duration>(2 * interval, 1s);
  }
  sample.since_acknowledgement = now - answered;
  sample.quiet = sample.since_acknowledgement;
  return sample;
}

TEST_CASE("an outage that finds the window closed is timed from the first probe that is lost") {
  for (Duration cut{}; cut < 3s; cut += 20ms) {
    CAPTURE(cut.count());
    TcpStallDetector brief{2s};
    follow(brief, [&](Duration now) { return probing(now, cut, cut + 1990ms); });
    REQUIRE(brief.state() != TcpStallDetector::State::stalled);
    TcpStallDetector lasting{2s};
    REQUIRE(follow(lasting, [&](Duration now) { return probing(now, cut, 1h); }) < cut + 5s);
    REQUIRE(lasting.state() == TcpStallDetector::State::stalled);
  }
}

TEST_CASE("SEND_ZC goes on through reports of empty sends and of chained ones") {
  ZeroCopyPolicy policy;
  for (int round = 0; round < 1000; ++round) {
    policy.on_notification(0, true);
    policy.on_notification(32 * kib, round % 16 != 0);
    REQUIRE(policy.state() == ZeroCopyPolicy::State::active);
  }
  CHECK_FALSE(policy.device_copied());
}

TEST_CASE("SEND_ZC pauses while a device copies, for longer each time") {
  ZeroCopyPolicy policy;
  for (const int pause : {1024, 2048}) {
    policy.on_notification(mib, true);
    int copied = 0;
    for (; policy.state() == ZeroCopyPolicy::State::device_copies; ++copied) policy.on_plain_send(mib);
    CHECK(copied == pause);
    CHECK(policy.device_copied());
  }
  policy.on_notification(mib, false);
  CHECK_FALSE(policy.device_copied());
}

TEST_CASE("SEND_ZC resumes after a shortage of locked memory") {
  ZeroCopyPolicy policy;
  policy.on_out_of_memory();
  policy.on_notification(0, true);
  policy.on_plain_send(mib);
  REQUIRE(policy.state() == ZeroCopyPolicy::State::short_of_memory);
  SECTION("at a release") { policy.on_notification(mib, false); }
  SECTION("after some copies") { policy.on_plain_send(3 * mib); }
  CHECK(policy.state() == ZeroCopyPolicy::State::active);
}

TEST_CASE("cancels share a grace only with those just before them, and only for requests posted by then") {
  CancelGrace grace{200ms};
  const Instant start{1h};
  CHECK(grace.begin(start, 1, 5) == 200ms);
  grace.end(start + 150ms);
  CHECK(grace.begin(start + 150ms, 2, 5) == 50ms);
  grace.end(start + 300ms);
  SECTION("the next has none left") { CHECK(grace.begin(start + 300ms, 5, 6) == 0ms); }
  SECTION("a newer request") { CHECK(grace.begin(start + 300ms, 6, 6) == 200ms); }
  SECTION("a later cancel") { CHECK(grace.begin(start + 1s, 3, 5) == 200ms); }
}

}  // namespace
}  // namespace test
