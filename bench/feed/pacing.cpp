// How well the prefetch hides slow batches and the start of an epoch. Workers sleep in place of working, so
// the figures do not depend on the number of cores.
#include <algorithm>
#include <stdexcept>
#include <thread>
#include <vector>

#include "ledger.hpp"
#include "scenarios.hpp"
#include "sides.hpp"

namespace bench::feed {
namespace {

using std::chrono::milliseconds;

// One batch in 50 takes 20 times as long, on any worker.
milliseconds tailed_time(std::uint64_t index) { return milliseconds{index % 50 == 10 ? 400 : 20}; }

double median_ms(std::vector<Seconds> times) {
  std::ranges::sort(times);
  return 1000 * times.at(times.size() / 2).count();
}

}  // namespace

Findings measure_tail(const Command& command) {
  constexpr std::size_t count = 8;
  const std::uint64_t batches = command.batches.value_or(800);
  if (batches > 1'000'000) throw std::invalid_argument("--scenario tail takes at most 1000000 batches");
  Ledger ledger{batches, 4096};
  const SharedCounters work_ms{1};
  const auto make = [&](hr::feed::BatchId id, hr::feed::BatchWriter& out) {
    if (id.epoch == 0) work_ms[0] += static_cast<std::uint32_t>(tailed_time(id.index).count());
    std::this_thread::sleep_for(tailed_time(id.index));
    ledger.write(id, out);
  };
  const Workers workers{command, count, {.batches = batches}, make};
  hr::feed::AnyLoader loader = connect_loader(command, workers);

  const auto start = Clock::now();
  for (const hr::feed::Batch& batch : loader.epoch(0)) ledger.enter(batch);
  const Seconds elapsed = Clock::now() - start;
  ledger.require_each_once();

  Seconds needed{};
  for (std::uint64_t index = 0; index < batches; ++index) needed += tailed_time(index);
  const Seconds worked = milliseconds{work_ms[0].load()};
  return {{},
          {{"batches", "batches, each exactly once", static_cast<double>(batches), 0},
           {"seconds", "seconds", elapsed.count(), 2},
           {"time_ratio", "  over the ideal", elapsed / (needed / count), 3},
           {"extra_work", "extra work on this epoch's batches, as a share", worked / needed - 1, 3},
           {"prefetch", "prefetch at the end", static_cast<double>(loader.stats().prefetch), 0}}};
}

Findings measure_epochs(const Command& command) {
  constexpr std::uint64_t epochs = 10;
  const std::uint64_t batches = command.batches.value_or(20);
  if (batches < 2) throw std::invalid_argument("--scenario epochs needs at least 2 batches");
  const auto make = [&](hr::feed::BatchId id, hr::feed::BatchWriter& out) {
    std::this_thread::sleep_for(milliseconds{50});
    std::ranges::fill(out.add<std::uint64_t>("words", {1 << 17}), id.epoch * batches + id.index);
  };
  // They have twice the speed that the trainer needs.
  const Workers workers{command, 4, {.batches = batches}, make};
  hr::feed::AnyLoader loader = connect_loader(command, workers);

  std::vector<Seconds> firsts;
  std::vector<Seconds> others;
  std::uint64_t taken = 0;
  for (std::uint64_t epoch = 0; epoch < epochs; ++epoch) {
    auto asked = Clock::now();
    for (const hr::feed::Batch& batch : loader.epoch(epoch)) {
      if (epoch != 0) (batch.id().index == 0 ? firsts : others).emplace_back(Clock::now() - asked);
      if (batch["words"].as<std::uint64_t>().back() != taken)
        throw std::runtime_error("batch " + std::to_string(taken) +
                                 " of the run is not the one that was due");
      ++taken;
      std::this_thread::sleep_for(milliseconds{25});
      asked = Clock::now();
    }
  }
  if (taken != epochs * batches) throw std::runtime_error("the run ended early");
  return {{},
          {{"batches", "batches, each exactly once", static_cast<double>(taken), 0},
           {"first_wait_ms", "median wait for an epoch's first batch, ms", median_ms(firsts), 3},
           {"other_wait_ms", "  for any other", median_ms(others), 3}}};
}

}  // namespace bench::feed
