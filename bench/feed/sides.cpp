#include "sides.hpp"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <thread>
#include <utility>

#include "../common/settings.hpp"

namespace bench::feed {
namespace {

hr::AnyNode feed_node(const Command& command) {
  Settings settings;
  settings.transport = command.transport;
  // What `Worker<Node>` and `Loader<Node>` give their own nodes.
  settings.options.max_spin = std::chrono::microseconds{10};
  return make_node(settings);
}

}  // namespace

Workers::Workers(const Command& command, std::size_t count, const hr::feed::WorkerOptions& options,
                 const Make& make) {
  while (processes.size() < count) {
    processes.emplace_back("worker " + std::to_string(processes.size()), [&](const Process::Say& say) {
      hr::feed::AnyWorker worker{feed_node(command), "127.0.0.1:0", options};
      say(worker.address());
      worker.run(make);
    });
  }
  for (Process& process : processes) addresses.push_back(process.hear());
}

hr::feed::AnyLoader connect_loader(const Command& command, const Workers& workers,
                                   hr::feed::LoaderOptions options) {
  if (command.prefetch != 0) options.prefetch = command.prefetch;
  options.memory = command.memory == "pinned" ? hr::Memory::pinned : hr::Memory::host;
  options.borrow = !command.no_borrow;
  options.no_worker_timeout = patience;
  hr::feed::AnyLoader loader{feed_node(command), workers.addresses, std::move(options)};

  const auto absent = [](const hr::feed::WorkerStats& worker) {
    return worker.state != hr::feed::WorkerState::ready;
  };
  static_cast<void>(loader.steps());
  for (const auto give_up = Clock::now() + patience;;) {
    const hr::feed::LoaderStats stats = loader.stats();
    const auto late = std::ranges::find_if(stats.workers, absent);
    if (late == stats.workers.end()) return loader;
    if (Clock::now() >= give_up)
      throw std::runtime_error("cannot use " + late->address + ": " + late->reason);
    std::this_thread::sleep_for(std::chrono::milliseconds{5});
  }
}

double lent_share(const hr::feed::LoaderStats& stats) {
  double lent = 0;
  double all = 0;
  for (const hr::feed::WorkerStats& worker : stats.workers) {
    lent += static_cast<double>(worker.bytes_lent);
    all += static_cast<double>(worker.bytes);
  }
  return lent / all;
}

}  // namespace bench::feed
