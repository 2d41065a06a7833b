// Which batches count as kept, when a trainer that keeps them borrows, how its own memory grows, and when
// its workers wait for a slot.
#include <headrace/feed/plan/keep_policy.hpp>
#include <headrace/feed/plan/slot_demand.hpp>
#include <vector>

#include "support/bytes.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

using headrace::detail::feed::GrowthPolicy;
using headrace::detail::feed::KeepPolicy;
using headrace::detail::feed::SlotDemand;

// A trainer with no prefetch, in a process that may have 1000 mappings.
struct KeepingTrainer {
  // Takes a batch, and gives whether it was borrowed.
  bool take(std::size_t size, bool keeps) {
    const bool lent = policy.should_borrow(size, borrowed);
    policy.on_delivered(taken);
    if (!keeps) policy.on_released(taken);
    if (keeps && lent) ++borrowed;
    ++taken;
    policy.on_taken(taken);
    while (const auto batch = policy.next_kept()) kept.push_back(*batch);
    return lent;
  }

  std::size_t take_many(std::size_t count, std::size_t size, bool keeps) {
    std::size_t lent = 0;
    for (; count != 0; --count) lent += take(size, keeps) ? 1U : 0U;
    return lent;
  }

  KeepPolicy policy{1000};
  std::uint64_t taken = 0;
  std::size_t borrowed = 0;
  std::vector<std::uint64_t> kept;
};

TEST_CASE("a batch counts as kept, once, when it has outlived sixteen more") {
  KeepingTrainer trainer;
  trainer.take(mib, true);
  trainer.take_many(15, mib, false);
  CHECK(trainer.kept.empty());
  trainer.take(mib, false);
  CHECK(trainer.kept == std::vector<std::uint64_t>{0});
  trainer.take_many(100, mib, false);
  CHECK(trainer.kept.size() == 1);
}

TEST_CASE("batches that are only prefetched do not count as kept") {
  KeepPolicy policy{1000};
  for (std::uint64_t batch = 0; batch < 100; ++batch) policy.on_delivered(batch);
  policy.on_taken(1);
  CHECK_FALSE(policy.next_kept());
}

TEST_CASE("a trainer that keeps everything stops borrowing, and borrows again when it stops keeping") {
  const std::size_t size = GENERATE(16 * kib, mib);
  KeepingTrainer trainer;
  CHECK(trainer.take_many(5000, size, true) == (size == mib ? 250 : 17));
  trainer.take_many(32, size, false);
  CHECK(trainer.take_many(1000, size, false) == 1000);
}

TEST_CASE("a trainer that keeps a batch now and then never takes over half of the mappings") {
  KeepingTrainer trainer;
  for (int round = 0; round < 2000; ++round) {
    trainer.take(mib, true);
    trainer.take_many(40, mib, false);
  }
  CHECK(trainer.borrowed == 500);
}

TEST_CASE("a million batches of any size take about a hundred buffers, with little to spare") {
  const std::size_t size = GENERATE(as<std::size_t>{}, kib, 3 * mib);
  std::size_t total = 0;
  std::size_t buffers = 0;
  for (std::size_t batches = 0; batches < 1'000'000; ++buffers) {
    const std::size_t bytes = GrowthPolicy::next_buffer(size, total);
    total += bytes;
    batches += bytes / size;
  }
  CHECK(buffers < 130);
  CHECK(total < 1'150'000 * size);
}

TEST_CASE("freed pages stay for batches that come and go, but not when many go at once") {
  GrowthPolicy policy;
  for (int count = 0; count < 1000; ++count) {
    policy.on_leased(mib);
    REQUIRE(policy.retain(mib));
  }
  std::size_t retained = 1;
  for (int count = 0; count < 1000; ++count) retained += policy.retain(mib) ? 1U : 0U;
  CHECK(retained == 16);
}

TEST_CASE("a worker waits for a slot only past its threads' share, and not after a wait in vain") {
  SlotDemand demand;
  demand.set_threads(2);
  CHECK(!demand.should_wait(6));
  demand.on_new_slot(6);
  CHECK(demand.should_wait(7));
  demand.on_new_slot(7);
  CHECK(!demand.should_wait(8));
  demand.on_slot_reused();
  CHECK(demand.should_wait(8));
}

}  // namespace
}  // namespace test
