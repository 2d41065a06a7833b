// The content of messages under --verify.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace bench {

/// How much to fill or check between two polls of a node. Rails hold a few milliseconds of payload, and
/// would run dry while a whole large message was gone through.
inline constexpr std::size_t pattern_piece = std::size_t{256} << 10;

/// Writes content that depends on the message's number and on each byte's place in it, so that a stale,
/// repeated, reordered or shifted piece shows. `bytes` start at `offset` in the message.
void fill_pattern(std::span<std::byte> bytes, std::uint64_t message, std::size_t offset = 0);

/// Throws, naming the first wrong byte, unless `bytes` is what `fill_pattern` writes.
void check_pattern(std::span<const std::byte> bytes, std::uint64_t message, std::size_t offset = 0);

}  // namespace bench
