// Three workers, of which one is killed a third of the way through and one is frozen at two thirds. Each
// signals itself in the middle of making a batch, since a fault in an idle worker would stall nobody.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <stdexcept>
#include <thread>

#include "ledger.hpp"
#include "scenarios.hpp"
#include "sides.hpp"

namespace bench::feed {
namespace {

constexpr std::array<int, 2> fault_signals{SIGKILL, SIGSTOP};
// With 10,000 batches, this makes the run outlast the frozen worker's timeout, and any stall that comes then.
constexpr std::chrono::milliseconds make_time{1};

}  // namespace

Findings measure_faults(const Command& command) {
  const std::uint64_t batches = command.batches.value_or(10'000);
  if (batches < 100) throw std::invalid_argument("--scenario faults needs at least 100 batches");
  Ledger ledger{batches, std::size_t{128} << 10};
  const SharedCounters shared{1};
  SharedCounters::Counter& faults = shared[0];

  const auto make = [&](hr::feed::BatchId id, hr::feed::BatchWriter& out) {
    ledger.write(id, out);
    std::uint32_t past = faults;
    if (past < fault_signals.size() && id.index >= batches * (past + 1) / 3 &&
        faults.compare_exchange_strong(past, past + 1))
      kill(getpid(), fault_signals.at(past));
    std::this_thread::sleep_for(make_time);
  };
  const Workers workers{command, 3, {.batches = batches}, make};
  hr::feed::AnyLoader loader = connect_loader(command, workers);

  // By the number of faults so far.
  std::array<Seconds, 3> longest_stall{};
  const auto start = Clock::now();
  auto asked = start;
  for (const hr::feed::Batch& batch : loader.epoch(0)) {
    Seconds& longest = longest_stall.at(faults);
    longest = std::max<Seconds>(longest, Clock::now() - asked);
    ledger.enter(batch);
    asked = Clock::now();
  }
  const Seconds elapsed = Clock::now() - start;
  ledger.require_each_once();
  // A signal shows only once all of a process's threads have run.
  const auto give_up = Clock::now() + patience;
  for (const int signal : fault_signals) {
    while (std::ranges::count(workers.processes, signal, &Process::halted_by) != 1) {
      if (Clock::now() >= give_up)
        throw std::runtime_error("the run did not end with one worker killed and one frozen");
      std::this_thread::sleep_for(std::chrono::milliseconds{5});
    }
  }

  const hr::feed::LoaderStats stats = loader.stats();
  double losses = 0;
  for (const hr::feed::WorkerStats& worker : stats.workers) losses += static_cast<double>(worker.losses);
  return {{},
          {{"batches", "batches, each exactly once", static_cast<double>(stats.batches), 0},
           {"seconds", "seconds", elapsed.count(), 2},
           {"stall_before_s", "longest stall before any fault, s", longest_stall[0].count(), 3},
           {"stall_after_kill_s", "  after one worker was killed", longest_stall[1].count(), 3},
           {"stall_after_freeze_s", "  after another was frozen", longest_stall[2].count(), 3},
           {"workers_given_up", "workers that the loader gave up", losses, 0},
           {"asked_again", "batches asked for again", static_cast<double>(stats.asked_again), 0},
           {"late_copies", "late copies dropped", static_cast<double>(stats.late_copies), 0}}};
}

}  // namespace bench::feed
