#pragma once

#include <cstdint>

#include "headrace/core/random.hpp"

namespace headrace::detail {

/// Tells in one word whether ranges, in any order, cover a transfer with no gap and no overlap. Each adds a
/// hash of its end and takes away one of its start, so only where they all meet do the inner ones cancel.
class RangeChecksum {
 public:
  RangeChecksum() = default;
  /// Peers choose the ranges, and must not be able to make them cancel.
  explicit RangeChecksum(const Secret& seed) noexcept : seed_{seed} {}
  void add(std::uint64_t offset, std::uint64_t length) noexcept { sum_ += weight(offset, length); }
  void remove(std::uint64_t offset, std::uint64_t length) noexcept { sum_ -= weight(offset, length); }
  [[nodiscard]] bool covers(std::uint64_t size) const noexcept { return sum_ == weight(0, size); }

 private:
  [[nodiscard]] std::uint64_t weight(std::uint64_t offset, std::uint64_t length) const noexcept {
    return hash(offset + length) - hash(offset);
  }

  [[nodiscard]] std::uint64_t hash(std::uint64_t word) const noexcept {
    word = (word ^ seed_[0]) * 0x9e3779b97f4a7c15U;
    word = ((word ^ word >> 32) + seed_[1]) * 0xd6e8feb86659fd93U;
    return word ^ word >> 29;
  }

  Secret seed_{};
  std::uint64_t sum_ = 0;
};

}  // namespace headrace::detail
