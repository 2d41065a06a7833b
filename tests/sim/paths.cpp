// Long, capped and crowded paths, in virtual time: several rails must do no worse than one.
#include <numeric>

#include "sim/harness/stream.hpp"
#include "support/catch.hpp"

namespace test::sim {
namespace {

// A TCP connection across a link of 4 Gbit/s, which all such connections share.
CableSpec long_cable(Duration round_trip) {
  return {.rate = gbit(4),
          .delay = round_trip / 2,
          .jitter = round_trip / 200,
          .wire = 1,
          .packet = 16 * kib,
          .initial_window = 16 * kib};
}

enum class Call : std::uint8_t { send, read };

struct Series {
  std::size_t size = 0;
  int count = 0;
  Duration pause{};
  Call call = Call::send;
};

// Gives the seconds that a new channel's transfers take to arrive, one at a time.
double time_series(const World::Cables& cables, const Series& series) {
  World world;
  Pair& pair = world.connect(cables);
  const hr::Buffer source = pair.hosts[dialler]->node.allocate(series.size);
  hr::Buffer destination = pair.hosts[acceptor]->node.allocate(series.size);
  const hr::Window window = pair.ends[dialler].expose(source, hr::Access::read);
  world.run_for(300ms);
  Duration total{};
  for (int turn = 0; turn < series.count; ++turn) {
    const Instant start = world.now();
    const bool reads = series.call == Call::read;
    hr::Request arrival = reads ? pair.ends[acceptor].read(window.token(), 0, destination)
                                : pair.ends[acceptor].recv(hr::Tag{1}, destination);
    hr::Request send = reads ? hr::Request{} : pair.ends[dialler].send(hr::Tag{1}, source);
    EXPECT(world.run_until([&] { return arrival.done(); }, 60s));
    total += world.now() - start;
    EXPECT_OK(arrival.wait(0s));
    EXPECT(world.run_until([&] { return reads || send.done(); }, 1s));
    world.run_for(series.pause);
  }
  EXPECT(pair.failovers() == 0);
  return hr::detail::in_seconds(total);
}

// Gives the bytes a second of a stream that starts on a new channel, and runs for `length`.
double rate_from_start(const World::Cables& cables, Duration length) {
  World world;
  Pair& pair = world.connect(cables);
  Stream stream{world, pair, 16 * mib, 8};
  const double rate = stream.rate_over(length);
  EXPECT(pair.failovers() == 0);
  return rate;
}

// Sixteen senders stream to one receiver. Its core is the bottleneck, and pays for each chunk too.
struct Incast {
  explicit Incast(std::size_t rails) {
    const CableSpec cable{.rate = gbit(40), .cpu_per_byte = 0.5, .packet = 256 * kib, .cpu_per_chunk = 20us};
    for (Pair*& pair : pairs) pair = &world.connect(world.add_host(), receiver, World::Cables(rails, cable));
    for (Pair* const pair : pairs) streams.emplace_back(world, *pair, 4 * mib);
    world.run_for(300ms);
  }

  // Runs the world for a second, and gives the bytes that came from each sender.
  std::vector<double> rates() {
    std::vector<double> bytes(pairs.size());
    for (std::size_t index = 0; index < pairs.size(); ++index) bytes[index] -= streams[index].received();
    world.run_for(1s);
    for (std::size_t index = 0; index < pairs.size(); ++index) {
      bytes[index] += streams[index].received();
      EXPECT(pairs[index]->failovers() == 0);
    }
    return bytes;
  }

  World world;
  Host& receiver = world.add_host();
  std::array<Pair*, 16> pairs{};
  std::deque<Stream> streams;
};

TEST_CASE("a second rail does not slow single transfers on a long path, from the start or after a pause") {
  const Millis round_trip{GENERATE(1, 20, 100)};
  const Series series =
      GENERATE(as<Series>{}, Series{256 * kib, 10}, Series{4 * mib, 16}, Series{32 * mib, 1},
               Series{4 * mib, 4, 1s}, Series{4 * mib, 16, {}, Call::read});
  CAPTURE(round_trip.count(), series.size, series.pause.count(), series.call);
  const CableSpec cable = long_cable(round_trip);
  // A series takes so few round trips that each is a twentieth of it.
  CHECK(time_series({cable}, series) / time_series({cable, cable}, series) >= 0.9);
}

TEST_CASE("a stream fills a long path as soon on many rails as on one") {
  const std::size_t rails = GENERATE(as<std::size_t>{}, 2, 16);
  const Millis round_trip{GENERATE(1, 20, 100)};
  CAPTURE(rails, round_trip.count());
  CableSpec cable = long_cable(round_trip);
  cable.rate = gbit(1);
  cable.buffer = 16 * mib;
  const Duration length = 1s + 10 * round_trip;
  CHECK(rate_from_start(World::Cables(rails, cable), length) / rate_from_start({cable}, length) >= 0.9);
}

TEST_CASE("without slow start, a long path is learnt in one transfer, and is not forgotten in a pause") {
  CableSpec cable = long_cable(20ms);
  cable.initial_window = 0;
  const auto later_transfers = [](const World::Cables& cables) {
    return time_series(cables, {4 * mib, 5, 1s}) - time_series(cables, {4 * mib, 1, 1s});
  };
  CHECK(later_transfers({cable}) / later_transfers({cable, cable}) >= 0.95);
}

TEST_CASE("sixteen capped rails give their sum") {
  const Millis round_trip{GENERATE(1, 20)};
  CAPTURE(round_trip.count());
  World world;
  Pair& pair = world.connect(
      World::Cables(16, {.rate = mbit(200), .delay = Duration{round_trip} / 2, .initial_window = 64 * kib}));
  Stream stream{world, pair, 16 * mib, 8};
  world.run_for(20 * round_trip);
  CHECK(stream.rate_over(400ms) / (16 * mbit(200)) >= 0.95);
}

TEST_CASE("an incast gets as much on two rails as on one, and shares it evenly") {
  const std::vector<double> one = Incast{1}.rates();
  const std::vector<double> two = Incast{2}.rates();
  CHECK(std::reduce(two.begin(), two.end()) / std::reduce(one.begin(), one.end()) >= 0.9);
  CHECK(std::ranges::min(two) / std::ranges::max(two) >= 0.7);
}

TEST_CASE("in an incast, probes are few, and a lost rail is still given up") {
  Incast incast{2};
  const std::uint64_t frames_before = incast.world.network.frames_sent;
  const std::vector<double> rates = incast.rates();
  const auto frames = static_cast<double>(incast.world.network.frames_sent - frames_before);
  // A chunk has an acknowledgement, and a message has an announcement and a grant.
  CHECK(frames / (std::reduce(rates.begin(), rates.end()) / mib) <= 4.5);

  Pair& pair = *incast.pairs.front();
  pair.cables[GENERATE(as<std::size_t>{}, 0, 1)]->cut();
  CHECK(incast.world.run_until([&] { return pair.failovers() != 0; }, 1s));
}

TEST_CASE("on a short path, a rail that adds nothing goes on standby, until it does") {
  const CableSpec cable{.rate = gbit(1), .cpu_per_byte = 10};
  World world;
  Pair& pair = world.connect({cable, cable});
  Stream stream{world, pair};
  const auto one_on_standby = [&] { return pair.rail(0).state != pair.rail(1).state; };
  world.run_for(1s);
  int looks_on_standby = 0;
  for (int look = 0; look < 20; ++look) {
    world.run_for(50ms);
    looks_on_standby += one_on_standby();
  }
  CHECK(looks_on_standby >= 17);

  for (Cable* const each : pair.cables) each->spec.cpu_per_byte = 0;
  world.run_for(2500ms);
  CHECK(stream.rate_over(500ms) / gbit(2) >= 0.9);
}

}  // namespace
}  // namespace test::sim
