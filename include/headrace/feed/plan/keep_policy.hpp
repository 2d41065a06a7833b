#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>

#include "headrace/core/size.hpp"

namespace headrace::detail::feed {

/// A smaller batch is not worth a mapping of its own in the trainer.
inline constexpr std::size_t min_mapped_batch = 64 * kib;

/// Tells which batches a trainer is keeping, and whether to borrow more. A kept batch that was borrowed costs
/// its worker nothing once the loan is given up, but it takes one of the trainer's mappings for as long as it
/// lives. Batches are numbered from 0, in the order that the trainer takes them.
class KeepPolicy {
 public:
  /// A batch counts as kept if it is still held when the trainer has taken this many more.
  static constexpr std::uint64_t kept_after = 16;

  /// The system lets a process have this many mappings.
  explicit KeepPolicy(std::size_t max_mappings) noexcept : max_mappings_{max_mappings} {}

  void on_delivered(std::uint64_t batch) { recent_.insert(recent_.end(), batch); }
  void on_released(std::uint64_t batch) noexcept { recent_.erase(batch); }
  /// The trainer has taken this many in all.
  void on_taken(std::uint64_t count) noexcept { taken_ = count; }

  /// Gives each batch once, when it has come to count as kept.
  std::optional<std::uint64_t> next_kept() noexcept {
    if (recent_.empty() || *recent_.begin() + kept_after >= taken_) return std::nullopt;
    keeping_until_ = taken_ + kept_after;
    return recent_.extract(recent_.begin()).value();
  }

  /// The process holds `borrowed` batches, of all its loaders. Half of their share of its mappings is left
  /// for trainers that drop their batches, so that those are still lent however many were kept before.
  [[nodiscard]] bool should_borrow(std::size_t size, std::size_t borrowed) const noexcept {
    const bool keeping = taken_ < keeping_until_;
    if (!keeping) return borrowed < max_mappings_ / 2;
    return size >= min_mapped_batch && borrowed < max_mappings_ / 4;
  }

 private:
  const std::size_t max_mappings_;
  /// These have been delivered, and are neither released nor counted as kept.
  std::set<std::uint64_t> recent_;
  std::uint64_t taken_ = 0;
  std::uint64_t keeping_until_ = 0;
};

/// Sizes the buffers that a trainer's own batches are cut from, and says how much free memory stays resident.
class GrowthPolicy {
 public:
  /// Each buffer adds an eighth to the `total`, so that any number of batches takes few mappings.
  [[nodiscard]] static std::size_t next_buffer(std::size_t size, std::size_t total) noexcept {
    return round_up(std::max({size + size / 4, total / 8, mib}), 64 * kib);
  }

  void on_leased(std::size_t size) noexcept { resident_ -= std::min(resident_, size); }
  void on_buffer_freed(std::size_t size) noexcept { resident_ -= std::min(resident_, size); }

  /// Gives true if the pages of this lease are to stay for the next, and false if they go back to the system.
  [[nodiscard]] bool retain(std::size_t size) noexcept {
    if (resident_ >= std::max(KeepPolicy::kept_after * size, 4 * mib)) return false;
    resident_ += size;
    return true;
  }

 private:
  /// This estimates the free bytes that are resident, on the assumption that leases take those first.
  std::size_t resident_ = 0;
};

}  // namespace headrace::detail::feed
