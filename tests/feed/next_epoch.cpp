// The prefetch runs on into the next epoch.
#include <mutex>
#include <set>

#include "feed/fixture.hpp"

namespace test {
namespace {

TEST_CASE("an epoch's first batches are ready when it starts, and no state counts them", "[transport]") {
  FOR_EACH_SETTING;
  std::mutex mutex;
  std::multiset<feed::BatchId> made;
  const Crew crew{setting, serving(6), [&](feed::BatchId id, feed::BatchWriter& out) {
                    write_numbered(id, out, lendable);
                    const std::lock_guard lock{mutex};
                    made.insert(id);
                  }};
  feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.prefetch = 3});
  for (std::uint64_t number = 0; number < 3; ++number) {
    feed::Epoch epoch = loader.epoch(number);
    CHECK((number == 0 || epoch.wait(0s)));
    CHECK(take(epoch).id() == feed::BatchId{0, number, 0});
    CHECK(drain(epoch) == range(1, 6));
    const std::string state = loader.state();
    sleep_until([&] { return stats_of(loader, crew.address()).batches == 6 * number + 9; });
    CHECK(loader.state() == state);
  }
  const std::lock_guard lock{mutex};
  CHECK(std::set(made.begin(), made.end()).size() == made.size());
}

TEST_CASE("an epoch has no batch of a worker that was removed before it started") {
  const Crew before{on_tcp(), serving(4), numbered(128)};
  const Crew after{on_tcp(), serving(4), numbered(256)};
  feed::AnyLoader loader = make_loader(on_tcp(), {before.address()}, {.prefetch = 2});
  CHECK(drain(loader.epoch(0)) == range(0, 4));
  sleep_until([&] { return stats_of(loader, before.address()).batches == 6; });
  loader.add_worker(after.address());
  loader.remove_worker(before.address());
  feed::Epoch epoch = loader.epoch(1);
  CHECK(take(epoch)["data"].count() == 256 - 64);
}

TEST_CASE("a wrong guess, or one that fails, is never seen") {
  std::atomic<int> thrown{0};
  const Crew crew{on_tcp(), serving(4), [&](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.epoch != 1 || id.index != 1) return write_numbered(id, out);
                    ++thrown;
                    throw std::runtime_error{"no such epoch"};
                  }};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()});
  CHECK(drain(loader.epoch(0)) == range(0, 4));
  sleep_until([&] { return thrown != 0; });
  for (const std::uint64_t number : {0U, 7U, 0U}) {
    feed::Epoch epoch = loader.epoch(number);
    CHECK(take(epoch).id() == feed::BatchId{0, number, 0});
    CHECK(drain(epoch) == range(1, 4));
  }
  CHECK(loader.stats().failures == 0);
  feed::Epoch epoch = loader.epoch(1);
  CHECK(take(epoch).id() == feed::BatchId{0, 1, 0});
  CHECK(contains(next_error(epoch).text, "no such epoch"));
}

}  // namespace
}  // namespace test
