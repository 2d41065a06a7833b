#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "headrace/core/size.hpp"
#include "headrace/seam/packing.hpp"

// The stream is a series of records: a 32-bit length, 16 bytes of `FrameHeader` or `ChunkHeader`, and that
// many bytes of body or payload. The length's top two bits are the marks below.
namespace headrace::detail::tcp {

inline constexpr std::size_t eager_limit = 32 * kib;
inline constexpr std::size_t lone_eager_limit = 64 * kib;
/// A chunk's header is padded to this, so that its payload has the same alignment in the kernel's buffers as
/// in the user's. Some AMD cores copy eight times slower to an address 1 to 31 bytes further into its page.
inline constexpr std::size_t chunk_header = cache_line;

/// The chunk is sent zero-copy, so its send ends only when the receiver's kernel acknowledges it.
inline constexpr std::uint32_t lent_mark = 1U << 30;

/// The memory of one system call.
struct Vectors {
  std::array<iovec, 64> items;
  std::size_t count = 0;
  std::size_t bytes = 0;

  void clear() noexcept { count = bytes = 0; }
  [[nodiscard]] std::size_t room() const noexcept { return items.size() - count; }

  void add(const std::byte* data, std::size_t size) noexcept {
    if (size == 0) return;
    items[count++] = {const_cast<std::byte*>(data), size};
    bytes += size;
  }
};

}  // namespace headrace::detail::tcp
