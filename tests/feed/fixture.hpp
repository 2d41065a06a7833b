// Workers and loaders for the feed's tests, and batches whose every byte follows from their id.
#pragma once

#include <atomic>
#include <functional>
#include <headrace/feed.hpp>
#include <numeric>
#include <thread>

#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/link.hpp"
#include "support/nodes.hpp"

namespace test {

namespace feed = hr::feed;
namespace wire = hr::detail::feed;

// The nodes at both ends, and the memory that batches land in.
struct Setting {
  [[nodiscard]] hr::AnyNode node() const {
    return backend.factory(wire::for_progress_thread(backend.options));
  }
  [[nodiscard]] bool lends() const { return transport == "shm" && memory == hr::Memory::host; }

  std::string transport;
  Backend backend;
  hr::Memory memory = hr::Memory::host;
};

inline Setting on_tcp() { return {"tcp", Backend::of<TcpNode>()}; }
inline Setting on_shm() { return {"shm", Backend::of<ShmTcpNode>()}; }

// The cases tagged [transport] know their nodes and their memory only through these two functions.
inline std::vector<Setting> settings() { return {on_tcp(), on_shm()}; }
inline Bytes contents(hr::ConstSlice slice) { return {slice.bytes().begin(), slice.bytes().end()}; }

#define FOR_EACH_SETTING                                    \
  const Setting setting = GENERATE(from_range(settings())); \
  INFO("on " << setting.transport)

using Make = std::function<void(feed::BatchId, feed::BatchWriter&)>;
using Indices = std::vector<std::uint64_t>;

// Enough to be lent.
inline constexpr std::size_t lendable = 128 * kib;

inline std::uint64_t seed_of(feed::BatchId id) { return (id.seed * 1009 + id.epoch) * 1'000'003 + id.index; }

// The batch takes `size` bytes in all, if that is a multiple of 64.
inline void write_numbered(feed::BatchId id, feed::BatchWriter& out, std::size_t size = small) {
  fill(out.add("label", feed::DType::uint64, {8}), seed_of(id) + size);
  fill(out.add("data", feed::DType::uint8, {size - 64}), seed_of(id));
}

inline Make numbered(std::size_t size = small) {
  return [size](feed::BatchId id, feed::BatchWriter& out) { write_numbered(id, out, size); };
}

// The loader's guesses at the next epoch fail, and so leave no mark on its stats or its memory.
inline Make one_epoch_of(Make make) {
  return [make = std::move(make)](feed::BatchId id, feed::BatchWriter& out) {
    if (id.epoch != 0) throw std::runtime_error{"there is only one epoch"};
    make(id, out);
  };
}

inline bool intact(const feed::Batch& batch) {
  const Bytes data = contents(batch["data"].slice());
  return matches(data, seed_of(batch.id())) &&
         contents(batch["label"].slice()) == pattern(64, seed_of(batch.id()) + data.size() + 64);
}

inline feed::WorkerOptions serving(std::uint64_t batches, std::size_t pool_bytes = 64 * mib) {
  return {.dataset = "numbers", .batches = batches, .pool_bytes = pool_bytes};
}

inline feed::WorkerOptions taking_arguments(feed::WorkerOptions options = serving(1)) {
  options.takes_arguments = true;
  return options;
}

inline feed::WorkerOptions lending_writable(std::uint64_t batches) {
  feed::WorkerOptions options = serving(batches, std::size_t{1} << 50);
  options.lend_writable = true;
  return options;
}

inline void sleep_until(const std::function<bool()>& done) {
  repeat_until([&] {
    if (done()) return true;
    std::this_thread::sleep_for(1ms);
    return false;
  });
}

// A worker and the threads that run it.
class Crew {
 public:
  Crew(const Setting& setting, const feed::WorkerOptions& options, Make make = numbered(),
       std::size_t threads = 1, const std::string& address = "")
      : worker{setting.node(), address.empty() ? setting.backend.listen : address, options},
        make_{std::move(make)} {
    while (threads_.size() < threads) threads_.emplace_back([this] { worker.run(make_); });
  }
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew() {
    worker.stop();
    for (std::thread& thread : threads_) thread.join();
  }

  [[nodiscard]] std::string address() const { return worker.address(); }

  feed::AnyWorker worker;

 private:
  Make make_;
  std::vector<std::thread> threads_;
};

// A worker in a process of its own. Start it before any thread.
struct FarCrew {
  FarCrew(const Setting& setting, const feed::WorkerOptions& options, const Make& make = numbered())
      : process{[&](const Line& parent) {
          const Crew crew{setting, options, make};
          parent.say(crew.address());
          for (;;) ::pause();
        }},
        address{process.line().hear()} {}

  Child process;
  std::string address;
};

// Holds a worker's callback until it is released.
class Brake {
 public:
  void hold() {
    ++held_;
    sleep_until([&] { return released_.load(); });
  }
  void release() { released_ = true; }
  [[nodiscard]] int held() const { return held_; }

 private:
  std::atomic<int> held_{0};
  std::atomic<bool> released_{false};
};

// A worker is given up for silence only where the test asks for that, since the machine may be busy.
inline feed::AnyLoader make_loader(const Setting& setting, const std::vector<std::string>& workers,
                                   feed::LoaderOptions options = {}) {
  if (options.memory == hr::Memory::host) options.memory = setting.memory;
  if (options.worker_timeout == feed::LoaderOptions{}.worker_timeout) options.worker_timeout = 2 * patience();
  return {setting.node(), workers, std::move(options)};
}

inline feed::WorkerStats stats_of(const feed::AnyLoader& loader, const std::string& address) {
  for (const feed::WorkerStats& worker : loader.stats().workers) {
    if (worker.address == address) return worker;
  }
  return {};
}

// Waits until the loader can ask this many threads, of all its workers together.
inline void await_threads(const feed::AnyLoader& loader, std::size_t count) {
  sleep_until([&] {
    std::size_t threads = 0;
    for (const feed::WorkerStats& worker : loader.stats().workers)
      threads += worker.state == feed::WorkerState::ready ? worker.threads : 0;
    return threads == count;
  });
}

inline std::optional<feed::Batch> next_of(feed::Epoch& epoch) {
  EXPECT(epoch.wait(patience()));
  return epoch.next();
}

inline feed::Batch take(feed::Epoch& epoch) { return next_of(epoch).value(); }

// Consumes numbered batches and checks every byte, up to the epoch's end or `most`.
inline Indices drain(feed::Epoch& epoch, std::size_t most = SIZE_MAX) {
  Indices indices;
  while (indices.size() < most) {
    const std::optional<feed::Batch> batch = next_of(epoch);
    if (!batch) break;
    EXPECT(intact(*batch));
    indices.push_back(batch->id().index);
  }
  return indices;
}

inline Indices drain(feed::Epoch&& epoch, std::size_t most = SIZE_MAX) { return drain(epoch, most); }

inline Indices range(std::uint64_t first, std::uint64_t end, std::uint64_t step = 1) {
  Indices indices;
  for (; first < end; first += step) indices.push_back(first);
  return indices;
}

inline Indices joined(Indices first, const Indices& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline Indices sorted(Indices indices) {
  std::ranges::sort(indices);
  return indices;
}

// The one batch of a worker that has gone since, as has the loader.
inline feed::Batch carry(const Setting& setting, const std::function<void(feed::BatchWriter&)>& write,
                         feed::LoaderOptions options = {}) {
  const Crew crew{setting, serving(1),
                  one_epoch_of([&](feed::BatchId, feed::BatchWriter& out) { write(out); })};
  feed::AnyLoader loader = make_loader(setting, {crew.address()}, std::move(options));
  feed::Epoch epoch = loader.epoch(0);
  return take(epoch);
}

// What a call threw. One type for all calls compiles faster.
inline Thrown error_of(const std::function<void()>& call) { return thrown_by(std::cref(call)); }

inline Thrown next_error(feed::Epoch& epoch) {
  return error_of([&] { next_of(epoch); });
}

}  // namespace test
