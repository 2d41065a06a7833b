#pragma once

#include <algorithm>
#include <cstdint>

#include "headrace/core/size.hpp"

// This file says how a transfer is cut into parts, one for each thread.
namespace headrace::detail {

/// A shorter part would take less time to move than to hand to another thread and back.
inline constexpr std::uint64_t min_part_size = 512 * kib;

/// Names a range of a transfer's bytes.
struct PartRange {
  std::uint64_t first_byte = 0;
  std::uint64_t length = 0;
};

/// Gives from 1 to `threads`.
constexpr unsigned count_parts(std::uint64_t size, unsigned threads) noexcept {
  return static_cast<unsigned>(std::clamp<std::uint64_t>(size / min_part_size, 1, threads));
}

/// The parts are whole pages, and the last takes what is left. Both ends of a message work this out, so it
/// belongs to the wire format.
constexpr PartRange part_range(std::uint64_t size, unsigned parts, unsigned index) noexcept {
  constexpr std::uint64_t unit = 4 * kib;
  const std::uint64_t length = size / parts / unit * unit;
  const std::uint64_t first_byte = index * length;
  return {first_byte, index + 1 == parts ? size - first_byte : length};
}

}  // namespace headrace::detail
