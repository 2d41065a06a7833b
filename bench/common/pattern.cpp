#include "pattern.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <string>

namespace bench {
namespace {

using Word = std::uint64_t;

constexpr Word step = 0x9e3779b97f4a7c15;

// SplitMix64, so that even one-byte messages do not repeat with the period of a ring.
Word first_word(std::uint64_t message) {
  Word word = (message + 1) * step;
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
  return word ^ (word >> 31);
}

}  // namespace

void fill_pattern(std::span<std::byte> bytes, std::uint64_t message) {
  Word word = first_word(message);
  std::size_t at = 0;
  for (; bytes.size() - at >= sizeof word; at += sizeof word, word += step) {
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  if (at != bytes.size()) std::memcpy(&bytes[at], &word, bytes.size() - at);
}

void check_pattern(std::span<const std::byte> bytes, std::uint64_t message) {
  Word word = first_word(message);
  std::size_t at = 0;
  while (bytes.size() - at >= sizeof word && std::memcmp(&bytes[at], &word, sizeof word) == 0) {
    at += sizeof word;
    word += step;
  }

  // What is left starts with a wrong word, or is the tail.
  const auto rest = bytes.subspan(at);
  const auto wrong = std::ranges::mismatch(rest, std::bit_cast<std::array<std::byte, sizeof word>>(word)).in1;
  if (wrong == rest.end()) return;
  throw std::runtime_error("verification failed: message " + std::to_string(message) + " of " +
                           std::to_string(bytes.size()) + " bytes is wrong at byte " +
                           std::to_string(at + static_cast<std::size_t>(wrong - rest.begin())));
}

}  // namespace bench
