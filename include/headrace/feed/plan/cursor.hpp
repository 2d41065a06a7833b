#pragma once

#include <cstdint>
#include <set>

namespace headrace::detail::feed {

/// Maps one rank's steps to batches. A step is a batch's position in that rank's epoch.
struct Shard {
  std::uint64_t seed = 0;
  std::uint64_t rank = 0;
  std::uint64_t world_size = 1;
  bool pad = false;

  /// Every rank has this many steps in an epoch.
  [[nodiscard]] std::uint64_t steps(std::uint64_t batches) const noexcept {
    return batches / world_size + (pad && batches % world_size != 0 ? 1 : 0);
  }

  [[nodiscard]] std::uint64_t index(std::uint64_t step, std::uint64_t batches) const noexcept {
    return (step * world_size + rank) % batches;
  }
};

/// Records which steps of an epoch have been consumed.
struct Cursor {
  /// No step is asked for further than this past `next`, which keeps the saved state small.
  static constexpr std::uint64_t max_ahead = 8192;

  std::uint64_t epoch = 0;
  /// The steps before `next` are consumed, and so are those in `ahead`.
  std::uint64_t next = 0;
  std::set<std::uint64_t> ahead;
  /// The cursor says nothing of where other ranks are, since they may have skipped or reordered other steps.
  bool rank_specific = false;

  void consume(std::uint64_t step) {
    if (step != next) {
      ahead.insert(step);
      return;
    }
    ++next;
    while (ahead.erase(next) != 0) ++next;
  }
};

}  // namespace headrace::detail::feed
