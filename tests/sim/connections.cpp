// Extra connections to one address, in virtual time: when they come and go, and that they do no harm.
#include "sim/harness/stream.hpp"
#include "sim/harness/traffic.hpp"
#include "support/catch.hpp"

namespace test::sim {
namespace {

constexpr double cap = mbit(200);

// As Tcp does across a network, the rail takes little more than its buffer holds.
CableSpec capped_cable(double link = gbit(10), double each = cap, Duration delay = 500us) {
  return {.rate = link, .delay = delay, .max_chunks = 2, .connection_rate = each};
}

std::uint32_t connections_of(const Pair& pair, std::size_t side = dialler) {
  return pair.rail(0, side).connections;
}

std::size_t extra_connections_made(const World& world) {
  return static_cast<std::size_t>(std::ranges::count_if(world.network.connections, &Connection::extra));
}

// A stream goes from the first end to the second.
void turn_round(Pair& pair) {
  std::swap(pair.ends[dialler], pair.ends[acceptor]);
  std::swap(pair.hosts[dialler], pair.hosts[acceptor]);
}

// With `silently`, neither end gets an error.
void break_extra_connections(World& world, Random& random, bool silently) {
  for (Connection& connection : world.network.connections) {
    if (!connection.extra || connection.severed() || random.one_in(3)) continue;
    for (Instant& time : connection.fails_at) time = world.now() + (silently ? 1h : random.up_to(20ms));
  }
}

// Sends a message each way at once, and checks both.
void exchange_checked(World& world, Pair& pair, std::uint64_t seed) {
  std::array<Bytes, 2> sources{pattern(2 * mib, seed), pattern(2 * mib, seed + 1)};
  std::array<Bytes, 2> destinations{Bytes(2 * mib), Bytes(2 * mib)};
  std::vector<hr::Request> requests;
  for (const std::size_t side : {dialler, acceptor}) {
    requests.push_back(pair.ends.at(side).send(hr::Tag{1}, std::span{sources.at(side)}));
    requests.push_back(pair.ends.at(1 - side).recv(hr::Tag{1}, std::span{destinations.at(side)}));
  }
  EXPECT(world.run_until([&] { return std::ranges::all_of(requests, &hr::Request::done); }, 10s));
  for (hr::Request& request : requests) EXPECT_OK(request.wait(0s));
  EXPECT(matches(destinations[dialler], seed) && matches(destinations[acceptor], seed + 1));
}

TEST_CASE("under a cap on each connection, a channel soon has the speed of eight, whichever end sends") {
  const bool acceptor_sends = GENERATE(false, true);
  const bool reconnects = GENERATE(false, true);
  CAPTURE(acceptor_sends, reconnects);
  World world;
  Pair& pair = world.connect({capped_cable()}, {.reconnect = reconnects});
  if (acceptor_sends) turn_round(pair);
  Stream stream{world, pair};
  world.run_for(400ms);
  CHECK(stream.rate_over(50ms) / cap >= 14);
  CHECK(connections_of(pair) == 16);
  CHECK(pair.ends[dialler].stats().rails.size() == 1);
}

TEST_CASE("a long path with a cap gets more connections too") {
  CableSpec cable = capped_cable(gbit(10), cap, 10ms);
  cable.initial_window = 15 * kib;
  World world;
  Pair& pair = world.connect({cable});
  Stream stream{world, pair};
  world.run_for(2s);
  CHECK(stream.rate_over(200ms) / cap >= 7.2);
}

TEST_CASE("connections are added only until the link is full") {
  CableSpec cable = capped_cable(3.5 * cap);
  // The simulated cap lies behind the link, so a long queue at the cap would seem to outrun the link.
  cable.buffer = 256 * kib;
  World world;
  Pair& pair = world.connect({cable});
  Stream stream{world, pair};
  world.run_for(1500ms);
  CHECK(stream.rate_over(500ms) / (3.5 * cap) >= 0.97);
  CHECK(connections_of(pair) == 4);
}

TEST_CASE("on a full link, trials cost nothing, are given back, and become rare") {
  World world;
  Pair& pair = world.connect({capped_cable(mbit(400), gbit(100))});
  Stream stream{world, pair};
  CHECK(stream.rate_over(20s) / mbit(400) >= 0.99);
  CHECK(connections_of(pair) == 1);
  CHECK((extra_connections_made(world) >= 3 && extra_connections_made(world) <= 12));
  CHECK(pair.ends[dialler].stats().fallbacks.empty());
  CHECK(pair.failovers() == 0);
}

TEST_CASE("a channel that its core holds up keeps one connection, and its speed") {
  CableSpec cable = capped_cable(gbit(10), gbit(100));
  cable.cpu_per_byte = 8;
  World world;
  Pair& pair = world.connect({cable});
  Stream stream{world, pair};
  CHECK(stream.rate_over(5s) / gbit(1) >= 0.97);
  CHECK(connections_of(pair) == 1);
}

TEST_CASE("senders into one link keep one connection each, and equal shares") {
  CableSpec cable = capped_cable(gbit(1), gbit(100));
  cable.wire = 1;
  cable.buffer = 512 * kib;
  World world;
  Host& receiver = world.add_host();
  std::vector<Pair*> pairs(16);
  for (Pair*& pair : pairs) pair = &world.connect(world.add_host(), receiver, {cable});
  std::list<Stream> streams;
  for (Pair* const pair : pairs) streams.emplace_back(world, *pair, 4 * mib, 4);
  world.run_for(2500ms);
  CHECK(extra_connections_made(world) != 0);
  for (const Stream& stream : streams) CHECK(stream.received() / (2.5 * gbit(1) / 16) >= 0.85);
  CHECK(world.run_until(
      [&] { return std::ranges::all_of(pairs, [](const Pair* pair) { return connections_of(*pair) == 1; }); },
      1s));
}

TEST_CASE("no connection is tried for a slow receiver, at a rate limit, or against the option") {
  World world;
  hr::Options options;
  const std::string cause = GENERATE("receiver", "limit", "option");
  CAPTURE(cause);
  if (cause == "option") options.tcp.connections = 1;
  Host& from = world.add_host();
  Pair& pair = world.connect(from, world.add_host(options), {capped_cable(gbit(10), cap, 5ms)});
  if (cause == "receiver") pair.hosts[acceptor]->poll_interval = 200ms;
  if (cause == "limit") pair.ends[dialler].set_flow({.max_send_rate = 10'000'000});
  Stream stream{world, pair};
  CHECK(stream.rate_over(3s) > 0);
  CHECK(extra_connections_made(world) == 0);
}

TEST_CASE("connections are tried only once urgent traffic has stopped") {
  World world;
  Pair& pair = world.connect({capped_cable()});
  time_message(world, pair, 64, hr::Priority::urgent);
  const Stream stream{world, pair};
  world.run_for(1500ms);
  CHECK(extra_connections_made(world) == 0);
  world.run_for(2s);
  CHECK(connections_of(pair) >= 8);
}

TEST_CASE("an idle channel gives its connections back, and gets them again") {
  World world;
  Pair& pair = world.connect({capped_cable()});
  if (GENERATE(false, true)) turn_round(pair);
  for (int round = 0; round < 2; ++round) {
    time_message(world, pair, 32 * mib);
    CHECK(connections_of(pair) >= 8);
    world.run_for(21s);
    CHECK(connections_of(pair, dialler) == 1);
    CHECK(connections_of(pair, acceptor) == 1);
  }
  CHECK(pair.ends[dialler].stats().bytes_sent == 64 * mib);
}

TEST_CASE("connections that no longer help are given back, with payload in flight both ways") {
  World world;
  world.network.moves_payload = true;
  Pair& pair = world.connect({capped_cable(gbit(10), mbit(20))});
  std::uint64_t seed = 0;
  const auto exchange_until = [&](std::uint32_t count) {
    for (const Instant end = world.now() + 30s; connections_of(pair) != count; seed += 2) {
      EXPECT(world.now() < end);
      exchange_checked(world, pair, seed);
    }
  };
  exchange_until(16);
  pair.cables[0]->set_rate(mbit(20));
  exchange_until(1);
  exchange_checked(world, pair, seed);
  CHECK(pair.ends[dialler].stats().fallbacks.empty());
}

TEST_CASE("a channel that cannot have more connections keeps its speed, and says why") {
  World world;
  Pair& pair = world.connect({capped_cable()});
  pair.cables[0]->refuses_extra_connections = true;
  Stream stream{world, pair};
  CHECK(stream.rate_over(5s) / cap >= 0.98);
  const hr::ChannelStats stats = pair.ends[dialler].stats();
  REQUIRE(stats.fallbacks.size() == 1);
  CHECK(stats.fallbacks[0].what == "cpu connections");
}

TEST_CASE("a send on several connections ends though the receiver never polls after its receive") {
  CableSpec cable = capped_cable();
  cable.max_chunks = GENERATE(as<std::size_t>{}, 1, 2);
  cable.lends = GENERATE(false, true);
  World world;
  Pair& pair = world.connect({cable});
  // The sizes end the transfer at each stage of a trial.
  Bytes bytes(static_cast<std::size_t>(GENERATE(3, 7, 10, 24)) * mib);
  CAPTURE(cable.max_chunks, cable.lends, bytes.size());
  const hr::Request receive = pair.ends[acceptor].recv(hr::Tag{1}, std::span{bytes});
  const hr::Request send = pair.ends[dialler].send(hr::Tag{1}, std::span{bytes});
  Host& receiver = *pair.hosts[acceptor];
  const Program leave{receiver, [&] {
                        if (receive.done()) receiver.away_until = world.now() + 1h;
                        return false;
                      }};
  CHECK(world.run_until([&] { return send.done() && receive.done(); }, 5s));
}

TEST_CASE("a rail is not given up for a silence in which only its own extra connections answer") {
  hr::Options options{.reconnect = true};
  options.tcp.connections = 3;
  World world;
  Pair& pair = world.connect({capped_cable()}, options);
  Stream stream{world, pair};
  world.run_for(50ms);
  // As when the first connection waits for a retransmission.
  Connection& first = world.network.connections.front();
  first.fails_at.fill(world.now() + 1h);
  world.run_for(500ms);
  first.fails_at.fill(never);
  CHECK(stream.rate_over(500ms) / cap >= 2.5);
  CHECK(pair.failovers() == 0);
}

TEST_CASE("a black-holed extra connection is found, though the rail went plain with a probe unanswered") {
  hr::Options options;
  options.tcp.connections = 2;
  World world;
  Pair& pair = world.connect({capped_cable(gbit(10), cap, 20ms)}, options);
  time_message(world, pair, mib);
  world.run_for(1s);

  // The first message's chunk leaves at 40 ms and is probed for at 50. The second makes the rail plain at 60.
  Bytes source(20 * kib);
  std::array<Bytes, 2> destinations{source, source};
  std::vector<hr::Request> requests;
  world.network.connections.back().fails_at.fill(world.now() + 45ms);
  for (Bytes& destination : destinations) {
    requests.push_back(pair.ends[acceptor].recv(hr::Tag{1}, std::span{destination}));
    requests.push_back(pair.ends[dialler].send(hr::Tag{1}, std::span{source}));
    world.run_for(20ms);
  }
  world.run_for(1s);
  REQUIRE(std::ranges::all_of(requests, &hr::Request::done));
  REQUIRE(connections_of(pair) == 2);

  world.network.connections.back().fails_at.fill(world.now() + 1h);
  CHECK(time_message(world, pair, source.size()) < 1000);
}

TEST_CASE("a share is of an address, however many connections it has") {
  hr::Options options{.schedule = {.mode = hr::ScheduleMode::weighted, .shares = {3, 1}}};
  options.tcp.connections = 4;
  World world;
  Pair& pair = world.connect({capped_cable(), capped_cable()}, options);
  pair.cables[1]->refuses_extra_connections = true;
  Random random{1};
  for (int round = 0; round < 2; ++round) break_extra_connections(world, random, false);
  world.run_for(1s);
  REQUIRE(pair.rail(0).connections == 4);
  REQUIRE(pair.rail(1).connections < 4);
  Stream stream{world, pair};
  world.run_for(1s);
  const double ratio =
      static_cast<double>(pair.rail(0).bytes_sent) / static_cast<double>(pair.rail(1).bytes_sent);
  CHECK((ratio > 2.9 && ratio < 3.1));
}

TEST_CASE("extra connections of the CPU carry nothing without a budget") {
  hr::Options options{.schedule = {.mode = hr::ScheduleMode::offload_first, .cpu_budget = 0}};
  options.tcp.connections = 4;
  World world;
  Pair& pair = world.connect({{.rate = mbit(100)}, capped_cable()}, options, Transports::offload_and_cpu);
  Stream stream{world, pair};
  CHECK(stream.rate_over(500ms) > 0);
  CHECK(pair.rail(0).connections == 1);
  CHECK(pair.rail(1).connections == 4);
  CHECK(pair.rail(1).bytes_sent == 0);
}

TEST_CASE("random traffic outlives any loss of extra connections") {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    Random random{seed};
    World world{seed};
    world.network.moves_payload = true;
    hr::Options options{.reconnect = random.one_in(4)};
    options.tcp.connections = random.pick({2U, 5U});
    CableSpec cable = capped_cable(gbit(1), mbit(50), random.pick<Duration>({5us, 2ms}));
    cable.lends = random.one_in(2);
    Pair& pair = world.connect({cable}, options);
    Traffic traffic{world, pair, random, 500ms, false};
    const auto run_to = [&](Instant end) {
      while (world.now() < end && !traffic.over())
        world.run_until([&] { return traffic.over(); }, std::min(end, traffic.next_call()) - world.now());
    };
    for (int round = 0; round < 10; ++round) {
      run_to(world.now() + random.up_to(100ms));
      break_extra_connections(world, random, random.one_in(3));
      pair.cables[0]->refuses_extra_connections = random.one_in(2);
    }
    run_to(world.now() + 20s);
    INFO(traffic.unfinished());
    REQUIRE(traffic.over());
    traffic.check_memory();
  }
}

TEST_CASE("a lone rail's extra connections outlive resets of its set-up socket") {
  hr::Options options;
  options.tcp.connections = 4;
  World world;
  world.network.moves_payload = true;
  Pair& pair = world.connect({capped_cable()}, options);
  Random random{1};
  for (std::uint64_t round = 0; round < 10; ++round) {
    break_extra_connections(world, random, false);
    world.run_for(random.up_to(20ms));
    pair.reset_sockets();
    exchange_checked(world, pair, 2 * round);
  }
  CHECK(world.run_until([&] { return connections_of(pair) == 4; }, 1min));
}

}  // namespace
}  // namespace test::sim
