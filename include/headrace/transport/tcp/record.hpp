#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/core/size.hpp"
#include "headrace/seam/packing.hpp"

// The stream is a series of records. Each has a 32-bit length, 16 bytes of `FrameHeader` or `ChunkHeader`,
// and that many bytes of body or payload. The top two bits of the length are `chunk_flag` and
// `zero_copy_flag`.
namespace headrace::detail::tcp {

inline constexpr std::size_t eager_limit = 32 * kib;
inline constexpr std::size_t idle_eager_limit = 64 * kib;
/// A chunk's header is padded to this, so that its payload has the same alignment in the kernel's buffers as
/// in the user's. Some AMD cores copy eight times slower to an address 1 to 31 bytes further into its page.
inline constexpr std::size_t chunk_header_size = cache_line;

/// The chunk is sent zero-copy, so its send ends only when the receiver's kernel acknowledges it.
inline constexpr std::uint32_t zero_copy_flag = 1U << 30;

constexpr std::size_t record_length(std::uint32_t length_and_flags) noexcept {
  return length_and_flags & ~(chunk_flag | zero_copy_flag);
}

}  // namespace headrace::detail::tcp
