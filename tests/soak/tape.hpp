// Every payload is a stretch of one random tape, so making it is a memcpy and checking it a memcmp.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "sim/harness/random.hpp"
#include "soak/board.hpp"

namespace test::soak {

using sim::Random;

inline constexpr std::size_t largest = std::size_t{3} << 20;

// A generator that depends on the run's seed and on these numbers alone.
inline Random random_for(std::initializer_list<std::uint64_t> numbers) {
  std::uint64_t state = board->seed;
  for (const std::uint64_t number : numbers) state = Random{state}.next() ^ number;
  return Random{state};
}

inline std::span<const std::byte> tape() {
  static const std::vector<std::uint64_t> words = [] {
    std::vector<std::uint64_t> made(2 * largest / sizeof(std::uint64_t));
    Random random = random_for({});
    for (std::uint64_t& word : made) word = random.next();
    return made;
  }();
  return std::as_bytes(std::span{words});
}

// Every power of two is as likely as any other, and the library's thresholds lie on them.
inline std::size_t pick_size(Random& random, std::size_t limit) {
  const std::size_t power = std::size_t{1} << random.below(23);
  const std::size_t size = random.one_in(4) ? power - 1 + random.below(3) : random.below(power);
  return size <= limit ? size : random.below(limit + 1);
}

inline std::span<const std::byte> pick_content(Random& random, std::size_t limit) {
  const std::size_t size = pick_size(random, limit);
  return tape().subspan(random.below(largest), size);
}

inline void copy_to(std::span<std::byte> to, std::span<const std::byte> from) {
  if (!from.empty()) std::memcpy(to.data(), from.data(), from.size());
}

inline void check_bytes(std::span<const std::byte> got, std::span<const std::byte> wanted, const char* what) {
  if (got.size() == wanted.size() && (got.empty() || std::memcmp(got.data(), wanted.data(), got.size()) == 0))
    return;
  const auto offset = std::mismatch(got.begin(), got.end(), wanted.begin(), wanted.end()).first - got.begin();
  throw Violation{"wrong byte at " + std::to_string(offset) + " of " + std::to_string(wanted.size()) +
                  " in " + what};
}

}  // namespace test::soak
