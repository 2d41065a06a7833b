// The content of messages under --verify.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace bench {

/// Writes content that depends on the message's number and on each byte's place in it, so that a stale,
/// repeated, reordered or shifted piece shows.
void fill_pattern(std::span<std::byte> bytes, std::uint64_t message);

/// Throws, naming the first wrong byte, unless `bytes` is what `fill_pattern` writes.
void check_pattern(std::span<const std::byte> bytes, std::uint64_t message);

}  // namespace bench
