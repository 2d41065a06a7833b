// Many processes at one end. More is asked for than the lone end's memory holds, so only its cap holds it in.
#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <thread>

#include "ledger.hpp"
#include "meters.hpp"
#include "scenarios.hpp"
#include "sides.hpp"

namespace bench::feed {
namespace {

constexpr std::size_t fan_batch_bytes = std::size_t{1} << 20;
// The memory of each of the many, and of the lone end, in batches.
constexpr std::size_t small_cap = 4;
constexpr std::size_t large_cap = 32;

std::uint64_t fan_batches(const Command& command) {
  return command.batches.value_or(std::uint64_t{32} * command.processes);
}

Workers start_fan_workers(const Command& command, std::size_t count, std::size_t cap, const Ledger& ledger) {
  return {command,
          count,
          {.batches = fan_batches(command), .pool_bytes = cap * fan_batch_bytes},
          [&](hr::feed::BatchId id, hr::feed::BatchWriter& out) { ledger.write(id, out); }};
}

Resident most_resident(const std::deque<Process>& processes) {
  Resident most;
  for (const Process& process : processes) {
    const Resident one = resident(process.pid());
    most = {std::max(most.peak_mib, one.peak_mib), std::max(most.mapped_mib, one.mapped_mib)};
  }
  return most;
}

/// Of the process that took the most, where an end has many.
struct MemoryUse {
  std::size_t cap;
  Resident connected;
  Resident finished{};

  void add_to(Findings& findings, const std::string& end) const {
    const auto configured = static_cast<double>(cap * fan_batch_bytes >> 20);
    findings.figures.insert(
        findings.figures.end(),
        {{end + "_configured_mib", end + "'s MiB for batches, configured", configured, 1},
         {end + "_connected_mib", "  resident before the first batch", connected.peak_mib, 1},
         {end + "_peak_mib", "  resident at the peak", finished.peak_mib, 1},
         {end + "_mapped_mib", "  of other processes, mapped to read", finished.mapped_mib, 1}});
  }
};

Findings fan_findings(const Command& command, Seconds elapsed, const MemoryUse& worker,
                      const MemoryUse& trainer) {
  Findings findings{{},
                    {{"processes", "processes at the wide end", static_cast<double>(command.processes), 0},
                     {"batches", "batches, each exactly once", static_cast<double>(fan_batches(command)), 0},
                     {"seconds", "seconds", elapsed.count(), 2}}};
  worker.add_to(findings, "worker");
  trainer.add_to(findings, "trainer");
  return findings;
}

}  // namespace

Findings measure_fan_in(const Command& command) {
  Ledger ledger{fan_batches(command), fan_batch_bytes};
  const Workers workers = start_fan_workers(command, command.processes, small_cap, ledger);
  hr::feed::AnyLoader loader = connect_loader(
      command, workers,
      {.prefetch = std::size_t{2} * command.processes, .pool_bytes = large_cap * fan_batch_bytes});
  MemoryUse worker{small_cap, most_resident(workers.processes)};
  MemoryUse trainer{large_cap, resident(getpid())};

  const auto start = Clock::now();
  for (const hr::feed::Batch& batch : loader.epoch(0)) ledger.enter(batch);
  const Seconds elapsed = Clock::now() - start;
  ledger.require_each_once();
  worker.finished = most_resident(workers.processes);
  trainer.finished = resident(getpid());

  const hr::feed::LoaderStats stats = loader.stats();
  const auto idle = std::ranges::count(stats.workers, 0U, &hr::feed::WorkerStats::batches);
  Findings findings = fan_findings(command, elapsed, worker, trainer);
  findings.figures.push_back(
      {"idle_workers", "workers that delivered nothing", static_cast<double>(idle), 0});
  findings.figures.push_back({"lent_share", "share lent in place", lent_share(stats), 2});
  return findings;
}

Findings measure_fan_out(const Command& command) {
  if (fan_batches(command) % command.processes != 0)
    throw std::invalid_argument("--scenario fan-out needs --batches to be a multiple of --processes");
  Ledger ledger{fan_batches(command), fan_batch_bytes};
  const SharedCounters started{1};
  const Workers workers = start_fan_workers(command, 1, large_cap, ledger);

  std::deque<Process> trainers;
  for (std::uint32_t rank = 0; rank < command.processes; ++rank) {
    trainers.emplace_back("trainer " + std::to_string(rank), [&](const Process::Say& say) {
      hr::feed::AnyLoader loader = connect_loader(
          command, workers,
          {.rank = rank, .world_size = command.processes, .pool_bytes = small_cap * fan_batch_bytes});
      say("connected");
      // Otherwise the first could finish before the last had begun.
      while (started[0] == 0) std::this_thread::sleep_for(std::chrono::milliseconds{10});
      for (const hr::feed::Batch& batch : loader.epoch(0)) ledger.enter(batch);
      say("finished");
      pause();  // its peak can be read only while it lives
    });
  }
  for (Process& process : trainers) process.hear();
  MemoryUse worker{large_cap, most_resident(workers.processes)};
  MemoryUse trainer{small_cap, most_resident(trainers)};

  const auto start = Clock::now();
  started[0] = 1;
  for (Process& process : trainers) process.hear();
  const Seconds elapsed = Clock::now() - start;
  ledger.require_each_once();
  worker.finished = most_resident(workers.processes);
  trainer.finished = most_resident(trainers);
  return fan_findings(command, elapsed, worker, trainer);
}

}  // namespace bench::feed
