// Payloads whose every byte depends on a seed and on its position, so that any mix-up shows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "support/device.hpp"

namespace test {

using Bytes = std::vector<std::byte>;

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = kib * kib;

inline constexpr std::size_t small = kib;  // sent without waiting for its receive, on every transport
inline constexpr std::size_t large = mib;  // waits for its receive, on every transport

// More than the buffers on its way hold, so it can stall. A back end may set it, before the first test.
inline std::size_t bulk = 64 * mib;

// A slice here may be of host or of device memory.
void fill(hr::Slice memory, std::uint64_t seed);
void zero(hr::Slice memory);
Bytes pattern(std::size_t size, std::uint64_t seed);
bool matches(hr::ConstSlice memory, std::uint64_t seed);

Bytes copy_of(hr::ConstSlice memory);
bool all_zero(hr::ConstSlice memory);

// Whether a pattern has begun to land in zeroed memory. It only samples, so it is cheap between polls.
bool touched(hr::ConstSlice memory);

}  // namespace test
