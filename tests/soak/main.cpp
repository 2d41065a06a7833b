// The soak's supervisor: it starts the actors, does them harm, watches them and sums up.
#include <sys/mman.h>

#include <charconv>
#include <iostream>
#include <random>

#include "soak/gauges.hpp"
#include "soak/havoc.hpp"

namespace test::soak {
namespace {

constexpr std::string_view usage = R"(usage: soak [--seconds N] [--seed N] [--patience N] [--sabotage KIND]

  --seconds N      how long to run; 1800 by default
  --seed N         fixes the traffic and the dice for faults, though not their timing; random by default
  --patience N     seconds without progress that count as a hang; 120 by default
  --sabotage KIND  do wrong on purpose, to see a check fail: byte, loss, repeat, death, hang, memory,
                   descriptors, batch-byte, batch-loss or notice
)";

struct Settings {
  std::uint64_t seconds = 1800;
  std::uint64_t seed = std::random_device{}();
  std::uint64_t patience = 120;
  Sabotage sabotage = Sabotage::none;
};

std::optional<Settings> parse(std::span<char*> words) {
  Settings settings;
  if (words.size() % 2 != 0) return std::nullopt;
  for (; !words.empty(); words = words.subspan(2)) {
    const std::string_view flag = words[0];
    const std::string_view value = words[1];
    if (const auto* kind = std::ranges::find(sabotage_names, value);
        flag == "--sabotage" && kind != sabotage_names.end()) {
      settings.sabotage = static_cast<Sabotage>(kind - sabotage_names.begin());
      continue;
    }
    std::uint64_t* const number = flag == "--seconds"    ? &settings.seconds
                                  : flag == "--seed"     ? &settings.seed
                                  : flag == "--patience" ? &settings.patience
                                                         : nullptr;
    if (number == nullptr) return std::nullopt;
    const auto [end, error] = std::from_chars(value.begin(), value.end(), *number);
    if (error != std::errc{} || end != value.end()) return std::nullopt;
  }
  if (std::max(settings.seconds, settings.patience) > 100'000'000) return std::nullopt;
  return settings;
}

// Harmless cancels come by the thousand, and would make any count of faults look good.
std::uint64_t count_faults() {
  std::uint64_t total = 0;
  for (const Count& count : board->faults) total += count;
  return total - board->faults[static_cast<std::size_t>(Fault::cancel)];
}

class Supervisor {
 public:
  Supervisor(const Settings& settings, Gauges& gauges)
      : length_{std::chrono::seconds{settings.seconds}},
        gauges_{gauges},
        watchdog_{std::chrono::seconds{settings.patience}},
        patience_{std::chrono::seconds{settings.patience}} {}

  void run() {
    // The clock starts when traffic flows everywhere, however long a busy machine takes to get there.
    all_of("starting", routes.size(), [](std::size_t at) { return board->route[at].progress >= 10; });
    watch_ = {};
    for (Millis reported{}; watch_.elapsed() < length_;) {
      tick();
      havoc_.strike(length_ - watch_.elapsed());
      measure();
      if (watch_.elapsed() - reported < 5min) continue;
      reported += 5min;
      std::cout << reported / 1s << " s: " << count_faults() << " faults, " << board->messages
                << " messages, " << board->batches << " batches"
                << std::endl;  // NOLINT(performance-avoid-endl)
    }
    // Everything must recover from the last faults, and then close cleanly.
    until("recovering", [&] { return havoc_.mended(); });
    const Millis mended = now_;
    all_of("recovering", actors.size(),
           [&](std::size_t at) { return watchdog_.actor_moved_after(at, mended); });
    all_of("recovering", routes.size(),
           [&](std::size_t at) { return watchdog_.route_moved_after(at, mended); });
    board->phase = Phase::closing;
    all_of("closing", routes.size(), [](std::size_t at) { return is_feed(at) || board->route[at].closed; });
    board->phase = Phase::over;
    until("exiting", [&] { return crew_.gone(); });
    gauges_.check();
    if (length_ >= 30min && count_faults() < 1000) throw Violation{"there were fewer than 1,000 faults"};
  }

 private:
  void tick() {
    std::this_thread::sleep_for(20ms);
    const Millis passed = age_.elapsed() - ticked_;
    ticked_ += passed;
    now_ += std::min<Millis>(passed, 200ms);
    Throttle::grant(passed);
    throttle_.pay();
    crew_.check();
    if (board->failed) throw Violation{"an actor has failed"};
    watchdog_.look(now_);
    havoc_.mend(now_);
  }

  void until(const std::string& doing, const std::function<bool()>& done) {
    for (const Millis start = now_; !done(); tick()) {
      if (now_ - start > 2 * patience_) throw Violation{"hang while " + doing};
    }
  }

  void all_of(const std::string& doing, std::size_t count, const std::function<bool(std::size_t)>& done) {
    for (std::size_t index = 0; index < count; ++index) until(doing, [&] { return done(index); });
  }

  // Warm-up is the first fifth of the run.
  void measure() {
    const Millis at = watch_.elapsed();
    if (at - measured_ < length_ / 200) return;
    measured_ = at;
    if (at > length_ / 5 && at < length_ * 2 / 5) gauges_.sample(crew_, Gauges::When::early);
    if (at > length_ * 4 / 5) gauges_.sample(crew_, Gauges::When::late);
  }

  Millis length_;
  Gauges& gauges_;
  Network network_;
  Crew crew_;
  Watchdog watchdog_;
  Havoc havoc_{crew_, network_, watchdog_};
  Throttle throttle_;
  Stopwatch age_;
  Stopwatch watch_;
  Millis patience_;
  Millis now_{};
  Millis ticked_{};
  Millis measured_{};
};

void print_summary(const Gauges& gauges, Millis elapsed) {
  std::cout << "faults: " << count_faults() << ", besides harmless cancels\n";
  for (std::size_t kind = 0; kind < fault_names.size(); ++kind)
    std::cout << "  " << fault_names[kind] << ": " << board->faults[kind] << '\n';
  std::cout << "checked: " << board->messages << " messages, " << board->reads << " reads, " << board->writes
            << " writes and " << board->lists << " lists at their notice, " << (board->bytes >> 20U)
            << " MiB; " << board->batches << " batches (" << board->lent_batches << " lent), "
            << (board->batch_bytes >> 20U) << " MiB\n"
            << "channels: " << board->channels << " opened, " << board->closes << " closed cleanly, "
            << board->failovers << " failovers\nMiB by transport, without the feed:";
  for (std::size_t kind = 0; kind < transport_names.size(); ++kind)
    std::cout << ' ' << transport_names[kind] << ' ' << (board->transport_bytes[kind] >> 20U);
  rusage own{};
  rusage children{};
  ::getrusage(RUSAGE_SELF, &own);
  ::getrusage(RUSAGE_CHILDREN, &children);
  std::cout << "\nCPU: "
            << own.ru_utime.tv_sec + own.ru_stime.tv_sec + children.ru_utime.tv_sec + children.ru_stime.tv_sec
            << " s in " << elapsed / 1s << " s\n";
  gauges.print();
}

int soak(const Settings& settings) {
  void* const shared =
      ::mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  EXPECT(shared != MAP_FAILED);
  board = new (shared) Board{};
  board->seed = settings.seed;
  board->sabotage = settings.sabotage;
  tape();  // made once, for all the actors
  std::cout << "soak: seed " << settings.seed << ", " << settings.seconds << " s\n" << std::flush;

  Gauges gauges;
  const Stopwatch watch;
  std::optional<Supervisor> supervisor;
  try {
    supervisor.emplace(settings, gauges).run();
  } catch (const std::exception& error) {
    // A process that has crashed may be the cause of what its peer reported first.
    if (board->failed) std::cout << "the supervisor saw: " << error.what() << '\n';
    // Before the actors are killed, which they would report.
    board->fail(error.what());
  }
  const bool failed = board->failed;
  supervisor.reset();
  print_summary(gauges, watch.elapsed());
  std::cout << (failed ? "FAILED" : "passed") << " with seed " << settings.seed;
  if (failed) std::cout << ": " << board->cause.data();
  std::cout << '\n';
  return failed ? 1 : 0;
}

}  // namespace
}  // namespace test::soak

int main(int argc, char** argv) try {
  const std::span words{argv + 1, static_cast<std::size_t>(argc - 1)};
  if (const auto settings = test::soak::parse(words)) return test::soak::soak(*settings);
  const bool asked = std::string_view{words[0]} == "--help";
  (asked ? std::cout : std::cerr) << test::soak::usage;
  return asked ? 0 : 2;
} catch (const std::exception& error) {
  std::cerr << "soak: " << error.what() << '\n';
  return 1;
}
