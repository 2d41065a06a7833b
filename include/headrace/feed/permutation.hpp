#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string>

#include "headrace/core/error.hpp"
#include "headrace/feed/types/batch_id.hpp"

namespace headrace::feed {

/// Shuffles 0 to `size` - 1 with no table. It is a Feistel network over the next power of four, applied again
/// until the result is in range. The order for a size, seed and epoch is the same in every release. Any
/// threads may share one.
class Permutation {
 public:
  Permutation(std::uint64_t size, std::uint64_t seed, std::uint64_t epoch = 0) noexcept
      // Narrower halves would have too few functions to choose from.
      : size_{size}, half_bits_{std::max((65 - std::countl_zero(size - 1)) / 2, 3)} {
    std::uint64_t state = mix(mix(seed + increment) + epoch);
    for (std::uint64_t& key : keys_) {
      state += increment;
      key = mix(state);
    }
  }

  /// Gives the order of this batch's epoch.
  Permutation(std::uint64_t size, BatchId id) noexcept : Permutation{size, id.seed, id.epoch} {}

  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }

  /// Gives the sample at this position. Throws `Errc::out_of_range` past the end.
  [[nodiscard]] std::uint64_t operator[](std::uint64_t position) const {
    if (position >= size_) {
      throw Error{Errc::out_of_range, "position " + std::to_string(position) +
                                          " is past the end of a permutation of " + std::to_string(size_)};
    }
    do {
      position = encrypt(position);
    } while (position >= size_);
    return position;
  }

 private:
  static constexpr std::uint64_t increment = 0x9e3779b97f4a7c15U;

  /// This is the finaliser of SplitMix64.
  static constexpr std::uint64_t mix(std::uint64_t word) noexcept {
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9U;
    word = (word ^ word >> 27) * 0x94d049bb133111ebU;
    return word ^ word >> 31;
  }

  [[nodiscard]] std::uint64_t encrypt(std::uint64_t value) const noexcept {
    const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
    for (const std::uint64_t key : keys_) {
      const std::uint64_t low = value & mask;
      value = low << half_bits_ | (((value >> half_bits_) ^ mix(low ^ key)) & mask);
    }
    return value;
  }

  std::uint64_t size_;
  int half_bits_;
  std::array<std::uint64_t, 8> keys_{};
};

}  // namespace headrace::feed
