// Worker processes serve the files under a directory as shuffled batches, once over each transport. A trainer
// runs two epochs, loses a worker half-way through the first, and checks each sample against the disk.
//
//   feed_files [DIR]
#include <strings.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <iomanip>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <headrace/feed.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

#include "../worker_process.hpp"
#include "batches.hpp"
#include "dataset.hpp"

namespace feed_files {
namespace {

using examples::WorkerProcess;
using Clock = std::chrono::steady_clock;

constexpr std::size_t worker_count = 3;
// Half of the usual memlock limit.
constexpr std::size_t pool_size = std::size_t{4} << 20;

void train(hr::feed::AnyLoader& loader, const Dataset& dataset, const WorkerProcess& victim) {
  const std::uint64_t steps = loader.steps();
  for (std::uint64_t epoch = 0; epoch < 2; ++epoch) {
    const auto start = Clock::now();
    Checker checker{dataset};
    // Each batch lies in pinned memory, which goes back to the loader at the next step.
    for (const hr::feed::Batch& batch : loader.epoch(epoch)) {
      checker.step(batch);
      if (epoch == 0 && batch.id().index == steps / 2) {
        victim.kill();
        std::cout << "  killed a worker at batch " << steps / 2 + 1 << " of " << steps << '\n';
      }
    }
    checker.finish();

    const double seconds = std::chrono::duration<double>{Clock::now() - start}.count();
    const double megabytes = static_cast<double>(checker.bytes()) / 1e6;
    std::cout << "  epoch " << epoch << ": " << megabytes << " MB at " << megabytes / seconds
              << " MB/s, each sample once and equal to the disk's; it began with";
    for (const std::uint64_t id : checker.first_ids()) std::cout << ' ' << id;
    std::cout << '\n';
  }
}

/// Training needs no such wait. It is here so that the report is the same, however late a process runs.
void await_ready_workers(hr::feed::AnyLoader& loader, std::ptrdiff_t count) {
  const auto ready = [&] {
    return std::ranges::count(loader.stats().workers, hr::feed::WorkerState::ready,
                              &hr::feed::WorkerStats::state);
  };
  for (const auto give_up = Clock::now() + std::chrono::seconds{20}; ready() != count;) {
    if (Clock::now() >= give_up)
      throw std::runtime_error(std::to_string(ready()) + " workers are ready, not " + std::to_string(count));
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
}

void print_verdict(const hr::feed::LoaderStats& stats) {
  for (const hr::feed::WorkerStats& worker : stats.workers) {
    std::cout << "  worker " << worker.address << ": " << worker.batches << " batches"
              << (worker.losses != 0 ? ", then lost\n" : "\n");
  }
  std::cout << "  the loader's verdict: the bottleneck is the " << name_of(stats.bottleneck)
            << " (the trainer waited " << 100 * stats.stall_fraction
            << "% of the time; batches asked for again: " << stats.asked_again << ")\n";
}

template <class Node>
void feed(std::string_view transport, const Dataset& dataset) {
  std::deque<WorkerProcess> workers;
  std::vector<std::string> addresses;
  while (workers.size() < worker_count) {
    workers.emplace_back([&](const WorkerProcess::Announce& announce) {
      hr::feed::Worker<Node> worker{"127.0.0.1:0", {.dataset = "files", .batches = batch_count(dataset)}};
      announce(worker.address());
      worker.run([&](hr::feed::BatchId id, hr::feed::BatchWriter& out) { make_batch(dataset, id, out); });
    });
    addresses.push_back(workers.back().address());
  }

  hr::feed::Loader<Node> loader{addresses,
                                {.seed = 7, .memory = hr::Memory::pinned, .pool_bytes = pool_size}};
  std::cout << '\n' << transport << ":\n";
  await_ready_workers(loader, std::ssize(workers));
  train(loader, dataset, workers.front());
  await_ready_workers(loader, std::ssize(workers) - 1);
  print_verdict(loader.stats());
}

Dataset open_dataset(const fs::path& root) {
  stream_files::Listing listing = stream_files::list_files(root);
  Dataset dataset;
  for (const fs::path& path : listing.files) {
    if (const std::error_code error = dataset.add(path)) listing.unreadable.push_back({path, error});
  }
  for (const auto& [path, error] : listing.unreadable)
    std::cerr << "feed_files: left out: " << shown(path) << ": " << error.message() << '\n';
  if (listing.files.empty()) throw std::runtime_error("there are no files under " + shown(root));
  if (dataset.files.empty()) throw std::runtime_error("no file under " + shown(root) + " could be read");
  if (listing.skipped != 0)
    std::cout << "Skipping " << listing.skipped << " special files, broken links or links to directories.\n";
  return dataset;
}

void run(const fs::path& root) {
  const Dataset dataset = open_dataset(root);
  std::cout << "Feeding " << dataset.files.size() << " files under " << shown(root) << " from "
            << worker_count << " worker processes into a trainer's " << (pool_size >> 20)
            << " MiB pinned pool,\nas " << dataset.samples.size() << " shuffled samples of up to "
            << (largest_sample >> 10) << " KiB, " << batch_samples << " to a batch.\n"
            << std::fixed << std::setprecision(1);
  feed<hr::Node<hr::Tcp>>("tcp", dataset);
  feed<hr::Node<hr::Shm>>("shm", dataset);
  std::cout << "\nThe rates are end to end, from a warm page cache: a worker opens and reads each sample,\n"
               "and the trainer does so again to check it. bench/feed times the feed alone.\n";
}

}  // namespace
}  // namespace feed_files

int main(int argc, char** argv) {
  const char* const argument = argc > 1 ? argv[1] : "/usr/include";
  const bool help = ::strcasecmp(argument, "--help") == 0 || ::strcasecmp(argument, "-h") == 0;
  if (help || argc > 2) {
    (help ? std::cout : std::cerr) << "usage: feed_files [DIR]   (the default is /usr/include)\n";
    return help ? EXIT_SUCCESS : EXIT_FAILURE;
  }
  try {
    feed_files::run(argument);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "feed_files: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
