// What the two congestion controllers achieve, in virtual time.
#include <headrace/packet/cubic.hpp>
#include <headrace/packet/swift.hpp>
#include <numeric>

#include "packet/harness/flows.hpp"
#include "support/catch.hpp"

namespace test::packets {
namespace {

// The share of a link that is payload when it is full.
constexpr double efficiency = (1500.0 - 28 - sizeof(packet::Header) - sizeof(packet::ChunkFragment)) / 1514;

struct Outcome {
  double use;       // of the link
  double fairness;  // Jain's index
  std::size_t overflowed;
};

template <class Congestion>
Outcome saturate(const Conditions& conditions, std::size_t senders, Duration time, bool greet = true) {
  Flows<Congestion> net{conditions, senders};
  // As a rail does, each connection exchanges a few frames before any bulk.
  for (const auto& end : net.ends) end->frames.assign(greet ? 1 : 0, 8);
  net.run(2ms);
  for (std::size_t flow = 0; flow < senders; ++flow) {
    net.near(flow).chunks.assign(1000, 64 * kib);
    net.near(flow).most_posted = 2 + 64 / senders;
  }
  net.run(time / 2);
  const std::size_t before = net.fabric.overflowed;
  const std::vector<double> shares = net.measure(time);
  const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
  const double squares = std::inner_product(shares.begin(), shares.end(), shares.begin(), 0.0);
  const Outcome outcome{sum / efficiency, sum * sum / (static_cast<double>(senders) * squares),
                        net.fabric.overflowed - before};
  UNSCOPED_INFO("use " << outcome.use << ", fairness " << outcome.fairness << ", overflows "
                       << outcome.overflowed);
  return outcome;
}

TEST_CASE("one flow fills a short or a long path") {
  const Conditions path{.delay = GENERATE(as<Duration>{}, 5us, 200us)};
  CAPTURE(path.delay.count());
  const Outcome by_delay = saturate<packet::Swift>(path, 1, 20ms);
  CHECK(by_delay.use >= 0.95);
  CHECK(by_delay.overflowed == 0);
  CHECK(saturate<packet::Cubic>(path, 1, 20ms).use >= 0.95);
}

TEST_CASE("with 1% loss, the delay-based controller keeps its goodput") {
  CHECK(saturate<packet::Swift>({.delay = 25us, .loss = 0.01}, 1, 20ms).use >= 0.9);
}

TEST_CASE("a receiver that polls seldom is not taken for a queue") {
  Flows<packet::Swift> net{{}};
  net.near().chunks.assign(16, mib);
  for (int poll = 0; poll < 40; ++poll) {
    net.far().away_until = net.fabric.now + 1ms;
    net.run(1ms + 1ns);
  }
  // That is a third of what the link could have carried.
  CHECK(net.far().has_all_of(net.near()));
}

TEST_CASE("after a spell of slow polling, a lost tail is still found quickly") {
  Flows<packet::Swift> net{{}};
  for (int poll = 0; poll < 30; ++poll) {
    net.near().frames = {8};
    net.far().away_until = net.fabric.now + 100ms;
    net.run(101ms);
  }
  net.fabric.conditions.loss = 1;
  net.near().frames = {8};
  net.run(1us);
  net.fabric.conditions.loss = 0;
  CHECK(net.run_until_delivered(10ms));
}

TEST_CASE("with 1% loss, one-packet chunks between large ones cost little") {
  Flows<packet::Swift> net{{.delay = 25us, .loss = 0.01}};
  for (int count = 0; count < 500; ++count)
    net.near().chunks.insert(net.near().chunks.end(), {100, 32 * kib});
  CHECK(net.run_until_delivered(20ms));  // the link needs 14
}

TEST_CASE("32 senders into a shallow buffer fill the link, and share it evenly") {
  const Conditions incast{.buffer = GENERATE(as<std::size_t>{}, 32 * kib, 128 * kib)};
  CAPTURE(incast.buffer);
  for (const auto run : {&saturate<packet::Swift>, &saturate<packet::Cubic>}) {
    const Outcome outcome = run(incast, 32, 40ms, true);
    CHECK(outcome.use >= 0.9);
    CHECK(outcome.fairness >= 0.95);
  }
}

TEST_CASE("flows that first measure the path behind a queue come to share it evenly") {
  const Outcome outcome = saturate<packet::Swift>({.buffer = 128 * kib}, 32, 60ms, false);
  CHECK(outcome.use >= 0.9);
  CHECK(outcome.fairness >= 0.95);
}

TEST_CASE("the delay-based controller keeps the queue short with more senders than the path holds packets") {
  const Outcome outcome = saturate<packet::Swift>({.buffer = 256 * kib}, 120, 15ms);
  CHECK(outcome.use >= 0.9);
  CHECK(outcome.overflowed < 125);  // of some 12,500
}

}  // namespace
}  // namespace test::packets
