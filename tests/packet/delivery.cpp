// The packet protocol delivers everything once, in order, whatever the network and the peer do.
#include <cstdlib>
#include <headrace/packet/cubic.hpp>
#include <headrace/packet/swift.hpp>

#include "packet/harness/flows.hpp"
#include "support/catch.hpp"

namespace test::packets {
namespace {

template <class Congestion>
void run_schedule(std::uint64_t seed) {
  sim::Random random{seed};
  const auto share = [&] { return random.pick({0.0, 0.0, 0.01, 0.2}); };
  Flows<Congestion> net{{.gigabits = random.pick({1.0, 10.0, 100.0}),
                         .delay = random.pick<Duration>({2us, 50us, 2ms}),
                         .buffer = random.pick({16 * kib, mib}),
                         .mtu = random.pick<std::size_t>({576, 1500, 9000}),
                         .loss = share(),
                         .duplication = share(),
                         .corruption = share() / 2,
                         .reordering = share()},
                        1,
                        seed};
  for (int round = 0; round < 4; ++round) {
    for (const auto& end : net.ends) {
      for (auto left = random.below(30); left != 0; --left)
        end->frames.push_back(random.below(random.pick({std::size_t{40}, packet::eager_limit})));
      for (auto left = random.below(8); left != 0; --left)
        end->chunks.push_back(1 + random.below(random.pick({kib, 64 * kib})));
      end->most_claims = random.pick({std::size_t{0}, std::size_t{1}, packet::max_chunks});
      end->takes_frames = !random.one_in(4);
      if (random.one_in(4)) end->away_until = net.fabric.now + random.up_to(20ms);
    }
    net.run(random.up_to(3ms));
  }
  for (const auto& end : net.ends) {
    end->takes_frames = true;
    end->most_claims = random.pick({std::size_t{1}, packet::max_chunks});
  }
  EXPECT(net.run_until_delivered());
  // Once all is acknowledged, both fall silent.
  net.run(5s);
  for (const auto& end : net.ends) EXPECT(!end->failure && end->connection.deadline() == Instant::max());
}

TEST_CASE("every byte arrives once through seeded loss, duplication, reordering, corruption and pauses") {
  const char* const count = secure_getenv("HEADRACE_SCHEDULES");
  for (std::uint64_t seed = 0; seed < (count != nullptr ? std::stoull(count) : 300); ++seed) {
    CAPTURE(seed);
    REQUIRE_NOTHROW(seed % 2 == 0 ? run_schedule<packet::Swift>(seed) : run_schedule<packet::Cubic>(seed));
  }
}

using Pair = Flows<packet::Swift>;

TEST_CASE("small frames share packets") {
  Pair net{{}};
  net.near().frames.assign(1000, 8);
  REQUIRE(net.run_until_delivered());
  CHECK(net.near().connection.counters().packets_sent <= 1000 * (8 + hr::detail::frame_prefix) / 1400 + 1);
}

TEST_CASE("only what is lost is sent again") {
  Pair net{{.loss = GENERATE(0.0, 0.02)}};
  net.near().chunks.assign(8, mib);
  REQUIRE(net.run_until_delivered());
  const packet::Counters& counters = net.near().connection.counters();
  const double share =
      static_cast<double>(counters.packets_resent) / static_cast<double>(counters.packets_sent);
  CHECK(share >= 0.7 * net.fabric.conditions.loss);
  CHECK(share <= 1.3 * net.fabric.conditions.loss);
}

TEST_CASE("a probe finds a lost tail within a few round trips") {
  Pair net{{}};
  net.near().chunks.assign(4, 64 * kib);
  REQUIRE(net.run_until_delivered());
  net.near().frames = {8};
  net.fabric.conditions.loss = 1;
  net.run(1us);
  net.fabric.conditions.loss = 0;
  CHECK(net.run_until_delivered(400us));
  CHECK(net.near().connection.counters().packets_resent == 1);
}

TEST_CASE("a receiver that takes no frames stops its sender, and none is lost or repeated") {
  Pair net{{}};
  net.far().takes_frames = false;
  net.near().frames.assign(2000, kib);
  net.run(1s);
  CHECK(net.near().frames_sent * kib <= 2 * packet::stream_window);
  net.far().takes_frames = true;
  CHECK(net.run_until_delivered());
  CHECK(net.near().connection.counters().packets_resent == 0);
}

TEST_CASE("frames pass the chunks that a receiver has no place for") {
  Pair net{{}};
  net.far().most_claims = 0;
  net.near().chunks = {mib};
  net.run(10ms);
  const std::uint64_t sent = net.near().connection.counters().packets_sent;
  net.near().frames = {8};
  CHECK(net.run(10ms, [&] { return net.far().frames_received == 1; }));
  CHECK(net.near().connection.counters().packets_sent == sent + 1);
  net.far().most_claims = 1;
  CHECK(net.run_until_delivered());
}

TEST_CASE("a peer that is away is asked seldom, and never given up") {
  Pair net{{}};
  net.far().away_until = net.fabric.now + 60s;
  net.near().chunks = {mib};
  net.run(59s);
  CHECK(net.near().connection.counters().probes < 1000);
  CHECK(net.fabric.now - net.near().connection.unanswered_since() >= 58s);
  CHECK(net.run_until_delivered(2s));
  CHECK(net.near().connection.counters().packets_resent == 0);
}

TEST_CASE("a path that loses large packets gives a timed error that names the MTU") {
  Pair net{{.mtu = 9000, .switch_mtu = 1500}};
  net.near().frames = {8};
  net.near().chunks = {mib};
  REQUIRE(net.run(5s, [&] { return static_cast<bool>(net.near().failure); }));
  CHECK(net.near().failure.code == std::errc::message_size);
  CHECK(contains(net.near().failure.reason, "MTU"));
}

TEST_CASE("a reset ends the peer after the frames before it") {
  Pair net{{}};
  net.near().frames = {8, 9};
  net.run(1us);
  net.near().connection.reset(net.fabric.now, net.near());
  REQUIRE(net.run(1ms, [&] { return static_cast<bool>(net.far().failure); }));
  CHECK(net.far().failure.code == headrace::Errc::peer_lost);
  CHECK(net.far().frames_received == 2);
}

TEST_CASE("another connection's packet is ignored, and an impossible one ends this connection") {
  const auto receive = [](const packet::Header& header, const packet::ChunkFragment& part) {
    Pair net{{}};
    Bytes bytes(sizeof header + sizeof part + 100);
    detail::store(bytes.data(), header);
    detail::store(&bytes[sizeof header], part);
    net.far().connection.on_packet(net.fabric.now, bytes);
    return net.far().failure.code;
  };
  constexpr auto chunk = packet::Kind::chunk;
  const std::error_code violation = headrace::Errc::protocol_violation;
  CHECK(receive({.connection = 1, .kind = chunk}, {.length = 200}) == success);
  CHECK(receive({.connection = 7, .kind = chunk}, {.length = 99}) == success);
  CHECK(receive({.connection = 1, .kind = chunk}, {.length = 99}) == violation);
  CHECK(receive({.connection = 1, .kind = chunk}, {.length = 200, .fragment_offset = 101}) == violation);
  CHECK(receive({.connection = 1, .kind = chunk}, {.length = 200, .fragment_offset = 1}) == violation);
  CHECK(receive({.connection = 1, .kind = chunk}, {.length = 200, .number = 64}) == violation);
  CHECK(receive({.connection = 1, .sequence = 5000, .kind = chunk}, {.length = 200}) == violation);
  CHECK(receive({.connection = 1, .acked = 1, .kind = chunk}, {.length = 200}) == violation);
  CHECK(receive({.connection = 1, .consumed = 1, .kind = chunk}, {.length = 200}) == violation);
  CHECK(receive({.connection = 1, .kind = packet::Kind::stream}, {.transfer = mib}) == violation);
  CHECK(receive({.connection = 1, .kind = packet::Kind::ack}, {.length = 1}) == violation);
  CHECK(receive({.connection = 1}, {}) == violation);
}

}  // namespace
}  // namespace test::packets
