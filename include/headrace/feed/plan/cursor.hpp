#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {

/// Lists the batches of an epoch that its ranks share out: those in `behind`, and then all from `from` on. It
/// is the whole epoch unless that was resumed with another world size.
struct Remainder {
  /// No more batches than this are in `behind`, which bounds the saved state.
  static constexpr std::uint64_t max_behind = std::uint64_t{1} << 18;

  std::uint64_t from = 0;
  /// These are in rising order, and below `from`.
  std::vector<std::uint64_t> behind;

  [[nodiscard]] std::uint64_t size(std::uint64_t batches) const noexcept {
    return batches > from ? behind.size() + (batches - from) : behind.size();
  }

  /// A position past the end gives an index past the epoch's.
  [[nodiscard]] std::uint64_t at(std::uint64_t position) const noexcept {
    return position < behind.size() ? behind[position] : from + (position - behind.size());
  }

  friend bool operator==(const Remainder&, const Remainder&) = default;
};

/// Maps one rank's steps to batches. A step is a batch's position in that rank's epoch.
struct Shard {
  std::uint64_t seed = 0;
  std::uint64_t rank = 0;
  std::uint64_t world_size = 1;
  bool pad = false;
  bool uneven = false;

  static Shard of(const headrace::feed::LoaderOptions& options) noexcept {
    return {options.seed, options.rank, options.world_size, options.pad, options.uneven};
  }

  /// Every rank has this many steps in an epoch, unless they are `uneven`. It may be zero.
  [[nodiscard]] std::uint64_t steps(std::uint64_t batches, const Remainder& remainder = {}) const noexcept {
    const std::uint64_t shared = remainder.size(batches);
    const std::uint64_t odd = shared % world_size;
    return shared / world_size + ((uneven ? rank < odd : pad && odd != 0) ? 1 : 0);
  }

  /// Gives a step's position in the remainder.
  [[nodiscard]] std::uint64_t position(std::uint64_t step) const noexcept { return step * world_size + rank; }

  [[nodiscard]] std::uint64_t index(std::uint64_t step, std::uint64_t batches,
                                    const Remainder& remainder = {}) const noexcept {
    return remainder.at(position(step)) % batches;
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
  /// The steps are those of this remainder. The next epoch is whole again.
  Remainder remainder{};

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
