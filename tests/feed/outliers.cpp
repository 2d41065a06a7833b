// Memory at both ends returns to what the usual batches need.
#include <deque>
#include <headrace/feed/loader/batch_pool.hpp>
#include <headrace/feed/worker/slot_pool.hpp>

#include "feed/fixture.hpp"
#include "support/process.hpp"
#include "support/runner.hpp"

namespace test {
namespace {

TEST_CASE("an outlier takes its own size, and leaves nothing behind at either end") {
  FOR_EACH_SETTING;
  const hr::Memory memory = GENERATE(hr::Memory::host, hr::Memory::pinned);
  const std::uint64_t position = GENERATE(0U, 20U);
  constexpr std::size_t outlier = 32 * mib;
  const Thrown lock = error_of([&] { static_cast<void>(setting.node().allocate(2 * outlier, memory)); });
  if (lock.code) return skip(lock.text);
  const auto shared_and_locked = [] { return status_bytes("RssShmem") + status_bytes("VmLck"); };
  const std::size_t before = shared_and_locked();
  const Crew crew{setting, serving(60, 256 * mib),
                  [&](feed::BatchId id, feed::BatchWriter& out) {
                    write_numbered(id, out, id.epoch == 0 && id.index == position ? outlier : lendable);
                  },
                  2};
  feed::AnyLoader loader =
      make_loader(setting, {crew.address()}, {.prefetch = 4, .memory = memory, .second_tries = false});
  feed::Epoch epoch = loader.epoch(0);
  while (const std::optional<feed::Batch> batch = next_of(epoch)) {
    EXPECT(intact(*batch));
    EXPECT(loader.stats().memory_cap <= outlier + 2 * mib);
  }
  CHECK(loader.stats().memory_cap <= 2 * mib);
  sleep_until([&] { return shared_and_locked() < before + outlier / 2; });
}

TEST_CASE("a loader's pool holds a prefetch that deepens, and gives the memory back afterwards") {
  hr::AnyNode node = on_tcp().node();
  feed::LoaderOptions options;
  wire::BatchPool pool{node, options};
  std::deque<wire::StepResult> held;
  const auto run = [&](std::size_t prefetch, int count) {
    for (; count != 0; --count) {
      for (; held.size() >= prefetch + 4; held.pop_front()) pool.release(held.front());
      hr::detail::BlockRef no_view;
      pool.prepare(lendable, prefetch);
      EXPECT(pool.place(held.emplace_back(), lendable, 0, no_view));
    }
  };
  run(8, 50);
  CHECK(pool.capacity() == 15 * lendable);
  run(124, 300);
  CHECK(pool.capacity() == 160 * lendable);
  run(8, 520);
  CHECK(pool.capacity() == 15 * lendable);
}

TEST_CASE("a worker frees the slots that a deep prefetch left, and keeps reusing the rest") {
  wire::SlotPool slots{64 * mib, true};
  slots.on_made(lendable);
  const std::size_t before = open_descriptors().size();
  const auto cycle = [&](std::size_t count) {
    std::vector<hr::detail::BlockRef> taken;
    while (taken.size() < count) taken.push_back(slots.acquire_first({}, 1).slot);
    std::uint64_t newest = 0;
    for (hr::detail::BlockRef& slot : taken) {
      newest = std::max(newest, slot.get()->region->id());
      slots.release(std::move(slot), true);
    }
    return newest;
  };
  const std::uint64_t newest = cycle(100);
  CHECK(cycle(100) == newest);
  CHECK(open_descriptors().size() == before + 100);
  for (int count = 0; count < 70; ++count) EXPECT(cycle(4) <= newest);
  CHECK(open_descriptors().size() == before + 4);
}

}  // namespace
}  // namespace test
