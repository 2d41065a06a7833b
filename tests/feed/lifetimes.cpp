// Destruction, moves and fork.
#include <pthread.h>

#include "feed/fixture.hpp"
#include "support/process.hpp"

namespace test {
namespace {

TEST_CASE("worker, loader and batch go in any order, and leave nothing behind", "[transport]") {
  FOR_EACH_SETTING;
  // The first node may open what the process then keeps.
  carry(setting, [](feed::BatchWriter&) {});
  const std::size_t descriptors = open_descriptors().size();
  const std::size_t threads = thread_count();
  std::string order = "blw";
  do {
    std::optional<Crew> crew{std::in_place, setting, serving(100), numbered(large)};
    feed::AnyLoader loader = make_loader(setting, {crew->address()});
    feed::Epoch epoch = loader.epoch(0);
    feed::Batch batch = take(epoch);
    for (const char doomed : order) {
      if (doomed == 'b') batch = {};
      if (doomed == 'l') destroy(loader);
      if (doomed == 'w') crew.reset();
      EXPECT(!batch || intact(batch));
    }
  } while (std::ranges::next_permutation(order).found);
  CHECK(open_descriptors().size() == descriptors);
  sleep_until([&] { return thread_count() <= threads; });
}

TEST_CASE("a loader can be moved in the middle of an epoch") {
  const Crew crew{on_tcp(), serving(10)};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  drain(epoch, 3);
  feed::AnyLoader other = make_loader(on_tcp(), {});
  other = std::move(loader);
  CHECK(drain(epoch) == range(3, 10));
  destroy(other);
  CHECK(next_error(epoch).code == hr::Errc::invalid_handle);
  CHECK(error_of([&] { static_cast<void>(other.stats()); }).code == hr::Errc::invalid_handle);
}

TEST_CASE("a worker can be run in slices, on the trainer's own thread") {
  feed::AnyWorker worker{on_tcp().node(), "127.0.0.1:0", serving(5)};
  feed::AnyLoader loader = make_loader(on_tcp(), {worker.address()});
  feed::Epoch epoch = loader.epoch(0);
  for (std::uint64_t index = 0; index < 5; ++index) {
    repeat_until([&] { return worker.run(numbered(), 1ms) && epoch.wait(0s); });
    CHECK(drain(epoch, 1) == Indices{index});
  }
  worker.stop();
  CHECK(!worker.run(numbered()));
}

TEST_CASE("a forked child can neither use nor harm its parent's feed") {
  FOR_EACH_SETTING;
  std::optional<Crew> crew{std::in_place, setting, serving(40), numbered(lendable)};
  const std::string address = crew->address();
  feed::AnyLoader loader = make_loader(setting, {address});
  feed::Epoch epoch = loader.epoch(0);
  feed::Batch batch = take(epoch);
  // With the other threads at rest, none holds a sanitizer's lock.
  sleep_until([&] { return loader.stats().queue_depth == 4; });
  const Child lingering{[](const Line& parent) { parent.hear(); }};
  Child meddling{[&](const Line&) {
    EXPECT_CODE(next_error(epoch).code, hr::Errc::forked);
    EXPECT_CODE(error_of([&] { static_cast<void>(loader.state()); }).code, hr::Errc::forked);
    EXPECT_CODE(error_of([&] { loader.add_worker(address); }).code, hr::Errc::forked);
    EXPECT_CODE(error_of([&] { crew->worker.run(numbered()); }).code, hr::Errc::forked);
    crew->worker.stop();
    batch = {};
    destroy(loader);
    destroy(crew->worker);
  }};
  meddling.join();
  CHECK(drain(epoch) == range(1, 40));
  CHECK(intact(batch));
  CHECK(stats_of(loader, address).losses == 0);

  crew.reset();
  sleep_until([&] { return stats_of(loader, address).losses == 1; });
}

TEST_CASE("a worker whose only thread has ended is no worker, until another takes up its batch") {
  feed::AnyWorker worker{on_tcp().node(), "127.0.0.1:0", serving(5)};
  feed::AnyLoader loader = make_loader(on_tcp(), {worker.address()}, {.no_worker_timeout = 200ms});
  feed::Epoch epoch = loader.epoch(0);
  std::thread{[&] {
    worker.run([](feed::BatchId, feed::BatchWriter&) { ::pthread_exit(nullptr); }, patience());
  }}.join();
  if (GENERATE(false, true)) {
    const Thrown error = next_error(epoch);
    CHECK(error.code == hr::Errc::no_worker);
    CHECK(contains(error.text, "none of its threads"));
    repeat_until([&] { return worker.run(numbered(), 1ms) && loader.stats().workers.at(0).threads == 1; });
  }
  repeat_until([&] { return worker.run(numbered(), 1ms) && epoch.wait(0s); });
  CHECK(drain(epoch, 1) == Indices{0});
}

TEST_CASE("the deleter of attached memory may call its worker") {
  feed::AnyWorker worker{on_tcp().node(), "127.0.0.1:0", serving(1, lendable)};
  feed::AnyLoader loader = make_loader(on_tcp(), {worker.address()});
  const feed::Epoch epoch = loader.epoch(0);
  const Bytes data(4 * kib);
  bool attached = false;
  const Make make = [&](feed::BatchId, feed::BatchWriter& out) {
    out.attach("data", feed::DType::uint8, {data.size()}, data, {nullptr, [&](const void*) {
                                                                   if (attached) worker.stop();
                                                                 }});
    attached = true;
    // There is no room for this beside the first slot, so the batch is thrown away to be made again.
    out.add<std::uint8_t>("rest", {lendable});
  };
  CHECK(!worker.run(make, patience()));
}

}  // namespace
}  // namespace test
