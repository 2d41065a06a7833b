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
// Spelt out, since GCC 12 does not vectorise these loops at -O2.
using Pair [[gnu::vector_size(2 * sizeof(Word))]] = Word;

constexpr Word step = 0x9e3779b97f4a7c15;
constexpr std::size_t block = 2 * sizeof(Pair);

// SplitMix64, so that even one-byte messages do not repeat with the period of a ring.
Word first_word(std::uint64_t message) {
  Word word = (message + 1) * step;
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
  return word ^ (word >> 31);
}

Word skip(Word word, std::size_t bytes) { return word + (bytes / sizeof word * step); }

/// Calls `visit` with the place and the two halves of each whole block. Gives where the blocks end.
std::size_t for_blocks(std::size_t size, Word first, const auto& visit) {
  Pair low{first, first + step};
  Pair high = low + (2 * step);
  std::size_t at = 0;
  for (; size - at >= block; at += block, low += 4 * step, high += 4 * step) visit(at, low, high);
  return at;
}

[[noreturn]] void fail(std::uint64_t message, const std::string& fault) {
  throw std::runtime_error("verification failed: message " + std::to_string(message) + ' ' + fault);
}

[[noreturn]] void fail_at(std::uint64_t message, std::size_t offset) {
  fail(message, "is wrong at byte " + std::to_string(offset));
}

std::byte byte_at(std::uint64_t message, std::size_t offset) {
  const Word word = skip(first_word(message), offset);
  return std::bit_cast<std::array<std::byte, sizeof word>>(word)[offset % sizeof word];
}

/// How many of `size` bytes from `offset` on come before a whole word.
std::size_t head_of(std::size_t size, std::size_t offset) {
  return std::min(size, (sizeof(Word) - (offset % sizeof(Word))) % sizeof(Word));
}

Pair load(const std::byte& from) {
  Pair pair;
  std::memcpy(&pair, &from, sizeof pair);
  return pair;
}

/// These two take an `offset` that is a multiple of the word.
void fill_words(std::span<std::byte> bytes, std::uint64_t message, std::size_t offset) {
  const Word first = skip(first_word(message), offset);
  std::size_t at = for_blocks(bytes.size(), first, [bytes](std::size_t place, Pair low, Pair high) {
    std::memcpy(&bytes[place], &low, sizeof low);
    std::memcpy(&bytes[place + sizeof low], &high, sizeof high);
  });

  Word word = skip(first, at);
  for (; bytes.size() - at >= sizeof word; at += sizeof word, word += step) {
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  if (at != bytes.size()) std::memcpy(&bytes[at], &word, bytes.size() - at);
}

void check_words(std::span<const std::byte> bytes, std::uint64_t message, std::size_t offset) {
  const Word first = skip(first_word(message), offset);
  Pair differences{};
  std::size_t at = for_blocks(bytes.size(), first, [&](std::size_t place, Pair low, Pair high) {
    differences |= (load(bytes[place]) ^ low) | (load(bytes[place + sizeof low]) ^ high);
  });
  const bool differs = (differences[0] | differences[1]) != 0;
  if (differs) at = 0;

  Word word = skip(first, at);
  while (bytes.size() - at >= sizeof word && std::memcmp(&bytes[at], &word, sizeof word) == 0) {
    at += sizeof word;
    word += step;
  }

  // What is left starts with a wrong word, or is the tail.
  const auto rest = bytes.subspan(at);
  const auto wrong = std::ranges::mismatch(rest, std::bit_cast<std::array<std::byte, sizeof word>>(word)).in1;
  if (wrong != rest.end()) fail_at(message, offset + at + static_cast<std::size_t>(wrong - rest.begin()));
  if (differs) fail(message, "changed while it was checked");
}

}  // namespace

void fill_pattern(std::span<std::byte> bytes, std::uint64_t message, std::size_t offset) {
  const std::size_t head = head_of(bytes.size(), offset);
  for (std::size_t at = 0; at < head; ++at) bytes[at] = byte_at(message, offset + at);
  fill_words(bytes.subspan(head), message, offset + head);
}

void check_pattern(std::span<const std::byte> bytes, std::uint64_t message, std::size_t offset) {
  const std::size_t head = head_of(bytes.size(), offset);
  for (std::size_t at = 0; at < head; ++at) {
    if (bytes[at] != byte_at(message, offset + at)) fail_at(message, offset + at);
  }
  check_words(bytes.subspan(head), message, offset + head);
}

}  // namespace bench
