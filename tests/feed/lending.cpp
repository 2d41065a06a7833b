// Batches that are read in place, in the memory of a worker on Shm.
#include "feed/fixture.hpp"

namespace test {
namespace {

TEST_CASE("a batch is lent where it can be, and is read-only then", "[transport]") {
  FOR_EACH_SETTING;
  const bool borrow = GENERATE(true, false);
  const bool lent = borrow && setting.lends();
  const Crew crew{setting, serving(20), one_epoch_of(numbered(lendable))};
  feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.borrow = borrow});
  feed::Epoch epoch = loader.epoch(0);
  while (const std::optional<feed::Batch> batch = next_of(epoch)) {
    EXPECT(intact(*batch) && batch->lent() == lent);
    EXPECT_CODE(error_of([&] { static_cast<void>((*batch)["data"].writable()); }).code,
                lent ? hr::Errc::access_denied : success);
  }
  const feed::WorkerStats stats = stats_of(loader, crew.address());
  CHECK(contains(stats.transport, setting.transport));
  CHECK(stats.bytes == 20 * lendable);
  CHECK(stats.bytes_lent == (lent ? stats.bytes : 0));
}

TEST_CASE("a lent batch is the very memory that the worker wrote") {
  std::atomic<std::uint8_t*> written{nullptr};
  const Crew crew{on_shm(), serving(1), one_epoch_of([&](feed::BatchId, feed::BatchWriter& out) {
                    written = out.add<std::uint8_t>("data", {lendable}).data();
                    *written = 1;
                  })};
  feed::AnyLoader loader = make_loader(on_shm(), {crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  const feed::Batch batch = take(epoch);
  REQUIRE(batch.lent());
  CHECK(batch["data"].as<std::uint8_t>()[0] == 1);
  *written = 2;
  CHECK(batch["data"].as<std::uint8_t>()[0] == 2);
}

TEST_CASE("a lent batch stays valid when its worker is killed") {
  FarCrew far{on_shm(), serving(100), numbered(large)};
  feed::AnyLoader loader = make_loader(on_shm(), {far.address});
  feed::Epoch epoch = loader.epoch(0);
  const feed::Batch batch = take(epoch);
  REQUIRE(batch.lent());
  far.process.kill();
  sleep_until([&] { return stats_of(loader, far.address).losses == 1; });
  CHECK(intact(batch));

  const Crew heir{on_shm(), serving(100), numbered(large)};
  loader.add_worker(heir.address());
  CHECK(drain(epoch, 10) == range(1, 11));
  CHECK(intact(batch));
}

TEST_CASE("a lent batch is not overwritten while its worker serves on") {
  const Crew crew{on_shm(), serving(60), numbered(lendable)};
  feed::AnyLoader loader = make_loader(on_shm(), {crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  const feed::Batch batch = take(epoch);
  REQUIRE(batch.lent());
  SECTION("for the same loader") { CHECK(drain(loader.epoch(1)) == range(0, 60)); }
  SECTION("after it is removed") { CHECK(loader.remove_worker(crew.address())); }
  SECTION("after the loader has gone") { destroy(loader); }
  feed::AnyLoader other = make_loader(on_shm(), {crew.address()}, {.seed = 1});
  CHECK(drain(other.epoch(0)) == range(0, 60));
  CHECK(intact(batch));
}

TEST_CASE("a trainer that hoards loans does not use up its worker's memory") {
  const Crew crew{on_shm(), serving(40, 8 * lendable), numbered(lendable)};
  feed::AnyLoader loader = make_loader(on_shm(), {crew.address()}, {.pool_bytes = 40 * lendable});
  feed::Epoch epoch = loader.epoch(0);
  std::vector<feed::Batch> hoard;
  while (std::optional<feed::Batch> batch = next_of(epoch)) hoard.push_back(std::move(*batch));
  CHECK(hoard.size() == 40);
  CHECK(std::ranges::all_of(hoard, intact));
  const auto lent = std::ranges::count_if(hoard, &feed::Batch::lent);
  CHECK((lent >= 1 && lent <= 4));
}

TEST_CASE("a loan gives way to a batch that needs all of the worker's memory, and stays valid") {
  const Crew crew{on_shm(), serving(3, large), [](feed::BatchId id, feed::BatchWriter& out) {
                    write_numbered(id, out, id.index == 1 ? large : lendable);
                  }};
  feed::AnyLoader loader = make_loader(on_shm(), {crew.address()}, {.prefetch = 1});
  feed::Epoch epoch = loader.epoch(0);
  const feed::Batch batch = take(epoch);
  REQUIRE(batch.lent());
  CHECK(drain(epoch) == Indices{1, 2});
  CHECK(intact(batch));
}

}  // namespace
}  // namespace test
