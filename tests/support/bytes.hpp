// Payloads whose every byte depends on a seed and on its position, so that any mix-up shows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace test {

using Bytes = std::vector<std::byte>;

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = kib * kib;

inline constexpr std::size_t small = kib;  // sent without waiting for its receive, on every transport
inline constexpr std::size_t large = mib;  // waits for its receive, on every transport

// More than the buffers on its way hold, so it can stall. A back end may set it, before the first test.
inline std::size_t bulk = 64 * mib;

void fill(std::span<std::byte> bytes, std::uint64_t seed);
Bytes pattern(std::size_t size, std::uint64_t seed);
bool matches(std::span<const std::byte> bytes, std::uint64_t seed);

bool all_zero(std::span<const std::byte> bytes);

// Whether a pattern has begun to land in zeroed memory. It only samples, so it is cheap between polls.
bool touched(std::span<const std::byte> bytes);

}  // namespace test
