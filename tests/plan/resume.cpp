// Resuming an epoch with other world sizes, with no workers.
#include <headrace/feed/plan/resume.hpp>
#include <random>

#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

using headrace::detail::feed::SavedState;

// The ranks of a run, which is stopped and resumed within one epoch.
class ResumedRun {
 public:
  ResumedRun(std::uint64_t batches, std::uint64_t world_size, bool pad, bool uneven) : given(batches) {
    for (std::uint64_t rank = 0; rank < world_size; ++rank)
      ranks.push_back({{1, batches}, {0, rank, world_size, pad, uneven}, {}});
  }

  // Does nothing if the rank has no such step left.
  void take(SavedState& rank, std::uint64_t skipping = 0) {
    const std::uint64_t step = rank.cursor.next + skipping;
    if (step >= rank.steps() || rank.cursor.ahead.contains(step)) return;
    const bool padding = rank.shard.position(step) >= rank.cursor.remainder.size(given.size());
    if (!padding) ++given.at(rank.shard.index(step, given.size(), rank.cursor.remainder));
    rank.cursor.consume(step);
  }

  template <class Resume>
  void resize(std::uint64_t world_size, Resume resume) {
    std::vector<SavedState> saved;
    saved.reserve(ranks.size());
    for (const SavedState& rank : ranks) saved.push_back(SavedState::decode(rank.encode()));
    ranks.assign(world_size, saved.front());
    for (std::uint64_t number = 0; number < world_size; ++number) {
      SavedState& rank = ranks[number];
      rank.shard.rank = number;
      rank.shard.world_size = world_size;
      rank.cursor = resume(saved, rank.shard);
    }
  }

  [[nodiscard]] bool over() const { return std::ranges::all_of(ranks, &SavedState::at_end); }

  void finish() {
    for (SavedState& rank : ranks) {
      EXPECT(rank.shard.uneven || rank.steps() == ranks.front().steps());
      while (!rank.at_end()) take(rank);
    }
    const bool leaves_out = !ranks.front().shard.pad && !ranks.front().shard.uneven;
    EXPECT(std::ranges::max(given) <= 1);
    EXPECT(static_cast<std::size_t>(std::ranges::count(given, 0)) < (leaves_out ? ranks.size() : 1));
  }

  std::vector<SavedState> ranks;
  std::vector<int> given;
};

TEST_CASE("ranks in step resume with any world size, again and again") {
  for (std::uint64_t seed = 0; seed < 600; ++seed) {
    std::mt19937_64 random{seed};
    ResumedRun run{1 + random() % 150, 1 + random() % 9, seed % 3 == 1, seed % 3 == 2};
    for (int stop = 0; stop < 6; ++stop) {
      for (std::uint64_t steps = random() % 5; steps > 0; --steps) {
        for (SavedState& rank : run.ranks) run.take(rank);
      }
      if (run.over()) break;
      const std::uint64_t saver = seed % 3 == 2 ? 0 : random() % run.ranks.size();
      run.resize(1 + random() % 9, [&](const auto& saved, const auto& shard) {
        return headrace::detail::feed::resume_from(saved[saver], shard);
      });
    }
    run.finish();
  }
}

TEST_CASE("ranks out of step resume with any world size from all their states") {
  for (std::uint64_t seed = 0; seed < 600; ++seed) {
    std::mt19937_64 random{seed};
    ResumedRun run{1 + random() % 150, 1 + random() % 9, seed % 3 == 1, seed % 3 == 2};
    for (int stop = 0; stop < 6; ++stop) {
      for (SavedState& rank : run.ranks) {
        for (std::uint64_t steps = random() % 9; steps > 0; --steps) run.take(rank, random() % 4);
        rank.cursor.rank_specific = true;
      }
      if (run.over()) break;
      run.resize(1 + random() % 9, &headrace::detail::feed::resume_from_all);
    }
    run.finish();
  }
}

TEST_CASE("states that are too far apart, or of different resumptions, are refused") {
  const auto error = [](const ResumedRun& run) {
    return thrown_by([&] { headrace::detail::feed::resume_from_all(run.ranks, {}); }).text;
  };
  ResumedRun run{1, 2, false, false};
  for (SavedState& rank : run.ranks) rank.dataset.batches = UINT64_MAX;
  run.ranks[1].cursor.next = UINT64_MAX / 4;
  CHECK(contains(error(run), "batches apart"));
  run.ranks[1].cursor = {0, 0, {}, false, {1, {}}};
  CHECK(contains(error(run), "different places"));
}

}  // namespace
}  // namespace test
