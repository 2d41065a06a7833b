// The calls that cross threads, all in one process, for ThreadSanitizer to watch.
#include <future>

#include <headrace/feed/worker/job_queue.hpp>

#include "feed/fixture.hpp"

namespace test {
namespace {

std::future<void> in_thread(std::function<void()> body) {
  return std::async(std::launch::async, std::move(body));
}

TEST_CASE("several trainers share a worker's threads") {
  FOR_EACH_SETTING;
  const Crew crew{setting, serving(120, 16 * lendable),
                  [](feed::BatchId id, feed::BatchWriter& out) {
                    write_numbered(id, out, id.index % 2 == 0 ? small : lendable);
                  },
                  3};
  std::array<Indices, 3> seen;
  std::vector<std::future<void>> trainers;
  trainers.reserve(3);
  for (std::uint32_t rank = 0; rank < 3; ++rank) {
    trainers.push_back(in_thread([&, rank] {
      feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.rank = rank, .world_size = 3});
      seen.at(rank) = drain(loader.epoch(0));
    }));
  }
  for (std::uint32_t rank = 0; rank < 3; ++rank) {
    trainers[rank].get();
    CHECK(seen.at(rank) == range(rank, 120, 3));
  }
}

TEST_CASE("batches are dropped on other threads, while the trainer waits for room or the loader goes") {
  FOR_EACH_SETTING;
  const Crew crew{setting, serving(60), numbered(lendable)};
  feed::AnyLoader loader =
      make_loader(setting, {crew.address()}, {.pool_bytes = 3 * lendable, .hold_timeout = patience()});
  feed::Epoch epoch = loader.epoch(0);
  std::vector<std::future<bool>> readers;
  while (readers.size() < 40) {
    readers.push_back(std::async(std::launch::async, [batch = take(epoch)]() mutable {
      std::this_thread::sleep_for(1ms);
      return intact(std::exchange(batch, {}));
    }));
  }
  destroy(loader);
  for (std::future<bool>& reader : readers) CHECK(reader.get());
}

TEST_CASE("another thread reads stats and changes workers while the trainer runs") {
  FOR_EACH_SETTING;
  const Crew steady{setting, serving(50), numbered(lendable)};
  const Crew fickle{setting, serving(50), numbered(lendable), 2};
  feed::AnyLoader loader = make_loader(setting, {steady.address()});
  std::future<void> scaler = in_thread([&] {
    for (int round = 0; round < 5; ++round) {
      loader.add_worker(fickle.address());
      await_threads(loader, 3);
      EXPECT(!feed::to_prometheus(loader.stats()).empty());
      EXPECT(loader.remove_worker(fickle.address()));
      await_threads(loader, 1);
    }
  });
  std::uint64_t number = 0;
  do {
    CHECK(drain(loader.epoch(number++)) == range(0, 50));
  } while (scaler.wait_for(0s) != std::future_status::ready);
  scaler.get();
}

TEST_CASE("requested batches are written, kept, discarded and dropped on other threads, through a drain") {
  FOR_EACH_SETTING;
  const feed::WorkerOptions options = taking_arguments(lending_writable(1));
  const Make make = [](feed::BatchId id, feed::BatchWriter& out) {
    EXPECT(matches(out.arguments(), id.index));
    out.reserve(lendable);
    write_numbered(id, out, lendable);
  };
  const Crew steady{setting, options, make, 2};
  Crew leaving{setting, options, make};
  feed::AnyLoader loader = make_loader(setting, {steady.address(), leaving.address()}, {.keep = true});
  feed::Epoch epoch = loader.open_epoch(0);
  Brake brake;
  std::vector<std::future<void>> others;
  std::uint64_t requested = 0;
  for (std::uint64_t index = 0; index < 120; ++index) {
    for (; epoch.requests_wanted() != 0; ++requested) epoch.request(pattern(32, requested));
    if (index == 40) others.push_back(in_thread([&] { leaving.worker.drain(); }));
    others.push_back(std::async(std::launch::async, [&, index, taken = take(epoch)]() mutable {
      const feed::Batch batch = std::move(taken);
      // These are kept for so long that their loans are given up.
      if (index % 10 == 0) brake.hold();
      EXPECT(batch.id().index == index && intact(batch));
      if (index % 3 == 0) batch.discard("data");
      fill(batch["label"].writable().bytes(), 1);
    }));
  }
  brake.release();
  destroy(loader);
  for (std::future<void>& other : others) other.get();
}

TEST_CASE("destroying a worker waits for the batches that are being made") {
  std::optional<feed::AnyWorker> worker{std::in_place, on_tcp().node(), "127.0.0.1:0", serving(10)};
  const std::string address = worker->address();
  Brake brake;
  std::atomic<int> finished{0};
  const auto run = [&, &runner = *worker] {
    EXPECT(!runner.run([&](feed::BatchId id, feed::BatchWriter& out) {
      brake.hold();
      write_numbered(id, out, large);
      ++finished;
    }));
  };
  std::array makers{in_thread(run), in_thread(run)};
  feed::AnyLoader loader = make_loader(on_tcp(), {address});
  const feed::Epoch epoch = loader.epoch(0);
  sleep_until([&] { return brake.held() == 2; });
  std::future<void> watcher = in_thread([&] {
    sleep_until([&] { return stats_of(loader, address).losses == 1; });
    brake.release();
  });
  worker.reset();
  CHECK(finished == 2);
  watcher.get();
  for (std::future<void>& maker : makers) maker.get();
}

TEST_CASE("a maker that ends a shortage wakes the others") {
  hr::AnyNode node = on_tcp().node();
  wire::JobQueue jobs{node, 8 * kib, false};
  for (int job = 0; job < 4; ++job) jobs.add({});
  std::array batches{jobs.next({}), jobs.next({})};
  std::future<void> sleeper = in_thread([&] { EXPECT(jobs.next(Clock::now() + 2 * patience())); });
  sleep_until([&] { return jobs.take_update().shortage != 0; });
  std::this_thread::sleep_for(a_moment());
  batches = {};
  CHECK(jobs.next({}) != nullptr);
  CHECK(sleeper.wait_for(patience()) == std::future_status::ready);
  sleeper.get();
}

}  // namespace
}  // namespace test
