#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "headrace/core/bytes.hpp"
#include "headrace/core/size.hpp"
#include "headrace/seam/packing.hpp"

// A reliable rail over datagrams that may be lost, repeated or reordered, but that arrive undamaged. Every
// packet that carries data has a sequence number, which it keeps when it is sent again, and says where its
// payload belongs. Every transmission has a stamp of its own, so an acknowledgement shows exactly which copy
// arrived. Counts are 32 bits on the wire, and wrap.
namespace headrace::detail::packet {

enum class Kind : std::uint8_t {
  /// A `StreamPart`, then bytes of the stream of frames.
  stream = 1,
  /// A `ChunkPart`, then bytes of that chunk.
  chunk,
  /// A bitmap in 64-bit words of the packets that have arrived, from `acked` rounded down to 64.
  ack,
  /// Asks for an `ack`, which then shows which earlier packets were lost.
  probe,
  /// The sender has closed the rail.
  reset,
};

struct Head {
  /// Chosen at random by the end that receives this, so that no stranger or old connection has it.
  std::uint64_t connection = 0;
  std::uint32_t sequence = 0;
  std::uint32_t stamp = 0;

  // The rest is about the other direction.

  /// All packets before this have arrived.
  std::uint32_t acked = 0;
  /// The latest stamp that has arrived, or zero.
  std::uint32_t echo = 0;
  /// How much of the stream has been consumed, which makes room for more.
  std::uint32_t consumed = 0;
  /// How many microseconds ago that stamp was read, as far as fits.
  std::uint8_t echo_age = 0;
  /// It may have spent up to two to this power of microseconds more at this end; none if zero. The top
  /// bit is apart: it is `beat`, and flips every 8 ms of the sender's clock.
  std::uint8_t away = 0;
  Kind kind{};
  /// Zero; or 128 and the low 7 bits of the number of a chunk that has no place yet. It and later ones are
  /// dropped.
  std::uint8_t full = 0;
};

inline constexpr std::uint8_t beat = 128;

/// Opens a connection: the dialler repeats it until the acceptor answers with its own. It is known by its
/// size.
struct Greeting {
  std::uint64_t connection = 0;
  /// What the packets to its sender must carry, and the most that they may hold.
  std::uint64_t own = 0;
  std::uint64_t packet_size = 0;
};

static_assert(sizeof(Greeting) < sizeof(Head));

struct StreamPart {
  std::uint32_t offset = 0;
  /// Counts the stream's packets alone, so that frames need not wait for a chunk's.
  std::uint32_t number = 0;
};

struct ChunkPart {
  std::uint64_t transfer = 0;
  /// Of the whole chunk.
  std::uint64_t offset = 0;
  std::uint32_t length = 0;
  std::uint32_t number = 0;
  /// Where this packet's bytes go in the chunk.
  std::uint32_t at = 0;
  std::uint32_t zero = 0;
};

/// How far past `acked` a packet may be.
inline constexpr std::size_t window_packets = 4096;
/// How far past `consumed` the stream may be.
inline constexpr std::size_t stream_window = 256 * kib;
/// Chunks that may be unacknowledged at once.
inline constexpr std::size_t max_chunks = 64;
/// The stream holds frames as transport/packing.hpp lays them out.
inline constexpr std::size_t eager_limit = 16 * kib;
/// Every packet but one of data fits in this, which is within IPv4's smallest MTU.
inline constexpr std::size_t least_packet = sizeof(Head) + window_packets / 8;

/// The count nearest to `near` that ends in these 32 bits. It may be negative.
constexpr std::int64_t widen(std::uint32_t low, std::uint64_t near) noexcept {
  return static_cast<std::int64_t>(near) + static_cast<std::int32_t>(low - static_cast<std::uint32_t>(near));
}

/// Where one connection's packets go. False is back-pressure.
template <class P>
concept Port = requires(P port, ConstBytes head, ConstBytes payload, std::uint64_t chunk) {
  // It has finished with both when it returns.
  { port.send(head, payload) } -> std::same_as<bool>;
  // Part of the chunk with this number. A port that goes on reading it must hold back the chunk's release.
  { port.lend(head, payload, chunk) } -> std::same_as<bool>;
};

}  // namespace headrace::detail::packet
