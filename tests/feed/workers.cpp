// Finding workers, choosing among them, and sharing them.
#include <sched.h>
#include <sys/mount.h>

#include <filesystem>
#include <fstream>

#include <headrace/feed/worker/job_queue.hpp>

#include "feed/fixture.hpp"
#include "support/namespaces.hpp"
#include "support/socket.hpp"

namespace test {
namespace {

TEST_CASE("a faster worker gets more") {
  const Crew fast{on_tcp(), serving(300)};
  const Crew slow{on_tcp(), serving(300), [](feed::BatchId id, feed::BatchWriter& out) {
                    std::this_thread::sleep_for(40ms);
                    write_numbered(id, out);
                  }};
  feed::AnyLoader loader =
      make_loader(on_tcp(), {slow.address(), fast.address()},
                  {.order = GENERATE(feed::Order::repeatable, feed::Order::first_ready)});
  await_threads(loader, 2);
  CHECK(sorted(drain(loader.epoch(0))) == range(0, 300));
  CHECK(stats_of(loader, fast.address()).batches > 3 * stats_of(loader, slow.address()).batches);
}

TEST_CASE("all of a worker's threads make batches at once, however many") {
  FOR_EACH_SETTING;
  Brake brake;
  const Crew crew{setting, serving(60),
                  [&](feed::BatchId id, feed::BatchWriter& out) {
                    brake.hold();
                    write_numbered(id, out);
                  },
                  40};
  feed::AnyLoader loader = make_loader(setting, {crew.address()});
  await_threads(loader, 40);
  feed::Epoch epoch = loader.epoch(0);
  sleep_until([&] { return brake.held() == 40; });
  brake.release();
  CHECK(drain(epoch) == range(0, 60));
}

TEST_CASE("trainers take turns, however much each asks for") {
  hr::AnyNode node = on_tcp().node();
  wire::JobQueue jobs{node, mib, false};
  for (const std::uint64_t trainer : Indices{1, 1, 1, 1, 2, 2, 3}) jobs.add({.trainer = trainer, .id = {}});
  Indices served;
  while (const auto batch = jobs.next({})) served.push_back(batch->job.trainer);
  CHECK(served == Indices{1, 2, 3, 1, 2, 1, 1});
}

TEST_CASE("a greedy trainer's queue does not hold up the others") {
  std::atomic<int> for_greedy{0};
  const Crew crew{on_tcp(), serving(2000),
                  [&](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.seed == 0 && ++for_greedy > 1) std::this_thread::sleep_for(10ms);
                    write_numbered(id, out);
                  },
                  2};
  feed::AnyLoader greedy = make_loader(on_tcp(), {crew.address()}, {.prefetch = 2000});
  CHECK(drain(greedy.epoch(0), 3) == range(0, 3));
  feed::AnyLoader second = make_loader(on_tcp(), {crew.address()}, {.seed = 1});
  feed::AnyLoader third = make_loader(on_tcp(), {crew.address()}, {.seed = 2});
  CHECK(drain(second.epoch(0), 10) == range(0, 10));
  CHECK(drain(third.epoch(0), 10) == range(0, 10));
  CHECK(for_greedy < 2000);
}

TEST_CASE("a worker may start late, and restart", "[transport]") {
  FOR_EACH_SETTING;
  std::optional<Socket> reserved = Socket::bound(host_of(setting.backend.listen));
  const std::string address = reserved->address();
  feed::AnyLoader loader = make_loader(setting, {address});
  feed::Epoch epoch = loader.epoch(0);
  CHECK(!epoch.wait(a_moment()));
  reserved.reset();
  for (const std::uint64_t start : Indices{0, 10, 20}) {
    const Crew crew{setting, serving(30), numbered(lendable), 1, address};
    CHECK(drain(epoch, 10) == range(start, start + 10));
  }
  sleep_until([&] { return stats_of(loader, address).losses == 3; });
}

TEST_CASE("workers are added and removed in the middle of an epoch") {
  FOR_EACH_SETTING;
  const Crew first{setting, serving(60), numbered(lendable)};
  const Crew second{setting, serving(60), numbered(lendable)};
  feed::AnyLoader loader = make_loader(setting, {first.address(), first.address()});
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch, 20) == range(0, 20));
  CHECK(!loader.remove_worker(second.address()));
  loader.add_worker(" " + second.address() + "\n");
  CHECK(loader.remove_worker(first.address()));
  CHECK(drain(epoch, 20) == range(20, 40));
  CHECK(loader.stats().workers.size() == 1);
  CHECK(stats_of(loader, second.address()).batches >= 16);
  CHECK(loader.remove_worker(second.address()));
  loader.add_worker(first.address());
  CHECK(drain(epoch) == range(40, 60));
}

TEST_CASE("one worker counts once, by however many addresses") {
  const Crew crew{on_tcp(), serving(10), numbered(large), 1, "127.0.0.1:0,127.0.0.2:0"};
  const std::string rails = crew.address();
  const std::size_t comma = rails.find(',');
  feed::AnyLoader bundled = make_loader(on_tcp(), {rails});
  CHECK(drain(bundled.epoch(0)) == range(0, 10));
  CHECK(bundled.stats().workers.at(0).transport == "tcp+tcp");

  feed::AnyLoader twice = make_loader(on_tcp(), {rails.substr(0, comma), rails.substr(comma + 1)});
  CHECK(drain(twice.epoch(0)) == range(0, 10));
  sleep_until([&] {
    return std::ranges::count(twice.stats().workers, feed::WorkerState::refused, &feed::WorkerStats::state) ==
           1;
  });
}

// Hides the machine's resolver, so that every name comes from the test's own /etc/hosts.
void enter_own_names() {
  enter_namespaces(CLONE_NEWNET | CLONE_NEWNS);
  ip({"link", "set", "lo", "up"});
  for (const char* folder : {"/etc", "/run"}) {
    if (std::filesystem::exists(folder) && ::mount("tmpfs", folder, "tmpfs", 0, nullptr) != 0)
      throw Unsupported{"mounts are not allowed here"};
  }
  std::ofstream{"/etc/nsswitch.conf"} << "hosts: files\n";
  std::ofstream{"/etc/host.conf"} << "multi on\n";
  std::ofstream{"/etc/hosts"} << "127.0.0.1 localhost\n";
}

TEST_CASE("a name with several addresses is several workers, and may appear late") {
  check_in_child([] {
    enter_own_names();
    const Crew first{on_tcp(), serving(40), numbered(), 1, "127.0.0.2:7000"};
    const Crew second{on_tcp(), serving(40), numbered(), 1, "127.0.0.3:7000"};
    feed::AnyLoader loader =
        make_loader(on_tcp(), {"workers.test:7000"}, {.no_worker_timeout = 50ms, .second_tries = false});
    feed::Epoch epoch = loader.epoch(0);
    const Thrown error = next_error(epoch);
    EXPECT_CODE(error.code, hr::Errc::no_worker);
    EXPECT(contains(error.text, "workers.test"));

    std::ofstream{"/etc/hosts"} << "127.0.0.2 workers.test\n127.0.0.3 workers.test\n127.0.0.4 workers.test\n";
    await_threads(loader, 2);
    EXPECT(drain(epoch) == range(0, 40));
    EXPECT(loader.stats().workers.size() == 3);
    EXPECT(stats_of(loader, first.address()).batches > 0 && stats_of(loader, second.address()).batches > 0);
    EXPECT(loader.remove_worker("workers.test:7000"));
    sleep_until([&] { return loader.stats().workers.empty(); });
  });
}

TEST_CASE("with no worker, the error comes at the deadline and says why") {
  const Socket closed = Socket::bound("127.0.0.1");
  const feed::AnyWorker idle{on_tcp().node(), "127.0.0.1:0", serving(5)};
  const auto [workers, why] =
      GENERATE(std::pair{0, "has none"}, std::pair{1, "refused"}, std::pair{2, "none of its threads"});
  feed::AnyLoader loader = make_loader(on_tcp(), {}, {.no_worker_timeout = 100ms});
  if (workers != 0) {
    const std::string address = workers == 1 ? closed.address() : idle.address();
    loader.add_worker(address);
    sleep_until([&] {
      const feed::WorkerStats worker = stats_of(loader, address);
      return worker.state == feed::WorkerState::ready || contains(worker.reason, "refused");
    });
  }
  feed::Epoch epoch = loader.epoch(0);
  const Stopwatch watch;
  const Thrown error = next_error(epoch);
  CHECK(watch.elapsed() >= 100ms);
  CHECK(error.code == hr::Errc::no_worker);
  CHECK(contains(error.text, why));
  if (workers == 2) return;
  CHECK(!loader.try_steps(0s));
  CHECK(error_of([&] { repeat_until([&] { return loader.try_steps(10ms).has_value(); }); }).code ==
        hr::Errc::no_worker);
}

TEST_CASE("after the last worker has gone, the epoch goes on with a new one") {
  std::optional<Crew> crew{std::in_place, on_tcp(), serving(20)};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew->address()}, {.no_worker_timeout = 50ms});
  await_threads(loader, 1);
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch, 5) == range(0, 5));
  sleep_until([&] { return loader.stats().queue_depth == 4; });
  crew.reset();
  CHECK(drain(epoch, 4) == range(5, 9));
  for (int round = 0; round < 2; ++round) {
    const Stopwatch watch;
    CHECK(next_error(epoch).code == hr::Errc::no_worker);
    CHECK(watch.elapsed() >= 50ms);
  }
  loader.add_worker(crew.emplace(on_tcp(), serving(20)).address());
  await_threads(loader, 1);
  CHECK(drain(epoch) == range(9, 20));
}

TEST_CASE("a worker that disagrees about the dataset is refused") {
  const feed::WorkerOptions other =
      GENERATE(serving(21), feed::WorkerOptions{.dataset = "letters", .batches = 20});
  const Crew odd{on_tcp(), other};
  const Crew first{on_tcp(), serving(20)};
  const Crew second{on_tcp(), serving(20)};
  feed::AnyLoader loader = make_loader(on_tcp(), {odd.address(), first.address(), second.address()});
  CHECK(drain(loader.epoch(0)) == range(0, 20));
  sleep_until([&] { return stats_of(loader, odd.address()).state == feed::WorkerState::refused; });
  const feed::WorkerStats refused = stats_of(loader, odd.address());
  CHECK(refused.batches == 0);
  CHECK(contains(refused.reason, other.dataset + "\" of " + std::to_string(other.batches)));

  CHECK(loader.remove_worker(first.address()));
  CHECK(loader.remove_worker(second.address()));
  feed::Epoch epoch = loader.epoch(2);
  CHECK(next_error(epoch).code == hr::Errc::dataset_mismatch);
}

TEST_CASE("a loader that names its dataset takes no other") {
  const Crew numbers{on_tcp(), serving(20)};
  const Crew letters{on_tcp(), {.dataset = "letters", .batches = 5}};
  feed::AnyLoader loader = make_loader(on_tcp(), {numbers.address()}, {.dataset = "letters"});
  feed::Epoch epoch = loader.epoch(0);
  const Thrown error = next_error(epoch);
  CHECK(error.code == hr::Errc::dataset_mismatch);
  CHECK(contains(error.text, R"("numbers" of 20 batches, not "letters")"));
  loader.add_worker(letters.address());
  CHECK(loader.steps() == 5);
  CHECK(drain(epoch) == range(0, 5));
}

}  // namespace
}  // namespace test
