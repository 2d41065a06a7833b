// With `keep`, batches are the trainer's to write to and to hold, whether they are lent or fetched.
#include <sys/mman.h>
#include <sys/resource.h>

#include <fstream>
#include <headrace/channel/extension.hpp>
#include <headrace/feed/loader/growing_pool.hpp>
#include <headrace/feed/worker/slot_pool.hpp>
#include <headrace/memory/region_cache.hpp>
#include <mutex>
#include <set>

#include "feed/actor.hpp"
#include "support/process.hpp"
#include "support/runner.hpp"

namespace test {
namespace {

using Hoard = std::vector<feed::Batch>;

Hoard hoard_of(feed::Epoch& epoch, std::size_t count) {
  Hoard hoard;
  while (hoard.size() < count) hoard.push_back(take(epoch));
  return hoard;
}

std::size_t mapping_count() {
  std::ifstream maps{"/proc/self/maps"};
  std::size_t count = 0;
  for (std::string line; std::getline(maps, line);) ++count;
  return count;
}

std::size_t resident_pages(std::span<const std::byte> bytes) {
  const hr::detail::Bytes pages =
      hr::detail::pages_within({const_cast<std::byte*>(bytes.data()), bytes.size()});
  std::vector<unsigned char> states(pages.size() / hr::detail::page_size());
  EXPECT(::mincore(pages.data(), pages.size(), states.data()) == 0);
  return static_cast<std::size_t>(
      std::ranges::count_if(states, [](unsigned char state) { return state % 2 != 0; }));
}

TEST_CASE("with keep every batch is writable, and is lent only by a worker that allows that") {
  FOR_EACH_SETTING;
  const bool keep = GENERATE(true, false);
  const bool lend_writable = GENERATE(true, false);
  const std::size_t size = GENERATE(std::size_t{128}, lendable);
  INFO("keep " << keep << ", lend_writable " << lend_writable << ", size " << size);
  feed::WorkerOptions options = serving(40);
  options.lend_writable = lend_writable;
  const Crew crew{setting, options, one_epoch_of(numbered(size))};
  feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.keep = keep});
  const bool lent = setting.lends() && (keep ? lend_writable : size == lendable);
  feed::Epoch epoch = loader.epoch(0);
  while (const std::optional<feed::Batch> batch = next_of(epoch)) {
    EXPECT(intact(*batch) && batch->lent() == lent);
    const Thrown error =
        error_of([&] { std::ranges::fill((*batch)["data"].writable().bytes(), std::byte{9}); });
    EXPECT_CODE(error.code, lent && !keep ? hr::Errc::access_denied : success);
  }
}

TEST_CASE("a writable loan is the worker's own slot, and a few slots serve all batches from the first") {
  std::mutex mutex;
  std::vector<std::uint8_t*> written;
  const Crew crew{on_shm(), lending_writable(60), one_epoch_of([&](feed::BatchId, feed::BatchWriter& out) {
                    std::uint8_t* const data = out.add<std::uint8_t>("data", {lendable}).data();
                    const std::lock_guard lock{mutex};
                    written.push_back(data);
                  })};
  feed::AnyLoader loader =
      make_loader(on_shm(), {crew.address()}, {.prefetch = 1, .second_tries = false, .keep = true});
  feed::Epoch epoch = loader.epoch(0);
  std::set<const std::byte*> mapped;
  for (std::uint8_t index = 0; index < 60; ++index) {
    const feed::Batch batch = take(epoch);
    batch["data"].writable().bytes()[0] = std::byte{index};
    mapped.insert(batch.slice().bytes().data());
    const std::lock_guard lock{mutex};
    EXPECT(*written.at(index) == index);
  }
  CHECK(mapped.size() <= 8);
}

TEST_CASE("a trainer that did not ask to write is never given a slot that can be written") {
  const Crew crew{on_shm(), lending_writable(30), numbered(lendable)};
  feed::AnyLoader writer = make_loader(on_shm(), {crew.address()}, {.keep = true});
  feed::AnyLoader reader = make_loader(on_shm(), {crew.address()});
  feed::Epoch writing = writer.epoch(0);
  feed::Epoch reading = reader.epoch(0);
  for (int count = 0; count < 30; ++count) {
    EXPECT(take(writing).lent());
    const feed::Batch batch = take(reading);
    auto* const start = const_cast<std::byte*>(batch.slice().bytes().data());
    EXPECT(batch.lent() && ::mprotect(start, lendable, PROT_READ | PROT_WRITE) != 0);
  }
}

TEST_CASE("with keep, a read-only loan from an earlier release is fetched") {
  Actor worker{on_shm()};
  feed::AnyLoader loader = make_loader(on_shm(), {worker.listener.address()}, {.prefetch = 1, .keep = true});
  const feed::Epoch epoch = loader.epoch(0);
  const std::uint64_t request = worker.await_request(1);
  hr::Buffer slot = worker.node.allocate(lendable);
  hr::detail::Region& region = *hr::detail::Internals::of(slot).get()->region;
  REQUIRE(hr::detail::export_region(worker.channel, region));
  Bytes header;
  wire::append_entry(header, "data", feed::DType::uint8, std::array{std::int64_t{lendable}});
  worker.send(wire::Ready{
      .request = request, .size = lendable, .region = region.id(), .header = header, .keepable = true});
  CHECK(worker.receive<wire::Fetch>().value().request == request);
}

TEST_CASE("kept batches take no descriptor each, and later batches are still lent") {
  FOR_EACH_SETTING;
  const std::size_t size = GENERATE(std::size_t{16 * kib}, lendable);
  const Crew crew{setting, lending_writable(400), one_epoch_of(numbered(size))};
  feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.keep = true});
  await_threads(loader, 1);
  const std::size_t descriptors = open_descriptors().size();
  feed::Epoch epoch = loader.epoch(0);
  const Hoard hoard = hoard_of(epoch, 300);
  CHECK(open_descriptors().size() < descriptors + 40);
  if (size == lendable) CHECK(std::ranges::all_of(hoard, &feed::Batch::lent) == setting.lends());
  CHECK(drain(epoch, 60) == range(300, 360));
  while (const std::optional<feed::Batch> batch = next_of(epoch)) EXPECT(batch->lent() == setting.lends());
  destroy(loader);
  CHECK(std::ranges::all_of(hoard, intact));
}

TEST_CASE("a thousand kept batches take few mappings") {
  FOR_EACH_SETTING;
  const FarCrew far{setting, lending_writable(1100), one_epoch_of(numbered(small))};
  feed::AnyLoader loader = make_loader(setting, {far.address}, {.prefetch = 16, .keep = true});
  feed::Epoch epoch = loader.epoch(0);
  const Hoard first = hoard_of(epoch, 100);
  const std::size_t mappings = mapping_count();
  const Hoard hoard = hoard_of(epoch, 1000);
  CHECK(mapping_count() < mappings + 200);
  CHECK(std::ranges::all_of(hoard, intact));
}

TEST_CASE("the loans of all a process's loaders share one limit, past which batches are fetched") {
  const std::size_t limit = hr::detail::mapping_limit() / 2;
  const Crew crew{on_shm(), lending_writable(40), one_epoch_of(numbered(lendable))};
  feed::AnyLoader loader =
      make_loader(on_shm(), {crew.address()}, {.prefetch = 2, .second_tries = false, .keep = true});
  if (limit > 1'000'000) return skip("vm.max_map_count is too high to reach");
  auto others = std::make_unique<wire::CountedLoan[]>(limit - 5);
  feed::Epoch epoch = loader.epoch(0);
  const Hoard hoard = hoard_of(epoch, 10);
  CHECK(std::ranges::count_if(hoard, &feed::Batch::lent) == 5);
  CHECK(std::ranges::all_of(hoard, intact));
  others.reset();
  CHECK(drain(epoch, 5) == range(10, 15));
  CHECK(take(epoch).lent());
}

TEST_CASE("pool_bytes caps what is kept, and nothing is sized from it") {
  FOR_EACH_SETTING;
  const Crew crew{setting, lending_writable(60), one_epoch_of(numbered(lendable))};
  feed::AnyLoader vast =
      make_loader(setting, {crew.address()}, {.pool_bytes = std::size_t{1} << 50, .keep = true});
  CHECK(drain(vast.epoch(0)) == range(0, 60));

  feed::AnyLoader loader = make_loader(setting, {crew.address()},
                                       {.pool_bytes = 30 * lendable, .hold_timeout = 50ms, .keep = true});
  feed::Epoch epoch = loader.epoch(0);
  Hoard hoard = hoard_of(epoch, 30);
  const Thrown error = next_error(epoch);
  CHECK(error.code == hr::Errc::pool_exhausted);
  CHECK(contains(error.text, "pool_bytes"));
  hoard.clear();
  CHECK(drain(epoch) == range(30, 60));
}

TEST_CASE("a discarded tensor's pages go back to the system, and nothing else changes") {
  FOR_EACH_SETTING;
  const Crew crew{setting, lending_writable(40), one_epoch_of(numbered(lendable))};
  feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.keep = true});
  feed::Epoch epoch = loader.epoch(0);
  for (std::uint64_t index = 0; index < 40; ++index) {
    const feed::Batch batch = take(epoch);
    EXPECT(intact(batch));
    batch.discard("label");
    EXPECT(intact(batch));
    batch.discard("data");
    EXPECT(resident_pages(batch["data"].slice().bytes()) == 0);
    EXPECT(contents(batch["label"].slice()) == pattern(64, seed_of(batch.id()) + lendable));
    EXPECT_CODE(error_of([&] { batch.discard("none"); }).code, hr::Errc::bad_tensor);
  }
}

TEST_CASE("discard spares a read-only loan, and a writable one that a child may read") {
  const bool keep = GENERATE(true, false);
  const FarCrew far{on_shm(), lending_writable(60), numbered(lendable)};
  feed::AnyLoader loader = make_loader(on_shm(), {far.address}, {.keep = keep});
  feed::Epoch epoch = loader.epoch(0);
  feed::Batch batch = take(epoch);
  REQUIRE(batch.lent());
  if (!keep) batch.discard("data");
  Child child{[&](const Line& parent) {
    batch.discard("data");
    parent.hear();
    EXPECT(intact(batch));
  }};
  batch.discard("data");
  batch = {};
  CHECK(drain(epoch) == range(1, 60));
  child.line().say();
  child.join();
}

TEST_CASE("discard spares memory that a transport has registered") {
  const auto region = hr::detail::Region::allocate(lendable, hr::Memory::host, false);
  hr::detail::RegionCache<int> registrations;
  registrations.insert(*region, std::make_unique<int>());
  fill(region->bytes(), 1);
  CHECK_FALSE(region->discard(region->bytes()));
  CHECK(matches(region->bytes(), 1));
}

TEST_CASE("one kept batch does not hold the pages of those that were dropped") {
  const bool loader_lives = GENERATE(true, false);
  const Crew crew{on_tcp(), serving(200), one_epoch_of(numbered(lendable))};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.keep = true});
  feed::Epoch epoch = loader.epoch(0);
  Hoard hoard = hoard_of(epoch, 200);
  if (!loader_lives) destroy(loader);
  // Every buffer goes on holding a batch, so all stay mapped.
  std::vector<std::span<const std::byte>> dropped;
  for (std::size_t index = 1; index < hoard.size(); index += 2) {
    dropped.push_back(hoard[index].slice().bytes());
    hoard[index] = {};
  }
  dropped.resize(dropped.size() - 4);
  sleep_until([&] { return std::ranges::count(dropped, 0U, resident_pages) >= 50; });
  std::erase_if(hoard, [](const feed::Batch& batch) { return !batch; });
  CHECK(std::ranges::all_of(hoard, intact));
}

TEST_CASE("a batch that reserves its size is lent though it outgrows its slot") {
  const bool reserves = GENERATE(true, false);
  const Crew crew{on_shm(), lending_writable(12), one_epoch_of([&](feed::BatchId id, feed::BatchWriter& out) {
                    const std::size_t size = id.index == 10 ? 20 * lendable : lendable;
                    if (reserves) out.reserve(size);
                    write_numbered(id, out, size);
                  })};
  feed::AnyLoader loader = make_loader(on_shm(), {crew.address()}, {.keep = true});
  feed::Epoch epoch = loader.epoch(0);
  while (const std::optional<feed::Batch> batch = next_of(epoch))
    EXPECT(intact(*batch) && batch->lent() == (reserves || batch->id().index != 10));
}

TEST_CASE("a worker's first writable slots are reused, and all but one are freed after an idle second") {
  wire::SlotPool slots{1024 * mib, true};
  const std::size_t before = open_descriptors().size();
  const auto cycle = [&] {
    std::array<hr::detail::BlockRef, 3> taken;
    for (hr::detail::BlockRef& slot : taken)
      slot = slots.acquire_first({.borrows = true, .writes = true}, 3).slot;
    slots.on_made(lendable);
    std::set<std::uint64_t> ids;
    for (hr::detail::BlockRef& slot : taken) {
      ids.insert(slot.get()->region->id());
      slots.release(std::move(slot), true);
    }
    return ids;
  };
  const std::set<std::uint64_t> first = cycle();
  CHECK(cycle() == first);
  const hr::detail::Instant start{};
  slots.free_idle(start);
  slots.free_idle(start + 900ms);
  CHECK(open_descriptors().size() == before + 3);
  slots.free_idle(start + 1s);
  CHECK(open_descriptors().size() == before + 1);
}

TEST_CASE("a large batch takes a slot that has come back, in place of new pages") {
  wire::SlotPool slots{1024 * mib, true};
  slots.on_made(2 * mib);
  const auto acquire = [&] { return slots.acquire_first({.borrows = true, .writes = true}, 1).slot; };
  hr::detail::BlockRef lent = acquire();
  wire::SlotPool::prepare(lent, lent.get()->bytes.first(2 * mib));
  const std::uint64_t id = lent.get()->region->id();
  hr::detail::BlockRef fresh = acquire();
  CHECK(!slots.acquire_resident(fresh, 2 * mib));

  slots.release(std::move(lent), true);
  CHECK(!slots.acquire_resident(fresh, 3 * mib));
  hr::detail::BlockRef resident = slots.acquire_resident(fresh, 2 * mib);
  REQUIRE(resident);
  CHECK(resident.get()->region->id() == id);

  slots.release(std::move(resident), true);
  slots.release(std::move(fresh), true);
  CHECK(acquire().get()->region->id() == id);
}

TEST_CASE("a loader frees all but one of the buffers that have been empty for a second") {
  wire::GrowingPool pool;
  hr::AnyNode node = on_tcp().node();
  for (int count = 0; count < 4; ++count) pool.add(node.allocate(mib));
  const auto lease_all = [&] {
    std::vector<hr::detail::BlockRef> leases;
    while (hr::detail::BlockRef lease = pool.lease(mib)) leases.push_back(std::move(lease));
    return leases.size();
  };
  const hr::detail::BlockRef kept = pool.lease(mib);
  pool.advance(900ms);
  CHECK(lease_all() == 3);
  pool.advance(900ms);
  CHECK(lease_all() == 3);
  pool.advance(1s);
  CHECK(lease_all() == 1);
}

#ifndef HEADRACE_SANITIZED

TEST_CASE("batches are kept under a low ulimit -n or -f at either end") {
  const int resource = GENERATE(as<int>{}, RLIMIT_NOFILE, RLIMIT_FSIZE);
  check_in_child([&] {
    const Crew crew{on_shm(), lending_writable(100), one_epoch_of(numbered(lendable))};
    feed::AnyLoader loader = make_loader(on_shm(), {crew.address()}, {.keep = true});
    await_threads(loader, 1);
    limit_resource(resource, resource == RLIMIT_NOFILE ? open_descriptors().size() + 16 : lendable / 2);
    feed::Epoch epoch = loader.epoch(0);
    EXPECT(std::ranges::all_of(hoard_of(epoch, 100), intact));
    EXPECT(stats_of(loader, crew.address()).losses == 0);
  });
}

TEST_CASE("a trainer that keeps more than ulimit -v allows is told so, and goes on once it drops some") {
  FOR_EACH_SETTING;
  const FarCrew far{setting, lending_writable(100), one_epoch_of(numbered(mib))};
  check_in_child([&] {
    feed::AnyLoader loader = make_loader(setting, {far.address}, {.hold_timeout = 200ms, .keep = true});
    feed::Epoch epoch = loader.epoch(0);
    EXPECT(drain(epoch, 10) == range(0, 10));
    limit_resource(RLIMIT_AS, status_bytes("VmSize") + 40 * mib);
    Hoard hoard;
    const Thrown error = error_of([&] {
      for (;;) hoard.push_back(take(epoch));
    });
    expect(contains(error.text, "ulimit -v"), error.text.c_str(), __FILE__, __LINE__);
    EXPECT(hoard.size() >= 16 && std::ranges::all_of(hoard, intact));
    const std::size_t kept = hoard.size();
    hoard.clear();
    EXPECT(drain(epoch) == range(10 + kept, 100));
  });
}

#endif

}  // namespace
}  // namespace test
