#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/core/size.hpp"

// A packet is one SEND, which holds a `PacketHeader` and then records. A record has a 32-bit length, 16 bytes
// of `FrameHeader` or `ChunkHeader`, and a body. The length's top bit marks a chunk, whose body is a
// `ChunkRoute` and then the `RemoteRange`s to READ.
//
// A loan is a run of chunks that one packet announces, and that the reader releases together. So the number
// of loans bounds the packets that releases can need, however small the chunks are.
namespace headrace::detail::rdma {

inline constexpr std::size_t eager_limit = 4 * kib;
inline constexpr std::size_t slot_size = eager_limit + 128;

inline constexpr std::size_t max_loans = 16;
inline constexpr std::size_t max_ranges_in_loan = 64;

struct PacketHeader {
  /// The sender has posted this many receives again.
  std::uint8_t credits = 0;
  /// This is 1 in the sender's last packet.
  std::uint8_t closing = 0;
  /// The sender has finished reading this many of the oldest chunks that it was told of.
  std::uint16_t released = 0;
};

struct ChunkRoute {
  /// This counts through the joined data queue pairs. The number after them means the one for read-only
  /// memory.
  std::uint16_t queue_pair = 0;
  /// This is 1 in the last chunk of a loan.
  std::uint16_t ends_loan = 0;
};

struct RemoteRange {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  std::uint32_t length = 0;
};

}  // namespace headrace::detail::rdma
