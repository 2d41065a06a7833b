// Priorities, weights and rate limits, in virtual time.
#include "sim/harness/stream.hpp"
#include "support/catch.hpp"

namespace test::sim {
namespace {

World::Cables lone_or_striped(bool striped) {
  if (striped) return {{.rate = gbit(2), .wire = 1}, {.rate = gbit(0.5), .wire = 2}};
  return {{.rate = gbit(1), .wire = 1}};
}

double capacity(bool striped) { return striped ? gbit(2.5) : gbit(1); }

// Two channels with one host in common, which sets their weights.
struct Rivals {
  explicit Rivals(std::size_t weighing_side) : side{weighing_side} {}

  Stream& add(double weight, const World::Cables& cables) {
    Host& other = world.add_host();
    Pair& pair = side == dialler ? world.connect(hub, other, cables) : world.connect(other, hub, cables);
    pair.ends.at(side).set_flow({.weight = weight});
    return streams.emplace_back(world, pair);
  }

  std::array<double, 2> rates() {
    world.run_for(1s);
    const double before = streams[1].received();
    const double first = streams[0].rate_over(2s);
    return {first, (streams[1].received() - before) / 2};
  }

  std::size_t side;
  World world;
  Host& hub = world.add_host();
  std::deque<Stream> streams;
};

TEST_CASE("urgent messages are not held up by bulk") {
  const bool striped = GENERATE(false, true);
  CAPTURE(striped);
  World world;
  Pair& pair = world.connect(lone_or_striped(striped));
  Stream stream{world, pair};
  world.run_for(200ms);
  // The first one finds the queues long, and a lone rail has taken 36 MiB that cannot be called back.
  time_message(world, pair, 64, hr::Priority::urgent);
  world.run_for(striped ? 10ms : 400ms);

  const Instant start = world.now();
  const double before = stream.received();
  double longest = 0;
  for (int count = 0; count < 300; ++count) {
    longest = std::max(longest, time_message(world, pair, 64, hr::Priority::urgent));
    world.run_for(3ms);
  }
  CHECK(longest <= 2);
  CHECK((stream.received() - before) / hr::detail::in_seconds(world.now() - start) / capacity(striped) >=
        0.9);
  // It needs 2 ms of the slower channel, and the bulk ahead of it would take 500.
  CHECK(time_message(world, pair, 256 * kib, hr::Priority::urgent) <= 5);
}

TEST_CASE("channels on one wire share it by weight") {
  const std::size_t side = GENERATE(as<std::size_t>{}, dialler, acceptor);
  const bool striped = GENERATE(false, true);
  const double first_weight = GENERATE(3.0, 1.0 / 3);
  const int head_start = GENERATE(0, 300);
  CAPTURE(side, striped, first_weight, head_start);
  Rivals rivals{side};
  rivals.add(first_weight, lone_or_striped(striped));
  if (head_start != 0) rivals.world.run_for(Millis{head_start});
  rivals.add(1, lone_or_striped(striped));
  const auto [first, second] = rivals.rates();
  const double ratio = first / second / first_weight;
  CHECK(ratio >= 0.9);
  CHECK(ratio <= 1.1);
  CHECK((first + second) / capacity(striped) >= 0.95);
}

TEST_CASE("channels on separate wires are not slowed by their weights") {
  const std::size_t side = GENERATE(as<std::size_t>{}, dialler, acceptor);
  CAPTURE(side);
  Rivals rivals{side};
  rivals.add(3, {{.rate = gbit(1)}});
  rivals.add(1, {{.rate = gbit(2), .delay = 1ms}});
  const auto [first, second] = rivals.rates();
  CHECK(first / gbit(1) >= 0.97);
  CHECK(second / gbit(2) >= 0.97);
}

TEST_CASE("a channel with next to no weight does not starve") {
  Rivals rivals{dialler};
  rivals.add(1e6, lone_or_striped(false));
  rivals.add(1, lone_or_striped(false));
  const auto [first, second] = rivals.rates();
  CHECK(first / gbit(1) >= 0.8);
  CHECK(second / gbit(1) >= 0.01);
}

TEST_CASE("a rate limit set at either end holds, and can be lifted") {
  const std::size_t side = GENERATE(as<std::size_t>{}, dialler, acceptor);
  const bool striped = GENERATE(false, true);
  const std::size_t size = GENERATE(as<std::size_t>{}, 4 * kib, mib);
  CAPTURE(side, striped, size);
  constexpr std::uint64_t limit = 10'000'000;
  World world;
  Pair& pair = world.connect(lone_or_striped(striped));
  hr::Channel& end = pair.ends.at(side);
  end.set_flow(side == dialler ? hr::Flow{.max_send_rate = limit} : hr::Flow{.max_receive_rate = limit});
  world.run_for(1ms);
  Stream stream{world, pair, size};
  const double share = stream.rate_over(1s) / limit;
  CHECK(share >= 0.97);
  CHECK(share <= 1.03);
  end.set_flow({});
  CHECK(stream.rate_over(200ms) / limit >= 5);
}

}  // namespace
}  // namespace test::sim
