// The bounds on memory and descriptors, at both ends.
#include <sys/resource.h>

#include <deque>

#include "feed/actor.hpp"
#include "support/process.hpp"
#include "support/runner.hpp"

namespace test {
namespace {

TEST_CASE("batches land in the caller's pool, which is reused") {
  FOR_EACH_SETTING;
  hr::Buffer buffer = setting.node().allocate(3 * lendable);
  const std::span<const std::byte> room = buffer.bytes();
  const Crew crew{setting, serving(30), numbered(lendable)};
  feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.pool = hr::Pool{std::move(buffer)}});
  feed::Epoch epoch = loader.epoch(0);
  while (const std::optional<feed::Batch> batch = next_of(epoch)) {
    const std::span<const std::byte> bytes = batch->slice().bytes();
    EXPECT(intact(*batch) && !batch->lent());
    EXPECT(bytes.data() >= room.data() && bytes.data() + bytes.size() <= room.data() + room.size());
  }
  CHECK(loader.stats().batches == 30);
  CHECK(loader.stats().memory_cap == room.size());
}

TEST_CASE("batches land in pinned memory") {
  FOR_EACH_SETTING;
  const Thrown lock =
      error_of([&] { static_cast<void>(setting.node().allocate(2 * mib, hr::Memory::pinned)); });
  if (lock.code) return skip(lock.text);
  const feed::Batch batch =
      carry(setting, [](feed::BatchWriter& out) { write_numbered({}, out, lendable); },
            {.memory = hr::Memory::pinned, .pool_bytes = GENERATE(std::size_t{0}, 1 * mib)});
  CHECK(intact(batch));
  CHECK(!batch.lent());
  CHECK(batch["data"].slice().memory().is_pinned());
}

TEST_CASE("holding every slot is an error, and the epoch goes on when one is dropped", "[transport]") {
  FOR_EACH_SETTING;
  const std::size_t pool_bytes = GENERATE(std::size_t{0}, 4 * lendable);
  const Crew crew{setting, serving(30), numbered(lendable)};
  feed::AnyLoader loader =
      make_loader(setting, {crew.address()}, {.pool_bytes = pool_bytes, .hold_timeout = 20ms});
  feed::Epoch epoch = loader.epoch(0);
  std::vector<feed::Batch> held;
  const Thrown error = error_of([&] {
    for (;;) held.push_back(take(epoch));
  });
  CHECK(error.code == hr::Errc::pool_exhausted);
  CHECK(contains(error.text, "still held"));
  CHECK(held.size() == loader.stats().memory_cap / lendable);
  CHECK(next_error(epoch).code == hr::Errc::pool_exhausted);

  const std::size_t taken = held.size();
  held.pop_back();
  CHECK(drain(epoch) == range(taken, 30));
  CHECK(std::ranges::all_of(held, intact));
}

TEST_CASE("a batch larger than either side's memory is an error in its place", "[transport]") {
  FOR_EACH_SETTING;
  const bool at_worker = GENERATE(true, false);
  const Crew crew{setting, serving(6, at_worker ? large : 64 * mib),
                  [](feed::BatchId id, feed::BatchWriter& out) {
                    write_numbered(id, out, id.epoch == 0 && id.index == 2 ? large + 64 : lendable);
                  }};
  feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.pool_bytes = at_worker ? 0 : large});
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch, 2) == range(0, 2));
  const Thrown error = next_error(epoch);
  CHECK(error.code == (at_worker ? hr::Errc::batch_failed : hr::Errc::short_buffer));
  CHECK(contains(error.text, at_worker ? "WorkerOptions::pool_bytes" : "LoaderOptions::pool_bytes"));
  CHECK(drain(loader.epoch(1)) == range(0, 6));
}

TEST_CASE("a worker with room for one batch serves two trainers from three threads") {
  FOR_EACH_SETTING;
  const Crew crew{setting, serving(20, lendable), numbered(lendable), 3};
  feed::AnyLoader first = make_loader(setting, {crew.address()});
  feed::AnyLoader second = make_loader(setting, {crew.address()}, {.seed = 1});
  feed::Epoch waiting = second.epoch(0);
  CHECK(drain(first.epoch(0)) == range(0, 20));
  CHECK(drain(waiting) == range(0, 20));
}

TEST_CASE("a small pool is not blocked by batches that come early") {
  FOR_EACH_SETTING;
  // Each slow batch is larger than any before it, and the last fills the pool.
  const Crew crew{setting, serving(40),
                  [](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.index % 5 == 0) std::this_thread::sleep_for(5ms);
                    write_numbered(id, out, id.index % 5 == 0 ? (id.index / 5 + 1) * lendable : lendable);
                  },
                  3};
  feed::AnyLoader loader =
      make_loader(setting, {crew.address()}, {.prefetch = 16, .pool_bytes = 8 * lendable});
  feed::Epoch epoch = loader.epoch(0);
  for (std::uint64_t index = 0; index < 40; ++index) {
    EXPECT(drain(epoch, 1) == Indices{index});
    CHECK(loader.stats().memory_used <= 8 * lendable);
  }
}

TEST_CASE("10,000 kept batches take no descriptors") {
  FOR_EACH_SETTING;
  check_in_child([&] {
    limit_descriptors(64);
    // Some are large enough to be lent, which must not cost one either.
    const Crew crew{setting, serving(10'000), [](feed::BatchId id, feed::BatchWriter& out) {
                      write_numbered(id, out, id.index % 100 == 0 ? lendable : 128);
                    }};
    feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.prefetch = 16, .pool_bytes = 32 * mib});
    feed::Epoch epoch = loader.epoch(0);
    std::vector<feed::Batch> kept;
    std::size_t at_half = 0;
    while (std::optional<feed::Batch> batch = next_of(epoch)) {
      kept.push_back(std::move(*batch));
      if (kept.size() == 5000) at_half = open_descriptors().size();
    }
    EXPECT(kept.size() == 10'000 && std::ranges::all_of(kept, intact));
    // The worker's slots may have a quarter of the limit.
    EXPECT(open_descriptors().size() <= at_half + 16);
    EXPECT(stats_of(loader, crew.address()).losses == 0);
  });
}

// Both ends of 64 channels are in this process.
void allow_many_descriptors() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_max < 4096) throw Unsupported{"the hard limit on descriptors is under 4096"};
  limit_descriptors(4096);
}

TEST_CASE("64 workers feed one trainer within its memory") {
  FOR_EACH_SETTING;
  check_in_child([&] {
    allow_many_descriptors();
    std::deque<Crew> crews;
    feed::AnyLoader loader = make_loader(setting, {}, {.prefetch = 128, .pool_bytes = 16 * lendable});
    while (crews.size() < 64)
      loader.add_worker(
          crews.emplace_back(setting, serving(256, 8 * lendable), numbered(lendable)).address());
    await_threads(loader, 64);
    feed::Epoch epoch = loader.epoch(0);
    for (std::uint64_t index = 0; index < 256; ++index) {
      EXPECT(drain(epoch, 1) == Indices{index});
      EXPECT(loader.stats().memory_used <= 16 * lendable);
    }
    for (const feed::WorkerStats& worker : loader.stats().workers) EXPECT(worker.losses == 0);
    EXPECT(std::ranges::count(loader.stats().workers, 0U, &feed::WorkerStats::batches) < 16);
  });
}

TEST_CASE("one worker feeds 64 trainers within its memory") {
  FOR_EACH_SETTING;
  check_in_child([&] {
    allow_many_descriptors();
    // Each batch at the worker has a share of this, which counts them.
    const auto shared = std::make_shared<Bytes>(4 * kib);
    long most = 0;
    std::optional<Crew> crew{std::in_place, setting, serving(256, 16 * lendable),
                             [&](feed::BatchId id, feed::BatchWriter& out) {
                               write_numbered(id, out, lendable);
                               out.attach("counted", feed::DType::uint8, {4 * kib}, *shared, shared);
                               most = std::max(most, shared.use_count() - 1);
                             }};
    std::deque<feed::AnyLoader> loaders;
    std::deque<feed::Epoch> epochs;
    for (std::uint32_t rank = 0; rank < 64; ++rank) {
      loaders.push_back(
          make_loader(setting, {crew->address()},
                      {.rank = rank, .world_size = 64, .pool_bytes = 3 * lendable, .borrow = rank % 8 == 0}));
      epochs.push_back(loaders.back().epoch(0));
    }
    for (std::uint64_t index = 0; index < 256; ++index)
      EXPECT(drain(epochs[index % 64], 1) == Indices{index});
    crew.reset();
    // One may be on its way out.
    EXPECT(most >= 1 && most <= 17);
  });
}

TEST_CASE("a pool of one batch serves, and no batch is made twice", "[transport]") {
  FOR_EACH_SETTING;
  const Crew crew{setting, serving(20), numbered(lendable)};
  feed::AnyLoader loader = make_loader(setting, {crew.address()},
                                       {.prefetch = 4,
                                        .pool_bytes = lendable,
                                        .order = GENERATE(feed::Order::repeatable, feed::Order::first_ready),
                                        .hold_timeout = 0s});
  CHECK(sorted(drain(loader.epoch(0))) == range(0, 20));
  CHECK(loader.stats().asked_again == 0);
}

TEST_CASE("a small pool parks no more batches at its workers than they have threads") {
  const Crew crew{on_tcp(), serving(50), numbered(lendable), 8};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.pool_bytes = 2 * lendable});
  await_threads(loader, 8);
  CHECK(drain(loader.epoch(0)) == range(0, 50));
  CHECK(loader.stats().prefetch == 10);
}

TEST_CASE("a pool that sizes itself settles for the memory that it can pin") {
#ifdef HEADRACE_SANITIZED
  SUCCEED("sanitizers turn mlock off");
#else
  check_in_child([] {
    limit_locked_memory(4 * mib);
    Setting setting = on_tcp();
    // Rings count against the limit too.
    setting.backend.options.tcp.io = hr::TcpIo::epoll;
    const Crew crew{setting, serving(10), [](feed::BatchId id, feed::BatchWriter& out) {
                      write_numbered(id, out, id.epoch == 1 ? 8 * mib : large);
                    }};
    feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.memory = hr::Memory::pinned});
    EXPECT(drain(loader.epoch(0)) == range(0, 10));
    feed::Epoch giants = loader.epoch(1);
    EXPECT_CODE(next_error(giants).code, hr::Errc::memlock_limit);
    EXPECT(drain(loader.epoch(2)) == range(0, 10));
  });
#endif
}

TEST_CASE("a full worker gives up a later step for an earlier one, whatever their indices") {
  const Crew crew{on_tcp(), serving(10, lendable), numbered(lendable)};
  Actor trainer{on_tcp()};
  trainer.channel = trainer.node.connect(crew.address());
  trainer.send(wire::Ask{.request = 1, .batch = {.index = 0}, .step = 3});
  CHECK(trainer.receive<wire::Ready>().value().request == 1);
  trainer.send(wire::Ask{.request = 2, .batch = {.index = 7}, .step = 2});
  CHECK(trainer.receive<wire::Ready>().value().request == 2);
  trainer.send(wire::Fetch{1});
  CHECK(trainer.receive<wire::Evicted>());
}

TEST_CASE("a loader tells its worker of an offer that it has no room for") {
  Actor worker{on_tcp()};
  feed::AnyLoader loader = make_loader(on_tcp(), {worker.listener.address()}, {.pool_bytes = small});
  const feed::Epoch epoch = loader.epoch(0);
  worker.await_request(2);
  const wire::Ask later = worker.receive<wire::Ask>().value();
  CHECK(later.step == 1);
  worker.offer(later.request, small);
  CHECK(worker.receive<wire::Defer>().value().request == later.request);
}

}  // namespace
}  // namespace test
