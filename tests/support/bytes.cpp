#include "support/bytes.hpp"

#include <algorithm>
#include <cstring>

namespace test {
namespace {

constexpr std::size_t word_size = sizeof(std::uint64_t);

// The lowest bit is set so that even a one-byte pattern differs from zeroed memory.
std::uint64_t word_at(std::size_t offset, std::uint64_t seed) {
  const std::uint64_t mixed = ((seed + 1) * 0xD6E8FEB86659FD93U + offset) * 0x9E3779B97F4A7C15U;
  return (mixed ^ (mixed >> 32U)) | 1U;
}

}  // namespace

void fill(std::span<std::byte> bytes, std::uint64_t seed) {
  std::size_t offset = 0;
  for (; offset + word_size <= bytes.size(); offset += word_size) {
    const std::uint64_t word = word_at(offset, seed);
    std::memcpy(&bytes[offset], &word, word_size);
  }
  const std::uint64_t last = word_at(offset, seed);
  if (offset < bytes.size()) std::memcpy(&bytes[offset], &last, bytes.size() - offset);
}

Bytes pattern(std::size_t size, std::uint64_t seed) {
  Bytes bytes(size);
  fill(bytes, seed);
  return bytes;
}

bool matches(std::span<const std::byte> bytes, std::uint64_t seed) {
  std::size_t offset = 0;
  for (; offset + word_size <= bytes.size(); offset += word_size) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[offset], word_size);
    if (word != word_at(offset, seed)) return false;
  }
  const std::uint64_t last = word_at(offset, seed);
  return offset == bytes.size() || std::memcmp(&bytes[offset], &last, bytes.size() - offset) == 0;
}

bool all_zero(std::span<const std::byte> bytes) {
  // Each byte equals the next, and the first is zero.
  return bytes.empty() || (bytes[0] == std::byte{0} &&
                           std::memcmp(bytes.data(), bytes.subspan(1).data(), bytes.size() - 1) == 0);
}

bool touched(std::span<const std::byte> bytes) {
  const std::size_t stride = std::max(bytes.size() / 64 / word_size, std::size_t{1}) * word_size;
  for (std::size_t offset = 0; offset < bytes.size(); offset += stride) {
    if (bytes[offset] != std::byte{0}) return true;
  }
  return false;
}

}  // namespace test
