// Thousands of random channels, loads and misfortunes. HEADRACE_SEED=n replays one, and
// HEADRACE_SCHEDULES=n sets how many run.
#include <cstdlib>

#include "sim/harness/traffic.hpp"
#include "sim/harness/weather.hpp"
#include "support/catch.hpp"

namespace test::sim {
namespace {

CableSpec random_cable(Random& random) {
  return {.rate = random_rate(random),
          .delay = random.pick<Duration>({5us, 100us, 1ms, 6ms}),
          .jitter = random.pick<Duration>({0us, 50us, 2ms}),
          .wire = random.one_in(4) ? 1 : 0,
          .cpu_per_byte = random.pick({0.0, 0.0, 2.0}),
          .lends = random.one_in(2),
          .packet = random.pick({3 * kib, 9 * kib, 64 * kib}),
          .buffer = random.pick({16 * kib, 100 * kib, 4 * mib}),
          .max_chunk = random.pick({10 * kib, mib, mib}),
          .max_chunks = random.pick<std::size_t>({1, 4, 32}),
          .max_frames = random.pick<std::size_t>({1, 4, 256})};
}

hr::Options random_options(Random& random) {
  hr::Options options;
  options.max_unread_bytes = random.pick<std::size_t>({0, 16 * kib, mib, mib});
  hr::ScheduleOptions& schedule = options.schedule;
  schedule.mode = random.pick({hr::ScheduleMode::fastest, hr::ScheduleMode::fastest,
                               hr::ScheduleMode::offload_first, hr::ScheduleMode::weighted});
  schedule.cpu_budget = random.pick({0.0, 0.001, 0.5});
  if (schedule.mode == hr::ScheduleMode::weighted) schedule.shares.resize(4);
  for (double& share : schedule.shares) share = random.pick({0.0, 1.0, 3.0});
  return options;
}

// With `capped`, the channel has extra connections, by option or because it finds that they help.
Pair& random_channel(World& world, Random& random, bool reconnects, bool capped) {
  const Transports transports = random.pick({Transports::cpu, Transports::offload_and_cpu});
  World::Cables cables(transports == Transports::cpu ? 1 + random.below(3) : 2 + 2 * random.below(2));
  for (CableSpec& cable : cables) cable = random_cable(random);
  std::array options{random_options(random), random_options(random)};
  options.at(random.below(2)).reconnect = reconnects;
  if (capped) {
    // Only a lone rail goes between plain and spread.
    if (transports == Transports::cpu && !random.one_in(4)) cables.resize(1);
    for (CableSpec& cable : cables) {
      cable.connection_rate = mbit(random.pick({20.0, 50.0, 100.0}));
      cable.buffer = random.pick({100 * kib, 500 * kib});
      cable.max_chunks = random.pick<std::size_t>({1, 2});
    }
    options.at(random.below(2)).tcp.connections = random.pick({0U, 0U, 0U, 3U});
  }
  Host& from = world.add_host(options[dialler], transports);
  Host& to = world.add_host(options[acceptor], transports);
  Pair& pair = world.connect(from, to, cables);
  for (hr::Channel& end : pair.ends) {
    if (random.one_in(10)) end.set_flow({.max_send_rate = 3'000'000});
    if (random.one_in(10)) end.set_flow({.max_receive_rate = 5'000'000});
  }
  return pair;
}

std::string describe(const Pair& pair) {
  std::string text;
  for (const hr::Channel& end : pair.ends) {
    const hr::ChannelStats stats = end.stats();
    text += "\n[" + stats.reason + "]";
    for (const hr::Fallback& fallback : stats.fallbacks) text += " " + fallback.reason + ";";
  }
  return text;
}

struct Outcome {
  std::string fault;  // empty if every check held
  std::uint64_t failovers = 0;
  std::uint64_t frames = 0;
  Instant end;
  std::size_t extra_connections = 0;
};

Outcome run_schedule(std::uint64_t seed, Flaw flaw = Flaw::none, bool capped = false) {
  Random random{~seed};
  World world{seed};
  world.network.moves_payload = true;
  const bool reconnects = random.one_in(capped ? 5 : 2);
  Pair& pair = random_channel(world, random, reconnects, capped);
  world.network.flaw = flaw;
  const auto length =
      capped ? random.pick<Duration>({200ms, 1s, 4s}) : random.pick<Duration>({10ms, 200ms, 1s});
  const bool doomed = random.one_in(10);
  // A channel with urgent traffic tries no more connections.
  const Priorities priorities = capped && seed % 4 != 0 ? Priorities::only_bulk : Priorities::mixed;
  Traffic traffic{world, pair, random, length, doomed, capped ? 16U : 1U, priorities};
  Weather weather{world, pair, random, reconnects};
  const auto run_to = [&](Instant end) {
    while (world.now() < end && !traffic.over())
      world.run_until([&] { return traffic.over(); }, std::min(end, traffic.next_call()) - world.now());
  };

  std::string fault;
  try {
    for (const Instant end = world.now() + (doomed ? random.up_to(length) : 2 * length);
         world.now() < end && !traffic.over(); weather.change()) {
      run_to(world.now() + random.up_to(length / 10));
      if (capped) weather.harm_extra_connection();
    }
    doomed ? weather.break_everything() : weather.calm();
    run_to(world.now() + (capped ? 60s : 20s));
    if (!traffic.over()) throw std::runtime_error{"it hangs"};
    world.run_for(1s);
    traffic.check_memory();
  } catch (const std::runtime_error& error) {
    fault = error.what() + traffic.unfinished() + describe(pair);
  }
  const auto extra = std::ranges::count_if(world.network.connections, &Connection::extra);
  return {fault, pair.failovers(), world.network.frames_sent, world.now(), static_cast<std::size_t>(extra)};
}

std::optional<std::uint64_t> setting(const char* name) {
  const char* const text = secure_getenv(name);
  return text != nullptr ? std::optional<std::uint64_t>{std::stoull(text)} : std::nullopt;
}

TEST_CASE("random schedules deliver every byte once and in order, and touch nothing late") {
  const std::optional<std::uint64_t> only = setting("HEADRACE_SEED");
  const std::uint64_t count = only ? 1 : setting("HEADRACE_SCHEDULES").value_or(2000);
  std::uint64_t failovers = 0;
  int failures = 0;
  for (std::uint64_t index = 0; index < count && failures < 10; ++index) {
    const std::uint64_t seed = only.value_or(index);
    const Outcome outcome = run_schedule(seed);
    failovers += outcome.failovers;
    if (outcome.fault.empty()) continue;
    ++failures;
    FAIL_CHECK("replay with HEADRACE_SEED=" << seed << ": " << outcome.fault);
  }
  CHECK(failures == 0);
  // Otherwise the weather is too mild to test anything.
  if (count >= 100 && failures == 0) CHECK(failovers > count);
}

TEST_CASE("random schedules hold while extra connections come, go and fail") {
  const std::optional<std::uint64_t> only = setting("HEADRACE_SEED");
  const std::uint64_t count = only ? 1 : setting("HEADRACE_SCHEDULES").value_or(2000) / 20;
  std::uint64_t with_extra = 0;
  for (std::uint64_t index = 0; index < count; ++index) {
    const std::uint64_t seed = only.value_or(index);
    const Outcome outcome = run_schedule(seed, Flaw::none, true);
    with_extra += outcome.extra_connections != 0;
    if (!outcome.fault.empty()) FAIL_CHECK("replay with HEADRACE_SEED=" << seed << ": " << outcome.fault);
  }
  // The option gives them to a quarter, so the rest have found them by trial.
  if (count >= 100) CHECK(with_extra > count / 2);
}

TEST_CASE("a seed replays the same schedule") {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const Outcome first = run_schedule(seed);
    const Outcome second = run_schedule(seed);
    CAPTURE(seed);
    CHECK(first.frames == second.frames);
    CHECK((first.end == second.end));
  }
}

TEST_CASE("the checks catch a rail that breaks its contract") {
  const auto caught = [](Flaw flaw, std::string_view words) {
    for (std::uint64_t seed = 0; seed < 1000; ++seed) {
      if (contains(run_schedule(seed, flaw).fault, words)) return true;
    }
    return false;
  };
  CHECK(caught(Flaw::late_write, "written after its request ended"));
  CHECK(caught(Flaw::lost_bytes, "wrong bytes"));
  CHECK(caught(Flaw::early_release, "wrong bytes"));
  CHECK(caught(Flaw::no_release, "hangs"));
  CHECK(caught(Flaw::repeated_frame, "out of order"));
}

}  // namespace
}  // namespace test::sim
