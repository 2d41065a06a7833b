// Exceptions in worker code, and options that make no sense.
#include "feed/fixture.hpp"

namespace test {
namespace {

// Batch 3 fails as often as `failures` says.
Make failing(std::atomic<int>& failures) {
  return [&](feed::BatchId id, feed::BatchWriter& out) {
    write_numbered(id, out);
    if (id.index == 3 && failures-- > 0) throw std::runtime_error{"cannot decode café.jpg\n  at line 2"};
  };
}

TEST_CASE("an exception reaches the trainer in its batch's place, with its message and id", "[transport]") {
  FOR_EACH_SETTING;
  std::atomic<int> failures{1};
  const Crew crew{setting, serving(10), failing(failures)};
  feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.seed = 7});
  feed::Epoch epoch = loader.epoch(2);
  CHECK(drain(epoch, 3) == range(0, 3));
  const std::string state = loader.state();
  try {
    take(epoch);
    FAIL("nothing was thrown");
  } catch (const feed::BatchError& error) {
    CHECK(error.code() == hr::Errc::batch_failed);
    CHECK(error.id() == feed::BatchId{7, 2, 3});
    CHECK(contains(error.what(), "batch 3 of epoch 2"));
    CHECK(contains(error.what(), crew.address() + ": cannot decode café.jpg\n  at line 2"));
  }
  CHECK(loader.state() == state);
  CHECK(drain(epoch) == range(3, 10));
}

TEST_CASE("a batch is retried as often as the options say") {
  const int fails = GENERATE(2, 3);
  std::atomic<int> failures{fails};
  const Crew crew{on_tcp(), serving(10), failing(failures)};
  feed::AnyLoader loader =
      make_loader(on_tcp(), {crew.address()}, {.on_error = feed::OnError::retry, .retries = 2});
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch, 3) == range(0, 3));
  if (fails == 3) CHECK(next_error(epoch).code == hr::Errc::batch_failed);
  CHECK(drain(epoch) == range(3, 10));
  CHECK(loader.stats().failures == static_cast<std::uint64_t>(fails));
}

TEST_CASE("a retry goes to another worker") {
  const Crew broken{on_tcp(), serving(50),
                    [](feed::BatchId, feed::BatchWriter&) { throw std::runtime_error{"no disk"}; }};
  const Crew sound{on_tcp(), serving(50)};
  feed::AnyLoader loader =
      make_loader(on_tcp(), {broken.address(), sound.address()},
                  {.on_error = feed::OnError::retry, .retries = 1, .second_tries = false});
  await_threads(loader, 2);
  CHECK(drain(loader.epoch(0)) == range(0, 50));
  CHECK(contains(loader.stats().last_failure, "no disk"));
}

TEST_CASE("failed batches are skipped and counted, the first and last too") {
  const Crew crew{on_tcp(), serving(10), [](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.index % 3 == 0 || id.epoch == 1) throw std::runtime_error{"truncated"};
                    write_numbered(id, out);
                  }};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()},
                                       {.order = GENERATE(feed::Order::repeatable, feed::Order::first_ready),
                                        .on_error = feed::OnError::skip});
  CHECK(sorted(drain(loader.epoch(0))) == Indices{1, 2, 4, 5, 7, 8});
  const feed::LoaderStats stats = loader.stats();
  CHECK(stats.skipped == 4);
  CHECK(stats.batches == 6);
  CHECK(contains(stats.last_failure, "batch 9 of epoch 0"));
  CHECK(contains(stats.last_failure, "truncated"));
  CHECK(drain(loader.epoch(1)).empty());
}

TEST_CASE("whatever is thrown arrives as bounded, printable text") {
  const auto text_of = [](const std::function<void(feed::BatchWriter&)>& write) {
    const Thrown error = error_of([&] { carry(on_tcp(), write); });
    EXPECT_CODE(error.code, hr::Errc::batch_failed);
    return error.text;
  };
  CHECK(contains(text_of([](feed::BatchWriter&) { throw 42; }), "not a std::exception"));
  CHECK(contains(text_of([](feed::BatchWriter&) { throw std::runtime_error{""}; }), "batch 0"));
  CHECK(contains(text_of([](feed::BatchWriter&) { throw std::runtime_error{"\x1b[2J\xff"}; }), "?[2J?"));
  CHECK(text_of([](feed::BatchWriter&) { throw std::runtime_error{std::string(mib, 'x')}; }).size() < 9000);
  CHECK(contains(text_of([](feed::BatchWriter& out) { out.add<int>("x", {-1}); }), "[-1]"));
}

TEST_CASE("senseless options and addresses are refused at once") {
  const auto loader = [](feed::LoaderOptions options, const std::string& address = "") {
    return error_of([&] {
      make_loader(on_tcp(), address.empty() ? std::vector<std::string>{} : std::vector{address},
                  std::move(options));
    });
  };
  CHECK(contains(loader({.rank = 2, .world_size = 2}).text, "rank"));
  CHECK(contains(loader({.world_size = 0}).text, "world_size"));
  CHECK(contains(loader({.prefetch = SIZE_MAX}).text, "prefetch"));
  CHECK(contains(loader({.pool = hr::Pool{hr::Buffer{}}}).text, "pool"));
  CHECK(contains(loader({.pool_bytes = 1, .pool = hr::Pool{on_tcp().node().allocate(mib)}}).text, "both"));
  CHECK(contains(loader({.no_worker_timeout = -1s}).text, "no_worker_timeout"));
  CHECK(contains(loader({.worker_timeout = 0s}).text, "worker_timeout"));
  CHECK(contains(loader({.hold_timeout = -1s}).text, "hold_timeout"));
  CHECK(loader({.memory = hr::Memory::cuda(9999)}).code == hr::Errc::no_gpu);
  for (const char* address : {" ", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:70000", "tcp://127.0.0.1:7000"})
    CHECK(loader({}, address).code == hr::Errc::bad_address);

  const auto worker = [](const feed::WorkerOptions& options, const std::string& address = "127.0.0.1:0") {
    return error_of([&] { const feed::AnyWorker made{on_tcp().node(), address, options}; });
  };
  CHECK(contains(worker(serving(0)).text, "batches"));
  CHECK(contains(worker(serving(1, 0)).text, "pool_bytes"));
  CHECK(contains(worker({.dataset = std::string(1025, 'x'), .batches = 1}).text, "dataset"));
  CHECK(worker(serving(1), "127.0.0.1").code == hr::Errc::bad_address);
  const Crew crew{on_tcp(), serving(1)};
  CHECK(worker(serving(1), crew.address()).code == std::errc::address_in_use);
}

TEST_CASE("the longest timeouts mean for ever") {
  constexpr auto longest = std::chrono::nanoseconds::max();
  const Crew crew{on_tcp(), serving(10, SIZE_MAX)};
  feed::AnyLoader loader = make_loader(
      on_tcp(), {}, {.no_worker_timeout = longest, .worker_timeout = longest, .hold_timeout = longest});
  feed::Epoch epoch = loader.epoch(0);
  CHECK(!epoch.wait(a_moment()));
  loader.add_worker(crew.address());
  CHECK(drain(epoch) == range(0, 10));
}

TEST_CASE("workers that always throw do not attract the work") {
  const Make broken = [](feed::BatchId, feed::BatchWriter&) { throw std::runtime_error{"no disk"}; };
  const Crew first{on_tcp(), serving(100), broken};
  const Crew second{on_tcp(), serving(100), broken};
  // The first batch is slow enough to be asked of the others too.
  const Crew sound{on_tcp(), serving(100), [slow = true](feed::BatchId id, feed::BatchWriter& out) mutable {
                     if (std::exchange(slow, false)) std::this_thread::sleep_for(400ms);
                     write_numbered(id, out);
                   }};
  const feed::OnError policy = GENERATE(feed::OnError::skip, feed::OnError::retry);
  feed::AnyLoader loader = make_loader(on_tcp(), {first.address(), second.address(), sound.address()},
                                       {.on_error = policy, .retries = 2});
  await_threads(loader, 3);
  CHECK(drain(loader.epoch(0)).size() >= (policy == feed::OnError::skip ? 80 : 100));
}

TEST_CASE("a spare copy that fails does not fail its batch") {
  Brake brake;
  const Crew slow{on_tcp(), serving(1), [&](feed::BatchId id, feed::BatchWriter& out) {
                    brake.hold();
                    write_numbered(id, out);
                  }};
  const Crew broken{on_tcp(), serving(1),
                    [](feed::BatchId, feed::BatchWriter&) { throw std::runtime_error{"no disk"}; }};
  feed::AnyLoader loader = make_loader(on_tcp(), {slow.address()});
  feed::Epoch epoch = loader.epoch(0);
  sleep_until([&] { return brake.held() == 1; });
  loader.add_worker(broken.address());
  sleep_until([&] { return loader.stats().failures != 0; });
  CHECK(!epoch.wait(a_moment()));
  brake.release();
  CHECK(drain(epoch) == Indices{0});
  CHECK(loader.stats().failures == 1);
}

TEST_CASE("a batch that kills every worker fails alone") {
  feed::AnyLoader loader = make_loader(on_tcp(), {}, {.on_error = feed::OnError::skip});
  feed::Epoch epoch = loader.epoch(0);
  Indices seen;
  bool over = false;
  repeat_until([&] {
    feed::AnyWorker worker{on_tcp().node(), "127.0.0.1:0", serving(6)};
    const Make make = [&](feed::BatchId id, feed::BatchWriter& out) {
      if (id.index == 2) worker.stop();
      write_numbered(id, out);
    };
    loader.add_worker(worker.address());
    repeat_until([&] {
      while (!over && epoch.wait(0s)) {
        const std::optional<feed::Batch> batch = epoch.next();
        over = !batch;
        if (batch) seen.push_back(batch->id().index);
      }
      return over || !worker.run(make, 1ms);
    });
    sleep_until([&] { return over || stats_of(loader, worker.address()).losses == 1; });
    EXPECT(loader.remove_worker(worker.address()));
    sleep_until([&] { return loader.stats().workers.empty(); });
    return over;
  });
  CHECK(seen == Indices{0, 1, 3, 4, 5});
  CHECK(contains(loader.stats().last_failure, "3 workers were lost"));
}

}  // namespace
}  // namespace test
