#include "support/bytes.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace test {
namespace {

constexpr std::size_t word_size = sizeof(std::uint64_t);

// The lowest bit is set so that even a one-byte pattern differs from zeroed memory.
std::uint64_t word_at(std::size_t offset, std::uint64_t seed) {
  const std::uint64_t mixed = ((seed + 1) * 0xD6E8FEB86659FD93U + offset) * 0x9E3779B97F4A7C15U;
  return (mixed ^ (mixed >> 32U)) | 1U;
}

// Device memory is reached through a buffer of this size.
constexpr std::size_t part_size = 64 * kib;

// Calls `make(bytes, offset)` to give each part of the memory its contents.
template <class Make>
void write_parts(hr::Slice memory, Make make) {
  if (memory.device_data() == nullptr) return make(memory.bytes(), 0);
  std::array<std::byte, part_size> room;
  for (std::size_t offset = 0; offset < memory.size(); offset += part_size) {
    const std::span part{room.data(), std::min(part_size, memory.size() - offset)};
    make(part, offset);
    device_access.upload(memory, offset, part);
  }
}

// Whether `holds(bytes, offset)` for each part of the memory.
template <class Holds>
bool all_parts(hr::ConstSlice memory, Holds holds) {
  if (memory.device_data() == nullptr) return holds(memory.bytes(), 0);
  std::array<std::byte, part_size> room;
  for (std::size_t offset = 0; offset < memory.size(); offset += part_size) {
    const std::span part{room.data(), std::min(part_size, memory.size() - offset)};
    device_access.download(memory, offset, part);
    if (!holds(part, offset)) return false;
  }
  return true;
}

std::byte byte_at(hr::ConstSlice memory, std::size_t offset) {
  if (memory.device_data() == nullptr) return memory.bytes()[offset];
  std::byte byte{};
  device_access.download(memory, offset, {&byte, 1});
  return byte;
}

}  // namespace

void fill(hr::Slice memory, std::uint64_t seed) {
  write_parts(memory, [seed](std::span<std::byte> bytes, std::size_t start) {
    std::size_t offset = 0;
    for (; offset + word_size <= bytes.size(); offset += word_size) {
      const std::uint64_t word = word_at(start + offset, seed);
      std::memcpy(&bytes[offset], &word, word_size);
    }
    const std::uint64_t last = word_at(start + offset, seed);
    if (offset < bytes.size()) std::memcpy(&bytes[offset], &last, bytes.size() - offset);
  });
}

void zero(hr::Slice memory) {
  write_parts(memory, [](std::span<std::byte> bytes, std::size_t) {
    if (!bytes.empty()) std::memset(bytes.data(), 0, bytes.size());
  });
}

Bytes pattern(std::size_t size, std::uint64_t seed) {
  Bytes bytes(size);
  fill(bytes, seed);
  return bytes;
}

bool matches(hr::ConstSlice memory, std::uint64_t seed) {
  return all_parts(memory, [seed](std::span<const std::byte> bytes, std::size_t start) {
    std::size_t offset = 0;
    for (; offset + word_size <= bytes.size(); offset += word_size) {
      std::uint64_t word = 0;
      std::memcpy(&word, &bytes[offset], word_size);
      if (word != word_at(start + offset, seed)) return false;
    }
    const std::uint64_t last = word_at(start + offset, seed);
    return offset == bytes.size() || std::memcmp(&bytes[offset], &last, bytes.size() - offset) == 0;
  });
}

Bytes copy_of(hr::ConstSlice memory) {
  Bytes copy;
  all_parts(memory, [&](std::span<const std::byte> bytes, std::size_t) {
    copy.insert(copy.end(), bytes.begin(), bytes.end());
    return true;
  });
  return copy;
}

bool all_zero(hr::ConstSlice memory) {
  return all_parts(memory, [](std::span<const std::byte> bytes, std::size_t) {
    // Each byte equals the next, and the first is zero.
    return bytes.empty() || (bytes[0] == std::byte{0} &&
                             std::memcmp(bytes.data(), bytes.subspan(1).data(), bytes.size() - 1) == 0);
  });
}

bool touched(hr::ConstSlice memory) {
  const std::size_t stride = std::max(memory.size() / 64 / word_size, std::size_t{1}) * word_size;
  for (std::size_t offset = 0; offset < memory.size(); offset += stride) {
    if (byte_at(memory, offset) != std::byte{0}) return true;
  }
  return false;
}

}  // namespace test
