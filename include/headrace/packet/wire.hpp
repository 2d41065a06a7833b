#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "headrace/core/bytes.hpp"
#include "headrace/core/size.hpp"
#include "headrace/seam/packing.hpp"

// This is the format of a reliable rail over datagrams that may be lost, repeated or reordered, but that
// arrive undamaged. Every packet that carries data has a sequence number, which it keeps when it is sent
// again, and says where its payload belongs. Every transmission has a stamp of its own, so an acknowledgement
// shows exactly which copy arrived. Counts are 32 bits on the wire, and wrap.
namespace headrace::detail::packet {

enum class Kind : std::uint8_t {
  /// The body is a `StreamFragment`, and then bytes of the stream of frames.
  stream = 1,
  /// The body is a `ChunkFragment`, and then bytes of that chunk.
  chunk,
  /// The body is a bitmap, in 64-bit words, of the packets that have arrived. It starts at `acked` rounded
  /// down to 64.
  ack,
  /// It asks for an `ack`, which then shows which earlier packets were lost.
  probe,
  /// The sender has closed the rail.
  reset,
};

struct Header {
  /// The end that receives this chose it at random, so that no stranger or old connection has it.
  std::uint64_t connection = 0;
  std::uint32_t sequence = 0;
  std::uint32_t stamp = 0;

  // The rest is about the other direction.

  /// All packets before this have arrived.
  std::uint32_t acked = 0;
  /// This is the latest stamp that has arrived, or zero.
  std::uint32_t echo = 0;
  /// This much of the stream has been consumed, which makes room for more.
  std::uint32_t consumed = 0;
  /// That stamp was read this many microseconds ago, as far as fits.
  std::uint8_t echo_age = 0;
  /// The stamp may have spent up to two to this power of microseconds more at this end, or none if this is
  /// zero. The top bit is `clock_bit`, and no part of the power.
  std::uint8_t host_delay = 0;
  Kind kind{};
  /// This is zero, or 128 plus the low 7 bits of the number of a chunk that has no destination yet. That
  /// chunk and later ones are dropped.
  std::uint8_t blocked_chunk = 0;
};

/// This bit of `Header::host_delay` flips every 8 ms of the sender's clock.
inline constexpr std::uint8_t clock_bit = 128;

/// Opens a connection. The dialler repeats it until the acceptor answers with its own. It is recognised by
/// its size.
struct Hello {
  std::uint64_t connection = 0;
  /// The packets to its sender must carry this id, and may hold at most `packet_size` bytes.
  std::uint64_t sender_id = 0;
  std::uint64_t packet_size = 0;
};

static_assert(sizeof(Hello) < sizeof(Header));

struct StreamFragment {
  std::uint32_t offset = 0;
  /// This counts the stream's packets alone, so that frames need not wait for a chunk's.
  std::uint32_t number = 0;
};

/// Every packet of a chunk describes the whole chunk, so that whichever comes first can claim its
/// destination.
struct ChunkFragment {
  std::uint64_t transfer = 0;

  std::uint64_t offset = 0;
  std::uint32_t length = 0;
  std::uint32_t number = 0;
  /// This packet's bytes go at this offset in the chunk.
  std::uint32_t fragment_offset = 0;
  std::uint32_t zero = 0;
};

/// A packet may be about this far past `acked`.
inline constexpr std::size_t window_packets = 4096;
/// The stream may run this far past `consumed`.
inline constexpr std::size_t stream_window = 256 * kib;
/// This many chunks may be unacknowledged at once.
inline constexpr std::size_t max_chunks = 64;
/// The stream holds frames as seam/packing.hpp lays them out.
inline constexpr std::size_t eager_limit = 16 * kib;
/// Every packet but one of data fits in this, which is within IPv4's smallest MTU.
inline constexpr std::size_t min_packet_size = sizeof(Header) + window_packets / 8;

/// Returns the count nearest to `near` that ends in these 32 bits. It may be negative.
constexpr std::int64_t widen(std::uint32_t low, std::uint64_t near) noexcept {
  return static_cast<std::int64_t>(near) + static_cast<std::int32_t>(low - static_cast<std::uint32_t>(near));
}

/// Describes consecutive packets of one chunk, which are of one length. They differ only in their sequence
/// numbers, stamps and offsets, so most of the work of sending is done once for all of them.
struct PacketRun {
  static constexpr std::size_t headers_size = sizeof(Header) + sizeof(ChunkFragment);

  [[nodiscard]] ConstBytes payload(std::size_t index) const noexcept {
    return {first_payload.data() + index * first_payload.size(), first_payload.size()};
  }

  /// The fields are changed in place, since a copy of a struct that was just changed waits for all earlier
  /// stores.
  void write_headers(std::byte* to, std::size_t index) const noexcept {
    const auto step = static_cast<std::uint32_t>(index);
    store(to, header);
    store(to + offsetof(Header, sequence), header.sequence + step);
    store(to + offsetof(Header, stamp), header.stamp + step);
    store(to + sizeof header, fragment);
    store(to + sizeof header + offsetof(ChunkFragment, fragment_offset),
          fragment.fragment_offset + step * static_cast<std::uint32_t>(first_payload.size()));
  }

  /// These three are the first packet's.
  Header header;
  ChunkFragment fragment;
  ConstBytes first_payload;
  std::size_t count = 0;
  std::uint64_t chunk = 0;
};

/// A connection sends its packets to such an output.
template <class Output>
concept PacketOutput = requires(Output output, ConstBytes header, ConstBytes payload, const PacketRun& run) {
  // It returns false for back-pressure. The output has finished with both spans when this returns.
  { output.send(header, payload) } -> std::same_as<bool>;
  // It returns how many of the first packets it took. An output that goes on reading their payload must hold
  // back the chunk's release.
  { output.send(run) } -> std::same_as<std::size_t>;
};

}  // namespace headrace::detail::packet
